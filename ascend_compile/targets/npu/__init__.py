"""The NPU target: torch_npu's operators, in ACL graphs or in torchair's GE graphs."""

import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import SymInt
from torch.fx import GraphModule, Node
from torch.fx.experimental.proxy_tensor import make_fx

from ascend_compile import ops
from ascend_compile._torch import OpOverload, schema
from ascend_compile.errors import AscendCompileError
from ascend_compile.ops import OPS, Call, Op, results_of
from ascend_compile.options import Options
from ascend_compile.diagnostics.report import Report
from ascend_compile.rewrite.emit import Context
from ascend_compile.rewrite.nodes import arguments, fake
from ascend_compile.targets.lowering import Lowering
from ascend_compile.targets.target import Device, Target
from ascend_compile.targets.npu.lowerings import activation
from ascend_compile.targets.npu.lowerings import attention
from ascend_compile.targets.npu.lowerings import dense_write
from ascend_compile.targets.npu.runtime import derived
from ascend_compile.targets.npu.lowerings import experts
from ascend_compile.targets.npu.lowerings import flash
from ascend_compile.targets.npu.lowerings import host_lengths
from ascend_compile.targets.npu.lowerings import mla as latent
from ascend_compile.targets.npu.lowerings import matmul
from ascend_compile.targets.npu.lowerings import mla_prolog
from ascend_compile.targets.npu.lowerings import norm
from ascend_compile.targets.npu import packages
from ascend_compile.targets.npu.lowerings import paged_attention as paged
from ascend_compile.targets.npu.lowerings import paged_write
from ascend_compile.targets.npu.lowerings import quantized
from ascend_compile.targets.npu.passes import query_and_key
from ascend_compile.targets.npu.lowerings import rotary
from ascend_compile.targets.npu import vendor
from ascend_compile.targets.npu.passes.decompositions import decompositions
from ascend_compile.targets.npu.runtime.device import NpuDevice, card_name, chip_of
from ascend_compile.targets.npu.runtime.ge import GeGraphs
from ascend_compile.rewrite.inline import Inliner
from ascend_compile.targets.npu.limits import LOWERINGS, NpuLowering, has_route

_VENDOR_NAMESPACES = ("npu", "atb", "air", "ascend_npu", "_C_ascend")
_LENGTH_ARGUMENTS = ("actual_seq_lengths", "actual_seq_lengths_kv", "actual_seq_qlen", "actual_seq_kvlen")


