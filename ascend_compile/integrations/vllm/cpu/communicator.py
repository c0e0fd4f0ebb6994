"""Collectives between CPU ranks, over gloo."""

from torch import Tensor
from vllm.distributed.device_communicators.cpu_communicator import CpuCommunicator


class Communicator(CpuCommunicator):
    def all_reduce(self, input_: Tensor) -> Tensor:
        # vLLM's op promises a new tensor, and passes rely on that; its CPU communicator sums in place.
        return super().all_reduce(input_.clone())
