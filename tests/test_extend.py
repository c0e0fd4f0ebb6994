"""Ops, rules and lowerings from outside the package, through the public interface alone."""

import importlib
import json
import os
import shutil
import subprocess
import sys

import pytest
import sympy
import torch
import torch.nn.functional as F
from torch import Tensor

import ascend_compile
from ascend_compile import extend, registration
from ascend_compile.errors import AscendCompileError
from ascend_compile.extend import Argument, Call, Scalar, Value, lowering, op, require, rule, sigmoid, tanh
from ascend_compile.tools import cli
from tests.extensions import example_installed, forgetting_extensions, install_example
from tests.support import assert_as_accurate_as_eager, assert_like_eager, compiled, counting, run

x, k = Value("x"), Scalar("k")


@pytest.fixture(autouse=True)
def _own_extensions():
    with forgetting_extensions():
        yield


@pytest.fixture
def softcap():
    @op(x="... D")
    def softcap(x: Tensor, cap: float) -> Tensor:
        return (cap * torch.tanh(x.float() / cap)).to(x.dtype)

    @rule(k * tanh(x / k), name="softcap")
    def fuse(emit, x, k):
        require(k > 0, f"the cap is {k}, and the kernel needs a positive one")
        return emit(softcap, x, cap=k)

    return softcap


def capped(x):
    return torch.tanh(x / 3) * 3 + 1


def plan(model, *args, **options):
    return ascend_compile.explain(model, {"target": "npu", **options})(*args).to_dict()


def test_the_public_surface_is_listed():
    assert {"op", "rule", "lowering", "require", "Value", "Scalar", "sigmoid"} <= set(extend.__all__)
    assert {name for name in vars(extend) if not name.startswith("_")} == set(extend.__all__)


@pytest.mark.parametrize("dynamic", [False, True])
def test_an_op_with_only_a_reference_is_fused_replayed_and_reported(softcap, dynamic):
    with counting() as counts:
        result = assert_like_eager(capped, torch.randn(5, 8), dynamic=dynamic, strict=True)
    assert result.fused == {"softcap": 1} and result.ops == {"softcap_reference": 1, "aten.add.Tensor": 1}
    assert "runs as its PyTorch reference" in result.report["notes"][0] and counts["replays"] >= 1
    assert run(capped, torch.randn(3), disable_passes=["softcap"]).fused == {}


def test_a_refusal_and_a_near_miss_are_reported_once(softcap):
    result = assert_like_eager(lambda x: (torch.tanh(x / -2) * -2, torch.tanh(x / 4) * 5), torch.randn(6))
    assert result.refusals("softcap") == [
        "the cap is -2.0, and the kernel needs a positive one",
        "k is 4.0 in one place and 5.0 in another",
    ]


def test_a_rule_that_overlooks_a_widening_cast_does_not_round(softcap):
    def model(x):
        return torch.tanh(x.float() / 3) * 3

    result = run(model, given := torch.randn(64, dtype=torch.bfloat16))
    assert result.fused == {"softcap": 1}
    assert_as_accurate_as_eager(result.output, model, given)


def test_a_rule_without_a_stage_goes_before_ours_and_also_sees_what_ours_made():
    @op
    def swish(x: Tensor, slope: float) -> Tensor:
        return x * torch.sigmoid(slope * x)

    @op
    def norm_tanh(x: Tensor, eps: float) -> Tensor:
        return F.rms_norm(x, x.shape[-1:], eps=eps).tanh()

    @rule(x * sigmoid(k * x))
    def any_swish(emit, x, k):
        return emit(swish, x, k)

    @rule(tanh(Call(extend.ops.rms_norm, x, weight=None, eps=Argument("eps"))))
    def after_norm(emit, x, eps):
        return emit(norm_tanh, x, eps)

    def model(x):
        return F.rms_norm(x * torch.sigmoid(1.702 * x), [8], eps=0.1).tanh()

    assert assert_like_eager(model, torch.randn(3, 8)).fused == {"any_swish": 1, "rms_norm": 1, "after_norm": 1}


def test_a_rule_does_not_fire_on_its_own_result():
    @rule(1 - x)
    def again(emit, x):
        return emit(torch.ops.aten.rsub.Scalar, x, 1)

    assert assert_like_eager(lambda x: 1 - x, torch.randn(3)).fused == {"again": 1}


def test_lowerings_go_by_priority_within_their_limits(softcap):
    (width,) = extend.size_symbols("D")

    @lowering(softcap, target="cpu")
    def plain(x, cap):
        return cap * torch.tanh(x / cap)

    @lowering(softcap, target="cpu", priority=1, limits=[sympy.Eq(width % 4, 0)])
    def by_fours(cap, x):
        return torch.from_numpy(x.numpy() / cap).tanh().mul(cap).T.contiguous().T

    assert "by_fours" in assert_like_eager(capped, torch.randn(3, 8)).ops
    assert "plain" in assert_like_eager(capped, torch.randn(3, 7)).ops


