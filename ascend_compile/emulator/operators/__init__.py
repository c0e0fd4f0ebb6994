"""Stand-ins for the vendor's operators: CPU functions written from its documented formulas and limits.

None calls a reference of ours, so a swapped argument or a wrong layout in a lowering gives other numbers.
"""

from ascend_compile.emulator.operators import (  # noqa: F401 - they register the stand-ins
    activation,
    attention,
    expert_parallel,
    experts,
    formats,
    kv_cache,
    lora,
    matmul,
    mla,
    norm,
    quantization,
    rotary,
    sampling,
    sparse,
)
from ascend_compile.emulator.operators.registry import (
    CARD_CHECKS,
    HOST_FUNCTIONS,
    HOST_STEPS,
    RETURNED_OPERANDS,
    STAND_INS,
)

__all__ = ["CARD_CHECKS", "HOST_FUNCTIONS", "HOST_STEPS", "RETURNED_OPERANDS", "STAND_INS"]
