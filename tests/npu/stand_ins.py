"""CPU kernels on the real torch_npu schemas, written from the vendor's documented formulas and limits.

None of them calls our references, so a swapped argument or a wrong layout gives other numbers.
"""

import itertools

import torch
import torch_npu  # noqa: F401

from ascend_compile.targets.npu import vendor

_LIBRARIES = {namespace: torch.library.Library(namespace, "IMPL") for namespace in ("npu", "air")}
UNLIMITED = 2147483647
DTYPES = {5: torch.float16, 12: torch.qint8, 15: torch.bfloat16}


def stand_in(function):
    _LIBRARIES["npu"].impl(function.__name__, function, "CPU")
    return function


def _contiguous(*tensors):
    assert all(each is None or each.is_contiguous() for each in tensors), "the operator takes no strided tensor"


@stand_in
def npu_fast_gelu(x):
    return (x.double() / (1 + torch.exp(-1.702 * x.double()))).to(x.dtype).contiguous()


@stand_in
def npu_swiglu(x, dim=-1):
    _contiguous(x)
    a, b = x.double().chunk(2, dim)
    return (a * torch.sigmoid(a) * b).to(x.dtype)


@stand_in
def npu_gelu_mul(x, *, approximate="none"):
    assert x.dim() >= 2 and x.shape[-1] <= 1024
    a, b = x.double().chunk(2, -1)
    return (torch.nn.functional.gelu(a, approximate=approximate) * b).to(x.dtype)


def _normalised(x, gamma, epsilon):
    assert gamma.shape == x.shape[-1:]
    rms = torch.sqrt((x * x).sum(-1, keepdim=True) / x.shape[-1] + epsilon)
    return (x / rms * gamma).contiguous(), (1 / rms).float()


@stand_in
def npu_rms_norm(x, gamma, epsilon=1e-6):
    assert x.dim() >= 2 and gamma.dtype in (x.dtype, torch.float32)
    y, rstd = _normalised(x.double(), gamma, epsilon)
    return y.to(x.dtype), rstd


@stand_in
def npu_add_rms_norm(x1, x2, gamma, epsilon=1e-6):
    assert x1.dtype == x2.dtype == gamma.dtype
    y, rstd = _normalised(x1.double() + x2, gamma, epsilon)
    return y.to(x1.dtype), rstd, (x1 + x2).contiguous()


@stand_in
def npu_rotary_mul(x, r1, r2, rotary_mode="half", rotate=None):
    assert x.dim() == 4 and r1.shape == r2.shape == (1, x.shape[1], 1, x.shape[3]) and r1.dtype == x.dtype
    turned = torch.empty_like(x, dtype=torch.float64)
    half = x.shape[-1] // 2
    first, second = (
        (slice(half), slice(half, None)) if rotary_mode == "half" else (slice(0, None, 2), slice(1, None, 2))
    )
    assert rotary_mode in ("half", "interleave")
    turned[..., first], turned[..., second] = -x[..., second], x[..., first]
    return (x.double() * r1 + turned * r2).to(x.dtype).contiguous()


@stand_in
def npu_scatter_pa_kv_cache(key, value, key_cache, value_cache, slot_mapping, *, cache_mode="PA_NZ", **_):
    assert cache_mode == "Norm", "the default mode would scramble an ND cache"
    _contiguous(key, value, key_cache, value_cache, slot_mapping)
    for token, slot in enumerate(slot_mapping.tolist()):
        if slot >= 0:
            key_cache.flatten(0, 1)[slot], value_cache.flatten(0, 1)[slot] = key[token], value[token]


@stand_in
def npu_scatter_nd_update_(data, indices, updates):
    assert (indices >= 0).all()
    for index, update in zip(indices.flatten(0, -2).tolist(), updates.flatten(0, indices.dim() - 2), strict=True):
        data[tuple(index)] = update
    return data


@stand_in
def scatter_update_(data, indices, updates, axis):
    assert indices.shape == data.shape[:1] and (indices >= 0).all()
    for batch, start in enumerate(indices.tolist()):
        data[batch].narrow(axis - 1, start, updates.shape[axis]).copy_(updates[batch])
    return data


