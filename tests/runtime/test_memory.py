from itertools import combinations

from hypothesis import given, settings
from hypothesis import strategies as st

from ascend_compile.runtime.memory import ALIGNMENT, Lifetime, plan

lifetimes = st.builds(
    lambda size, first, span: Lifetime(size, first, first + span),
    st.integers(0, 5000),
    st.integers(0, 30),
    st.integers(0, 8),
)


@settings(derandomize=True, database=None, max_examples=200)
@given(st.lists(lifetimes, max_size=40))
def test_no_two_live_buffers_overlap(buffers):
    offsets, size = plan(buffers)
    assert all(
        offset % ALIGNMENT == 0 and offset + each.size <= size for offset, each in zip(offsets, buffers, strict=True)
    )
    for (a, first), (b, second) in combinations(zip(offsets, buffers, strict=True), 2):
        if first.first <= second.last and second.first <= first.last and first.size and second.size:
            assert a + first.size <= b or b + second.size <= a


def test_a_chain_needs_two_buffers_however_long():
    assert plan([Lifetime(1024, step, step + 1) for step in range(100)])[1] == 2048