@pytest.mark.parametrize(("priority", "route"), [(0, "private_norm"), (-1, "rms_norm")])
def test_a_lowering_can_outrank_ours_and_runs_at_each_replay(priority, route):
    calls = []

    @lowering("rms_norm", target="cpu", priority=priority)
    def private_norm(x, weight, eps):
        calls.append(x.sum().item())
        return F.rms_norm(x, x.shape[-1:], weight, eps)

    result = assert_like_eager(torch.nn.RMSNorm(8, eps=0.1), torch.randn(3, 8), strict=True)
    assert result.ops == {route: 1} and len(calls) == 3 * (route == "private_norm")


def test_a_lowering_that_returns_its_operand_or_another_shape_cannot_corrupt_a_graph():
    @op(fake=lambda x: x.new_empty(x.shape))
    def same(x: Tensor) -> Tensor:
        return x.clone()

    lowering(same, target="cpu")(lambda x: x)
    given = torch.randn(4)
    output = compiled(lambda x: same(x), graph_mode="eager")(given)
    assert torch.equal(output, given) and output.data_ptr() != given.data_ptr()
    lowering(same, target="cpu", priority=1)(lambda x: x[:2])
    with pytest.raises(AscendCompileError, match=r"gave \[\(torch.float32, \[2\]\)\], and its op gives"):
        compiled(lambda x: same(x) + 1)(given)


def test_an_op_that_writes_is_lowered_and_writes_in_place():
    @op(writes=("total",))
    def accumulate(total: Tensor, x: Tensor) -> None:
        total.add_(x)

    @lowering(accumulate, target="cpu")
    def add_in_place(total, x):
        addresses.append(total.data_ptr())
        total += x

    def model(total, x):
        accumulate(total, x * 2)
        return total + 1

    function, total, addresses = compiled(model), torch.zeros(3), []
    outputs = [function(total, torch.ones(3)) for _ in range(3)]
    assert [int(each[0]) for each in outputs] == [3, 5, 7] and set(addresses) == {total.data_ptr()}


def test_verify_names_a_wrong_lowering_and_a_wrong_rule(softcap):
    @lowering(softcap, target="cpu")
    def uncapped(x):
        return x

    with pytest.raises(AscendCompileError, match=r"lowered to uncapped .* differs from the reference"):
        compiled(capped, verify=True)(9 * torch.randn(8))

    @rule(extend.erf(x))
    def erf_as_tanh(emit, x):
        return emit(torch.ops.aten.tanh, x)

    with pytest.raises(AscendCompileError, match="The pass erf_as_tanh is the first that changes"):
        compiled(lambda x: x.erf(), verify=True)(torch.randn(8))


@pytest.mark.parametrize(
    ("capturable", "body", "reason"),
    [
        (None, lambda x: x.tanh(), None),
        (None, lambda x: x * x.data_ptr(), "is not declared with capturable=True and does not run on fake tensors"),
        (True, lambda x: x * x.data_ptr(), None),
        (False, lambda x: x.tanh(), "is declared with capturable=False"),
    ],
)
def test_an_acl_graph_holds_only_a_lowering_that_is_safe_to_capture(softcap, capturable, body, reason):
    @lowering(softcap, capturable=capturable)
    def private(x):
        return body(x)

    report = plan(capped, torch.randn(4, 8))
    assert report["routes"] == {"private": 1}
    assert [(each["op"], each["reason"][: len(reason)]) for each in report["fallbacks"]] == [
        ("private", reason)
    ] * bool(reason)


def test_a_lowering_serves_only_its_chips_and_ge_needs_one_that_it_can_trace(softcap):
    @lowering(softcap, chips=["A3"], capturable=True)
    def private(x):
        return x * x.data_ptr()

    routes = [
        plan(capped, torch.randn(4), chip=chip, graph_mode=mode)["routes"]
        for chip, mode in (("A3", "eager"), ("A2", "eager"), ("A3", "ge"))
    ]
    assert routes == [{"private": 1}, {"softcap_reference": 1}, {"softcap_reference": 1}]


def misspelt(emit, x, slop):
    return x


def doubled(x: Tensor) -> Tensor:
    return 2 * x