def softmax_attention(q, k, v, scale, hidden=None, softcap=0.0, sinks=None):
    """[token, head, channel] each. A hidden key has weight 0, which does not silence a NaN in its value."""
    heads = [head * k.shape[1] // q.shape[1] for head in range(q.shape[1])]
    scores = torch.einsum("snd,tnd->nst", q.double(), k.double()[:, heads]) * scale
    scores = softcap * torch.tanh(scores / softcap) if softcap else scores
    weights = torch.exp(scores if hidden is None else scores.masked_fill(hidden, -torch.inf))
    total = weights.sum(-1, keepdim=True) + (0 if sinks is None else sinks.double().exp()[:, None, None])
    return torch.einsum("nst,tnd->snd", weights / total, v.double()[:, heads]).to(q.dtype)


def band(queries, keys, left, right):
    """True outside the band around the diagonal that ends at the bottom right corner."""
    offset = torch.arange(keys)[None] - torch.arange(queries)[:, None] - (keys - queries)
    return (offset < -left) | (offset > right)


def paged(cache, table_row, length, heads):
    assert table_row.dtype == torch.int32 and length <= len(table_row) * cache.shape[1]
    return cache[table_row.long()].flatten(0, 1)[:length].reshape(length, heads, -1)


def assert_compressed_causal(mask):
    assert torch.equal(mask.bool(), torch.ones(2048, 2048, dtype=torch.bool).triu(1))


@stand_in
def npu_fused_infer_attention_score_v2(
    query,
    key,
    value,
    *,
    query_rope=None,
    key_rope=None,
    atten_mask=None,
    actual_seq_qlen=None,
    actual_seq_kvlen=None,
    block_table=None,
    learnable_sink=None,
    num_query_heads=1,
    num_key_value_heads=0,
    softmax_scale=1.0,
    pre_tokens=UNLIMITED,
    next_tokens=UNLIMITED,
    input_layout="BSH",
    sparse_mode=0,
    block_size=0,
    inner_precise=0,
):
    _contiguous(query, key, value, atten_mask)
    assert query.dtype in (torch.float16, torch.bfloat16) and key.shape == value.shape
    assert learnable_sink is None or input_layout == "TND"
    if query_rope is not None:
        _contiguous(query_rope, key_rope)
        assert (input_layout, query.shape[-1], query_rope.shape[-1], num_key_value_heads) == ("BSND", 512, 64, 1)
        queries, key = torch.cat((query, query_rope), -1), torch.cat((key, key_rope), -1)
    elif input_layout == "TND":
        assert actual_seq_qlen[-1] == len(query)
        queries = query.tensor_split(list(actual_seq_qlen[:-1]))
    else:
        queries = query.unflatten(2, (num_query_heads, -1)) if input_layout == "BSH" else query.transpose(1, 2)
    outputs = []
    for batch, q in enumerate(queries):
        if block_table is not None:
            assert key.dim() == 3 and key.shape[1] == block_size and len(block_table) == len(queries)
            length = int(actual_seq_kvlen[batch % len(actual_seq_kvlen)])
            k, v = (paged(cache, block_table[batch], length, num_key_value_heads) for cache in (key, value))
        elif input_layout == "TND":
            k, v = (each.tensor_split(list(actual_seq_kvlen[:-1]))[batch] for each in (key, value))
        else:
            k, v = key[batch].transpose(0, 1), value[batch].transpose(0, 1)
        one_query = len(q) == 1 and input_layout != "TND"
        assert not one_query or (inner_precise < 2 and input_layout != "BNSD_BSND")
        if one_query or sparse_mode == 0:
            assert atten_mask is None or atten_mask.shape[:3] == (len(queries), 1, len(q))
            hidden = None if atten_mask is None else atten_mask[batch, :, :, : len(k)].bool()
        else:
            assert_compressed_causal(atten_mask)
            left, right = {2: (UNLIMITED, len(q) - len(k)), 3: (UNLIMITED, 0), 4: (pre_tokens, next_tokens)}[
                sparse_mode
            ]
            hidden = band(len(q), len(k), left, right)
        attended = softmax_attention(q, k, v, softmax_scale, hidden, sinks=learnable_sink)
        outputs.append(attended.nan_to_num() if inner_precise >= 2 else attended)
    out = torch.cat(outputs) if input_layout == "TND" else torch.stack(outputs)
    out = {"BSH": lambda: out.flatten(2), "BNSD": lambda: out.transpose(1, 2).contiguous()}.get(
        input_layout, lambda: out
    )()
    return out, torch.empty(0)


# torchair's twin differs only in taking its lengths as a tensor. It refuses to run outside GE, hence the override.
_AIR_ATTENTION = vendor.real(vendor.air_fused_infer_attention_score_v2)


def _air_attention(*tensors, actual_seq_kvlen, **rest):
    assert actual_seq_kvlen.dtype == torch.int64 and len(actual_seq_kvlen) == len(tensors[0])
    return npu_fused_infer_attention_score_v2(*tensors, actual_seq_kvlen=actual_seq_kvlen.tolist(), **rest)


_LIBRARIES["air"].impl("npu_fused_infer_attention_score_v2", _air_attention, "CPU", allow_override=True)


@stand_in
def npu_moe_init_routing_v2(x, expert_idx, *, expert_num=-1, active_expert_range=(), **modes):
    _contiguous(x, expert_idx)
    assert expert_idx.dtype == torch.int32 and list(active_expert_range) == [0, expert_num]
    assert modes == {"expert_tokens_num_type": 1, "expert_tokens_num_flag": True}, "only counts are written here"
    sorted_rows = expert_idx.flatten().argsort(stable=True)
    gather_index = torch.empty(len(sorted_rows), dtype=torch.int32)
    gather_index[sorted_rows] = torch.arange(len(sorted_rows), dtype=torch.int32)
    counts = expert_idx.flatten().bincount(minlength=expert_num)
    return x[sorted_rows // expert_idx.shape[1]], gather_index, counts, torch.full([len(sorted_rows)], torch.nan)


@stand_in
def npu_grouped_matmul(x, weight, *, group_list=None, split_item=0, group_type=None, group_list_type=0, **more):
    (x,), (weight,) = x, weight
    assert group_list.dtype == torch.int64 and split_item in (2, 3) and group_type == 0
    counts = group_list if group_list_type == 1 else group_list.diff(prepend=group_list.new_zeros(1))
    groups = zip(x.double().split(counts.tolist()), weight.double(), strict=True)
    product, dtype = (
        torch.cat([rows @ matrix for rows, matrix in groups]),
        DTYPES.get(more.get("output_dtype"), x.dtype),
    )
    if x.dtype == torch.int8:
        (scale,), (per_token,) = more["scale"], more["per_token_scale"]
        assert scale.dtype == {torch.bfloat16: torch.bfloat16, torch.float16: torch.float32}[dtype]
        product = product * scale.repeat_interleave(counts, 0) * per_token[:, None]
    for bias in more.get("bias") or ():
        assert bias.dtype == (torch.float32 if dtype == torch.bfloat16 else dtype)
        product = product + bias.repeat_interleave(counts, 0)
    return [product.to(dtype)]


@stand_in
def npu_apply_rotary_pos_emb(query, key, cos, sin, layout="BSND", rotary_mode="half"):
    assert query.shape[-1] in (64, 128) and layout == "BSND"
    return tuple(each.copy_(npu_rotary_mul(each, cos, sin, rotary_mode)) for each in (query, key))


@stand_in
def npu_transpose_batchmatmul(x, weight, *, perm_x1=None, perm_y=None):
    assert list(perm_y) == [1, 0, 2] and weight.shape[1] % 16 == weight.shape[2] % 16 == 0
    return (x.double().permute(perm_x1) @ weight.double()).permute(perm_y).to(x.dtype).contiguous()


def _interleave_half(x, cos, sin):
    even, odd = x[..., ::2], x[..., 1::2]
    return torch.cat((even, odd), -1) * cos + torch.cat((-odd, even), -1) * sin


@stand_in
def npu_kv_rmsnorm_rope_cache_v2(kv, gamma, cos, sin, index, k_cache, ckv_cache, *, epsilon=1e-5, cache_mode="Norm"):
    assert kv.shape[1::2] == (1, 576) and cos.shape == sin.shape == (*kv.shape[:3], 64) and index.dtype == torch.int64
    parts = _interleave_half(kv[..., 512:].double(), cos, sin), _normalised(kv[..., :512].double(), gamma, epsilon)[0]
    for cache, fresh in zip((k_cache, ckv_cache), parts, strict=True):
        if cache_mode == "PA":
            assert cache.shape[2] == 1
            cache.flatten(0, 2)[index[index >= 0]] = fresh.flatten(0, 2)[index >= 0].to(kv.dtype)
        else:
            cache[torch.arange(len(kv))[:, None], 0, index] = fresh[:, 0].to(kv.dtype)
    return tuple(each.to(kv.dtype) for each in parts)


@stand_in
def npu_mla_prolog_v3(
    x,
    dq,
    uq_qr,
    uk,
    dkv_kr,
    gamma_cq,
    gamma_ckv,
    sin,
    cos,
    kv_cache,
    kr_cache,
    *,
    cache_index,
    rmsnorm_epsilon_cq=1e-5,
    rmsnorm_epsilon_ckv=1e-5,
):
    _contiguous(x, dq, uq_qr, uk, dkv_kr, sin, cos, kv_cache, kr_cache)
    assert x.dtype == torch.bfloat16 and dq.shape[1] in (1536, 2048) and kv_cache.shape[1] % 16 == 0
    heads = (_normalised(x.double() @ dq.double(), gamma_cq, rmsnorm_epsilon_cq)[0] @ uq_qr.double()).unflatten(
        1, (len(uk), -1)
    )
    query = torch.einsum("tnd,ndc->tnc", heads[..., :-64], uk.double())
    rotary = _interleave_half(heads[..., -64:], cos[:, None], sin[:, None])
    kv, *angles = (each[:, None, None] for each in ((x.double() @ dkv_kr.double()).to(x.dtype), cos, sin))
    npu_kv_rmsnorm_rope_cache_v2(
        kv, gamma_ckv, *angles, cache_index, kr_cache, kv_cache, epsilon=rmsnorm_epsilon_ckv, cache_mode="PA"
    )
    return query.to(x.dtype).contiguous(), rotary.to(x.dtype), torch.empty(0), torch.empty(0), torch.empty(0)


@stand_in
def npu_sparse_flash_attention(
    query,
    key,
    value,
    sparse_indices,
    scale_value,
    *,
    block_table,
    actual_seq_lengths_kv,
    query_rope,
    key_rope,
    sparse_block_size=1,
    **modes,
):
    _contiguous(query, key, sparse_indices, query_rope, key_rope)
    assert (
        modes == {"layout_kv": "PA_BSND", "attention_mode": 2}
        and query.shape[1] == 1
        and key.shape[1] % sparse_block_size == 0
    )
    assert sparse_indices.dtype == actual_seq_lengths_kv.dtype == torch.int32
    outputs = []
    for batch, length in enumerate(actual_seq_lengths_kv.tolist()):
        runs = itertools.takewhile(lambda run: run >= 0, sparse_indices[batch, 0, 0].tolist())
        chosen = [
            at for run in runs for at in range(run * sparse_block_size, (run + 1) * sparse_block_size) if at < length
        ]
        k, rope, v = (paged(cache, block_table[batch], length, 1)[chosen] for cache in (key, key_rope, value))
        outputs.append(
            softmax_attention(torch.cat((query, query_rope), -1)[batch], torch.cat((k, rope), -1), v, scale_value)
        )
    return torch.stack(outputs), torch.empty(0), torch.empty(0)


def _saturated(steps):
    return steps.round().clamp(-128, 127).to(torch.int8)


def _per_token(x):
    scales = x.abs().amax(-1) / 127
    return _saturated(x / scales[..., None]), scales.float()


@stand_in
def npu_dynamic_quant(x):
    assert x.dim() > 1 and x.dtype.itemsize == 2
    return _per_token(x.double())


@stand_in
def npu_quantize(x, scales, zero_points, dtype, axis=1, div_mode=True):
    assert DTYPES[dtype] == torch.qint8 and div_mode and zero_points is None and scales.shape == (x.shape[axis],)
    return _saturated(x.double() / scales)


@stand_in
def npu_add_rms_norm_dynamic_quant(x1, x2, gamma, *, epsilon=1e-6, output_mask=None):
    assert x1.dtype == gamma.dtype and list(output_mask) == [True, False]
    steps, scales = _per_token(_normalised(x1.double() + x2, gamma, epsilon)[0])
    return steps, steps.new_empty(0), x1 + x2, scales, scales.new_empty(0)


@stand_in
def npu_add_rms_norm_quant(x1, x2, gamma, scales1, zero_points1, *, epsilon=1e-6):
    assert (x1.dtype, scales1.dtype, scales1.shape, zero_points1) == (torch.float16, torch.float32, gamma.shape, None)
    steps = _saturated(_normalised(x1.double() + x2, gamma, epsilon)[0] / scales1)
    return steps, torch.zeros_like(steps), x1 + x2


@stand_in
def npu_dequant_swiglu_quant(x, *, activate_left=False, quant_mode=0):
    assert x.dim() == 2 and quant_mode == 1
    gate, up = x.double().chunk(2, -1)[:: 1 if activate_left else -1]
    return _per_token(gate * torch.sigmoid(gate) * up)


@stand_in
def npu_quant_matmul(x1, x2, scale, *, pertoken_scale=None, bias=None, output_dtype=None):
    assert x1.dtype == x2.dtype == torch.int8 and scale.shape in ((1,), x2.shape[1:])
    assert pertoken_scale is None or (pertoken_scale.shape, pertoken_scale.dtype) == (x1.shape[:1], torch.float32)
    product = x1.double() @ x2.double() * scale * (1 if pertoken_scale is None else pertoken_scale[:, None])
    return (product if bias is None else product + bias).to(DTYPES[output_dtype])
