"""What each op means, whatever the target. Every op of every module here is an attribute of this package."""

from typing import TYPE_CHECKING

from ascend_compile.ops.activation import ACTIVATIONS, CLAMPED_SWIGLU, GATES, QUICK_GELU_SLOPE
from ascend_compile.ops.definition import OPS, Call, Op, all_ops
from ascend_compile.ops.experts import PLAIN_EXPERTS
from ascend_compile.ops.library import results_of
from ascend_compile.ops.mla import absorption_is_cheaper
from ascend_compile.ops.quantized import PER_TOKEN
from ascend_compile.ops.rotary import INTERLEAVED, INTERLEAVED_TO_NEOX, NEOX
from ascend_compile.registration import import_modules_of

__all__ = [
    "ACTIVATIONS",
    "CLAMPED_SWIGLU",
    "GATES",
    "INTERLEAVED",
    "INTERLEAVED_TO_NEOX",
    "NEOX",
    "OPS",
    "PER_TOKEN",
    "PLAIN_EXPERTS",
    "QUICK_GELU_SLOPE",
    "Call",
    "Op",
    "absorption_is_cheaper",
    "all_ops",
    "results_of",
]

import_modules_of(__name__)
globals().update({each.name: each for each in all_ops()})

if TYPE_CHECKING:

    def __getattr__(name: str) -> Op: ...
