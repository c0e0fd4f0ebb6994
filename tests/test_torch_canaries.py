"""Each private name of torch that we use still does what we use it for."""

import pytest
import torch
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


def test_an_erased_node_says_so():
    graph = torch.fx.Graph()
    node = graph.placeholder("x")
    assert not _torch.is_erased(node)
    graph.erase_node(node)
    assert _torch.is_erased(node)


@pytest.mark.parametrize("name", _torch.__all__)
def test_each_imported_name_is_callable(name):
    assert callable(getattr(_torch, name))
