"""Functional collectives and process groups."""

import contextlib
from collections.abc import Iterator
from typing import Any

import torch

collectives = torch.ops._c10d_functional


def all_reduce(x: torch.Tensor, group: str) -> torch.Tensor:
    total: torch.Tensor = collectives.wait_tensor(collectives.all_reduce(x, "sum", group))
    return total


def process_group(name: Any) -> torch.distributed.ProcessGroup:
    return torch.distributed.distributed_c10d._resolve_process_group(name)


def hccl_name(group: str) -> str:
    """What the vendor's fused collectives call a process group. Asking needs a card."""
    backend: Any = process_group(group)._get_backend(torch.device("npu"))
    return str(backend.get_hccl_comm_name(torch.distributed.get_rank()))


@contextlib.contextmanager
def fake_process_group(count: int) -> Iterator[str]:
    """A process group that moves no data, for planning one rank. Gives its name."""
    from torch.testing._internal.distributed.fake_pg import FakeStore

    torch.distributed.init_process_group("fake", store=FakeStore(), rank=0, world_size=count)
    try:
        yield torch.distributed.group.WORLD.group_name  # type: ignore[union-attr]
    finally:
        torch.distributed.destroy_process_group()
