"""Our Triton kernels as operators. Triton is imported at the first launch, so a graph can be planned without it."""

import dataclasses
import functools
from typing import Any

import torch
from torch import Tensor

from ascend_compile.ops.attention_prolog import like_heads
from ascend_compile.ops.context_parallel import partial_result
from ascend_compile.ops.cost import Cost, Operands, paged_reads
from ascend_compile.ops.quantized import norm_quant_result
from ascend_compile.options import chip_of
from ascend_compile.targets import packages
from ascend_compile.targets.limits import FLOAT16S
from ascend_compile.targets.lowering import Lowering
from ascend_compile.targets.npu.kernels import tiling
from ascend_compile.targets.npu.limits import LARGE_CHIPS
from ascend_compile.targets.npu.runtime.device import card_name
from ascend_compile.targets.npu.vendor import define
from ascend_compile.targets.trials import decode_steps, mixed_steps

_CORES_WITHOUT_A_CARD = 20

DECLARATION: dict[str, Any] = {
    "chips": LARGE_CHIPS,
    # A GE graph can hold only operators that torchair converts.
    "modes": ("aclgraph", "eager"),
    "dtypes": FLOAT16S,
    "package": packages.TRITON,
    "source": "our kernel",
}
"""What every lowering to one of these operators declares."""


def _for_longest_query(route: Lowering, longest_query: int) -> Lowering:
    """The kernel of decode steps has no tile for prefills."""
    assert route.function is not None
    run = route.op.by_name(functools.partial(route.function, longest_query=longest_query))
    trial = decode_steps if longest_query <= tiling.MAX_DECODE_TOKENS else mixed_steps
    return dataclasses.replace(route, run=run, trial=trial)


ATTENTION: dict[str, Any] = DECLARATION | {"for_longest_query": _for_longest_query, "trial": mixed_steps}
"""What an attention route declares whose function takes `longest_query`."""


@functools.cache
def _core_counts(device_index: int) -> dict[str, Any]:
    from triton.runtime import driver

    properties = driver.active.utils.get_device_properties(device_index)
    return {"cores": properties["num_aicore"], "vector_cores": properties["num_vectorcore"]}


def vector_cores(operand: Tensor) -> int:
    return int(_core_counts(operand.device.index)["vector_cores"])


def _attend(query: Tensor, *operands: Any, **extras: Any) -> Tensor:
    from ascend_compile.targets.npu.kernels import paged_attention

    settings = extras | _core_counts(query.device.index)
    return paged_attention.attend(query, *operands, shares_rows=chip_of(card_name() or "") != "A5", **settings)


def _attention(
    query: Tensor,
    key_cache: Tensor,
    value_cache: Tensor,
    block_table: Tensor,
    lengths: Tensor,
    query_starts: Tensor,
    sinks: Tensor | None,
    scale: float,
    causal: bool,
    window: int,
    softcap: float,
    longest_query: int | None,
) -> Tensor:
    pages = key_cache, value_cache, block_table, lengths, query_starts
    return _attend(query, *pages, sinks, scale, causal, window, softcap, longest_query)


def _mla(
    query: Tensor,
    rotary_query: Tensor,
    latent_cache: Tensor,
    rotary_cache: Tensor,
    block_table: Tensor,
    lengths: Tensor,
    query_starts: Tensor,
    scale: float,
    causal: bool,
    window: int,
    longest_query: int | None,
) -> Tensor:
    pages = latent_cache, latent_cache, block_table, lengths, query_starts
    return _attend(query, *pages, None, scale, causal, window, 0.0, longest_query, rotary=(rotary_query, rotary_cache))


def _partial_mla(
    query: Tensor,
    rotary_query: Tensor,
    latent_cache: Tensor,
    rotary_cache: Tensor,
    block_table: Tensor,
    lengths: Tensor,
    query_starts: Tensor,
    scale: float,
) -> tuple[Tensor, Tensor]:
    # The kernel writes none for a token that has no key.
    log_sums = query.new_full((*query.shape[:2], 1), -torch.inf, dtype=torch.float32)
    pages, rotary = (latent_cache, latent_cache, block_table, lengths, query_starts), (rotary_query, rotary_cache)
    return _attend(query, *pages, None, scale, True, 0, 0.0, 1, rotary=rotary, out_log_sums=log_sums), log_sums


def _rope_kv_write(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    key_cache: Tensor,
    value_cache: Tensor,
    slot_mapping: Tensor,
    cos: Tensor,
    sin: Tensor,
    rope_style: int,
    query_norm: Tensor | None,
    key_norm: Tensor | None,
    query_bias: Tensor | None,
    key_bias: Tensor | None,
    eps: float,
    weight_offset: float,
    positions: Tensor | None,
) -> Tensor:
    return _launch_prolog(**locals())


