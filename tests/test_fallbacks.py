"""Every fallback reaches the report, and `strict` forbids it."""

from pathlib import Path

import pytest
import torch

import ascend_compile
from ascend_compile._torch import dynamo
from ascend_compile.errors import FallbackError
from tests.support import compiled


def breaks_after_work(x):
    x = x.sin()
    torch._dynamo.graph_break()
    return x.cos()


def breaks_before_any_work(x):
    torch._dynamo.graph_break()
    return x.cos()


def breaks_in_a_loop(x):
    for _ in range(2):
        x = x.sin()
        torch._dynamo.graph_break()
    return x


@pytest.mark.parametrize("model", [breaks_after_work, breaks_before_any_work, breaks_in_a_loop])
def test_explain_gives_a_graph_break_with_its_line(model):
    (fallback,) = ascend_compile.explain(model, {"target": "npu"})(torch.ones(3)).to_dict()["fallbacks"]
    assert fallback["op"] == "a graph break" and f"{Path(__file__).name}:" in fallback["reason"]


def test_strict_forbids_a_graph_break():
    with pytest.raises(Exception, match="a graph break") as raised:
        compiled(breaks_after_work, fullgraph=False, strict=True)(torch.ones(3))
    assert isinstance(raised.value.inner_exception, FallbackError)


def test_strict_holds_for_a_plan():
    with pytest.raises(FallbackError, match="uncaptured"):
        ascend_compile.explain(lambda x: x.conj(), {"target": "npu", "strict": True})(torch.ones(3).cfloat())


def test_each_frame_that_dynamo_fails_on_is_given_once():
    def backend(module, inputs):
        raise ValueError("no compiler today")

    function = torch.compile(lambda x: x.sin(), backend=backend)
    for expected in (1, 0):
        with dynamo.tracing_whatever_it_can() as reasons:
            torch.testing.assert_close(function(torch.ones(3)), torch.ones(3).sin())
        assert len(reasons) == expected
        assert all("no compiler today" in each and Path(__file__).name in each for each in reasons)
