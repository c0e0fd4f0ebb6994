"""What only vllm-ascend's graphs need when they are lifted: its attention's operands, MLA and collectives."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.fx import GraphModule, Node
from vllm.distributed import get_dcp_group, get_tp_group
from vllm_ascend.ascend_config import get_ascend_config, is_mega_moe_supported
from vllm_ascend.utils import enable_sp

from ascend_compile import ops
from ascend_compile._torch.distributed import reduce_scatter
from ascend_compile.foreign import read
from ascend_compile.integrations.vllm import mla
from ascend_compile.integrations.vllm.ascend.layers import AscendMlaLayer
from ascend_compile.integrations.vllm.ascend.lift_experts import ExpertLifter
from ascend_compile.integrations.vllm.ascend.tracing import trace
from ascend_compile.integrations.vllm.context_parallel import own_keys_by_token
from ascend_compile.integrations.vllm.lift import ATTEND, WHOLE_MLA, WRITES, Lifted, Lifter, vllm_op
from ascend_compile.rewrite.emit import Refused
from ascend_compile.rewrite.nodes import arguments, example

_ATTENTION_OPERAND = "ascend_compile_attention_operand"


def _sharded_attention(query: Tensor, rotary_query: Tensor, *pages: Any) -> Any:
    """Each rank attends all ranks' heads to its own keys, and vllm-ascend's collective merges the parts."""
    *caches, table, lengths, query_starts, scale, run_length = pages
    group, widths = get_dcp_group(), [query.shape[-1], rotary_query.shape[-1]]
    queries = group.all_gather(torch.cat((query, rotary_query), dim=-1), dim=1).split(widths, dim=-1)
    own_keys = own_keys_by_token(table, lengths, query_starts, query.shape[0], run_length)
    parts = ops.partial_latent_attention(*queries, *caches, *own_keys, scale)
    return torch.ops.vllm.dcp_a2a_fused(*parts, group.world_size, 1, group.unique_name)


def note_attention_operands(module: GraphModule) -> None:
    """Before vLLM cuts the graph at each attention, after which no piece shows what its results are for."""
    for number, attention in enumerate(node for node in module.graph.nodes if vllm_op(node) == ATTEND):
        heads = [each for each in attention.args[:3] if isinstance(each, Node)]
        if len(set(heads)) == 3 and all(vllm_op(user) in (ATTEND, *WRITES) for each in heads for user in each.users):
            for place, each in enumerate(heads):
                each.meta[_ATTENTION_OPERAND] = number, place


class AscendLifter(ExpertLifter):
    def lift(self) -> Lifted:
        note_attention_operands(self._module)
        return super().lift()

    def finish(self) -> Callable[[Sequence[Any]], list[Any]]:
        if (
            self._adapter.target(self._variant).has_lowering(ops.qkv_rope)
            and "qkv_rope" not in self._options.disable_passes
        ):
            self._mark_attention_operands()
        return super().finish()

    def _mark_attention_operands(self) -> None:
        """Those of vllm-ascend's attention, which takes them with any strides and makes them contiguous."""
        operands: dict[int, dict[int, Node]] = defaultdict(dict)
        for node in self.graph.nodes:
            is_for_the_platform = all(user.op == "output" or vllm_op(user) for user in node.users)
            if _ATTENTION_OPERAND in node.meta and node.op != "placeholder" and is_for_the_platform:
                number, place = node.meta[_ATTENTION_OPERAND]
                operands[number][place] = node
        for heads in ([each[place] for place in range(3)] for each in operands.values() if len(each) == 3):
            readers = {user for each in heads for user in each.users}
            if min(readers) < max(heads) or ops.contiguous_qkv.refusal(example(heads)):
                continue
            with self.graph.inserting_before(min(readers)):
                marked = self._results(self.call(ops.contiguous_qkv.functional, *heads))
            for old, new in zip(heads, marked, strict=True):
                old.replace_all_uses_with(new, delete_user_cb=readers.__contains__)

    def lifts(self) -> dict[str, Callable[..., None]]:
        return super().lifts() | {WHOLE_MLA: self._open_whole_mla, "reduce_scatter": self._lift_reduce_scatter}

    def _lift_all_reduce(self, node: Node, x: Node, group_name: str) -> None:
        """It stays vllm-ascend's, which may quantise it, unless a prefill can fuse it or torchair must convert it."""
        may_fuse = (
            self._options.fused_all_reduce and "mm_all_reduce" not in self._adapter.target(self._variant).withheld
        )
        if self._options.graph_mode == "ge" or (
            may_fuse and not get_ascend_config().quantized_all_reduce_config.enable
        ):
            Lifter._lift_all_reduce(self, node, x, group_name)
        else:
            super()._lift_all_reduce(node, x, group_name)

    def _lift_reduce_scatter(self, node: Node, x: Node, dim: int, world_size: int, group_name: str) -> None:
        """Where vllm-ascend would fuse it with a matmul. A second fused collective beside MegaMoe fails on a card."""
        group, has_mega_moe = get_tp_group(), get_ascend_config().enable_fused_mc2 and is_mega_moe_supported()
        if dim == 0 and group_name == group.unique_name and enable_sp(self._adapter.config) and not has_mega_moe:
            node.replace_all_uses_with(self.call(reduce_scatter, x, group.device_group.group_name, world_size))
            self.graph.erase_node(node)

    def _open_whole_mla(self, node: Node, x: Node, output: Node, block_name: str) -> None:
        """vllm-ascend runs all of MLA as one custom op. Its parts take its place, so that passes can fuse them."""
        layer = self._layer(f"{block_name}.attn")
        assert isinstance(layer, AscendMlaLayer)
        if not (plan := self._follow_plan(node, layer)).is_ours:
            return
        impl = layer.module.impl
        angles = self.input(f"cos_sin_cache_{self._number(impl.rotary_emb)}", lambda: impl.rotary_emb.cos_sin_cache)
        positions = self.input("latent_positions", layer.positions, example(x).shape[:1])
        cos, sin = self._results(self.call(mla.cos_and_sin, angles, positions))
        queries = (self._prepared_prolog if plan.prolog else self._written_out_prolog)(layer, x, cos, sin)
        if layer.shards_its_context():
            run_length = self._adapter.config.parallel_config.cp_kv_cache_interleave_size
            attended = self.call(_sharded_attention, *queries, *self._latent_pages(layer)[:-2], run_length)
            self._expected_ops.add("vllm::dcp_a2a_fused")
        else:
            attended = self.call(ops.paged_latent_attention.functional, *queries, *self._latent_pages(layer))
        values = self.call(mla.expanded_values, attended, self._weight(layer, "W_UV"))
        projected = self._projected(f"{layer.name}.o_proj", impl.o_proj, values)
        self._replace(node, output, projected, None)
        if vllm_op(projected) == "all_reduce":
            with self.graph.inserting_before(projected):
                self._lift_all_reduce(projected, *arguments(projected))

    def _projected(self, name: str, projection: Any, x: Node) -> Node:
        """A projection that ends in an all-reduce is traced if it can be, which shows that all-reduce to the lifter."""
        if projection.reduce_results and projection.tp_size > 1 and self._adapter.config.lora_config is None:
            try:
                traced = trace(lambda x: projection(x)[0], [example(x)], self._variant.most_tokens)
                return self.inline(name, projection, traced, x)
            except Refused as refusal:
                self._report.note(f"The all-reduce after MLA copies its operand: {refusal}.")
        return self.call_layer(name, projection, x)

    def _prepared_prolog(self, layer: AscendMlaLayer, x: Node, cos: Node, sin: Node) -> list[Node]:
        """The two parts of the query, from the weights that vllm-ascend has prepared."""
        operands = layer.prolog_constants(lambda name, getter: self.input(f"{layer.name}.{name}", getter))
        operands |= {"x": x, "x_scales": None, "cos": cos, "sin": sin, "slot_mapping": self._slots(layer, x)}
        operands["latent_cache"], operands["rotary_cache"] = caches = self._caches(layer)
        if layer.has_quantised_projections():
            operands["x"], operands["x_scales"] = self._results(self.call(ops.quantize.functional, x, *ops.PER_TOKEN))
        arguments = ops.prepared_mla_prolog.bind(**operands)
        *queries, latents, rotary_keys = self._results(self.call(ops.prepared_mla_prolog.functional, *arguments))
        self._write_back(caches[0], latents)
        self._write_back(caches[1], rotary_keys)
        return queries

    def _written_out_prolog(self, layer: AscendMlaLayer, x: Node, cos: Node, sin: Node) -> list[Node]:
        impl = layer.module.impl

        def through(name: str, x: Node) -> Node:
            return self.call_layer(f"{layer.name}.{name}", getattr(impl, name), x)

        def channels(x: Node, start: int | None, end: int | None) -> Node:
            return self.call(mla.channels, x, start, end)

        if impl.q_lora_rank is None:
            both, query = through("kv_a_proj_with_mqa", x), through("q_proj", x)
        else:
            lowered = through("fused_qkv_a_proj", x)
            both = channels(lowered, impl.q_lora_rank, None)
            query = through("q_proj", through("q_a_layernorm", channels(lowered, None, impl.q_lora_rank)))
        query = self.call(torch.unflatten, query, 1, (impl.num_heads, -1))
        rotary_query = self.call(mla.with_rope, channels(query, impl.qk_nope_head_dim, None), cos, sin)
        rotary_key = self.call(torch.unsqueeze, channels(both, impl.kv_lora_rank, None), 1)
        latent = self.call(torch.unsqueeze, through("kv_a_layernorm", channels(both, None, impl.kv_lora_rank)), 1)
        self._write(layer, latent, self.call(mla.with_rope, rotary_key, cos, sin))
        query = channels(query, None, impl.qk_nope_head_dim)
        return [self.call(ops.head_linear.functional, query, self._weight(layer, "mlapo_W_UK_T")), rotary_query]

    def _weight(self, layer: AscendMlaLayer, name: str) -> Node:
        return self.input(f"{layer.name}.{name}", partial(read, layer.module.impl, name))
