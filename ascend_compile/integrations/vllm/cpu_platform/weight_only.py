"""GPTQ, AWQ and compressed-tensors checkpoints with 4- or 8-bit weights, through vLLM's registry of such kernels."""

from typing import Any

import torch
from torch import Tensor
from vllm.model_executor.kernels.linear import register_linear_kernel
from vllm.model_executor.kernels.linear.mixed_precision.MPLinearKernel import MPLinearKernel
from vllm.platforms.interface import PlatformEnum

from ascend_compile import ops
from ascend_compile.integrations.vllm.cpu_platform.layer_kernels import call
from ascend_compile.ops.weight_only import LOW_FIRST, UNPACKED, unpack


def _by_output(parameter: Any) -> Tensor:
    return (parameter.data.T if parameter.output_dim else parameter.data).contiguous()


class WeightOnlyLinear(MPLinearKernel):
    @classmethod
    def get_min_capability(cls) -> int:
        return 0

    @classmethod
    def can_implement(cls, config: Any) -> tuple[bool, str]:
        if not config.weight_type.is_integer() or config.weight_type.size_bits not in (4, 8):
            return False, "ascend_compile's kernel takes integers of 4 or 8 bits"
        channels = config.partition_weight_shape[0]
        fits = channels % 8 == 0 and (
            config.group_size == -1 or config.group_size % 8 == channels % config.group_size == 0
        )
        return fits, f"ascend_compile's kernel needs whole groups of a multiple of 8 channels, and there are {channels}"

    @property
    def _packing(self) -> str:
        return LOW_FIRST if self.config.weight_type.size_bits == 4 else UNPACKED

    def _as_words(self, packed: Tensor) -> Tensor:
        return packed if self._packing == LOW_FIRST else packed.view(torch.uint8)

    def process_weights_after_loading(self, layer: Any) -> None:
        outputs = self.config.partition_weight_shape[1]

        def unpack_zero_points(packed: Any) -> Tensor:
            words = self._as_words(_by_output(packed).T.contiguous())
            return unpack(words, self._packing, False, 1).T[:outputs].contiguous()

        self._transform_param(layer, self.w_q_name, lambda packed: self._as_words(_by_output(packed)))
        self._transform_param(layer, self.w_s_name, _by_output)
        if self.config.zero_points:
            self._transform_param(layer, self.w_zp_name, unpack_zero_points)
        else:
            self._retire_unused_zp(layer)

    def apply_weights(self, layer: Any, x: Tensor, bias: Tensor | None = None) -> Any:
        # Stored zero points include the type's bias.
        zero_point = 0.0 if self.config.zero_points else float(self.config.weight_type.bias)
        tensors = self._get_weight_params(layer)
        return call(ops.weight_only_linear, x, *tensors, None, bias, self._packing, False, zero_point, 1)


register_linear_kernel(WeightOnlyLinear, PlatformEnum.OOT, "mp")