class NpuTarget(Target):
    device_type = "npu"
    replays_python = False
    outside_graph = (flash.schedule,)
    derivations = (derived.derive,)

    def __init__(self, options: Options, *, guarded: bool) -> None:
        super().__init__(options, guarded=guarded)
        card = card_name()
        chip = options.chip or (chip_of(card) if card else "A2")
        if chip is None:
            raise AscendCompileError(f"The card {card} is none that we know. Set the chip option to the nearest one.")
        self.chip, self.name = chip, f"npu ({chip}, {options.graph_mode})"
        self.longest_query: int | None = None
        """The most query tokens that a request has in the steps that this graph serves, if the caller knows."""
        self._missing = {
            each.name: reason for each in self.routes() if each.package and (reason := each.package.why_unusable())
        }
        self.withheld = dict(self._missing)
        """Why each of these routes is not to be taken, whatever the call. The caller may add to them."""

    def lowerings(self, call: Call) -> Sequence[NpuLowering]:
        candidates = [each for each in self.routes() if each.op is call.op]
        if forced := self.forced_route(call.op):
            candidates = [each for each in candidates if each.name == forced]
        if (longest := self.longest_query) is None:
            return candidates
        return [each.for_longest_query(each, longest) if each.for_longest_query else each for each in candidates]

    def forced_route(self, op: Op) -> str | None:
        """The one that the attention_route option names, if it is this op's."""
        name = "torch_npu_attention" if self.options.attention_route == "platform" else self.options.attention_route
        return name if has_route(op, name) else None

    def routes(self) -> list[NpuLowering]:
        """The lowerings for this chip and graph mode, installed or not."""
        return [each for each in LOWERINGS if self.chip in each.chips and self.options.graph_mode in each.modes]

    def serving(self, call: Call) -> Iterator[Lowering]:
        if call.op is not ops.paged_attention_kv_write:
            return super().serving(call)
        writes, attends = map(self.serving, _write_and_attention(call))
        write = next(writes, None)
        return (paged.write_then_attend(write, attend) for attend in attends if write)

    def refusals(self, call: Call) -> str:
        if call.op is not ops.paged_attention_kv_write:
            if (forced := self.forced_route(call.op)) and not self.lowerings(call):
                return f"{forced} does not serve {self.chip} in graph mode {self.options.graph_mode!r}"
            return super().refusals(call)
        return "; ".join(self.refusals(part) for part in _write_and_attention(call) if not any(self.serving(part)))

    def _refusal(self, lowering: Lowering, call: Call) -> str | None:
        if reason := self.withheld.get(lowering.name):
            return f"{lowering.name} {reason}"
        no_bfloat16 = self.chip == "310P" and call.dtype == torch.bfloat16
        return "310P has no bfloat16; use float16" if no_bfloat16 else super()._refusal(lowering, call)

    def lower(self, context: Context, report: Report) -> None:
        shares_launches = self.options.graph_mode != "ge" and self.chip != "310P"
        if shares_launches:
            query_and_key.split_projections(context)
        inliner = Inliner(context)
        for node in list(context.graph.nodes):
            if (op := OPS.get(node.target)) and (chosen := self.choose_and_report(Call(op, fake(node.args)), report)):
                inliner.inline(node, chosen.run)
                if isinstance(chosen, NpuLowering) and chosen.note:
                    report.note(chosen.note)
                if op in (ops.paged_attention, ops.paged_attention_kv_write) and (advice := self.advice()):
                    report.note(advice)
        context.graph.eliminate_dead_code()
        if shares_launches:
            query_and_key.rotate_together(context)

    def advice(self) -> str | None:
        """Which package would give attention a better route, if one would."""
        routes = [each for each in self.routes() if each.package]
        if (
            self.options.graph_mode != "aclgraph"
            or not routes
            or any(each.name not in self._missing for each in routes)
        ):
            return None
        wanted = " or ".join(dict.fromkeys(str(each.package) for each in reversed(routes)))
        return f"With {wanted} installed, attention would cost each request's own length and need no host update."

    def decompositions(self) -> dict[OpOverload, Callable[..., Any]]:
        return decompositions()

    def needs_host(self, node: Node) -> bool:
        """Lengths that an operator takes as Python integers are frozen into a captured graph."""
        if node.target is host_lengths.by_host_lengths or OPS.get(node.target) in (
            ops.paged_attention,
            ops.paged_attention_kv_write,
        ):
            return True
        if not isinstance(node.target, OpOverload) or not self.knows(node.target):
            return False
        given = dict(zip((each.name for each in schema(node.target).arguments), arguments(node), strict=True))
        lists = [given[name] for name in _LENGTH_ARGUMENTS if isinstance(given.get(name), list | tuple)]
        return "context_lens" in given or any(isinstance(each, SymInt | Node) for values in lists for each in values)

    def knows(self, op: OpOverload) -> bool:
        return op.namespace in _VENDOR_NAMESPACES

    def identity(self) -> Any:
        return self.name, sorted(self.withheld.items()), self.longest_query, packages.TORCH_NPU.installed_version()

    def device(self, index: int | None) -> Device:
        return _device(index)

    def standalone(self, lowering: Lowering) -> Callable[..., Any]:
        if self.options.graph_mode != "ge":
            return lowering.run

        def through_ge(*args: Any) -> Any:
            def of_tensors(*tensors: torch.Tensor) -> Any:
                given = iter(tensors)
                return results_of(
                    lowering.run(*(next(given) if isinstance(each, torch.Tensor) else each for each in args))
                )

            tensors = [each for each in args if isinstance(each, torch.Tensor)]
            return self.executable(make_fx(of_tensors, tracing_mode="fake")(*tensors))(*tensors)

        return through_ge

    def executable(self, module: GraphModule) -> Callable[..., Any]:
        for node in module.graph.nodes:
            if node.target in vendor.REAL_NAMES:
                node.target = vendor.real(node.target)
        module.recompile()
        return GeGraphs(module, self.options.ge_dump_dir) if self.options.graph_mode == "ge" else module.forward


def _write_and_attention(call: Call) -> tuple[Call, Call]:
    query, key, value, key_cache, value_cache, slots, *rest = call.args
    return (
        Call(ops.kv_write, (key, value, key_cache, value_cache, slots)),
        Call(ops.paged_attention, (query, key_cache, value_cache, *rest)),
    )


@functools.cache
def _device(index: int | None) -> NpuDevice:
    return NpuDevice(vendor.load_torch_npu().npu)
