"""Make the KV caches and the attention metadata inputs of vLLM's graph.

vLLM hides both behind ops that look them up by layer name at each call. Those ops become ours, and the lookups
move in front of the graph, where they find buffers whose addresses never change.
"""

import operator
from collections.abc import Callable, Mapping, Sequence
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
from ascend_compile._torch.dynamo import is_erased
from ascend_compile._torch.symbolic import expression_of, free_symbols
from ascend_compile.diagnostics.costs import IS_BOOKKEEPING
from ascend_compile.diagnostics.report import LayerPlan, Report
from ascend_compile.errors import AscendCompileError
from ascend_compile.integrations.vllm import mla
from ascend_compile.integrations.vllm.adapter import PlatformAdapter, Variant
from ascend_compile.integrations.vllm.graph_inputs import GraphEditor
from ascend_compile.integrations.vllm.layers import AttentionLayer, wrong_results
from ascend_compile.integrations.vllm.plan import confirmed_plan
from ascend_compile.rewrite.nodes import example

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


def _given(extras: Mapping[str, Node | None]) -> str:
    """Our ops have none of the further operands of vLLM's, such as a scale by which to quantise the output."""
    return "; ".join(f"it takes {name}" for name, value in extras.items() if value is not None)


@dataclass(frozen=True)
class Lifted:
    arrange: Callable[[Sequence[Any]], list[Any]]
    """Turns the arguments of vLLM's graph into those of the new one."""
    largest_sizes: Mapping[Any, int]
    expected_ops: frozenset[str]
    kept_layers: Sequence[AttentionLayer]
    """Those whose attention stays the platform's own, and may need the host."""
    report: Report

    @property
    def planned_routes(self) -> frozenset[str]:
        return frozenset(each.route for each in self.report.plan.values() if each.is_ours)


