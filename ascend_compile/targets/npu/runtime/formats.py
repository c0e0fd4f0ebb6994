"""The card's NZ format, in which some operators need their weights."""

from torch import Tensor

from ascend_compile._torch.tensors import FakeTensor
from ascend_compile.errors import AscendCompileError
from ascend_compile.targets.npu import vendor
from ascend_compile.targets.npu.runtime.derived import from_weights

_FRACTAL_NZ = 29
_SETTING = "ALLOW_INTERNAL_FORMAT"


def to_nz(weight: Tensor) -> Tensor:
    """Do this last: a clone of the result is in the ordinary format on A2 and A3, and an error on A5."""
    # The format changes neither shape nor values, and only a card has it.
    if weight.device.type != "npu" or isinstance(weight, FakeTensor):
        return weight
    torch_npu = vendor.load_torch_npu()
    # On A2 and A3 torch_npu forbids the format unless it is told otherwise, and has no public way to ask.
    was_allowed = torch_npu._C._npu_getOption(_SETTING) == b"enable"
    torch_npu.npu.config.allow_internal_format = True
    try:
        cast: Tensor = torch_npu.npu_format_cast(weight, _FRACTAL_NZ)
    finally:
        torch_npu.npu.config.allow_internal_format = was_allowed
    if torch_npu.get_npu_format(cast) != _FRACTAL_NZ:
        raise AscendCompileError("torch_npu did not cast a weight to the NZ format. Turn freeze_weights off.")
    return cast


@from_weights
def transposed_to_nz(weight: Tensor) -> Tensor:
    return to_nz(weight.mT.contiguous())
