"""By default no copy of a weight is kept, and none is needed. Under `freeze_weights` a copy follows what it may."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from ascend_compile import emulator, ops
from ascend_compile.diagnostics.verify_ops import relative_error
from ascend_compile.targets.npu.runtime import derived
from tests.npu.engines import TOLERANCE, engine, generate, in_a_process, launches_of_a_layer, model_of, worst_error
from tests.npu.support import on_card, target
from tests.support import compiled

x, residual, weight = torch.randn(3, 64).bfloat16(), torch.randn(3, 64).bfloat16(), torch.randn(64).bfloat16()
one_scale = torch.tensor([0.05]).bfloat16(), -128, 0.0
CALLS = {
    "1 + w": (ops.rms_norm, x, weight, 1e-6, 1.0),
    "1 + w after a sum": (ops.add_rms_norm, x, residual, weight, 1e-6, 1.0),
    "a float32 weight after a sum": (ops.add_rms_norm, x, residual, weight.float(), 1e-6, 0.0),
    "1 + w before a scale for each token": (ops.norm_quant, x, residual, weight, 1e-6, 1.0, *ops.PER_TOKEN),
    "one scale": (ops.quantize, x, *one_scale),
    "one scale after a norm": (ops.norm_quant, x, residual, weight, 1e-6, 0.0, *one_scale),
    "float16 scales": (ops.quantize, x.half(), torch.full((64,), 0.05).half(), -128, 0.0),
}


@pytest.mark.parametrize("name", CALLS)
def test_weights_and_scales_are_read_as_they_are_in_one_launch(name):
    op, *args = CALLS[name]
    call, given = ops.Call(op, args), on_card(args)
    run = target().choose(call).run
    with emulator.recording() as events:
        run(*op.bind(*given))
    assert len([each for each in events if each.kind == "launch"]) == 1
    assert relative_error(op, run, given)[1] <= call.tolerance


@in_a_process
def test_vllm_serves_weights_that_are_written_through_data(tmp_path):
    def roll_norms(model):
        for name, each in model.named_parameters():
            if "norm" in name:
                each.data.copy_(each.data.roll(1))

    model = model_of("gemma3_text", layer_types=["full_attention"] * 2)
    with engine(model, tmp_path, max_num_seqs=1) as llm:
        assert len(launches_of_a_layer(llm)) <= 10 and not derived._DERIVED
        llm.apply_model(roll_norms), roll_norms(model)
        assert worst_error(generate(llm, [[(9, 5)]]), model) < TOLERANCE


class Gated(nn.Module):
    """Its two projections are joined."""

    def __init__(self):
        super().__init__()
        self.gate, self.up = (nn.Linear(64, 32, device="npu", dtype=torch.bfloat16) for _ in range(2))

    def forward(self, x):
        return F.silu(self.gate(x)) * self.up(x)


def assert_follows(frozen, model):
    for _ in range(3):
        torch.testing.assert_close(frozen(x.npu()).cpu(), model(x.npu()).cpu(), rtol=0.02, atol=0.02)
    assert derived._DERIVED


def test_frozen_weights_follow_a_load_in_inference_mode():
    with torch.inference_mode():
        frozen = compiled(model := Gated(), freeze_weights=True)
        assert_follows(frozen, model)
        model.load_state_dict(Gated().state_dict())
        assert_follows(frozen, model)


def test_frozen_weights_are_told_from_those_that_had_their_memory():
    first, second = Gated(), Gated()
    values = [each.cpu() for each in second.parameters()]
    assert_follows(compiled(first, freeze_weights=True), first)
    # As an offloader does, each parameter gives its memory up, and the other model's takes it.
    for old, new, value in zip(first.parameters(), second.parameters(), values, strict=True):
        address = old.data_ptr()
        old.untyped_storage().resize_(0)
        candidates = [torch.empty_like(new) for _ in range(64)]
        new.data = next(each for each in candidates if each.data_ptr() == address).copy_(value)
    assert_follows(compiled(second, freeze_weights=True), second)
