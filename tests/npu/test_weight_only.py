import pytest
import torch
import torch.nn.functional as F

from ascend_compile import emulator
from tests.passes.test_weight_only import grouped, operands
from tests.support import assert_as_accurate_as_eager, compiled


class Projection(torch.nn.Module):
    def __init__(self, unpack, words, scales):
        super().__init__()
        self.unpack, self.scales = unpack, torch.nn.Parameter(scales)
        self.words = torch.nn.Parameter(words, requires_grad=False)

    def forward(self, x):
        return F.linear(x, grouped(self.unpack(self.words).to(x.dtype), self.scales))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("name", ["int8", "uint8 around 128", "low first", "high first", "halves", "int32"])
def test_a_frozen_weight_in_any_packing_is_one_launch(name, dtype):
    unpack, x, *weights = operands(name, dtype)
    step = compiled(Projection(unpack, *weights).npu(), strict=True, freeze_weights=True)
    with emulator.recording() as events:
        found = [step(x.npu()).cpu() for _ in range(4)][-1]
    assert_as_accurate_as_eager(found, Projection(unpack, *weights), x)
    last_replay = max(index for index, event in enumerate(events) if event.kind == "replay")
    (launch,) = [event for event in events[last_replay:] if event.kind == "replayed_launch"]
    assert "weight_quant_batchmatmul" in str(launch)
