"""The driver verifies, disables and dumps every pass, and `verify` names the one that changes a graph's results."""

import pytest
import torch
import torch.nn.functional as F

from ascend_compile.compiler import pass_list
from ascend_compile.errors import VerificationError
from ascend_compile.passes import canonical
from ascend_compile.passes.pre_aot import retarget
from tests.against_eager import Watched
from tests.models import tiny
from tests.support import compiled, run
from tests.test_models import decode

aten = torch.ops.aten

NOT_RULES = {each.name: each for each in pass_list.pass_list() if each.name not in pass_list.rule_names()}
OPTIONAL = [name for name, each in NOT_RULES.items() if each.optional]


def step(x, weight, cache, first, second, position):
    hidden = F.linear(F.rms_norm(x, [8], eps=0.1), weight)
    cache[:, position] = hidden
    first += 1
    second += 1
    return cache.sum(1) + position, hidden.as_strided([4], [2])


def arguments():
    return torch.randn(2, 8), torch.randn(8, 8), torch.randn(2, 5, 8), torch.tensor(1), torch.tensor(2), 3


@pytest.mark.parametrize("disabled", [*OPTIONAL, [*OPTIONAL, *pass_list.rule_names()]], ids=lambda each: str(each)[:30])
def test_a_graph_is_right_without_any_optional_pass(disabled):
    Watched(step, disable_passes=disabled).check(arguments, calls=3)


def test_without_reinplace_a_write_is_a_copy():
    assert "aten.select_scatter.default" in run(step, *arguments(), disable_passes=["reinplace"]).ops
    assert "aten.select_scatter.default" not in run(step, *arguments()).ops


@pytest.mark.slow
def test_a_model_is_right_without_the_optional_passes():
    model, tokens = tiny("llama"), torch.randint(3, 256, (2, 6))
    actual = decode(compiled(model, disable_passes=OPTIONAL), model, tokens)
    torch.testing.assert_close(actual, decode(model, model, tokens), rtol=1e-4, atol=1e-4)


def test_a_required_pass_cannot_be_disabled():
    with pytest.raises(Exception, match="Unknown rule or optional pass 'lower'"):
        compiled(step, disable_passes=["lower"])(*arguments())


def test_dump_dir_gets_the_graph_after_each_pass_even_if_the_cache_has_it(tmp_path):
    for dump_dir in (None, tmp_path / "dump"):
        torch.compiler.reset()
        compiled(step, cache_dir=tmp_path, dump_dir=dump_dir, disable_passes=["rope"])(*arguments())
    (folder,) = dump_dir.iterdir()
    dumps = [(path.stem.partition("_")[2], path.read_text()) for path in sorted(folder.iterdir())]
    only_on_the_npu = ("matmul_reduce_scatter", "moe_router", "rope_kv_write", "scaled_add", "dense_heads")
    only_on_the_npu += ("decode_attention", "qkv_rope", "copy_unfused_heads", "look_up_angles")
    only_on_the_npu += ("expert_combine", "router_input", "router_scale", "side_stream")
    skipped = ("rope", "split_projections", "rotate_together", *only_on_the_npu)
    ran = [each.name for each in pass_list.pass_list() if each.name not in skipped]
    assert [name for name, _ in dumps] == ["dynamo", *ran[:3], "aot_autograd", *ran[3:]]
    assert next(name for name, text in dumps if "torch.ops.ascend.rms_norm" in text) == "rms_norm"
    assert dict(dumps)["lower"].startswith("# After lower, which took")


def test_a_pass_that_breaks_the_graph_is_named(monkeypatch):
    def use_before_definition(context):
        context.graph.output_node().prepend(context.graph.find_nodes(op="placeholder")[0])

    monkeypatch.setattr(pass_list, "batch_counters", use_before_definition)
    with pytest.raises(Exception, match=r"After the pass batch_counters, .* uses a value before it exists"):
        compiled(step)(*arguments())


def clone_of_a_slice(x):
    return x[2:].clone().as_strided([2], [1], 0) + 1


def test_verify_names_a_clean_up_that_takes_a_copy_for_its_original(monkeypatch):
    compiled(clone_of_a_slice, verify=True)(torch.arange(6.0))
    torch.compiler.reset()
    monkeypatch.setattr(canonical, "_can_stand_in", lambda *_: True)
    with pytest.raises(VerificationError, match=r"The pass canonicalise is the first .* output 0 is off by"):
        compiled(clone_of_a_slice, verify=True)(torch.arange(6.0))


def test_verify_names_a_call_that_is_swapped_under_a_derivative(monkeypatch):
    def tangent(x, weight):
        return torch.func.jvp(lambda x: F.linear(x, weight) + x, (x,), (x,))[1]

    monkeypatch.setattr(retarget, "_require_plain_tensors", lambda *_: None)
    with pytest.raises(VerificationError, match="The pass retarget is the first"):
        compiled(tangent, verify=True)(torch.randn(2, 4), torch.randn(4, 4))


def test_verify_compares_written_inputs(monkeypatch):
    def skip_updates(context):
        for node in context.graph.find_nodes(op="call_function", target=aten.add_.Tensor):
            node.update_arg(1, 0)

    monkeypatch.setattr(pass_list, "batch_counters", skip_updates)
    with pytest.raises(VerificationError, match=r"pass batch_counters .* the input first differs in 1 of 1 elements"):
        compiled(step, verify=True)(*arguments())


def test_verify_leaves_one_call_s_writes_and_random_numbers():
    def model(x, total):
        total.add_(x)
        return total[1:], torch.rand(3)

    outcomes = []
    for function in (model, compiled(model, verify=True)):
        torch.manual_seed(1)
        total = torch.ones(4)
        outcomes.append([function(torch.ones(4), total), total, torch.rand(2)])
    torch.testing.assert_close(*outcomes)


_calls = []


@torch.library.custom_op("tests::plus_calls", mutates_args=())
def plus_calls(x: torch.Tensor) -> torch.Tensor:
    _calls.append(None)
    return x + len(_calls)


plus_calls.register_fake(torch.empty_like)


def test_verify_says_so_where_eager_itself_is_not_repeatable():
    (watched := Watched(lambda x: plus_calls(x), verify=True))(torch.zeros(2))
    assert "other results at each call in eager PyTorch too" in watched.report["notes"][0]
