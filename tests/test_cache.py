import functools
import os
import runpy
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import torch.nn.functional as F

from ascend_compile import ops
from ascend_compile.compiler import cache, steps
from ascend_compile.ops.paged import sample_step
from tests.against_eager import Watched
from tests.support import compiled, counting


def make(eps=1e-5, window=4):
    def step(x, history, position):
        history[position] = (
            x * torch.rsqrt(x.pow(2).mean(-1, keepdim=True) + eps) * torch.tensor([1.0, 2.0] * 4).to(x.dtype)
        )
        return history[:window].sum(0)

    return step


def hits(folder, step=None, dtype=torch.float32, blocks=8, dynamic=False, **options):
    """Compile afresh, check the values, and say whether the cache served."""
    torch.compiler.reset()
    step = step or make()
    function = compiled(step, cache_dir=folder, dynamic=dynamic, **options)
    ours, theirs = torch.zeros(blocks, 8, dtype=dtype), torch.zeros(blocks, 8, dtype=dtype)
    with counting() as counts:
        for position in torch.arange(6)[:, None]:
            x = 1e-2 * torch.randn(1, 8, dtype=dtype)
            torch.testing.assert_close(function(x, ours, position), step(x, theirs, position), atol=0.05, rtol=0.02)
    assert counts["compiles"] + counts["cache_hits"] == 1
    assert counts["replays"] > 0
    return counts["cache_hits"] == 1


@pytest.mark.parametrize("dynamic", [False, True])
def test_an_unchanged_graph_hits_and_no_pass_runs(tmp_path, monkeypatch, dynamic):
    assert not hits(tmp_path, dynamic=dynamic)
    # With a symbolic float, Dynamo abandons a first attempt while AOTAutograd traces it, before any fusion.
    monkeypatch.delattr(steps, "after_tracing")
    assert hits(tmp_path, dynamic=dynamic)
    assert (tmp_path / "graphs").stat().st_mode & 0o777 == 0o700


@pytest.mark.parametrize(
    "change",
    [
        {"step": make(eps=1e-3)},
        {"step": make(window=3)},
        {"dtype": torch.bfloat16},
        {"blocks": 9},
        {"disable_passes": ["rms_norm"]},
    ],
    ids=["eps", "window", "dtype", "blocks", "passes"],
)
def test_any_change_misses(tmp_path, change):
    hits(tmp_path)
    assert not hits(tmp_path, **change)


def test_a_change_of_our_source_misses(tmp_path, monkeypatch):
    hits(tmp_path)
    monkeypatch.setattr(cache, "own_sources", lambda: "another version")
    assert not hits(tmp_path)


def test_what_compiling_assumed_of_a_size_is_checked_after_a_hit(tmp_path):
    def step(x):
        half = x.shape[-1] // 2
        return x * x.cos() + torch.cat((-x[..., half:], x[..., :half]), -1) * x.sin()

    for expected_hits in (0, 1):
        torch.compiler.reset()
        function = compiled(step, cache_dir=tmp_path, dynamic=True)
        with counting() as counts:
            function(torch.randn(3, 8))
        assert counts["cache_hits"] == expected_hits
    odd = torch.randn(3, 9)
    torch.testing.assert_close(function(odd), step(odd))


def test_a_truncated_entry_is_a_clean_miss(tmp_path):
    hits(tmp_path)
    (entry,) = (tmp_path / "graphs").iterdir()
    entry.write_bytes(entry.read_bytes()[:200])
    assert not hits(tmp_path)
    assert hits(tmp_path)


def test_an_unusable_folder_warns_and_still_compiles(tmp_path, capsys):
    (tmp_path / "file").touch()
    assert not hits(tmp_path / "file")
    assert "Set the cache_dir option" in capsys.readouterr().err


def test_a_folder_that_others_can_write_is_not_read(tmp_path):
    hits(tmp_path)
    (tmp_path / "graphs").chmod(0o777)
    assert not hits(tmp_path)


def test_the_oldest_entries_go_beyond_the_bound(tmp_path, monkeypatch):
    hits(tmp_path)
    (old,) = (tmp_path / "graphs").iterdir()
    os.utime(old, (0, 0))
    monkeypatch.setattr(cache, "MOST_BYTES", 1.5 * old.stat().st_size)
    hits(tmp_path, blocks=9)
    assert not old.exists()
    assert hits(tmp_path, blocks=9)


