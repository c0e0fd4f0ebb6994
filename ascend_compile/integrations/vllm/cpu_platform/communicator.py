"""Collectives between CPU ranks, over gloo."""

import torch
from torch import Tensor
from vllm.distributed.device_communicators.cpu_communicator import CpuCommunicator


class Communicator(CpuCommunicator):
    def all_reduce(self, input_: Tensor) -> Tensor:
        # vLLM's op promises a new tensor, and passes rely on that; its CPU communicator sums in place.
        return super().all_reduce(input_.clone(memory_format=torch.contiguous_format))

    def all_gatherv(
        self, input_: Tensor | list[Tensor], dim: int = 0, sizes: list[int] | None = None
    ) -> Tensor | list[Tensor]:
        if isinstance(input_, list):
            return [self.all_gatherv(each, dim, sizes) for each in input_]  # type: ignore[misc]
        sizes = sizes or [input_.shape[dim]] * self.world_size
        # gloo gathers equal parts only.
        padded = input_.new_zeros((max(sizes), *input_.movedim(dim, 0).shape[1:]))
        padded[: input_.shape[dim]] = input_.movedim(dim, 0)
        parts = self.all_gather(padded[None], 0)
        return torch.cat([part[:size] for part, size in zip(parts, sizes, strict=True)]).movedim(0, dim)

    def reduce_scatter(self, input_: Tensor, dim: int = -1) -> Tensor:
        # gloo's own copies its result out of a temporary at each wait, which a capture would take for a step.
        return self.reduce_scatterv(input_, dim)

    def reduce_scatterv(self, input_: Tensor, dim: int = -1, sizes: list[int] | None = None) -> Tensor:
        return (
            self.all_reduce(input_)
            .split(sizes or input_.shape[dim] // self.world_size, dim)[self.rank_in_group]
            .clone()
        )
