"""A kernel that Triton refuses shows only when its graph runs."""

from unittest import mock

import pytest
import torch

from ascend_compile import ops
from ascend_compile.compiler.pipeline import compile_graph
from ascend_compile.compiler.request import Request
from ascend_compile.diagnostics.report import Report
from ascend_compile.errors import FallbackError
from ascend_compile.targets.lowering import lowerings_of
from ascend_compile.targets.npu.lowerings import elementwise
from tests.npu.engines import TOLERANCE, engine, generate, in_a_process, model_of, worst_error
from tests.npu.support import Compiled, on_card, target
from tests.support import compiled


def chain(x):
    return (x * 3).tanh() + x


@pytest.fixture(autouse=True)
def _triton_refuses_every_chain(monkeypatch):
    from triton.errors import TritonError

    from ascend_compile.targets.npu.kernels import elementwise as kernels

    monkeypatch.setattr(kernels, "run_program", mock.Mock(side_effect=TritonError("ub overflow")))
    monkeypatch.setattr(elementwise, "_not_compiled", set())


@pytest.mark.parametrize("verify", [False, True])
def test_it_is_in_the_report_of_every_graph_that_has_it(verify):
    x = torch.randn(3, 8)
    for capture in (True, False):
        function = Compiled(chain, capture=capture, verify=verify)
        for _ in range(3):
            torch.testing.assert_close(function(x.npu()).cpu(), chain(x))
        (fallback,) = function.report["fallbacks"]
        assert fallback["op"] == "a fused chain" and "ub overflow" in fallback["reason"]


def test_it_reaches_a_report_that_was_put_together_before_the_first_call():
    """vLLM's engines keep such a report."""
    whole = Report()

    def backend(module, inputs):
        compilation = compile_graph(Request(target(), caller_captures=True), module, inputs)
        whole.absorb(compilation.report)
        return compilation.run

    torch.compile(chain, backend=backend)(torch.randn(3, 8).npu())
    assert [each["op"] for each in whole.to_dict()["fallbacks"]] == ["a fused chain"]


def test_strict_forbids_it_at_every_call():
    function = compiled(chain, strict=True)
    for _ in range(3):
        with pytest.raises(FallbackError, match="ub overflow"):
            function(torch.randn(3, 8).npu())


def test_a_trial_of_the_kernel_fails():
    (lowering,) = lowerings_of(ops.elementwise, "npu")
    with pytest.raises(Exception, match="ub overflow"):
        lowering.run(*on_card(next(iter(ops.elementwise.samples(torch.float32)))))


@pytest.mark.sweep
@in_a_process
def test_it_is_in_an_engine_s_report(tmp_path):
    from triton.errors import TritonError

    from ascend_compile.runtime.fallbacks import listener_of_running_graph
    from ascend_compile.targets.npu.kernels import elementwise as kernels

    def passes_only_its_trial(*args, **kwargs):
        if listener_of_running_graph.get():
            raise TritonError("ub overflow")
        run_program(*args, **kwargs)

    run_program, kernels.run_program = kernels.run_program, passes_only_its_trial
    # No rule names this activation, so it is a chain.
    with engine(model := model_of("llama", hidden_act="relu2"), tmp_path, max_num_seqs=1) as llm:
        assert worst_error(generate(llm, [[(9, 3)]]), model) < TOLERANCE
        (report,) = llm.collective_rpc("ascend_report")
    assert [each["op"] for each in report["fallbacks"]] == ["a fused chain"], report
