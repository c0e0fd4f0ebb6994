import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from ascend_compile import cache, ops, passes
from ascend_compile.ops.paged import sample_step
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
    monkeypatch.delattr(passes, "fuse")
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
    monkeypatch.setattr(cache, "_own_sources", lambda: "another version")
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
