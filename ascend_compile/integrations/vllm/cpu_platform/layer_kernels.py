"""Our kernels in vLLM's layers, through its own registries."""

from typing import Any

import torch
from torch import Tensor
from vllm.model_executor.custom_op import CustomOp
from vllm.model_executor.kernels.linear import Int8LinearKernel, register_linear_kernel
from vllm.model_executor.layers import activation
from vllm.model_executor.utils import replace_parameter
from vllm.platforms.interface import PlatformEnum

from ascend_compile import ops
from ascend_compile.targets.cpu import native_kernel


def call(op: ops.Op, *args: Any) -> Any:
    return op.functional(*args) if torch.compiler.is_compiling() else native_kernel(op)(*args)


@CustomOp.register_oot(name="QuickGELU")
class QuickGelu(activation.QuickGELU):
    def forward_oot(self, x: Tensor) -> Tensor:
        # Inside a graph, the compiler fuses the formula.
        return self.forward_native(x) if torch.compiler.is_compiling() else call(ops.quick_gelu, x)


class Int8Linear(Int8LinearKernel):
    @classmethod
    def is_supported(cls, compute_capability: int | None = None) -> tuple[bool, None]:
        return True, None

    @classmethod
    def can_implement(cls, config: Any) -> tuple[bool, str]:
        return config.input_symmetric, "ascend_compile's int8 kernel has no zero points"

    def process_weights_after_loading(self, layer: Any) -> None:
        weight_name, scales_name, input_scale_name, *_ = self.layer_param_names
        weight, scales, input_scale, *_ = self._get_layer_params(layer)
        if not self.config.is_channelwise:
            # Each of the projections that vLLM has merged brings its own.
            scales = scales.data.repeat_interleave(torch.tensor(layer.logical_widths))
        replace_parameter(layer, weight_name, weight.data)
        replace_parameter(layer, scales_name, scales.data.flatten())
        if self.config.is_static_input_scheme:
            replace_parameter(layer, input_scale_name, input_scale.data.max()[None])

    def apply_weights(self, layer: Any, x: Tensor, bias: Tensor | None = None) -> Tensor:
        weight, scales, input_scale, *_ = self._get_layer_params(layer)
        quantized, found = call(ops.quantize, x, input_scale, *ops.PER_TOKEN[1:])
        return call(
            ops.int8_linear, quantized, found if input_scale is None else input_scale, weight, scales, bias, x.dtype
        )


register_linear_kernel(Int8Linear, PlatformEnum.OOT, "int8")
