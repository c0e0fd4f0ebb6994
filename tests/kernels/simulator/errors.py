"""What the simulator raises."""


class KernelError(Exception):
    """The kernel is at fault. A note says which core and which line of the IR."""


class BoundsError(KernelError):
    """An access leaves its tensor, its planned buffer or the chip's memory."""


class RaceError(KernelError):
    """Two accesses share a byte, one of them writes, and nothing orders them."""


class DeadlockError(KernelError):
    """A wait is for a flag that nothing sets."""


class FlagError(KernelError):
    """A flag does not exist, is set more often than it can count, or is left set for the next kernel."""


class UnsupportedError(Exception):
    """The IR holds something that the simulator does not know. The message names it."""
