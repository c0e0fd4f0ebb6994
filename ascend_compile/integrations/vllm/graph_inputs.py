"""Add inputs and calls to a graph that Dynamo has already traced."""

from collections.abc import Callable, Hashable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.fx import GraphModule, Node, map_arg

from ascend_compile._torch.symbolic import new_symbolic_size
from ascend_compile._torch.tensors import detect_fake_mode
from ascend_compile.rewrite.nodes import example

# Tracing takes a size that happens to equal 1, or another size, to do so always. So not 2, and not a token count.
_SIZE_HINT = 37


class GraphEditor:
    def __init__(self, module: GraphModule, args: Sequence[Any]) -> None:
        self._module, self.graph = module, module.graph
        self.given = dict(zip(self.graph.find_nodes(op="placeholder"), args, strict=True))
        self._fake_mode: Any = detect_fake_mode(example(list(self.given)))
        self._inputs: dict[Hashable, Node] = {}
        self._getters: dict[Node, Callable[[], Any]] = {}
        self._sizes: dict[Hashable, Any] = {}
        for node, value in self.given.items():
            node.meta["is_weight"] = isinstance(value, torch.nn.Parameter)

    def call(self, target: Any, /, *args: Any, **kwargs: Any) -> Node:
        node = self.graph.call_function(target, args, kwargs)
        with self._fake_mode, torch.inference_mode(False), torch.no_grad():
            node.meta["example_value"] = target(*example(args), **example(kwargs))
        return node

    def call_layer(self, name: str, layer: torch.nn.Module, x: Node) -> Node:
        """The first result of one of vLLM's layers that its graph does not show. Its weights become inputs."""
        attributes = {name: each for name, each in vars(layer).items() if isinstance(each, Tensor)}
        weights = dict((*layer.named_parameters(), *layer.named_buffers()), **attributes)

        def through_layer(x: Tensor, *values: Tensor) -> Any:
            results = torch.func.functional_call(layer, dict(zip(weights, values, strict=True)), (x,))
            return results[0] if isinstance(results, tuple) else results

        return self.call(through_layer, x, *(self.input(f"{name}.{key}", partial(weights.get, key)) for key in weights))

    def inline(self, name: str, layer: torch.nn.Module, traced: GraphModule, *args: Node) -> Node:
        """The one result of a traced part of a layer. Its weights become inputs, read from the layer at each step."""
        owners = {
            id(value): (".".join(filter(None, (name, path, key))), partial(getattr, module, key))
            for path, module in layer.named_modules()
            for key, value in (*module.named_parameters(recurse=False), *vars(module).items())
        }
        copies = dict(zip(traced.graph.find_nodes(op="placeholder"), args, strict=True))
        for node in traced.graph.nodes:
            if node.op == "get_attr":
                constant = partial(getattr, traced, node.target)
                copies[node] = self.input(
                    *owners.get(id(constant()), (f"{name}.constant_{len(self._inputs)}", constant))
                )
            elif node.op == "call_function":
                operands, keywords = map_arg((node.args, node.kwargs), copies.__getitem__)
                copies[node] = self.call(node.target, *operands, **keywords)
        return copies[traced.graph.output_node().all_input_nodes[0]]

    def size(self, key: Hashable) -> Any:
        if key not in self._sizes:
            self._sizes[key] = new_symbolic_size(self._fake_mode, f"ascend_size_{len(self._sizes)}", _SIZE_HINT)
        return self._sizes[key]

    def input(self, name: str, getter: Callable[[], Any], shape: Sequence[Any] | None = None) -> Node:
        if name not in self._inputs:
            real, node = getter(), self._placeholder(name, getter)
            # Each has a fake storage of its own: that caches are parts of one allocation is no concern of the graph's.
            with self._fake_mode, torch.inference_mode(False):
                fake = torch.empty_strided(shape or real.shape, real.stride(), dtype=real.dtype, device=real.device)
            node.meta.update(example_value=fake, is_weight=isinstance(real, torch.nn.Parameter))
        return self._inputs[name]

    def number(self, name: str, getter: Callable[[], int]) -> Node:
        """An input that is a size, which the getter gives at each step."""
        if name not in self._inputs:
            self._placeholder(name, getter).meta["example_value"] = self.size(name)
        return self._inputs[name]

    def _placeholder(self, name: str, getter: Callable[[], Any]) -> Node:
        with self.graph.inserting_after([*self.given, *self._getters][-1]):
            node = self._inputs[name] = self.graph.placeholder(name.replace(".", "_"))
        self._getters[node] = getter
        return node

    def finish(self) -> Callable[[Sequence[Any]], list[Any]]:
        """The result turns the arguments of the graph as it was into those of the new one."""
        kept = []
        for index, (node, value) in enumerate(self.given.items()):
            if node.users or isinstance(value, Tensor | int):
                kept.append(index)
            else:
                self.graph.erase_node(node)
        getters = [getter for node, getter in self._getters.items() if node.users]
        for node in [node for node in self._getters if not node.users]:
            self.graph.erase_node(node)
        self._module.recompile()
        return lambda args: [*(args[index] for index in kept), *(getter() for getter in getters)]
