"""Make the KV caches and the attention metadata inputs of vLLM's graph.

vLLM hides both behind ops that look them up by layer name at each call. Those ops become ours, and the lookups
move in front of the graph, where they find buffers whose addresses never change.
"""

import dataclasses
import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.fx import GraphModule, Node
from vllm.distributed import get_tp_group
from vllm.v1.attention.backend import AttentionType

from ascend_compile import ops
from ascend_compile._torch.distributed import all_reduce
from ascend_compile._torch.symbolic import expression_of, free_symbols
from ascend_compile.diagnostics.costs import IS_BOOKKEEPING
from ascend_compile.diagnostics.report import Report
from ascend_compile.errors import AscendCompileError
from ascend_compile.integrations.vllm import mla
from ascend_compile.integrations.vllm.adapter import PlatformAdapter, Variant
from ascend_compile.integrations.vllm.config import layerwise_connector
from ascend_compile.integrations.vllm.graph_inputs import GraphEditor
from ascend_compile.integrations.vllm.layers import AttentionLayer, wrong_results
from ascend_compile.rewrite.nodes import example
from ascend_compile.targets.lowering import Lowering
from ascend_compile.targets.target import Target

ATTEND, _MLA = "unified_attention_with_output", "unified_mla_attention_with_output"
WHOLE_MLA = "mla_forward"
WRITES = ("unified_kv_cache_update", "unified_mla_kv_cache_update")
COLLECTIVES = frozenset({"vllm::all_reduce", "vllm::all_gather", "vllm::reduce_scatter"})
# vLLM's layers call these of our ops themselves. Each has a rule of its name.
_FUSED_BY_LAYERS = (ops.moe, ops.quantize, ops.int8_linear, ops.weight_only_linear)


def vllm_op(node: Node) -> str | None:
    name = str(node.target).split(".")
    return name[1] if node.op == "call_function" and name[0] == "vllm" else None


def has_attention(module: GraphModule) -> bool:
    return any(vllm_op(node) in (ATTEND, _MLA, WHOLE_MLA, *WRITES) for node in module.graph.nodes)


@dataclass(frozen=True)
class Lifted:
    arrange: Callable[[Sequence[Any]], list[Any]]
    """Turns the arguments of vLLM's graph into those of the new one."""
    target: Target
    """It knows how large each symbolic size may be."""
    expected_ops: frozenset[str]
    kept_layers: Sequence[AttentionLayer]
    """Those whose attention stays the platform's own, and may need the host."""
    report: Report


