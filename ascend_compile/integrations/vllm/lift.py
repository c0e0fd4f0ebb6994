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

_ATTEND, _ATTEND_TO_LATENTS = "unified_attention_with_output", "unified_mla_attention_with_output"
_WRITES = ("unified_kv_cache_update", "unified_mla_kv_cache_update")
# Tracing takes a size that happens to equal 1, or another size, to do so always. So not 2, and not a token count.
_SIZE_HINT = 37


def _vllm_op(node: Node) -> str | None:
    name = str(node.target).split(".")
    return name[1] if node.op == "call_function" and name[0] == "vllm" else None


def has_attention(module: GraphModule) -> bool:
    return any(_vllm_op(node) in (_ATTEND, _ATTEND_TO_LATENTS, *_WRITES) for node in module.graph.nodes)


def _latent_key(latent: Tensor, rotary_key: Tensor) -> Tensor:
    return torch.cat((latent[:, None], rotary_key), dim=-1)


def _absorbed_attention(query: Tensor, key_up: Tensor, value_up: Tensor, keys: Tensor, *rest: Any) -> Tensor:
    """Attention to the latents: each head's up-projections move from the keys and values to the query and result."""

    def by_head(x: Tensor, matrices: Tensor) -> Tensor:
        return torch.bmm(x.transpose(0, 1), matrices).transpose(0, 1)

    _, own, rank = key_up.shape
    query = torch.cat((by_head(query[..., :own], key_up), query[..., own:]), dim=-1)
    return by_head(ops.paged_attention.functional(query, keys, keys[..., :rank], *rest), value_up).flatten(1)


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
        lifts: dict[Any, Any] = {_ATTEND: self._lift_attention, _ATTEND_TO_LATENTS: self._lift_latent_attention}
        for node in list(self._graph.nodes):
            if node.target is ops.moe.functional:
                self._compilation.report.fused["moe"] += 1
            if lift := lifts.get(_vllm_op(node)):
                with self._graph.inserting_before(node):
                    lift(node, *node.args, **node.kwargs)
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
        layer = self._layer(layer_name)
        if reason := self._obstacle(layer) or ("its output is quantised" if output_scale else None):
            return self._keep(node, layer, reason)
        lengths, starts = self._lengths_and_starts(layer)
        sinks = None if layer.sinks() is None else self._input(f"{layer.name}.sinks", layer.sinks)
        if layer.cache_owner is None:
            caches, table = [self._call(torch.unsqueeze, each, 0) for each in (key, value)], None
        else:
            caches, table = self._caches(layer), self._block_table(layer)
        attention = (query, *caches, table, lengths, starts, sinks, *layer.scalars())
        call = ops.Call(ops.paged_attention, example(attention))
        route = self._compilation.target.choose(call)
        if isinstance(route, str):
            return self._keep(node, layer, route)
        if objection := layer.objection(route):
            return self._keep(node, layer, f"{objection} ({self._compilation.target.refusals(call)})")
        layer.adopt(route)
        if layer.cache_owner == layer.name and key is not None:
            self._write(layer, key, value)
        attended = self._call(ops.paged_attention.functional, *attention)
        return self._replace(node, output, attended, kv_cache_dummy_dep)

    def _lift_latent_attention(
        self,
        node: Node,
        query: Node,
        latent: Node,
        rotary_key: Node,
        output: Node,
        layer_name: Any,
        kv_cache_dummy_dep: Node | None = None,
        **extras: Node | None,
    ) -> None:
        layer = self._layer(layer_name)
        if "mla_absorb" in self._compilation.options.disable_passes:
            return self._keep(node, layer, "mla_absorb is disabled")
        given = [name for name, value in extras.items() if value is not None]
        if reason := self._obstacle(layer) or (f"it takes {', '.join(given)}" if given else None):
            return self._keep(node, layer, reason)
        key = self._call(_latent_key, latent, rotary_key)
        self._write(layer, key, self._call(torch.narrow, key, -1, 0, 0))
        weights = [
            self._input(f"{layer.name}.{name}", partial(getattr, layer.module, name)) for name in ("W_UK_T", "W_UV")
        ]
        pages = (self._caches(layer)[0], self._block_table(layer), *self._lengths_and_starts(layer))
        attended = self._call(_absorbed_attention, query, *weights, *pages, None, *layer.scalars())
        self._compilation.report.fused["mla_absorb"] += 1
        return self._replace(node, output, attended, kv_cache_dummy_dep)

    def _layer(self, layer_name: Any) -> AttentionLayer:
        name = self._given.get(layer_name, layer_name)
        return self._host.layer(getattr(name, "value", name))

    def _obstacle(self, layer: AttentionLayer) -> str | None:
        # A connector's loads and saves are calls inside vLLM's own op.
        return "a KV connector follows its writes" if self._host.config.kv_transfer_config else layer.obstacle()

    def _group(self, layer: AttentionLayer) -> int:
        """Layers of one cache group are handed the same metadata object."""
        return self._groups.setdefault(id(layer.metadata), len(self._groups))

    def _requests(self, layer: AttentionLayer) -> Any:
        requests = self._size((self._group(layer), "requests"))
        # Padding may add one request.
        most_requests = min(self._most_tokens, self._host.config.scheduler_config.max_num_seqs) + 1
        self._compilation.target.largest_sizes[requests.node.expr] = most_requests
        return requests

    def _lengths_and_starts(self, layer: AttentionLayer) -> tuple[Node, Node]:
        group, requests = self._group(layer), self._requests(layer)
        lengths = self._input(f"seq_lens_{group}", layer.lengths, [requests])
        return lengths, self._input(f"query_start_loc_{group}", layer.query_starts, [requests + 1])

    def _block_table(self, layer: AttentionLayer) -> Node:
        shape = [self._requests(layer), layer.block_table().shape[1]]
        return self._input(f"block_table_{self._group(layer)}", layer.block_table, shape)

    def _caches(self, layer: AttentionLayer) -> list[Node]:
        return [
            self._input(f"{layer.cache_owner}.{kind}_cache", partial(layer.cache, index))
            for index, kind in enumerate(("key", "value"))
        ]

    def _write(self, layer: AttentionLayer, key: Node, value: Node | None) -> None:
        caches = self._caches(layer)
        slots = self._input(f"slot_mapping_{self._group(layer)}", layer.slots, example(key).shape[:1])
        written = self._call(ops.kv_write.functional, key, value, *caches, slots)
        for index, cache in enumerate(caches):
            self._graph.call_method("copy_", (cache, self._call(operator.getitem, written, index)))

    def _replace(self, node: Node, output: Node, attended: Node, write: Node | None) -> None:
        self._graph.call_method("copy_", (output, attended))
        self._graph.erase_node(node)
        if write is not None and _vllm_op(write) in _WRITES:
            self._graph.erase_node(write)

    def _keep(self, node: Node, layer: AttentionLayer, reason: str) -> None:
        if self._compilation.options.graph_mode == "ge":
            raise AscendCompileError(
                f'A GE graph cannot hold the attention of {layer.name}: {reason}. Use graph_mode "aclgraph".'
            )
        self.kept_layers.append(layer)
        self._compilation.report.fall_back(f"vllm.{_vllm_op(node)}", f"stays the platform's own: {reason}")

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
