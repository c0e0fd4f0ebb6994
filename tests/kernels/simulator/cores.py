"""Run a launch. Each program of its grid is a block: a vector core, or a cube core with its two vector cores."""

from collections import defaultdict, deque

import numpy as np
import torch

from tests.kernels.simulator import operations, scalars
from tests.kernels.simulator.errors import DeadlockError, FlagError, KernelError, UnsupportedError
from tests.kernels.simulator.memory import Memory, View
from tests.kernels.simulator.parser import MemrefType, parse
from tests.kernels.simulator.pipes import Pipes

# A byte that fills all memory before a kernel starts. The first makes every float NaN, and every integer -1. A maximum
# or a comparison can hide a NaN, so the second makes every number huge.
NAN, HUGE = 0xFF, 0x7B

# The IR calls L1 "cbuf", and L0C "cc".
_MEMORY_BYTES = {"AIC": {"cbuf": 512 * 1024, "cc": 128 * 1024}, "AIV": {"ub": 192 * 1024}}
_CORE_FLAGS, _MOST_SIGNALS = 16, 15
_ENDS_OF_REGIONS = ("scf.yield", "scf.condition", "func.return")


class Core:
    def __init__(self, kind, block, sub_block, poison):
        self.name = f"the cube core of block {block}" if kind == "AIC" else f"vector core {sub_block} of block {block}"
        self.kind, self.block, self.sub_block, self.poison = kind, block, sub_block, poison
        self.pipes = Pipes(self.name)
        self.memories = {space: Memory.poisoned(space, size, poison) for space, size in _MEMORY_BYTES[kind].items()}
        # A cube core's peers are its vector cores, and a vector core's is its cube core.
        self.peers = []
        self.signals = defaultdict(deque)
        self.values = {}

    def signal_peers(self, pipe, flag):
        if not 0 <= flag < _CORE_FLAGS:
            raise FlagError(f"there is no flag {flag} between cores")
        for peer in self.peers:
            peer.signals[self, flag].append(self.pipes[pipe].signal())
            if len(peer.signals[self, flag]) > _MOST_SIGNALS:
                raise FlagError(f"flag {flag} between cores counts past {_MOST_SIGNALS}")

    def has_signals(self, flag):
        return bool(self.peers) and all(self.signals[peer, flag] for peer in self.peers)

    def check_no_flag_is_left(self):
        if left := [*self.pipes.flags, *(flag for (_, flag), signals in self.signals.items() if signals)]:
            raise FlagError(f"{self.name} ends with flags still set: {left}")


