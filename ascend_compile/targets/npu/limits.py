"""Limits that several of the NPU's lowerings share."""

import math

from torch import Tensor

from ascend_compile._torch.symbolic import is_contiguous_or_false
from ascend_compile.rewrite.sizes import provably_equal
from ascend_compile.targets.limits import Need, need

LARGE_CHIPS = ("A2", "A3", "A5")
AT_MOST_8_DIMENSIONS = need("1 to 8 dimensions", lambda call: 1 <= call["x"].dim() <= 8)
RESIDUAL_LIKE_X = need(
    "a residual of the input's shape and dtype",
    lambda call: (
        call["residual"] is not None
        and call["residual"].dtype == call.dtype
        and provably_equal(call["residual"].shape, call["x"].shape)
    ),
)


def dense_pages(*caches: str) -> Need:
    """vllm-ascend lays each block of keys beside its block of values, and passes such caches to these operators."""
    return need("caches with contiguous blocks", lambda call: all(has_dense_pages(call[name]) for name in caches))


def has_dense_pages(cache: Tensor) -> bool:
    inner_sizes = (math.prod(cache.shape[dim + 1 :]) for dim in range(1, cache.dim()))
    dimensions = zip(cache.shape[1:], cache.stride()[1:], inner_sizes, strict=True)
    return all(size == 1 or stride == inner for size, stride, inner in dimensions)


DENSE_PAGES = dense_pages("key_cache", "value_cache")
CONTIGUOUS_CACHES = need(
    "contiguous caches",
    lambda call: is_contiguous_or_false(call["key_cache"]) and is_contiguous_or_false(call["value_cache"]),
)
