"""The order of a core's work.

The scalar unit issues instructions to pipes that run side by side. Even two instructions of one pipe may overlap,
unless a barrier parts them. So each pipe has a vector clock, and a flag carries its setter's clock to its waiter.
"""

from tests.kernels.simulator.errors import DeadlockError, FlagError

# The scalar, vector and matrix units; copies from L1, from global memory and from UB; and copies from L0C.
NAMES = ("S", "V", "M", "MTE1", "MTE2", "MTE3", "FIX")
EVENTS = 8


class Pipe:
    def __init__(self, name, core_name):
        self.name, self.core_name = name, core_name
        self.issued = 0
        # For each pipe, how many of its instructions finish before this pipe's next one starts.
        self.finished = {}

    def __str__(self):
        return f"{self.name} of {self.core_name}"

    def signal(self):
        """What a flag that this pipe sets now tells its waiter."""
        return {**self.finished, self: self.issued}

    def learn(self, signal):
        for pipe, count in signal.items():
            if count > self.finished.get(pipe, 0):
                self.finished[pipe] = count


class Pipes:
    """Those of one core, with the flags between them."""

    def __init__(self, core_name):
        self._pipes = {name: Pipe(name, core_name) for name in NAMES}
        self.flags = {}

    def __getitem__(self, name):
        return self._pipes[name]

    def issue(self, name):
        """Start an instruction, and return its pipe."""
        pipe = self[name]
        if name == "S":
            # The scalar unit alone runs in order.
            pipe.finished[pipe] = pipe.issued
        pipe.issued += 1
        return pipe

    def hold(self, name, signal):
        """Make a pipe wait. While the scalar unit waits it issues nothing, so that holds them all."""
        for pipe in self._pipes.values() if name == "S" else [self[name]]:
            pipe.learn(signal)

    def order(self, source, target):
        self.hold(target, self[source].signal())

    def barrier(self, name):
        for source in NAMES if name == "ALL" else [name]:
            self.order(source, "S" if name == "ALL" else name)

    def set_flag(self, source, target, event):
        if not 0 <= event < EVENTS:
            raise FlagError(f"there is no event {event}")
        if (source, target, event) in self.flags:
            raise FlagError(f"event {event} from {source} to {target} is set twice, with no wait between")
        self.flags[source, target, event] = self[source].signal()

    def wait_flag(self, source, target, event):
        if (source, target, event) not in self.flags:
            raise DeadlockError(f"nothing has set event {event} from {source} to {target}")
        self.hold(target, self.flags.pop((source, target, event)))
