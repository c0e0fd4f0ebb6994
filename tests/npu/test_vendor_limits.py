"""Just past each limit of a vendor's operator its stand-in raises, and the compiled program takes another route."""

import pytest
import torch

from ascend_compile import ops
from ascend_compile.emulator.errors import CardError
from ascend_compile.targets.npu import vendor
from tests.npu.support import Compiled, on_card


@pytest.mark.parametrize(
    ("dtype", "heads", "kv_heads", "fits"),
    [
        (torch.bfloat16, 64, 8, True),
        (torch.bfloat16, 76, 1, False),
        (torch.bfloat16, 96, 8, False),
        (torch.bfloat16, 40, 40, False),
        (torch.float16, 144, 8, True),
        (torch.float16, 144, 9, False),
    ],
)
def test_a_query_and_a_key_are_rotated_together_only_if_their_heads_fit(dtype, heads, kv_heads, fits):
    def rotate(query, key, cos, sin):
        return [ops.rope.functional(each.flip(0), cos, sin, ops.NEOX) for each in (query, key)]

    args = [torch.randn(3, count, 128, dtype=dtype) for count in (heads, kv_heads, 1, 1)]
    compiled = Compiled(rotate)
    torch.testing.assert_close(compiled(*on_card(args)), rotate(*args), check_device=False)
    assert ("npu_apply_rotary_pos_emb" in compiled.module.code) == fits
    if not fits:
        with pytest.raises(CardError, match="must fit in UB"):
            vendor.npu_apply_rotary_pos_emb(*(each[None] for each in on_card(args)))
