"""The example extension on the card, installed by its entry point."""

import pytest
import torch

import ascend_compile
from ascend_compile import emulator
from ascend_compile.extend import lowering
from tests.extensions import example_installed, forgetting_extensions
from tests.npu.engines import assert_decodes_with_no_host_update, engine, in_a_process, model_of
from tests.support import compiled


def replayed_kernels(function, model):
    """Of a third call. Each call has new values."""
    for _ in range(3):
        x = torch.randn(3, 1500, dtype=torch.float16)
        with emulator.recording() as events:
            output = function(x.npu())
        torch.testing.assert_close(output.cpu(), model(x), rtol=4e-3, atol=4e-3)
    return [event.name for event in events if event.kind == "replayed_launch"]


def test_its_kernel_is_replayed_and_it_can_be_disabled(tmp_path):
    def model(x):
        return torch.relu(x).square() + 1

    with example_installed(tmp_path):
        assert replayed_kernels(compiled(model, strict=True), model) == [
            "triton::squared_relu_kernel",
            "aten::add.Tensor",
        ]
        assert "aten::relu" in replayed_kernels(compiled(model, disable_passes=["squared_relu", "elementwise"]), model)


@pytest.mark.parametrize("reads_on_the_host", [False, True])
def test_a_lowering_outranks_ours_and_is_captured_only_if_that_is_safe(reads_on_the_host):
    def model(x):
        return x * torch.sigmoid(1.702 * x)

    with forgetting_extensions():

        @lowering("quick_gelu")
        def private(x):
            slope = x.new_full((), 1.702).tolist() if reads_on_the_host else 1.702
            return x / (1 + torch.exp(-slope * x))

        kernels = replayed_kernels(compiled(model), model)
        report = ascend_compile.explain(model)(torch.randn(4).npu()).to_dict()
    assert report["routes"] == {"private": 1} and ("aten::exp" in kernels) != reads_on_the_host
    assert [each["op"] for each in report["fallbacks"]] == ["private"] * reads_on_the_host


@pytest.mark.sweep
@in_a_process
def test_it_fires_in_vllm_ascend_s_worker(tmp_path):
    with example_installed(tmp_path / "site"), engine(model := model_of("arcee"), tmp_path, max_num_seqs=2) as llm:
        report, seen = assert_decodes_with_no_host_update(llm, model, rounds=[[(9, 6), (30, 6)]])
    assert report["fused"]["squared_relu"] == 2 and seen["triton::squared_relu_kernel"] == 2 * seen["replay"]