class Kernel:
    """Control flow is run by generators, which yield a flag's number while their core waits for it."""

    def __init__(self, text):
        functions = parse(text)
        self._entries = {
            each.keyword("hivm.func_core_type"): each.regions[0]
            for each in functions
            if "hacc.entry" in each.attributes
        }
        sizes = [each for each in functions if "workspace_shape" in each.attributes.get("hacc.host_func_type", "")]
        self._workspace_bytes = sum(each.regions[0].operations[0].integers("value")[0] for each in sizes)
        self._controls = {
            "scf.for": self._for,
            "scf.while": self._while,
            "scf.if": self._if,
            "hivm.hir.sync_block_wait": self._wait_for_peers,
        }
        self._prepared = {}
        for body in self._entries.values():
            self._prepare(body)

    def _prepare(self, region):
        """An unknown operation is found here, even in a branch that no test takes."""
        for operation in region.operations:
            if operation.name not in (*self._controls, *_ENDS_OF_REGIONS):
                self._prepared[operation.line] = operations.prepare(operation)
            for inner in operation.regions:
                self._prepare(inner)

    def _run(self, core, region, arguments=()):
        values = core.values
        values.update(zip(region.arguments, arguments, strict=True))
        for operation in region.operations:
            operands = [values[name] for name in operation.operands]
            if run := self._prepared.get(operation.line):
                try:
                    results = run(core, *operands)
                except (KernelError, UnsupportedError) as error:
                    error.add_note(f"On {core.name}, at {operation}.")
                    raise
                if len(operation.results) == 1:
                    values[operation.results[0]] = results
                    continue
            elif operation.name in _ENDS_OF_REGIONS:
                return operands
            else:
                results = yield from self._controls[operation.name](core, operation, *operands)
            if operation.results:
                values.update(zip(operation.results, results, strict=True))
        return []

    def _for(self, core, operation, first, stop, step, *carried):
        if step <= 0 and first < stop:
            raise DeadlockError(f"the loop on {operation} has a step of {step}, and never ends")
        for index in range(first, stop, max(step, 1)):
            carried = yield from self._run(core, operation.regions[0], [index, *carried])
        return carried

    def _while(self, core, operation, *carried):
        while True:
            goes_on, *carried = yield from self._run(core, operation.regions[0], carried)
            if not goes_on:
                return carried
            carried = yield from self._run(core, operation.regions[1], carried)

    def _if(self, core, operation, condition):
        return self._run(core, operation.regions[0 if condition else 1])

    def _wait_for_peers(self, core, operation, *operands):
        flag = operations.core_flag_of(operation, operands)
        while not core.has_signals(flag):
            yield flag
        for peer in core.peers:
            core.pipes.hold(operations.pipe_of(operation, "pipe"), core.signals[peer, flag].popleft())

    def _run_block(self, block, arguments, poison):
        is_mixed = len(self._entries) == 2
        places = [("AIC", 0), ("AIV", 0), ("AIV", 1)] if is_mixed else [(*self._entries, 0)]
        cores = [Core(kind, block, sub_block, poison) for kind, sub_block in places]
        for core in cores:
            core.peers = [each for each in cores if each.kind != core.kind]
        runs = {core: self._run(core, self._entries[core.kind], arguments) for core in cores}
        # Each core runs as far as it can. The order does not matter, since a race shows in the pipes' clocks.
        awaited = dict.fromkeys(cores)
        while awaited:
            ready = [core for core, flag in awaited.items() if flag is None or core.has_signals(flag)]
            if not ready:
                raise DeadlockError("; ".join(f"{core.name} waits for flag {flag}" for core, flag in awaited.items()))
            for core in ready:
                awaited[core] = next(runs[core], None)
                if awaited[core] is None:
                    del awaited[core]
        for core in cores:
            core.check_no_flag_is_left()

    def launch(self, blocks, arguments, poison=NAN):
        """`arguments` are those that are not compiled in, by name. The kernel writes to their tensors."""
        # Before a kernel's own arguments come the address of the flags, a lock and a workspace. The grid comes last.
        types = next(iter(self._entries.values())).argument_types[3:-3]
        lock = View.dense(Memory.poisoned("the lock", 0, poison), 0, "i8", [0])
        workspace_bytes = blocks * self._workspace_bytes
        workspace = View.dense(Memory.poisoned("the workspace", workspace_bytes, poison), 0, "i8", [workspace_bytes])
        storages = {}
        own = [
            _argument(name, value, kind, storages) for (name, value), kind in zip(arguments.items(), types, strict=True)
        ]
        with np.errstate(all="ignore"):
            for block in range(blocks):
                self._run_block(block, [0, lock, workspace, *own, blocks, 1, 1], poison)


def _argument(name, value, kind, storages):
    """A tensor's buffer runs from its first element to its last. Tensors that share a storage share a memory."""
    if not torch.is_tensor(value):
        return scalars.converter(kind)(value)
    storage = value.untyped_storage()
    if storage.data_ptr() not in storages:
        data = torch.empty(0, dtype=torch.uint8).set_(storage).numpy()
        storages[storage.data_ptr()] = Memory(f"the storage of `{name}`", data)
    last = sum((size - 1) * stride for size, stride in zip(value.shape, value.stride(), strict=True))
    start, count = value.storage_offset() * value.element_size(), last + 1 if value.numel() else 0
    end = start + count * value.element_size()
    return View(storages[storage.data_ptr()], start, end, MemrefType.parse(kind).element, (count,), (1,))
