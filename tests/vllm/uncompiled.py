"""Models that vLLM does not compile, for engines in this process."""

import contextlib
from unittest import mock

import torch
import triton
import triton.language as tl


@triton.jit
def halve(x, count: tl.constexpr):
    at = x + tl.program_id(0) * count + tl.arange(0, count)
    tl.store(at, tl.load(at) * 0.5)


def breakable_graphs():
    return mock.patch.dict("os.environ", VLLM_USE_BREAKABLE_CUDAGRAPH="1")


@contextlib.contextmanager
def no_compile_decorator():
    """vLLM's own way for a class to shed the decorator that it has inherited."""
    from vllm.compilation.decorators import IGNORE_COMPILE_KEY
    from vllm.model_executor.models import deepseek_v2, qwen3, qwen3_moe

    with (
        mock.patch.object(qwen3.Qwen3Model, IGNORE_COMPILE_KEY, True),
        mock.patch.object(qwen3_moe.Qwen3MoeModel, IGNORE_COMPILE_KEY, True),
        mock.patch.object(deepseek_v2.DeepseekV2Model, IGNORE_COMPILE_KEY, True),
    ):
        yield


@contextlib.contextmanager
def untraceable_mlps(model):
    """Each of Qwen3's MLPs gets a raw Triton launch, a Python callback and a branch on its number of tokens.

    Together they halve its result, as they do the weights of `model`. Gives the callback's calls.
    """
    from vllm.model_executor.models.qwen3 import Qwen3MLP

    calls, forward = [], Qwen3MLP.forward

    @torch.compiler.disable
    def callback(x, tokens_if_few):
        calls.append((len(x), tokens_if_few))
        return -x

    def untraceable(mlp, x):
        result = callback(forward(mlp, x), True) if x.shape[0] < 3 else callback(2 * forward(mlp, x), False) / 2
        halve[(result.shape[0],)](result, count=result.shape[1])
        return -result

    with mock.patch.object(Qwen3MLP, "forward", untraceable):
        for layer in model.model.layers:
            layer.mlp.register_forward_hook(lambda _, __, result: result / 2)
        yield calls
