"""RoPE with the KV write is fused on the NPU alone. These plan for it, and run the plan's ops as their references."""

import copy
from unittest import mock

import pytest
import torch
import torch.nn.functional as F

from ascend_compile import ops
from ascend_compile.ops.paged import sample_step
from ascend_compile.targets.npu.kernels import tiling
from tests.support import planned_for_npu, with_longest_query, with_triton_ascend

HEAD_SIZE = 64


def rotated(x, cos, sin):
    width = cos.shape[-1]
    low, high = x[..., :width].chunk(2, -1)
    turned = x[..., :width] * cos + torch.cat((-high, low), -1) * sin
    return turned if width == x.shape[-1] else torch.cat((turned, x[..., width:]), -1)


def layer(before_rope=lambda heads, weight: heads, key_eps=None, rotated=rotated, causal=True):
    def attend(projected, cos, sin, weights, keys, values, slots, *metadata):
        kv_width = keys.shape[2] * HEAD_SIZE
        parts = projected.split([projected.shape[1] - 2 * kv_width, kv_width, kv_width], -1)
        query, key, value = (each.unflatten(-1, (-1, HEAD_SIZE)) for each in parts)
        query = rotated(before_rope(query, weights[0]), cos, sin)
        key = rotated(before_rope(key, weights[1], *[key_eps] * bool(key_eps)), cos, sin)
        ops.kv_write(key, value, keys, values, slots)
        return ops.paged_attention(query, keys, values, *metadata, None, 0.1, causal, 0, 0.0)[:3], keys, values

    return attend


def inputs(rotary_dim=HEAD_SIZE, angle_heads=1):
    query, key, value, *rest = sample_step(torch.float16, [(2, 130), (1, 9)], padding=1, head_size=HEAD_SIZE)
    angles = torch.randn(len(query), angle_heads, rotary_dim).half()
    projected = torch.cat([each.flatten(1) for each in (query, key, value)], -1)
    return projected, angles.cos(), angles.sin(), 1 + torch.randn(2, HEAD_SIZE).half() / 4, *rest


def normed(heads, weight, eps=1e-6):
    return F.rms_norm(heads, [HEAD_SIZE], weight, eps)


def before_foreign_attention(before_rope=normed):
    def split(projected, cos, sin, weights):
        query, key, value = projected.unflatten(-1, (-1, HEAD_SIZE)).split([4, 2, 2], 1)
        query, key = (rotated(before_rope(*each), cos, sin) for each in zip((query, key), weights, strict=True))
        return ops.contiguous_qkv(query, key, value)

    return split


def plan_and_check(model, args):
    with with_triton_ascend():
        result = planned_for_npu(model, *args)
    torch.testing.assert_close(result.output, model(*copy.deepcopy(args)), atol=0.02, rtol=0.02, equal_nan=True)
    return result


@pytest.mark.parametrize("rotary_dim", [HEAD_SIZE, 16])
@pytest.mark.parametrize(
    "before_rope",
    [lambda heads, weight: heads, normed, lambda heads, weight: normed(heads, weight) + weight],
    ids=["no norm", "QK-norm", "QK-norm with a bias"],
)
def test_all_between_the_projection_and_attention_is_one_launch(before_rope, rotary_dim):
    result = plan_and_check(layer(before_rope), inputs(rotary_dim))
    assert result.fused["rope_kv_write"] == 1
    assert result.ops == {"triton_rope_kv_write": 1, "triton_attention": 1}


@pytest.mark.parametrize("before_rope", [lambda heads, weight: heads, normed], ids=["no norm", "QK-norm"])
def test_heads_may_come_first_while_they_are_rotated(before_rope):
    def as_transformers(*operands):
        return rotated(*(each[None].transpose(1, 2) for each in operands)).transpose(1, 2).flatten(0, 1)

    result = plan_and_check(layer(before_rope, rotated=as_transformers), inputs())
    assert result.ops == {"triton_rope_kv_write": 1, "triton_attention": 1}


@pytest.mark.parametrize("before_rope", [lambda heads, weight: heads, normed], ids=["no norm", "QK-norm"])
def test_all_before_an_attention_that_is_not_ours_is_one_launch(before_rope):
    result = plan_and_check(before_foreign_attention(before_rope), inputs()[:4])
    assert result.fused["qkv_rope"] == 1 and result.ops == {"triton_qkv_rope": 1}
    assert result.report["launches"]["after"] == 1


@pytest.mark.parametrize("rotary_dim", [HEAD_SIZE, 16])
@pytest.mark.parametrize("before_rope", [lambda heads, weight: heads, normed], ids=["no norm", "QK-norm"])
def test_in_a_decode_step_attention_is_in_that_launch_too(before_rope, rotary_dim):
    with with_longest_query(2):
        result = plan_and_check(layer(before_rope), inputs(rotary_dim))
    assert result.fused["decode_attention"] == 1 and result.ops == {"triton_attention": 1}
    assert result.report["launches"]["after"] == 1


@pytest.mark.parametrize(
    ("longest_query", "causal", "refusals"), [(512, True, []), (2, False, ["attention is not causal"])]
)
def test_attention_stays_apart_in_a_mixed_step_or_if_it_is_not_causal(longest_query, causal, refusals):
    with with_longest_query(longest_query):
        result = plan_and_check(layer(causal=causal), inputs())
    assert result.ops == {"triton_rope_kv_write": 1, "triton_attention": 1}
    assert result.refusals("decode_attention") == refusals


def test_attention_stays_apart_where_the_drafts_would_not_fit_its_tile():
    with with_longest_query(8), mock.patch.object(tiling, "MAX_FUSED_ROWS", 8):
        result = plan_and_check(layer(), inputs())
    assert result.ops == {"triton_rope_kv_write": 1, "triton_attention": 1}
    assert "at most 8 query rows" in result.refusals("decode_attention")[0]


def test_norms_that_differ_in_eps_are_refused():
    result = plan_and_check(layer(normed, key_eps=0.5), inputs())
    assert result.refusals("rope_kv_write") == ["the query's norm and the key's differ in eps or in their offset"]


@pytest.mark.parametrize(("factor", "launches"), [(2.5, 1), (0.1, 2)])
def test_a_scaled_add_is_one_launch_if_its_factor_is_exact_in_the_dtype(factor, launches):
    x, y = torch.randn(2, 4, 8).bfloat16()
    result = planned_for_npu(lambda x, y: x * factor + y, x, y)
    assert result.report["launches"]["after"] == launches
    torch.testing.assert_close(result.output, x * factor + y, atol=0.02, rtol=0.02)