class Lifter(GraphEditor):
    def __init__(self, module: GraphModule, args: Sequence[Any], adapter: PlatformAdapter, variant: Variant) -> None:
        super().__init__(module, args)
        self._adapter, self._variant, self._options, self._report = adapter, variant, variant.options, Report()
        # vLLM lets only the number of tokens vary, though each input may have a symbol of its own for it.
        sizes = free_symbols([each for each in example(list(self.given)) if isinstance(each, Tensor | torch.SymInt)])
        self._largest_sizes = dict.fromkeys(sizes, variant.most_tokens)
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
            # One lift may have taken in the nodes after its own.
            if (lift := lifts.get(vllm_op(node) or "")) and not is_erased(node):
                with self.graph.inserting_before(node):
                    lift(node, *node.args, **node.kwargs)
        return Lifted(
            self.finish(), self._largest_sizes, frozenset(self._expected_ops), self._kept_layers, self._report
        )

    def _count_or_disable(self, node: Node, op: ops.Op) -> None:
        if op.name not in self._options.disable_passes:
            self._report.fused[op.name] += 1
        # The reference of `moe` reads the chosen experts on the host, so it cannot be traced. It runs as one call.
        elif op is not ops.moe:
            node.target = op.reference

    def _lift_all_reduce(self, node: Node, x: Node, group_name: str) -> None:
        """As torch's own collective, which passes and torchair know."""
        if group_name == get_tp_group().unique_name:
            node.replace_all_uses_with(self._functional_all_reduce(x))
            self.graph.erase_node(node)

    def _functional_all_reduce(self, x: Node) -> Node:
        return self.call(all_reduce, x, get_tp_group().device_group.group_name)

    def _lift_attention(
        self,
        node: Node,
        query: Node,
        key: Node | None,
        value: Node | None,
        output: Node,
        layer_name: Any,
        *,
        kv_cache_dummy_dep: Node | None = None,
        **extras: Node | None,
    ) -> None:
        layer = self._layer(layer_name)
        crosses = layer.module.attn_type == AttentionType.ENCODER_DECODER and key is not None
        obstacle = "it writes the encoder's keys and values" if crosses else _given(extras)
        if not self._follow_plan(node, layer, obstacle).is_ours:
            return
        lengths, starts = self._lengths_and_starts(layer)
        sinks = None if layer.sinks() is None else self.input(f"{layer.name}.sinks", layer.sinks)
        if layer.cache_owner is None:
            caches, table = [self.call(torch.unsqueeze, each, 0) for each in (key, value)], None
        else:
            caches, table = self._caches(layer), self._block_table(layer)
        attention = (query, *caches, table, lengths, starts, sinks, *layer.step_scalars())
        if layer.cache_owner == layer.name and key is not None:
            self._write(layer, key, value)
        attended = self.call(ops.paged_attention.functional, *attention)
        self._replace(node, output, attended, kv_cache_dummy_dep)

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
        if not self._follow_plan(node, layer, _given(extras)).is_ours:
            return
        ups = [self.input(f"{layer.name}.{name}", partial(getattr, layer.module, name)) for name in ("W_UK_T", "W_UV")]
        nope_dim = layer.module.qk_nope_head_dim
        queries = self.call(mla.channels, query, None, nope_dim), self.call(mla.channels, query, nope_dim, None)
        self._write(layer, self.call(torch.unsqueeze, latent, 1), rotary_key)
        attended = self.call(mla.absorbed_attention, *queries, *ups, *self._latent_pages(layer))
        self._replace(node, output, attended, kv_cache_dummy_dep)

    def _latent_pages(self, layer: AttentionLayer) -> tuple[Any, ...]:
        return (
            *self._caches(layer),
            self._block_table(layer),
            *self._lengths_and_starts(layer),
            *layer.step_scalars()[:3],
        )

    def _layer(self, layer_name: Any) -> AttentionLayer:
        return self._adapter.layer(self._layer_name(layer_name))

    def _layer_name(self, operand: Any) -> str:
        name = self.given.get(operand, operand)
        return name if isinstance(name, str) else str(name.value)

    def _results(self, call: Node) -> list[Node]:
        return [self.call(operator.getitem, call, index) for index in range(len(example(call)))]

    def _group(self, layer: AttentionLayer) -> int:
        """Layers of one cache group are handed the same metadata object."""
        return self._number(layer.metadata)

    def _number(self, shared: Any) -> int:
        return self._numbers.setdefault(id(shared), len(self._numbers))

    def _requests(self, layer: AttentionLayer) -> Any:
        requests = self.size((self._group(layer), "requests"))
        self._largest_sizes[expression_of(requests)] = layer.most_requests(self._variant.most_tokens)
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

    def _follow_plan(self, node: Node, layer: AttentionLayer, obstacle: str = "") -> LayerPlan:
        plan = confirmed_plan(self._adapter, self._variant, layer, obstacle)
        self._report.plan[plan.layer, plan.step] = plan
        if not plan.is_ours:
            self._keep(node, layer, plan.reason)
        elif layer.op is not ops.paged_attention:
            # The plan has done what the rules of these names do for a model whose MLA is written out.
            self._report.fused.update(["mla_prolog"] * bool(plan.prolog) + ["mla_absorb"])
        return plan

    def _keep(self, node: Node, layer: AttentionLayer, reason: str) -> None:
        route, why = self._options.attention_route, reason or 'attention_route is "platform"'
        if self._options.graph_mode == "ge":
            raise AscendCompileError(
                f'A GE graph cannot hold the attention of {layer.name}: {why}. Use graph_mode "aclgraph".'
            )
        if reason and layer.forced_route() == route:
            raise AscendCompileError(f"The attention_route {route!r} cannot serve {layer.name}: {reason}.")
        if fault := layer.platform_fault():
            raise wrong_results(layer.name, fault, why)
        if not layer.is_captured_as_it_is():
            self._kept_layers.append(layer)
        if reason:
            self._report.fall_back(f"vllm.{vllm_op(node)}", f"stays the platform's own: {reason}")
        self._expected_ops.update(f"vllm::{name}" for name in (vllm_op(node), *WRITES))
