"""torch's cache artifacts and `aot_compile` carry our graphs to another process."""

import os
import pickle
import subprocess
import sys

import pytest
import torch

from ascend_compile._torch import precompile
from ascend_compile.compiler import ahead_of_time
from ascend_compile.errors import AscendCompileError
from tests.support import counting

PROGRAM = """
import sys, torch
from pathlib import Path

def step(x, weight, total):
    total += 1
    return torch.nn.functional.rms_norm(x, [8], weight) @ weight

torch.set_grad_enabled(False)
artifacts, function, args = Path("artifacts"), "function", (torch.randn(4, 8), torch.randn(8), torch.zeros(()))
if sys.argv[1] == "save":
    torch.compile(step, backend="ascend", options={"cache_dir": "first"})(*args)
    artifacts.write_bytes(torch.compiler.save_cache_artifacts()[0])
    ahead = torch.compile(step, backend="ascend", fullgraph=True, options={"cache_dir": None}).aot_compile((args, {}))
    ahead.save_compiled_function(function)
else:
    assert "ascend_compile" not in sys.modules and torch.compiler.load_cache_artifacts(artifacts.read_bytes())
    with open(function, "rb") as file:
        loaded = torch.compiler.load_compiled_function(file)
    for run in [torch.compile(step, backend="ascend", options={"cache_dir": "second"}), loaded] * 2:
        torch.testing.assert_close(run(*args), step(*args))
    import ascend_compile
    print(int(args[2]), *map(ascend_compile.stats().get, ("compiles", "cache_hits", "replays")))
"""


@pytest.mark.slow
def test_another_machine_compiles_nothing(tmp_path):
    (tmp_path / "program.py").write_text(PROGRAM)
    for task in ("save", "load"):
        environment = {**os.environ, "TORCHINDUCTOR_CACHE_DIR": str(tmp_path / task)}
        finished = subprocess.run(
            [sys.executable, "program.py", task], cwd=tmp_path, env=environment, capture_output=True, text=True
        )
        assert finished.returncode == 0, finished.stderr
    assert finished.stdout.split() == ["8", "0", "2", "2"]


def quick_gelu(x):
    return x * torch.sigmoid(1.702 * x)


def with_a_view(x):
    return quick_gelu(x), x[1:]


def saved(function, folder, x, **settings):
    compiled = torch.compile(function, backend="ascend", fullgraph=True, options={"cache_dir": None}, **settings)
    ahead = compiled.aot_compile(((x,), {}))
    torch.testing.assert_close(ahead(x), function(x))
    ahead.save_compiled_function(str(folder / "function"))
    return folder / "function"


def load(path):
    with path.open("rb") as file:
        return torch.compiler.load_compiled_function(file)


@pytest.mark.parametrize(("function", "compiles"), [(quick_gelu, 0), (with_a_view, 1)])
def test_a_saved_function_serves_other_sizes(tmp_path, function, compiles):
    loaded = load(saved(function, tmp_path, torch.randn(4, 8), dynamic=True))
    with counting() as counts:
        torch.testing.assert_close(loaded(x := torch.randn(6, 8)), function(x))
    assert counts["compiles"] == compiles


def test_a_function_that_another_release_has_saved_is_compiled_again(tmp_path, monkeypatch):
    path = saved(quick_gelu, tmp_path, x := torch.randn(4, 8))
    monkeypatch.setattr(ahead_of_time, "own_sources", lambda: "a later release")
    with counting() as counts:
        loaded = load(path)
        for _ in range(2):
            torch.testing.assert_close(loaded(x), quick_gelu(x))
    assert (counts["compiles"], counts["replays"]) == (1, 1)


def test_a_newer_format_is_refused_by_name(tmp_path, monkeypatch):
    with monkeypatch.context() as later:
        later.setattr(ahead_of_time, "FORMAT", 99)
        path = saved(quick_gelu, tmp_path, torch.randn(4, 8))
    with pytest.raises(AscendCompileError, match="saved by a newer ascend_compile, in format 99"):
        load(path)


def test_a_function_of_format_1_still_loads(tmp_path, monkeypatch):
    def in_format_1(graph):
        dynamo_graph = precompile.dynamo_graph_to_bytes(graph._dynamo_graph.module)
        state = {"options": {"cache_dir": None}, "key": "an earlier release", "compiled": b"that release's graph"}
        return pickle.dumps({"format": 1, **state, "dynamo_graph": dynamo_graph})

    monkeypatch.setattr(ahead_of_time.SavedGraph, "serialize_compile_artifacts", in_format_1)
    loaded = load(saved(quick_gelu, tmp_path, x := torch.randn(4, 8)))
    torch.testing.assert_close(loaded(x), quick_gelu(x))


def test_a_changed_bit_anywhere_in_our_part_is_an_error():
    compiled = torch.compile(quick_gelu, backend="ascend", fullgraph=True, options={"cache_dir": None})
    graph = compiled.aot_compile(((torch.randn(4, 8),), {}))._artifacts.compiled_fn
    data = graph.serialize_compile_artifacts(graph)
    places = [data.index(word) for word in (b"format", b"checksum", b"state")] + list(range(100, len(data) - 8, 97))
    for damaged in (data[:-50], *(data[:at] + bytes([data[at] ^ 4]) + data[at + 1 :] for at in places)):
        with pytest.raises(AscendCompileError, match="is damaged"):
            graph.deserialize_compile_artifacts(damaged)
