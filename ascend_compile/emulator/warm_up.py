"""Leave out the arithmetic of vLLM's dummy steps at start-up, whose results nothing reads.

With vLLM's default sizes they hold tens of thousands of tokens, which would take the emulator many minutes. Their
kernels are still launched and allocate their results. Copies and elementwise ATen operators still run, since
weights and masks may be derived with them at a first call. A captured kernel is left out only of a dummy
step's replay.
"""

import contextlib
from collections.abc import Callable, Iterator

from ascend_compile.emulator import graphs

_ATEN_MATMULS = {"aten::mm", "aten::addmm", "aten::bmm", "aten::matmul", "aten::linear"}
_conditions: list[Callable[[], bool]] = []


@contextlib.contextmanager
def dummy_steps(is_in_a_step: Callable[[], bool]) -> Iterator[None]:
    _conditions.append(is_in_a_step)
    try:
        yield
    finally:
        _conditions.pop()


def is_under_way() -> bool:
    return bool(_conditions)


def skips(name: str) -> bool:
    if not _conditions or (name.startswith("aten::") and name not in _ATEN_MATMULS) or "dtype_cast" in name:
        return False
    return _conditions[-1]() and not graphs.is_recording()
