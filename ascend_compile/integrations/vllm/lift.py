"""Make the KV caches and the attention metadata inputs of vLLM's graph.

vLLM hides both behind ops that look them up by layer name at each call. Those ops become ours, and the lookups
move in front of the graph, where they find buffers whose addresses never change.
"""

import operator
from collections.abc import Callable, Hashable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.fx import GraphModule, Node
from torch.fx.experimental.symbolic_shapes import free_symbols

from ascend_compile import ops
from ascend_compile._torch import detect_fake_mode, new_symbolic_size
from ascend_compile.errors import AscendCompileError
from ascend_compile.integrations.vllm.host import Host
from ascend_compile.integrations.vllm.layers import AttentionLayer
from ascend_compile.passes.retarget import example
from ascend_compile.pipeline import Compilation

_ATTEND = "unified_attention_with_output"
# Tracing takes a size that happens to equal 1, or another size, to do so always. So not 2, and not a token count.
_SIZE_HINT = 37
_WRITE = "unified_kv_cache_update"


def _vllm_op(node: Node) -> str | None:
    name = str(node.target).split(".")
    return name[1] if node.op == "call_function" and name[0] == "vllm" else None


def has_attention(module: GraphModule) -> bool:
    return any(_vllm_op(node) in (_ATTEND, _WRITE) for node in module.graph.nodes)


class Lifter:
    def __init__(
        self, module: GraphModule, args: Sequence[Any], compilation: Compilation, host: Host, most_tokens: int
    ) -> None:
        self._host, self._most_tokens = host, most_tokens
        self.kept_layers: list[AttentionLayer] = []
        self._module, self._graph, self._compilation = module, module.graph, compilation
        self._given = dict(zip(self._graph.find_nodes(op="placeholder"), args, strict=True))
        self._fake_mode: Any = detect_fake_mode(example(list(self._given)))
        self._inputs: dict[Hashable, Node] = {}
        self._getters: dict[Node, Callable[[], Tensor]] = {}
        self._sizes: dict[Hashable, Any] = {}
        self._groups: dict[int, int] = {}

    def lift(self) -> Callable[[Sequence[Any]], list[Any]]:
        """Rewrite the graph. The result turns the arguments of vLLM's graph into those of the new one."""
        # vLLM lets only the number of tokens vary, though each input may have a symbol of its own for it.
        sizes = free_symbols([each for each in example(list(self._given)) if isinstance(each, Tensor | torch.SymInt)])
        self._compilation.target.largest_sizes.update(dict.fromkeys(sizes, self._most_tokens))
        for node in list(self._graph.nodes):
            if _vllm_op(node) == _ATTEND:
                with self._graph.inserting_before(node):
                    self._lift_attention(node, *node.args, **node.kwargs)
        kept = []
        for index, (node, value) in enumerate(self._given.items()):
            if node.users or isinstance(value, Tensor | int):
                kept.append(index)
            else:
                self._graph.erase_node(node)
        getters = [getter for node, getter in self._getters.items() if node.users]
        for node in [node for node in self._getters if not node.users]:
            self._graph.erase_node(node)
        self._module.recompile()
        return lambda args: [*(args[index] for index in kept), *(getter() for getter in getters)]

    def _lift_attention(
        self,
        node: Node,
        query: Node,
        key: Node | None,
        value: Node | None,
        output: Node,
        layer_name: Any,
        output_scale: Node | None = None,
        output_block_scale: Node | None = None,
        kv_cache_dummy_dep: Node | None = None,
    ) -> None:
        name = self._given.get(layer_name, layer_name)
        layer = self._host.layer(getattr(name, "value", name))
        if reason := layer.obstacle() or ("its output is quantised" if output_scale else None):
            return self._keep(layer, reason)
        tokens = example(query).shape[0]
        # Layers of one cache group are handed the same metadata object.
        group = self._groups.setdefault(id(layer.metadata), len(self._groups))
        requests = self._size((group, "requests"))
        # Padding may add one request.
        most_requests = min(self._most_tokens, self._host.config.scheduler_config.max_num_seqs) + 1
        self._compilation.target.largest_sizes[requests.node.expr] = most_requests
        lengths = self._input(f"seq_lens_{group}", layer.lengths, [requests])
        starts = self._input(f"query_start_loc_{group}", layer.query_starts, [requests + 1])
        sinks = None if layer.sinks() is None else self._input(f"{layer.name}.sinks", layer.sinks)
        if layer.cache_owner is None:
            caches, table = [self._call(torch.unsqueeze, each, 0) for each in (key, value)], None
        else:
            caches = [
                self._input(f"{layer.cache_owner}.{kind}_cache", partial(layer.cache, index))
                for index, kind in enumerate(("key", "value"))
            ]
            table = self._input(f"block_table_{group}", layer.block_table, [requests, layer.block_table().shape[1]])
        attention = (query, *caches, table, lengths, starts, sinks, *layer.scalars())
        call = ops.Call(ops.paged_attention, example(attention))
        route = self._compilation.target.choose(call)
        if isinstance(route, str):
            return self._keep(layer, route)
        if objection := layer.objection(route):
            return self._keep(layer, f"{objection} ({self._compilation.target.refusals(call)})")
        layer.adopt(route)
        if layer.cache_owner == layer.name and key is not None:
            slots = self._input(f"slot_mapping_{group}", layer.slots, [tokens])
            written = self._call(ops.kv_write.functional, key, value, *caches, slots)
            for index, cache in enumerate(caches):
                self._graph.call_method("copy_", (cache, self._call(operator.getitem, written, index)))
        self._graph.call_method("copy_", (output, self._call(ops.paged_attention.functional, *attention)))
        self._graph.erase_node(node)
        if kv_cache_dummy_dep is not None and _vllm_op(kv_cache_dummy_dep) == _WRITE:
            self._graph.erase_node(kv_cache_dummy_dep)
        return None

    def _keep(self, layer: AttentionLayer, reason: str) -> None:
        if self._compilation.options.graph_mode == "ge":
            raise AscendCompileError(
                f'A GE graph cannot hold the attention of {layer.name}: {reason}. Use graph_mode "aclgraph".'
            )
        self.kept_layers.append(layer)
        self._compilation.report.fall_back(f"vllm.{_ATTEND}", f"stays the platform's own: {reason}")

    def _call(self, target: Any, *args: Any) -> Node:
        node = self._graph.call_function(target, args)
        with self._fake_mode:
            node.meta["example_value"] = target(*example(args))
        return node

    def _size(self, key: Hashable) -> Any:
        if key not in self._sizes:
            self._sizes[key] = new_symbolic_size(self._fake_mode, f"ascend_size_{len(self._sizes)}", _SIZE_HINT)
        return self._sizes[key]

    def _input(self, name: str, getter: Callable[[], Any], shape: Sequence[Any] | None = None) -> Node:
        if name not in self._inputs:
            real = getter()
            with self._graph.inserting_after([*self._given, *self._getters][-1]):
                node = self._inputs[name] = self._graph.placeholder(name.replace(".", "_"))
            # Each has a fake storage of its own: that caches are parts of one allocation is no concern of the graph's.
            with self._fake_mode, torch.inference_mode(False):
                fake = torch.empty_strided(shape or real.shape, real.stride(), dtype=real.dtype, device=real.device)
            node.meta["example_value"] = fake
            self._getters[node] = getter
        return self._inputs[name]
