"""Each private name of torch that we use still does what we use it for."""

import pytest
import torch
from torch.autograd import forward_ad
from torch.multiprocessing.reductions import StorageWeakRef

from ascend_compile import _torch

aten = torch.ops.aten


def test_operator_introspection():
    assert _torch.schema(aten.add_.Tensor).is_mutable
    assert _torch.is_composite(aten.linear.default) and not _torch.is_composite(aten.mm.default)
    assert _torch.to_out_variant(aten.mul.Tensor) is aten.mul.out
    assert _torch.get_out_arg_names(aten.mul.out) == ["out"]
    assert isinstance(aten.mm, _torch.OpOverloadPacket) and isinstance(aten.mm.default, _torch.OpOverload)
    assert isinstance(_torch.auto_functionalized_v2, _torch.HigherOrderOperator)


def test_calls_below_a_dispatch_mode():
    seen = []

    class Log(_torch.TorchDispatchMode):
        def __torch_dispatch__(self, op, types, args=(), kwargs=None):
            seen.append(op)
            return op(*args, **(kwargs or {}))

    x = torch.ones(2, 2)
    with Log():
        _torch.call_composite(aten.matmul.default, x, x)
        with _torch.outside_dispatch_modes():
            x.sin()
    assert seen == [aten.mm.default]
    assert torch.equal(_torch.call_cpu_kernel(aten.neg.default, x), -x)


def test_storages():
    x = torch.arange(4.0)
    assert _torch.storage_id(x) == _torch.storage_id(x[1:]) != _torch.storage_id(x.clone())
    borrowed = torch.empty(0).set_(_torch.borrow_cpu_storage(x.data_ptr(), 16))
    assert borrowed.data_ptr() == x.data_ptr()
    assert _torch.compute_required_storage_length((2, 2), (5, 1), 0) == 7
    reference = StorageWeakRef(x.untyped_storage())
    assert _torch.revive_storage(reference.cdata).data_ptr() == x.data_ptr()
    del x
    assert _torch.revive_storage(reference.cdata) is None


def test_autocast_and_subclasses():
    with torch.autocast("cpu"):
        assert _torch.any_autocast_enabled()
        with _torch.disable_autocast():
            assert not _torch.any_autocast_enabled()
    from torch.testing._internal.two_tensor import TwoTensor

    assert _torch.intercepts_ops(TwoTensor(torch.ones(1), torch.ones(1)))
    assert not _torch.intercepts_ops(torch.nn.Parameter(torch.ones(1)))


def test_what_dynamo_and_aot_autograd_tell_us():
    class Model(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.weight, self.eps = torch.nn.Parameter(torch.ones(3)), 0.5

        def forward(self, x, scale):
            x.add_(self.weight * scale + self.eps)
            view = x[0]
            torch._dynamo.graph_break()
            return view

    seen = {}

    def backend(module, inputs):
        nodes = {_torch.input_name(node): node for node in module.graph.find_nodes(op="placeholder")}
        seen["static"] = [name for name, node in nodes.items() if _torch.has_static_address(node)]
        seen["floats"] = {name: origin for name, node in nodes.items() if (origin := _torch.float_origin(node))}
        seen["break"] = _torch.graph_break_reason(module)
        size = _torch.new_symbolic_size(_torch.detect_fake_mode(inputs), "extra", 5)
        assert isinstance(size, torch.SymInt) and size.node.hint == 5

        def compiler(functional, convention):
            seen["convention"] = convention
            return functional.forward

        return _torch.functionalise(module, inputs, compiler)

    torch.compile(Model(), backend=backend, dynamic=True)(torch.zeros(2, 3), 2.0)
    assert seen["static"] == ["self.weight"]
    assert seen["floats"] == {"scale": "argument", "self.eps": "constant"}
    assert "graph_break" in seen["break"]
    assert not seen["convention"].direct and seen["convention"].aliasing_outputs == {0}


def test_dynamo_s_graph_shows_where_a_setting_changes():
    def model(x):
        with torch.autocast("cpu"):
            return x.sin()

    def backend(module, _):
        seen.extend(map(_torch.changes_no_setting, module.graph.nodes))
        return module

    seen = []
    torch.compile(model, backend=backend)(torch.ones(2))
    assert seen == [True, False, True, False, True]


def test_transforms_show_in_the_process_in_tensors_and_in_dynamo_s_graph():
    seen = []

    def look(x):
        seen.append((_torch.inside_transform(), _torch.is_transformed(x), _torch.is_plain(x)))
        return x

    look(x := torch.ones(2)), torch.vmap(look)(x)
    with forward_ad.dual_level():
        look(forward_ad.make_dual(x, x))
    assert seen == [(False, False, True), (True, True, False), (True, False, True)]

    def model(x):
        with forward_ad.dual_level():
            return forward_ad.unpack_dual(forward_ad.make_dual(x, x).sin()).tangent

    def backend(module, _):
        found.append(_torch.has_dual_tensors(module))
        return module

    found = []
    torch.compile(model, backend=backend)(x), torch.compile(lambda x: x.sin(), backend=backend)(x)
    assert found == [True, False]


def test_what_decides_how_a_call_is_traced():
    assert _torch.is_traced_through(aten.linear.default) and not _torch.is_traced_through(negate_in_place._opoverload)
    usual = _torch.tracing_settings()
    with torch.nn.attention.sdpa_kernel(torch.nn.attention.SDPBackend.MATH):
        assert _torch.tracing_settings() != usual


def test_a_float_that_varies_keeps_its_symbol_once_it_is_guarded():
    def backend(module, _):
        items = [_torch.symbolic_item(node.meta["example_value"]) for node in module.graph.find_nodes(op="placeholder")]
        (item,) = (each for each in items if each is not None)
        seen.extend((float(item), len(_torch.symbols_of(item))))
        return module

    seen = []
    torch.compile(lambda x, factor: x * factor, backend=backend, dynamic=True)(torch.ones(2), 1.5)
    assert seen == [1.5, 1]


@torch.library.custom_op("tests::negate_in_place", mutates_args=["x"])
def negate_in_place(x: torch.Tensor) -> None:
    x.neg_()


def test_inputs_with_separate_storages_are_not_merged_and_a_written_view_has_its_offset():
    def backend(module, inputs):
        def compiler(functional, convention):
            offsets = [each for node in functional.graph.nodes for each in _torch.view_offsets(node)]
            seen.extend((convention.direct, convention.written_by_wrappers, offsets))
            return functional.forward

        return _torch.functionalise(module, _torch.with_separate_storages(inputs), compiler)

    def model(x, y):
        negate_in_place(x.view(2, 2)[:, 1])
        return x + y

    seen, memory = [], torch.ones(8)
    torch.compile(model, backend=backend)(memory[2:6], memory[:4])
    assert seen == [True, set(), [3]]


def test_a_float64_scalar_makes_dynamo_trace_no_second_time():
    def backend(module, inputs):
        graphs.append(module)
        return _torch.functionalise(module, inputs, lambda functional, _: functional.forward)

    def advance(total):
        total.add_(1)

    graphs, total = [], torch.zeros((), dtype=torch.float64)
    torch.compile(advance, backend=backend)(total)
    assert len(graphs) == 1 and total == 1


def test_an_erased_node_says_so():
    graph = torch.fx.Graph()
    node = graph.placeholder("x")
    assert not _torch.is_erased(node)
    graph.erase_node(node)
    assert _torch.is_erased(node)


@pytest.mark.parametrize("name", _torch.__all__)
def test_each_imported_name_is_callable(name):
    assert callable(getattr(_torch, name))
