"""vllm-ascend runs a block of experts as one custom op. Its parts take its place, so that passes can fuse them."""

import operator
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch.fx import GraphModule, Node
from vllm.distributed import get_tp_group
from vllm_ascend.ascend_forward_context import MoECommType

from ascend_compile import ops
from ascend_compile._torch.symbolic import expression_of
from ascend_compile._torch.tensors import storage_id
from ascend_compile.errors import AscendCompileError
from ascend_compile.foreign import read
from ascend_compile.integrations.vllm.adapter import PlatformAdapter, Variant
from ascend_compile.integrations.vllm.ascend import exchange, expert_parts
from ascend_compile.integrations.vllm.ascend.tracing import trace
from ascend_compile.integrations.vllm.lift import Lifter, vllm_op
from ascend_compile.rewrite.emit import Refused, require
from ascend_compile.rewrite.nodes import calls, example
from ascend_compile.targets.npu.runtime import side_stream

_SUM_OF_SHARED, _SUM_OF_BOTH = "maybe_all_reduce_shared_expert", "maybe_all_reduce_tensor_model_parallel"


class ExpertLifter(Lifter):
    def __init__(self, module: GraphModule, args: Sequence[Any], adapter: PlatformAdapter, variant: Variant) -> None:
        super().__init__(module, args, adapter, variant)
        self._expected_ops.update(exchange.NAMES)
        self._is_for_ge = self._options.graph_mode == "ge"
        self._summed_at_the_end: set[str] = set()
        """The layers whose routed and shared results are both this rank's part of a sum, in every step."""

    def lifts(self) -> dict[str, Callable[..., None]]:
        return super().lifts() | {
            **dict.fromkeys(("moe_forward", "moe_forward_shared", "ascend_moe_forward_shared_sp"), self._lift_experts),
            _SUM_OF_SHARED: self._lift_sum_of_shared,
            _SUM_OF_BOTH: self._lift_sum_of_both,
            "muls_add": self._lift_scaled_add,
        }

    def _lift_all_reduce(self, node: Node, x: Node, group_name: str) -> None:
        """In place, where nothing reads the parts again. A quantised all-reduce makes a new tensor in any case."""
        is_plain = group_name == get_tp_group().unique_name and not exchange.quantises_sums()
        if is_plain and example(x).is_contiguous() and _is_last_reader(node, x):
            self.call(exchange.all_reduce_, x)
            self._put(x, node)

    def _lift_sum_of_shared(self, node: Node, _shared: Node, layer: str) -> None:
        if layer in self._summed_at_the_end:
            self.graph.erase_node(node)

    def _lift_sum_of_both(self, node: Node, x: Node, layer: str) -> None:
        if layer not in self._summed_at_the_end:
            return
        if self._is_for_ge:
            self._write_back(x, self._functional_all_reduce(x))
        else:
            self.call(exchange.all_reduce_, x)
        self.graph.erase_node(node)

    def _lift_scaled_add(self, node: Node, routed: Node, shared: Node, scale: float) -> None:
        self._put(self.call(operator.add, self.call(operator.mul, routed, scale), shared), node)

    def _put(self, new: Node, old: Node) -> None:
        old.replace_all_uses_with(new)
        self.graph.erase_node(old)

    def _lift_experts(self, node: Node, *operands: Any) -> None:
        try:
            require("moe" not in self._options.disable_passes, "disable_passes names moe")
            self._open_experts(node, *operands)
        except Refused as refusal:
            self._keep_closed("A block of experts stays vllm-ascend's own op", refusal)
        else:
            self._report.fused["moe"] += 1

    def _keep_closed(self, what: str, refusal: Refused) -> None:
        if self._is_for_ge:
            raise AscendCompileError(f'A GE graph cannot hold these experts: {refusal}. Use graph_mode "aclgraph".')
        self._report.note(f"{what}: {refusal}.")

    def _open_experts(
        self, node: Node, x: Node, logits: Node, shared_x: Node | None, token_ids: Node | None, name: Any, width: int
    ) -> None:
        """It refuses the whole block before it changes the graph."""
        layer, config = self._layer_name(name), self._adapter.config
        require(layer != "from_forward_context", "VLLM_USE_LAYERNAME=0 hides which layer it is")
        runner = exchange.runner_named(layer)
        expert_parts.require_separate_parts(runner, config)
        require(example(x).dim() == 2 and not width, "its tokens are not the rows of an unpadded matrix")
        shared_x = shared_x or x
        gate = runner.gate and self._trace(expert_parts.gate, runner, shared_x, logits)
        own = self._shared_experts(runner, shared_x) if runner.ascend_shared_experts else None
        logits = self.inline(layer, runner, gate, shared_x, logits) if gate else logits
        results = {each.args[1]: each for each in node.users} if own else {1: node}
        try:
            require(token_ids is None, "the router reads the tokens' ids")
            routed = self._open_routed_experts(runner, x, logits)
        except Refused as refusal:
            self._keep_closed("Routed experts stay one op of vllm-ascend's code", refusal)
            if own and self._add_to_shared(results, own, x, logits, token_ids, layer):
                self.graph.erase_node(node)
                return
            routed = self.call(exchange.routed_experts, x, logits, token_ids, layer)
        if own and read(runner, "_shared_gate_add_enabled"):
            routed = self.call(operator.add, routed, own)
        for index, old in results.items():
            self._put(routed if index or not own else own, old)
        if own:
            self.graph.erase_node(node)

    def _trace(self, part: Callable[..., Any], runner: Any, *operands: Node) -> GraphModule:
        traced = trace(partial(part, runner), example(operands), self._variant.most_tokens)
        for node in traced.graph.nodes if self._is_for_ge else ():
            require(not str(node.target).startswith("_C_ascend."), f"torchair cannot convert {node.target}")
        return traced

    def _shared_experts(self, runner: Any, x: Node) -> Node:
        """On a second stream where the user asks for that, or where a replayed step would wait for a dispatch."""
        if expert_parts.shared_experts_communicate(runner):
            require(not self._is_for_ge, "the shared experts have collectives of their own")
            return self.call(exchange.shared_experts, x, runner.layer_name)
        results = self.inline(runner.layer_name, runner, self._trace(expert_parts.shared_experts, runner, x), x)
        way, _ = expert_parts.ways_to_exchange(self._adapter.config, self._variant.most_tokens)
        waits = way is MoECommType.MC2 and self._options.graph_mode == "aclgraph"
        is_wanted = runner.ascend_shared_experts.multistream_overlap or waits
        is_possible = not self._is_for_ge and "side_stream" not in self._options.disable_passes
        return self.call(side_stream.independent, results) if is_wanted and is_possible else results

    def _open_routed_experts(self, runner: Any, x: Node, logits: Node) -> Node:
        config, layer, sizes = self._adapter.config, runner.layer_name, runner.moe_config
        expert_parts.require_plain_routing(runner, config)
        if expert_parts.ways_to_exchange(config, self._variant.most_tokens) != [MoECommType.ALLGATHER] * 2:
            self._speed_up_gathered_steps(runner)
            raise Refused("vllm-ascend chooses at each step how to dispatch their tokens")
        if sizes.dp_size == 1 and not sizes.is_sequence_parallel:
            results = self.inline(layer, runner, self._trace(expert_parts.routed_experts, runner, x, logits), x, logits)
        else:
            require(not self._is_for_ge, "their tokens are gathered from other ranks")
            most = (config.scheduler_config.max_num_batched_tokens + sizes.sp_size) * sizes.dp_size
            with self._fake_mode:
                gathered = exchange.gather_tokens(*example((x, logits)), most, layer)
            traced = trace(partial(expert_parts.routed_experts, runner), gathered, most)
            rows = self.number("gathered_tokens", partial(exchange.gathered_tokens, runner))
            self._largest_sizes[expression_of(example(rows))] = most
            operands = self._results(self.call(exchange.gather_tokens, x, logits, rows, layer))
            results = self.inline(layer, runner, traced, *operands)
            results = self.call(exchange.scatter_tokens, results, self.call(torch.ops.aten.sym_size.int, x, 0), layer)
        if not sizes.is_sequence_parallel:
            self._summed_at_the_end.add(layer)
        return results

    def _speed_up_gathered_steps(self, runner: Any) -> None:
        target = self._adapter.target(self._variant)
        usable = (each for each in target.lowerings(ops.combine_experts) if each.name not in target.withheld)
        if combine := next(usable, None):
            vars(runner)[exchange.DISPATCHER] = expert_parts.Dispatcher(runner, combine.run)

    def _add_to_shared(self, results: dict[Any, Node], own: Node, *operands: Any) -> bool:
        """vllm-ascend gathers the routed results and sums the shared ones. One all-reduce of their sum does both."""
        shared, routed = results.get(0), results.get(1)
        if not shared or not routed or (len(routed.users), len(shared.users)) != (1, 2) or exchange.quantises_sums():
            return False
        reduction, total = sorted(shared.users)
        is_sum = calls(total, operator.add) or (vllm_op(total) == "muls_add" and total.args[0] is routed)
        if vllm_op(reduction) != _SUM_OF_SHARED or not is_sum or total not in routed.users:
            return False
        self.call(exchange.add_routed_experts_, own, total.args[2] if vllm_op(total) else 1.0, *operands)
        self._put(own, total)
        for each in (reduction, shared, routed):
            self.graph.erase_node(each)
        self._summed_at_the_end.add(operands[-1])
        return True


def _is_last_reader(reader: Node, value: Node) -> bool:
    """Of memory that the graph itself has allocated."""
    pending, aliases, memory = [value], set[Node](), storage_id(example(value))
    while pending:
        aliases.add(node := pending.pop())
        near = [each for each in (*node.all_input_nodes, *node.users) if each not in aliases and each is not reader]
        pending += [each for each in near if torch.is_tensor(example(each)) and storage_id(example(each)) == memory]
    return all(each.op != "placeholder" and max(each.users, default=reader) <= reader for each in aliases)