def _decode_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    key_cache: Tensor,
    value_cache: Tensor,
    slot_mapping: Tensor,
    block_table: Tensor,
    lengths: Tensor,
    query_starts: Tensor,
    sinks: Tensor | None,
    scale: float,
    window: int,
    softcap: float,
    cos: Tensor,
    sin: Tensor,
    rope_style: int,
    query_norm: Tensor | None,
    key_norm: Tensor | None,
    query_bias: Tensor | None,
    key_bias: Tensor | None,
    eps: float,
    weight_offset: float,
    positions: Tensor | None,
    longest_query: int,
) -> Tensor:
    operands = dict(locals())
    from ascend_compile.targets.npu.kernels.paged_attention import Prolog

    pages = key_cache, value_cache, block_table, lengths, query_starts
    prolog = Prolog(*(operands[name] for name in Prolog._fields))
    return _attend(query, *pages, sinks, scale, True, window, softcap, longest_query, prolog=prolog)


def _qkv_rope(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    cos: Tensor,
    sin: Tensor,
    rope_style: int,
    query_norm: Tensor | None,
    key_norm: Tensor | None,
    query_bias: Tensor | None,
    key_bias: Tensor | None,
    eps: float,
    weight_offset: float,
    positions: Tensor | None,
) -> tuple[Tensor, Tensor, Tensor]:
    operands = dict(locals())
    from ascend_compile.targets.npu.kernels import attention_prolog

    return attention_prolog.qkv_rope(**operands, vector_cores=vector_cores(key))


def _kv_write(key: Tensor, value: Tensor, key_cache: Tensor, value_cache: Tensor, slot_mapping: Tensor) -> None:
    _launch_prolog(query=None, **locals())


def _launch_prolog(**operands: Any) -> Any:
    from ascend_compile.targets.npu.kernels import attention_prolog

    return attention_prolog.rope_kv_write(**operands, vector_cores=vector_cores(operands["key"]))


def _produce_and_quantize(
    x: Tensor,
    other: Tensor | None,
    weight: Tensor | None,
    bias: Tensor | None,
    scale: Tensor | None,
    zero_point: Tensor | None,
    kind: str,
    eps: float,
    weight_offset: float,
    quant_min: int,
    min_scale: float,
) -> tuple[Tensor, Tensor, Tensor]:
    operands = dict(locals())
    from ascend_compile.targets.npu.kernels import quantization

    return quantization.produce_and_quantize(**operands, vector_cores=vector_cores(x))


def _launches(value_cache: str, operands: Operands) -> int:
    """Where requests are split over cores, a second kernel merges the parts."""
    query = operands["query"]
    on_card = card_name() and query.device.type == "npu" and not packages.TRITON.why_unusable()
    cores = _core_counts(query.device.index)["cores"] if on_card else _CORES_WITHOUT_A_CARD
    shapes = query.shape, operands[value_cache].shape, operands["block_table"].shape
    return 1 + tiling.plan(*shapes, operands.get("window", 0), None, cores).splits


def with_dense_rows(operands: dict[str, Any]) -> dict[str, Any]:
    """The kernels take any strides but the last."""
    return {
        name: each.contiguous() if isinstance(each, Tensor) and each.stride(-1) != 1 else each
        for name, each in operands.items()
    }


paged_attention = define(
    "triton_paged_attention",
    lambda query, key_cache, value_cache, *_: query.new_empty((*query.shape[:2], value_cache.shape[-1])),
    _attention,
    cost=Cost(paged_reads("key_cache", "value_cache"), functools.partial(_launches, "value_cache")),
)
decode_attention = define(
    "triton_decode_attention",
    lambda query, key, value, *_: query.new_empty((*query.shape[:2], value.shape[-1])),
    _decode_attention,
    writes=("key_cache", "value_cache"),
    cost=Cost(paged_reads("key_cache", "value_cache"), functools.partial(_launches, "value_cache")),
)
paged_latent_attention = define(
    "triton_paged_mla",
    lambda query, *_: query.new_empty(query.shape),
    _mla,
    cost=Cost(paged_reads("latent_cache", "rotary_cache"), functools.partial(_launches, "latent_cache")),
)
partial_latent_attention = define(
    "triton_partial_mla",
    lambda query, *_: partial_result(query),
    _partial_mla,
    cost=Cost(paged_reads("latent_cache", "rotary_cache"), lambda operands: 1 + _launches("latent_cache", operands)),
)
rope_kv_write = define(
    "triton_rope_kv_write",
    lambda query, *_: query.new_empty(query.shape),
    _rope_kv_write,
    writes=("key_cache", "value_cache"),
)
qkv_rope = define("triton_qkv_rope", lambda query, key, value, *_: like_heads(query, key, value), _qkv_rope)
kv_write = define("triton_kv_write", lambda *_: None, _kv_write, writes=("key_cache", "value_cache"))
produce_and_quantize = define(
    "triton_quantize_rows",
    lambda x, other, weight, bias, scale, zero_point, kind, *_: norm_quant_result(
        x, other if kind == "rms_norm" else None, scale
    ),
    _produce_and_quantize,
)
