"""What a user of torch.compile may count on: the compiled model behaves as the eager one."""

import copy
import gc
import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch import nn

import ascend_compile
from ascend_compile.errors import FallbackError
from ascend_compile.runtime.replay import MOST_GRAPHS
from ascend_compile.targets.cpu.graph import DEVICE
from tests.support import compiled, counting, live_graphs, poison

CALLS = []


@torch.library.custom_op("tests::logged_double", mutates_args=())
def logged_double(x: torch.Tensor) -> torch.Tensor:
    CALLS.append(tuple(x.shape))
    return x * 2


logged_double.register_fake(torch.empty_like)


class Mlp(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.up, self.down = nn.RMSNorm(32), nn.Linear(32, 48), nn.Linear(48, 32)

    def forward(self, x):
        hidden = self.up(self.norm(x))
        return self.down(hidden * torch.sigmoid(1.702 * hidden)).tanh()


def test_an_earlier_output_is_never_overwritten():
    model, inputs = Mlp(), torch.randn(5, 3, 32)
    function = compiled(model)
    with counting() as counts:
        outputs = [function(x.clone()) for x in inputs]
    assert counts["replays"] == 4
    torch.testing.assert_close(outputs, [model(x) for x in inputs])


def test_outputs_alias_each_other_and_the_inputs_as_in_eager():
    def model(x):
        y = x + 1
        return y, y[1], x + 1, x[0], x.clone()

    function = compiled(model)
    for _ in range(3):
        x = torch.randn(3, 4)
        expected = model(x.clone())
        y, row, twin, view, snapshot = function(x)
        y.zero_(), x.zero_()
        assert not row.any() and not view.any()
        torch.testing.assert_close((twin, snapshot), (expected[2], expected[4]))


@pytest.mark.parametrize(
    "change",
    [
        lambda model: model.up.weight.mul_(2),
        lambda model: model.up.weight.data.copy_(torch.randn(48, 32)),
        lambda model: setattr(model.up.weight, "data", torch.randn(48, 32)),
        lambda model: setattr(model.norm, "weight", nn.Parameter(torch.randn(32))),
        lambda model: model.down.bias.detach().numpy().fill(0.5),
        lambda model: model.load_state_dict(Mlp().state_dict()),
        lambda model: model.load_state_dict(Mlp().state_dict(), assign=True),
        lambda model: setattr(model.norm, "eps", 0.5),
    ],
)
def test_a_changed_weight_is_seen_by_the_next_call(change):
    model, x = Mlp(), torch.randn(3, 32)
    function = compiled(model)
    before = [function(x) for _ in range(2)][-1]
    change(model)
    assert not torch.allclose(model(x), before)
    for _ in range(3):
        torch.testing.assert_close(function(x), model(x))


def test_two_instances_of_a_class_keep_their_own_weights():
    models, x = [Mlp(), Mlp()], torch.randn(3, 32)
    functions = [compiled(model) for model in models]
    for _ in range(4):
        torch.testing.assert_close([function(x) for function in functions], [model(x) for model in models])


def test_a_graph_does_not_keep_the_weights_alive():
    model = Mlp()
    function = compiled(model)
    function(torch.randn(3, 32)), function(torch.randn(3, 32))
    memory = weakref.ref(model.up.weight.untyped_storage())
    model.up.weight.data = torch.randn(48, 32)
    gc.collect()
    assert memory() is None


def test_side_effects_happen_once_a_call():
    steps = torch.zeros(())

    def model(x):
        steps.add_(1)
        x.mul_(2)
        return logged_double(x)

    function, x = compiled(model), torch.ones(3)
    CALLS.clear()
    with counting() as counts:
        for call in range(1, 5):
            version = x._version
            assert torch.equal(function(x), torch.full((3,), 2.0 ** (call + 1)))
            assert (int(steps), len(CALLS)) == (call, call)
            assert x._version > version
    assert counts["replays"] > 0


def test_numbers_given_as_arguments_are_never_frozen():
    def model(x, start, scale):
        return (x[start : start + 2] + start) * scale

    function, x = compiled(model), torch.randn(8, 4)
    with counting() as counts:
        for start, scale in [(0, 0.5), (2, 1.5), (3, 2.5), (5, 0.1)] * 4:
            torch.testing.assert_close(function(x, start, scale), model(x, start, scale))
    assert counts["replays"] > 0


@pytest.mark.parametrize(
    ("model", "replays"),
    [
        (lambda x, at: (x * 2, at + 1, at), True),
        (lambda x, at: x[torch.arange(2) + at] * (torch.arange(4) <= at - 2), True),
        (lambda x, at: x[torch.arange(at, at + 6, 2) % 9] + torch.arange(-at, 4 - at), True),
        (lambda x, at: x[torch.tensor([at])] + torch.full((1, 4), 3 * at), True),
        (lambda x, at: x.int().sum(dtype=torch.int32) + at, False),
        (lambda x, at: (x[:at] + torch.arange(at)[:, None].add(at), at + 1), False),
        (lambda x, at: x[at] + torch.tensor(at), False),
        (lambda x, at: (x.roll(at + 1, 0) + torch.tensor(at + 1), at + 1), False),
    ],
    ids=["counted", "mask", "range", "filled", "promoted", "size", "offset", "frozen too"],
)
def test_a_position_that_is_only_a_value_needs_no_graph_of_its_own(model, replays, tmp_path):
    x = torch.randn(16, 4)
    for _ in ("compiled", "from the cache"):
        torch.compiler.reset()
        function = compiled(model, cache_dir=tmp_path)
        function(x, 2), function(x, 3), function(x, 4)
        with counting() as counts:
            for at in range(5, 12):
                torch.testing.assert_close(function(x, at), model(x, at), rtol=0, atol=0)
        assert counts["replays"] == (7 if replays else 0)


@torch._dynamo.config.patch(capture_dynamic_output_shape_ops=True)
def test_a_position_may_fill_a_shape_that_depends_on_data():
    def model(x, at):
        found = (x > 0).nonzero()
        return torch.full(found.shape, at), torch.arange(at, at + len(found))

    function = compiled(model)
    for at in range(2, 6):
        x = torch.randn(8)
        torch.testing.assert_close(function(x, at), model(x, at))


def test_random_numbers_are_eager_s_on_every_call():
    def model(x):
        return nn.functional.dropout(x, 0.5) + torch.rand_like(x) - torch.rand_like(x) + torch.randn(4)

    def draws(function):
        torch.manual_seed(1)
        return [function(torch.ones(3, 4)) for _ in range(4)]

    with counting() as counts:
        actual = draws(compiled(model))
    assert counts["replays"] == 3
    torch.testing.assert_close(actual, draws(model))


def test_rows_are_never_padded():
    def model(x):
        return logged_double(x).softmax(0) - x.mean(0)

    function, sizes = compiled(model, dynamic=True), [3, 5, 7, 3, 5, 7, 3, 5, 7]
    inputs = [torch.randn(rows, 4) for rows in sizes]
    CALLS.clear()
    outputs = [function(x) for x in inputs]
    assert [(rows, 4) for rows in sizes] == CALLS
    torch.testing.assert_close(outputs, [model(x) for x in inputs])


def test_inputs_may_move_and_have_any_strides():
    def model(x):
        return (x * torch.sigmoid(1.702 * x)).sum(0)

    function = compiled(model, dynamic=True)
    views = [lambda x: x, lambda x: x.T, lambda x: x[3:, ::2], lambda x: x[:1].expand(4, -1)]
    with counting() as counts:
        for view in views:
            for x in [torch.randn(300, 310) for _ in range(4)]:
                torch.testing.assert_close(function(view(x)), model(view(x)), rtol=1e-4, atol=1e-4)
    assert counts["replays"] >= len(views)


def test_threads_may_call_at_once():
    model, inputs = Mlp(), [torch.randn(64, 32) for _ in range(200)]
    function = compiled(model)
    function(inputs[0])
    with ThreadPoolExecutor(4) as pool:
        outputs = list(pool.map(torch.no_grad()(function), inputs))
    torch.testing.assert_close(outputs, [model(x) for x in inputs])


@torch.enable_grad()
def test_training_falls_back_correct_and_reported():
    model, x = Mlp(), torch.randn(3, 32)
    reference = copy.deepcopy(model)
    compiled(model)(x).sum().backward()
    reference(x).sum().backward()
    torch.testing.assert_close([p.grad for p in model.parameters()], [p.grad for p in reference.parameters()])
    (fallback,) = ascend_compile.explain(model)(x).to_dict()["fallbacks"]
    assert "torch.no_grad()" in fallback["reason"]
    with pytest.raises(Exception, match="records gradients") as raised:
        compiled(model, strict=True)(x)
    assert isinstance(raised.value.inner_exception, FallbackError)


def test_an_unknown_op_falls_back_correct_and_reported():
    def model(x):
        return logged_double(x.relu()) + 1

    x = torch.randn(5)
    assert torch.equal(compiled(model)(x), model(x))
    (fallback,) = ascend_compile.explain(model)(x).to_dict()["fallbacks"]
    assert fallback["op"] == "tests.logged_double.default"


@pytest.mark.parametrize("traced", [False, True])
def test_data_dependent_shapes_fall_back_correct_and_reported(traced):
    def model(x):
        x = x * torch.sigmoid(1.702 * x)
        return x[x > 0] * 2

    with torch._dynamo.config.patch(capture_dynamic_output_shape_ops=traced):
        function = compiled(model, fullgraph=False)
        for x in torch.randn(4, 20):
            torch.testing.assert_close(function(x), model(x))
        report = ascend_compile.explain(model)(x).to_dict()
    assert report["fused"] == {"quick_gelu": 1, "elementwise": 1}
    assert any("ynamic shape" in each["reason"] or "depends on data" in each["reason"] for each in report["fallbacks"])


def test_control_flow_on_a_tensor_is_not_frozen():
    def model(x):
        return torch.cond(x.sum() > 0, torch.sin, torch.cos, (x,))

    function = compiled(model)
    for x in (torch.ones(3), torch.ones(3), -torch.ones(3)):
        assert torch.equal(function(x), x.sin() if x.sum() > 0 else x.cos())


@pytest.mark.parametrize("mode", [torch.inference_mode, lambda: torch.autocast("cpu", torch.bfloat16)])
def test_inference_mode_and_autocast(mode):
    model, x = Mlp(), torch.randn(3, 32)
    function = compiled(model)
    with counting() as counts, mode():
        for _ in range(3):
            torch.testing.assert_close(function(x), model(x), atol=2e-2, rtol=0)
    assert counts["replays"] == 2
    torch.testing.assert_close(function(x), model(x))


def test_captured_graphs_are_bounded_in_number_and_share_memory():
    model, before = Mlp(), live_graphs()
    function = compiled(model, dynamic=True)
    largest = torch.randn(200, 32)
    function(largest), function(largest)
    used = DEVICE.pool.used_bytes
    for rows in range(2, 2 + MOST_GRAPHS + 10):
        x = torch.randn(rows, 32)
        for _ in range(9):
            poison(DEVICE.pool)
            torch.testing.assert_close(function(x), model(x))
    assert live_graphs() - before == MOST_GRAPHS
    assert DEVICE.pool.used_bytes == used


@pytest.mark.parametrize(
    "model",
    [
        lambda x: (x[1:].view(torch.int16), x + 1),
        lambda x: (torch.view_as_complex(x.view(4, 2, 2)), x + 1),
        lambda x: torch.complex(x, x + 1).conj(),
        lambda x: torch.complex(x, x + 1).conj().imag,
    ],
    ids=["bits of an input", "complex view of an input", "conjugate", "negative view"],
)
def test_outputs_that_reinterpret_memory_keep_their_meaning(model):
    run = compiled(model)
    for _ in range(3):
        x = torch.randn(4, 4)
        torch.testing.assert_close(run(x), model(x))


@pytest.mark.parametrize("way", ["compile", "cache hit", "verify", "explain", "benchmark_passes"])
def test_nothing_of_ours_blocks_a_swap_of_tensors(way, tmp_path):
    model, x = torch.nn.Sequential(Mlp(), Mlp()), torch.randn(3, 32)

    def step(x):
        return model(x)

    fast = compiled(step, verify=way == "verify", cache_dir=tmp_path)
    if way == "cache hit":
        fast(x), torch.compiler.reset()
    elif way in ("explain", "benchmark_passes"):
        getattr(ascend_compile, way)(step)(x)
    fast(x), fast(x), gc.collect()
    for each in (x, *model.parameters()):
        torch.utils.swap_tensors(each, type(each)(torch.randn_like(each)))
    torch.testing.assert_close(fast(x), model(x), rtol=1e-4, atol=1e-3)
