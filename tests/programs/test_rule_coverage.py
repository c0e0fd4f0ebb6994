"""The strategy reaches every rule, both where it fires and where it must not.

The spellings in `passes/fusion/vendor_ops.py` call ops of torch_npu or vLLM, and the paged forms of
`attention_kv_write` and `mla_prolog` arise only under vLLM. tests/npu and tests/vllm cover those.
"""

import pytest

from ascend_compile.compiler import pass_list
from tests.programs.draws import for_each_program
from tests.programs.formulas import FORMULAS
from tests.programs.oracle import check

RULES = [name for name in FORMULAS if name != "elementwise"]
NEEDS_SEVERAL_RANKS = {"matmul_all_reduce", "matmul_reduce_scatter"}
"""tests/test_collectives.py covers them."""
ONLY_FOR_THE_NPU = {"decode_attention", "expert_combine", "moe_router", "qkv_rope", "rope_kv_write"}
"""tests/passes covers them, and `flex_attention`, which eager itself runs through a compiler."""


def test_every_rule_has_a_formula():
    assert set(RULES) == set(pass_list.rule_names()) - NEEDS_SEVERAL_RANKS - ONLY_FOR_THE_NPU - {"flex_attention"}


@pytest.fixture
def fired(monkeypatch):
    """The names of the rules that have fired. The report leaves out those that only tidy up."""
    names, apply_rule = set(), pass_list.apply_rule

    def recording(rule, *args):
        outcome = apply_rule(rule, *args)
        if outcome.fired:
            names.add(rule.name)
        return outcome

    monkeypatch.setattr(pass_list, "apply_rule", recording)
    return names


@pytest.mark.slow
@pytest.mark.parametrize("rule", RULES)
def test_a_formula_makes_its_rule_fire_and_a_near_miss_does_not(rule, fired):
    wanted = {"an exact formula fires", "a near miss is left alone"}

    def observe(program):
        outcome = "a near miss is left alone" if program.near_misses else "an exact formula fires"
        if outcome not in wanted or program.dynamic or program.is_refused:
            return
        fired.clear()
        compiled = check(program.function(), [program.runs[0][:1]]) is not None
        if compiled and (rule in fired) != bool(program.near_misses):
            wanted.remove(outcome)

    for seed in range(10):
        if wanted:
            for_each_program(observe, [seed], rule=rule, shrink=False)
    assert not wanted
