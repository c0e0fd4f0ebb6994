"""Collectives inside a replay, between two processes on loopback."""

import time

import pytest
import torch
import torch.distributed as dist
from torch.distributed import _functional_collectives as collectives

from tests.support import compiled, counting


def model(x):
    total = x * 2
    dist.all_reduce(total)
    return total + 1, collectives.all_gather_tensor(x + 1, 0, dist.group.WORLD) * 3


def rank_main(rank, store):
    dist.init_process_group("gloo", f"file://{store}", rank=rank, world_size=2)
    function = compiled(model)
    with counting() as counts:
        for step in range(4):
            x = torch.full((64,), 10.0 * step + rank)
            time.sleep(0.05 * rank)  # one rank is late, so a result that is not waited for is wrong
            torch.testing.assert_close(function(x), model(x))
    assert counts["replays"] == 3
    dist.destroy_process_group()


@pytest.mark.slow
def test_a_replay_waits_for_its_collectives(tmp_path, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    torch.multiprocessing.spawn(rank_main, (tmp_path / "store",), nprocs=2)
