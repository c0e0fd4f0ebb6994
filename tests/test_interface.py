import json
import os
import re
import subprocess
import sys
from unittest import mock

import pytest
import torch

import ascend_compile
from ascend_compile import ops
from ascend_compile.targets.cpu.lowerings import activation
from tests.support import compiled, counting


def quick_gelu(x):
    return x * torch.sigmoid(1.702 * x)


def python(code, **environment):
    return subprocess.run(
        [sys.executable, "-c", code], capture_output=True, text=True, env={**os.environ, **environment}
    )


USE_BY_NAME = """
import torch
x = torch.randn(8)
model = lambda x: x * torch.sigmoid(1.702 * x)
assert torch.allclose(torch.compile(model, backend="ascend")(x), model(x))
"""


@pytest.mark.slow
def test_the_backend_needs_no_import():
    finished = python(USE_BY_NAME)
    assert finished.returncode == 0, finished.stderr


@pytest.mark.slow
def test_a_missing_compiler_gets_a_clear_message(tmp_path):
    finished = python(USE_BY_NAME, XDG_CACHE_HOME=str(tmp_path), CXX="no-such-compiler")
    assert "there is no C++ compiler named 'no-such-compiler'" in finished.stderr


def test_the_public_surface():
    assert ascend_compile.__all__ == ["Report", "benchmark_passes", "explain", "stats"]
    assert list(ascend_compile.stats()) == ["compiles", "cache_hits", "captures", "replays", "host_updates"]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"graphmode": "eager"}, "Did you mean 'graph_mode'"),
        ({"graph_mode": "acl_graph"}, "Did you mean 'aclgraph'"),
        ({"chip": "910A"}, "Unknown chip '910A'. The choices are A2"),
        ({"target": "cuda"}, "Unknown target 'cuda'"),
        ({"disable_passes": ["rmsnorm"]}, "Did you mean 'rms_norm'"),
        ({"strict": "false"}, "strict must be True or False"),
        ({"cache_dir": 3}, "cache_dir must be a folder's path"),
        ({"graph_mode": "ge"}, "needs the NPU target"),
    ],
)
def test_a_bad_option_is_named(options, message):
    with pytest.raises(Exception, match=message):
        compiled(quick_gelu, **options)(torch.randn(3))


def test_eager_graph_mode_fuses_and_does_not_capture():
    function, x = compiled(quick_gelu, graph_mode="eager"), torch.randn(3)
    with counting() as counts:
        for _ in range(3):
            assert torch.equal(function(x), activation.quick_gelu(x))
    assert (counts["compiles"], counts["captures"], counts["replays"]) == (1, 0, 0)


def test_the_report_covers_every_graph_and_is_json():
    def model(x, weight):
        x = quick_gelu(x).view(-1, 4)
        torch._dynamo.graph_break()
        return torch.nn.functional.linear(quick_gelu(x), weight)

    report = ascend_compile.explain(model)(torch.randn(8), torch.randn(5, 4))
    data = json.loads(json.dumps(report.to_dict()))
    assert data["fused"] == {"quick_gelu": 2}
    assert data["launches"] == {"before": 7, "after": 3}
    assert data["host_updates"] == 0
    assert data["graph_inputs"] == ["x", "x", "weight"]
    assert [each["op"] for each in data["fallbacks"]] == ["a graph break"]
    assert "2 x quick_gelu" in str(report)


def test_explain_can_be_repeated():
    for _ in range(12):
        assert ascend_compile.explain(quick_gelu)(torch.randn(3)).to_dict()["fused"] == {"quick_gelu": 1}


def test_verify_passes_a_right_kernel_and_names_a_wrong_one(monkeypatch):
    x = torch.randn(4, 8)
    torch.testing.assert_close(compiled(quick_gelu, verify=True)(x), quick_gelu(x))
    torch.compiler.reset()
    monkeypatch.setitem(activation.ACTIVATION_CODES, "quick_gelu", list(ops.ACTIVATIONS).index("silu"))
    with pytest.raises(
        RuntimeError, match=r"lowered to quick_gelu \(.*test_interface.py:\d+\), differs from the reference"
    ):
        compiled(quick_gelu, verify=True)(x)


def test_the_page_draws_one_layer_for_each_pass_and_names_stay_text():
    layers = torch.nn.ModuleList(torch.nn.Sequential(torch.nn.RMSNorm(8), torch.nn.Linear(8, 8)) for _ in range(3))
    model = torch.nn.ModuleDict({"<script>x</script>": layers})

    def forward(x):
        for layer in model["<script>x</script>"]:
            x = layer(x)
        return x

    report = ascend_compile.explain(forward)(torch.randn(2, 8))
    page = report.to_html()
    assert "<script" not in page and "&lt;script&gt;" in page
    assert re.search(r"\.2, rms_norm: \d+ launches before, 2 after", page)
    # Each norm moves x twice and its weight; each matmul those, a bias and a matrix.
    assert report.to_dict()["bytes_moved"]["after"] == 3 * 4 * ((16 + 16 + 8) + (16 + 16 + 8 + 64))


@pytest.mark.slow
def test_another_torch_gets_one_clear_message():
    program = "import torch, ascend_compile; torch.__version__ = '2.15.0'; ascend_compile.explain(abs)"
    finished = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert "needs torch 2.13 or 2.14, and this is 2.15.0" in finished.stderr.splitlines()[-1]


def test_a_long_compile_shows_its_progress(monkeypatch):
    monkeypatch.setattr("ascend_compile.compiler.watchers._QUIET_SECONDS", 0)
    monkeypatch.setattr("ascend_compile.compiler.watchers.logger", logger := mock.Mock())
    ascend_compile.explain(torch.nn.RMSNorm(4))(torch.randn(2, 4))
    assert any("rms_norm is done" in call.args[1] for call in logger.warning.call_args_list)