@pytest.mark.parametrize(
    ("define", "message"),
    [
        (lambda: rule(x * sigmoid(Scalar("slope") * x))(misspelt), "parameter 'slop'.*Did you mean 'slope'"),
        (lambda: rule(x + 1)(lambda x: x), "must take `emit` first"),
        (lambda: rule(misspelt), "A rule needs a pattern"),
        (lambda: Call(torch.relu, x), "A pattern calls an op, or an overload"),
        (lambda: Call(extend.ops.rms_norm, gamma=x), r"do not fit ascend.rms_norm.default\(x, weight"),
        (lambda: op(y="T D")(doubled), "doubled has no parameter 'y'"),
        (lambda: lowering(doubled), "A lowering needs an op"),
        (lambda: lowering("rmsnorm"), "Did you mean 'rms_norm'"),
        (lambda: lowering("rms_norm", target="gpu"), "Unknown target 'gpu'"),
        (lambda: lowering("rms_norm", chips=["a2"]), "Did you mean 'A2'"),
        (lambda: lowering("rms_norm", limits=[sympy.Symbol("W") > 1]), "'W', which is no dimension"),
        (lambda: lowering("rms_norm")(lambda x, gamma: x), "parameter 'gamma', which is no operand of rms_norm"),
    ],
)
def test_a_mistake_is_an_error_where_it_is_defined(define, message):
    with pytest.raises((TypeError, ValueError), match=message):
        define()
    assert registration.EXTENSIONS == []


@pytest.mark.parametrize(
    ("rewrite", "message"),
    [
        (lambda emit, x: None, "It must return one tensor's node"),
        (lambda emit, x: emit(torch.relu, x), "make it an op"),
        (lambda emit, x: emit(torch.ops.aten.relu_.default, x), "writes nothing"),
    ],
)
def test_a_rule_that_gives_what_passes_cannot_follow_is_an_error(rewrite, message):
    rule(tanh(x), name="mine")(rewrite)
    with pytest.raises(Exception, match=message):
        compiled(torch.nn.Tanh())(torch.randn(3))


def test_a_rule_s_setting_is_part_of_the_cache_s_key(tmp_path):
    def hits(least):
        with forgetting_extensions(), counting() as counts:

            @rule(k * tanh(x))
            def large_scale(emit, x, k):
                require(k > least, "the scale is small")
                return emit(torch.ops.aten.mul.Scalar, emit(torch.ops.aten.tanh, x), k)

            torch.compiler.reset()
            compiled(capped, cache_dir=tmp_path)(torch.randn(3))
        return counts["cache_hits"]

    assert [hits(1), hits(1), hits(5)] == [0, 1, 0]


@pytest.fixture
def site(tmp_path):
    with example_installed(tmp_path / "site") as site:
        yield site


def test_a_module_that_is_run_again_replaces_its_definitions(site):
    registration.load_extensions()
    importlib.reload(sys.modules["squared_relu"])
    assert [each.kind for each in registration.EXTENSIONS] == ["op", "rule", "lowering"]
    assert assert_like_eager(lambda x: F.relu(x) * F.relu(x), torch.randn(9)).fused == {"squared_relu": 1}


def test_an_extension_that_fails_to_load_is_named(site):
    (site / "squared_relu.py").write_text("import no_such_kernel_library")
    with pytest.raises(Exception, match=r"extension 'squared_relu' .* failed to load.*no_such_kernel_library"):
        compiled(capped)(torch.randn(3))


@pytest.mark.slow
@pytest.mark.usefixtures("without_asking_vllm")
def test_the_doctor_lists_and_checks_extensions(site, capsys):
    assert cli.main(["doctor"]) == 0
    output = capsys.readouterr().out
    assert "rule squared_relu (squared_relu), lowering triton_squared_relu (squared_relu)" in output
    assert "| squared_relu | squared_relu_reference | ok |" in output


PROGRAM = """
import json, sys, torch, ascend_compile
model, x = lambda x: torch.relu(x).square() + 1, torch.randn(4, 8)
with torch.no_grad():
    assert torch.allclose(torch.compile(model, backend="ascend", options={"cache_dir": sys.argv[1]})(x), model(x))
    hits = ascend_compile.stats()["cache_hits"]
    fused_without = lambda *passes: ascend_compile.explain(model, {"disable_passes": passes})(x).to_dict()["fused"]
    fused = fused_without("elementwise")
    if fused:
        assert not fused_without("squared_relu", "elementwise")
print(json.dumps([hits, fused]))
"""


@pytest.mark.slow
def test_the_example_fires_by_entry_point_and_editing_or_removing_it_misses_the_cache(tmp_path):
    site = install_example(tmp_path / "site")

    def in_a_new_process():
        environment = {**os.environ, "PYTHONPATH": os.pathsep.join([str(site), os.environ.get("PYTHONPATH", "")])}
        command = [sys.executable, "-c", PROGRAM, tmp_path / "cache"]
        return json.loads(subprocess.run(command, env=environment, check=True, stdout=subprocess.PIPE).stdout)

    fired = {"squared_relu": 1}
    assert [in_a_new_process(), in_a_new_process()] == [[0, fired], [1, fired]]
    source = site / "squared_relu.py"
    source.write_text(source.read_text().replace("is_served = ", "is_served = False and "))
    assert in_a_new_process() == [0, {}]
    shutil.rmtree(site)
    assert in_a_new_process() == [0, {}]
