"""Functional collectives and process groups."""

import contextlib
import importlib
from collections.abc import Iterator
from typing import Any

import torch

collectives = torch.ops._c10d_functional


def all_reduce(x: torch.Tensor, group: str) -> torch.Tensor:
    total: torch.Tensor = collectives.wait_tensor(collectives.all_reduce(x, "sum", group))
    return total


def reduce_scatter(x: torch.Tensor, group: str, ranks: int) -> torch.Tensor:
    part: torch.Tensor = collectives.wait_tensor(collectives.reduce_scatter_tensor(x, "sum", ranks, group))
    return part


def process_group(name: Any) -> torch.distributed.ProcessGroup:
    return torch.distributed.distributed_c10d._resolve_process_group(name)


def hccl_name(group: str) -> str:
    """What the vendor's fused collectives call a process group. Asking needs a card."""
    backend: Any = process_group(group)._get_backend(torch.device("npu"))
    return str(backend.get_hccl_comm_name(torch.distributed.get_rank()))


def register_fake_backend() -> None:
    """Make "fake" the name of a backend that moves no data and waits for no peer."""
    importlib.import_module("torch.testing._internal.distributed.fake_pg")


@contextlib.contextmanager
def fake_process_group(count: int) -> Iterator[str]:
    """A process group that moves no data, for planning one rank. Gives its name."""
    register_fake_backend()
    torch.distributed.init_process_group("fake", store=torch.distributed.HashStore(), rank=0, world_size=count)
    try:
        yield torch.distributed.group.WORLD.group_name  # type: ignore[union-attr]
    finally:
        torch.distributed.destroy_process_group()