@pytest.mark.slow
def test_two_processes_write_at_once_and_a_third_hits(tmp_path):
    code = f"from tests.test_cache import hits; print(hits({str(tmp_path)!r}))"

    def other_process(_):
        return subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout.strip()

    with ThreadPoolExecutor(2) as pool:
        list(pool.map(other_process, range(2)))
    assert len(list((tmp_path / "graphs").iterdir())) == 1
    assert other_process(None) == "True"


def test_another_window_draft_length_or_block_count_misses_and_equals_a_cold_run(tmp_path):
    def attend(window=4, drafts=1, blocks=0):
        torch.compiler.reset()
        query, _, _, keys, values, _, *pages = sample_step(torch.float32, [(1 + drafts, 9)], head_size=8, block_size=4)
        keys, values = (torch.cat((each, each[:blocks])) for each in (keys, values))

        def model(*args):
            return ops.paged_attention.functional(*args, None, 0.3, True, window, 0.0)

        with counting() as counts:
            torch.testing.assert_close(
                compiled(model, cache_dir=tmp_path)(query, keys, values, *pages), model(query, keys, values, *pages)
            )
        return counts["cache_hits"]

    assert [attend(**change) for change in ({}, {"window": 5}, {"drafts": 2}, {"blocks": 1}, {})] == [0, 0, 0, 0, 1]


def runs(folder, function, *calls, dynamic=None):
    """Start afresh, check each call's values, and count the hits."""
    torch.compiler.reset()
    fast = compiled(function, cache_dir=folder, dynamic=dynamic)
    with counting() as counts:
        for args in calls:
            torch.testing.assert_close(fast(*args), function(*args), rtol=1e-12, atol=0)
    return counts["cache_hits"]


def test_a_float_that_compiling_made_a_constant_is_checked_and_guarded(tmp_path):
    def capped(x, limit):
        return x.clamp(max=limit) * limit

    x = 3 * torch.randn(8, dtype=torch.float64)
    assert runs(tmp_path, capped, (x, 0.25), (x, 0.5), (x, 1.5)) == 0
    assert runs(tmp_path, capped, (x, 0.25), (x, 1.5), (x, 0.5), (x, 1.5 + 1e-9)) == 3


def test_a_float_that_stays_a_variable_shares_one_entry(tmp_path):
    def scaled(x, factor):
        return x * factor

    x = torch.randn(8, dtype=torch.float64)
    runs(tmp_path, scaled, (x, 0.5), dynamic=True)
    assert runs(tmp_path, scaled, (x, 1.5), (x, 2.5), dynamic=True) == 1


def test_a_module_s_float_is_in_the_key_when_sizes_vary(tmp_path):
    class Shift(torch.nn.Module):
        def forward(self, x):
            return x + self.amount

    model, x, found = Shift(), torch.randn(8), []
    for model.amount in (0.5, 1.5, 0.5):
        found.append(runs(tmp_path, model, [x], dynamic=True))
    assert found == [0, 0, 1]


def test_an_unbacked_size_hits(tmp_path):
    def make_args(rows):
        torch._dynamo.decorators.mark_unbacked(x := torch.randn(rows, 4), 0)
        return [x]

    assert [runs(tmp_path, lambda x: x.relu(), make_args(rows), make_args(1)) for rows in (5, 3)] == [0, 1]


def test_a_program_that_moves_hits_and_its_refusals_name_the_new_place(tmp_path):
    for folder, expected_hits in (("here", 0), ("there", 1)):
        (script := tmp_path / folder / "model.py").parent.mkdir()
        script.write_text("def model(x):\n    return x * (1.7 * x).sigmoid()\n")
        function = Watched(runpy.run_path(str(script))["model"], cache_dir=tmp_path)
        with counting() as counts:
            function.check(lambda: [torch.randn(4)])
        assert counts["cache_hits"] == expected_hits
        assert [each["source"] for each in function.report["refused"]] == [f"{script}:2"]


def test_code_behind_one_of_torch_s_names_is_not_cached(tmp_path):
    for factor in (2, 3):
        scaled = torch.compiler.allow_in_graph(functools.wraps(F.silu)(lambda x, factor=factor: x * factor))
        assert runs(tmp_path, lambda x, scaled=scaled: scaled(x), [torch.randn(4)]) == 0


def test_a_custom_op_s_new_definition_misses(tmp_path):
    for columns in (1, 2):
        with torch.library._scoped_library("redefined", "DEF") as library:
            library.define("widen(Tensor x) -> Tensor")
            library.impl("widen", lambda x, columns=columns: x.repeat(columns), "CompositeExplicitAutograd")
            assert runs(tmp_path, lambda x: torch.ops.redefined.widen(x).view(2, -1), [torch.randn(4)]) == 0
