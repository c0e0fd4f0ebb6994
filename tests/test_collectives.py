"""Collectives inside a replay, between two processes on loopback."""

import time
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist
from torch.distributed import _functional_collectives as collectives

from ascend_compile import ops
from tests.support import compiled, counting, planned_for_npu, run


def model(x, weight):
    total = x * 2
    dist.all_reduce(total)
    summed = collectives.all_reduce(torch.nn.functional.linear(x, weight), "sum", dist.group.WORLD)
    return total + 1, collectives.all_gather_tensor(x + 1, 0, dist.group.WORLD) * 3, summed + 1


def sequence_parallel(x, weight):
    padded = torch.nn.functional.pad(torch.nn.functional.linear(x, weight), (0, 0, 0, len(x) % 2))
    return collectives.reduce_scatter_tensor(padded, "sum", 0, dist.group.WORLD) + 1


def check_reduce_scatter(rank):
    for tokens in (4, 5):
        args = torch.randn(tokens, 256).half() + rank, torch.randn(8, 256).half() / 16
        result = planned_for_npu(sequence_parallel, *args)
        assert result.fused == {"matmul_reduce_scatter": 1} and result.ops["mm_reduce_scatter"] == 1
        torch.testing.assert_close(result.output, sequence_parallel(*args), rtol=0.01, atol=0.01)


def check_that_the_npu_fuses_an_all_reduce_only_where_asked():
    def row_parallel(x, weight):
        return collectives.all_reduce(torch.nn.functional.linear(x, weight), "sum", dist.group.WORLD) + 1

    for chip, tokens, asked, fused in [
        ("A2", 300, True, 1),
        ("A2", 300, False, 0),
        ("A2", 1, True, 0),
        ("A3", 300, True, 0),
    ]:
        args = torch.randn(tokens, 64).half(), torch.randn(8, 64).half() / 8
        result = planned_for_npu(row_parallel, *args, chip=chip, fused_all_reduce=asked)
        assert result.ops.get("mm_all_reduce", 0) == fused == 1 - len(result.refusals("matmul_all_reduce"))
        torch.testing.assert_close(result.output, row_parallel(*args), rtol=0.01, atol=0.01)


def rank_main(rank, folder):
    dist.init_process_group("gloo", f"file://{folder}/store", rank=rank, world_size=2, timeout=timedelta(seconds=60))
    weight = torch.randn(8, 64)
    assert run(model, torch.randn(2, 64), weight).fused == {"matmul_all_reduce": 1}
    sample = torch.randn(2, 64), weight, None, dist.group.WORLD.group_name, 2
    assert set(torch.library.opcheck(ops.linear_all_reduce.functional, sample).values()) == {"SUCCESS"}
    check_reduce_scatter(rank)
    check_that_the_npu_fuses_an_all_reduce_only_where_asked()
    # The second time, only rank 0 has a warm cache.
    for cache in (str(rank), "0" if rank == 0 else "cold"):
        torch.compiler.reset()
        function = compiled(model, cache_dir=folder / cache)
        with counting() as counts:
            for step in range(4):
                x = torch.full((2, 64), 10.0 * step + rank)
                time.sleep(0.05 * rank)  # one rank is late, so a result that is not waited for is wrong
                torch.testing.assert_close(function(x, weight), model(x, weight), rtol=1e-4, atol=1e-3)
        assert counts["replays"] == 3
    assert counts["cache_hits"] == (rank == 0)
    dist.destroy_process_group()


@pytest.mark.slow
def test_a_replay_waits_for_its_collectives_whichever_rank_has_a_warm_cache(tmp_path):
    torch.multiprocessing.spawn(rank_main, (tmp_path,), nprocs=2)
