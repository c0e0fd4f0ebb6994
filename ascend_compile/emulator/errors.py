"""How the emulated card refuses what a real one would, and what it has no stand-in for."""


class CardError(RuntimeError):
    """A card would fail, hang or read the wrong memory here."""


class NotEmulatedError(NotImplementedError):
    """A card would do this, and the emulator cannot."""