class Lifter(GraphEditor):
    def __init__(
        self, module: GraphModule, args: Sequence[Any], target: Target, adapter: PlatformAdapter, variant: Variant
    ) -> None:
        super().__init__(module, args)
        self._adapter, self._variant, self._options, self._report = adapter, variant, variant.options, Report()
        # vLLM lets only the number of tokens vary, though each input may have a symbol of its own for it.
        sizes = free_symbols([each for each in example(list(self.given)) if isinstance(each, Tensor | torch.SymInt)])
        self._target = dataclasses.replace(target, largest_sizes=dict.fromkeys(sizes, variant.most_tokens))
        self._expected_ops = {*COLLECTIVES, *adapter.expected_ops}
        self._kept_layers: list[AttentionLayer] = []
        self._numbers: dict[int, int] = {}

    def lifts(self) -> dict[str, Callable[..., None]]:
        """For each of vLLM's ops that is replaced, a function of its node and its arguments."""
        return {ATTEND: self._lift_attention, _MLA: self._lift_mla, "all_reduce": self._lift_all_reduce}

    def lift(self) -> Lifted:
        lifts = self.lifts()
        for node in list(self.graph.nodes):
            if (op := ops.OPS.get(node.target)) in _FUSED_BY_LAYERS:
                self._count_or_disable(node, op)
            if lift := lifts.get(vllm_op(node) or ""):
                with self.graph.inserting_before(node):
                    lift(node, *node.args, **node.kwargs)
        return Lifted(self.finish(), self._target, frozenset(self._expected_ops), self._kept_layers, self._report)

    def _count_or_disable(self, node: Node, op: ops.Op) -> None:
        if op.name not in self._options.disable_passes:
            self._report.fused[op.name] += 1
        elif op is ops.moe:
            # Its reference reads the chosen experts on the host, so it cannot be traced. It runs as one call.
            withheld = {**self._target.withheld, op.name: "is disabled"}
            self._target = dataclasses.replace(self._target, withheld=withheld)
        else:
            node.target = op.reference

    def _lift_all_reduce(self, node: Node, x: Node, group_name: str) -> None:
        """As torch's own collective, which passes and torchair know."""
        group = get_tp_group()
        if group_name == group.unique_name:
            node.replace_all_uses_with(self.call(all_reduce, x, group.device_group.group_name))
            self.graph.erase_node(node)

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
        if layer.is_captured_as_it_is() or (self._variant.keeps_platform_attention and not self._must_replace(layer)):
            return self._keep(node, layer, None)
        if reason := self._refusal(layer) or ("its output is quantised" if output_scale else None):
            return self._keep(node, layer, reason)
        if layer.module.attn_type == AttentionType.ENCODER_DECODER and key is not None:
            return self._keep(node, layer, "it writes the encoder's keys and values")
        lengths, starts = self._lengths_and_starts(layer)
        sinks = None if layer.sinks() is None else self.input(f"{layer.name}.sinks", layer.sinks)
        if layer.cache_owner is None:
            caches, table = [self.call(torch.unsqueeze, each, 0) for each in (key, value)], None
        else:
            caches, table = self._caches(layer), self._block_table(layer)
        attention = (query, *caches, table, lengths, starts, sinks, *layer.scalars())
        call = ops.Call(ops.paged_attention, example(attention))
        route = self._target.choose(call)
        if isinstance(route, str):
            return self._keep(node, layer, route)
        if reason := self._reason_against(layer, call, route):
            return self._keep(node, layer, reason)
        if layer.cache_owner == layer.name and key is not None:
            self._write(layer, key, value)
        attended = self.call(ops.paged_attention.functional, *attention)
        return self._replace(node, output, attended, kv_cache_dummy_dep)

    def _lift_mla(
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
        if self._variant.keeps_platform_mla or layer.is_captured_as_it_is():
            return self._keep(node, layer, None)
        given = [name for name, value in extras.items() if value is not None]
        if reason := self._mla_refusal(layer) or (f"it takes {', '.join(given)}" if given else None):
            return self._keep(node, layer, reason)
        ups = [self.input(f"{layer.name}.{name}", partial(getattr, layer.module, name)) for name in ("W_UK_T", "W_UV")]
        nope_dim = layer.module.qk_nope_head_dim
        queries = self.call(mla.channels, query, None, nope_dim), self.call(mla.channels, query, nope_dim, None)
        self._write(layer, self.call(torch.unsqueeze, latent, 1), rotary_key)
        self._report.fused["mla_absorb"] += 1
        attended = self.call(mla.absorbed_attention, *queries, *ups, *self._latent_pages(layer))
        return self._replace(node, output, attended, kv_cache_dummy_dep)

    def _mla_refusal(self, layer: AttentionLayer) -> str | None:
        if "mla_absorb" in self._options.disable_passes:
            return "mla_absorb is disabled"
        if reason := self._refusal(layer):
            return reason
        pages = self._latent_pages(layer)
        queries = [
            each.new_empty(self._variant.most_tokens, layer.module.num_heads, each.shape[-1])
            for each in example(pages[:2])
        ]
        call = ops.Call(ops.paged_latent_attention, (*queries, *example(pages)))
        route = self._target.choose(call)
        return route if isinstance(route, str) else self._reason_against(layer, call, route)

    def _reason_against(self, layer: AttentionLayer, call: ops.Call, route: Lowering) -> str | None:
        reason = layer.reason_against(route)
        return reason and f"{reason} ({self._target.refusals(call)})"

    def _must_replace(self, layer: AttentionLayer) -> bool:
        return self._options.attention_route != "platform" and layer.platform_fault() is not None

    def _latent_pages(self, layer: AttentionLayer) -> tuple[Any, ...]:
        return *self._caches(layer), self._block_table(layer), *self._lengths_and_starts(layer), *layer.scalars()[:3]

    def _layer(self, layer_name: Any) -> AttentionLayer:
        name = self.given.get(layer_name, layer_name)
        return self._adapter.layer(name if isinstance(name, str) else name.value)

    def _refusal(self, layer: AttentionLayer) -> str | None:
        # A connector's loads and saves are calls inside vLLM's own op.
        return "a KV connector follows its writes" if layerwise_connector(self._adapter.config) else layer.refusal()

    def _group(self, layer: AttentionLayer) -> int:
        """Layers of one cache group are handed the same metadata object."""
        return self._number(layer.metadata)

    def _number(self, shared: Any) -> int:
        return self._numbers.setdefault(id(shared), len(self._numbers))

    def _requests(self, layer: AttentionLayer) -> Any:
        requests = self.size((self._group(layer), "requests"))
        # Padding may add one request.
        most_requests = min(self._variant.most_tokens, self._adapter.config.scheduler_config.max_num_seqs) + 1
        if expression_of(requests) not in self._target.largest_sizes:
            largest = {**self._target.largest_sizes, expression_of(requests): most_requests}
            self._target = dataclasses.replace(self._target, largest_sizes=largest)
        return requests

    def _lengths_and_starts(self, layer: AttentionLayer) -> tuple[Node, Node]:
        group, requests = self._group(layer), self._requests(layer)
        lengths = self.input(f"seq_lens_{group}", layer.lengths, [requests])
        return lengths, self.input(f"query_start_loc_{group}", layer.query_starts, [requests + 1])

    def _block_table(self, layer: AttentionLayer) -> Node:
        shape = [self._requests(layer), layer.block_table().shape[1]]
        return self.input(f"block_table_{self._group(layer)}", layer.block_table, shape)

    def _caches(self, layer: AttentionLayer) -> list[Node]:
        return [
            self.input(f"{layer.cache_owner}.{kind}_cache", partial(layer.cache, index))
            for index, kind in enumerate(("key", "value"))
        ]

    def _slots(self, layer: AttentionLayer, tokens: Node) -> Node:
        return self.input(f"slot_mapping_{self._group(layer)}", layer.slots, example(tokens).shape[:1])

    def _write(self, layer: AttentionLayer, key: Node, value: Node | None) -> None:
        caches = self._caches(layer)
        written = self.call(ops.kv_write.functional, key, value, *caches, self._slots(layer, key))
        for index, cache in enumerate(caches):
            self._write_back(cache, self.call(operator.getitem, written, index))

    def _write_back(self, destination: Node, value: Node) -> None:
        self.graph.call_method("copy_", (destination, value)).meta[IS_BOOKKEEPING] = True

    def _replace(self, node: Node, output: Node, attended: Node, write: Node | None) -> None:
        self._write_back(output, attended)
        self.graph.erase_node(node)
        if write is not None and vllm_op(write) in WRITES:
            self.graph.erase_node(write)

    def _keep(self, node: Node, layer: AttentionLayer, reason: str | None) -> None:
        """Without a reason, the platform's attention is what this variant is meant to have."""
        options, report = self._options, self._report
        if options.graph_mode == "ge":
            why = reason or 'attention_route is "platform"'
            raise AscendCompileError(
                f'A GE graph cannot hold the attention of {layer.name}: {why}. Use graph_mode "aclgraph".'
            )
        if reason and layer.forced_route() == options.attention_route:
            raise AscendCompileError(
                f"The attention_route {options.attention_route!r} cannot serve {layer.name}: {reason}."
            )
        if fault := layer.platform_fault():
            raise wrong_results(layer.name, fault, reason or 'attention_route is "platform"')
        if not layer.is_captured_as_it_is():
            self._kept_layers.append(layer)
        if reason:
            report.fall_back(f"vllm.{vllm_op(node)}", f"stays the platform's own: {reason}")
        self._expected_ops.update(f"vllm::{name}" for name in (vllm_op(node), *WRITES))
