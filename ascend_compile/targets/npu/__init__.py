"""The NPU target: torch_npu's operators, in ACL graphs or in torchair's GE graphs."""

import functools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import SymInt
from torch.fx import GraphModule, Node

from ascend_compile import ops
from ascend_compile._torch.aot import make_fx
from ascend_compile._torch.operators import OpOverload
from ascend_compile._torch.tensors import tree_leaves
from ascend_compile.errors import AscendCompileError
from ascend_compile.ops import OPS, Call, Op, results_of
from ascend_compile.options import chip_of
from ascend_compile.registration import import_modules_of
from ascend_compile.rewrite.emit import Context
from ascend_compile.rewrite.inline import Inliner
from ascend_compile.rewrite.nodes import operands
from ascend_compile.runtime.device import Device
from ascend_compile.runtime.hoist import hoist
from ascend_compile.runtime.prologue import call_now, with_prologue
from ascend_compile.targets import packages
from ascend_compile.targets.lowering import LOWERINGS, Lowering, lowerings_of
from ascend_compile.targets.npu import extensions, vendor
from ascend_compile.targets.npu.kernels import tiling
from ascend_compile.targets.npu.lowerings import attention, flash, host_lengths
from ascend_compile.targets.npu.passes.decompositions import decompositions
from ascend_compile.targets.npu.passes.table import PASSES
from ascend_compile.targets.npu.runtime import derived
from ascend_compile.targets.npu.runtime.cards import call_on_card, run_across_cards
from ascend_compile.targets.npu.runtime.device import NpuDevice, card_name
from ascend_compile.targets.npu.runtime.ge import GeGraphs
from ascend_compile.targets.target import Target

import_modules_of(f"{__name__}.lowerings")

_ATTENTIONS = (ops.attention, ops.paged_attention, ops.paged_latent_attention)
_LENGTH_ARGUMENTS = ("actual_seq_lengths", "actual_seq_lengths_kv", "actual_seq_qlen", "actual_seq_kvlen")


def attention_routes(*attentions: Op) -> list[str]:
    """The names that the option `attention_route` may force, for these ops or for any attention."""
    return list(dict.fromkeys(each.name for op in attentions or _ATTENTIONS for each in lowerings_of(op, "npu")))


@dataclass(frozen=True)
class NpuTarget(Target):
    longest_query: int | None = None
    """The most query tokens that a request has in the steps that this graph serves, if the caller knows."""

    device_type = "npu"
    replays_python = False
    passes = PASSES
    outside_graph = (flash.schedule,)
    derivations = (derived.derive, attention.kept_causal_mask)

    @functools.cached_property
    def chip(self) -> str:
        card = card_name()
        if (chip := self.options.chip or (chip_of(card) if card else "A2")) is None:
            raise AscendCompileError(f"The card {card} is none that we know. Set the chip option to the nearest one.")
        return chip

    @property
    def name(self) -> str:
        return f"npu ({self.chip}, {self.options.graph_mode})"

    @functools.cached_property
    def missing_packages(self) -> dict[packages.Package, str]:
        """Why each of these cannot be used."""
        needed = dict.fromkeys(each.package for each in LOWERINGS if each.package)
        return {each: reason for each in needed if (reason := each.why_unusable())}

    def routes(self, op: Op) -> list[Lowering]:
        """The lowerings for this chip and graph mode, installed or not."""
        return [each for each in super().lowerings(op) if self.chip in each.chips]

    def lowerings(self, op: Op) -> Sequence[Lowering]:
        forced = self._forced_route(op)
        candidates = [each for each in self.routes(op) if forced in (None, each.name)]
        if (longest := self.longest_query) is None:
            return candidates
        return [each.for_longest_query(each, longest) if each.for_longest_query else each for each in candidates]

    def has_lowering(self, op: Op) -> bool:
        if op is ops.decode_attention and not self._decodes_by_our_kernel():
            return False
        usable = (each for each in self.lowerings(op) if each.name not in self.withheld)
        return any(each.package not in self.missing_packages for each in usable)

    @property
    def is_for_decode(self) -> bool:
        return self.longest_query is not None and self.longest_query <= tiling.MAX_DECODE_TOKENS

    def name_of_form(self, route: str) -> str:
        """A route's form for prompts is another kernel, which start-up may withhold while decode steps keep theirs."""
        return route if self.is_for_decode else f"{route} for prompts"

    def _decodes_by_our_kernel(self) -> bool:
        """Only then may attention take in its KV write. Start-up withholds that fusion under its op's name."""
        others = set(attention_routes(ops.paged_attention)) - {each.name for each in self.routes(ops.decode_attention)}
        is_ours = others.isdisjoint(self.planned_routes or ())
        return self.is_for_decode and is_ours and ops.decode_attention.name not in self.withheld

    def _forced_route(self, op: Op) -> str | None:
        """The one that the attention_route option names, if it is this op's."""
        name = "torch_npu_attention" if self.options.attention_route == "platform" else self.options.attention_route
        return name if op in _ATTENTIONS and name in attention_routes(op) else None

    def refusals(self, call: Call) -> str:
        if (forced := self._forced_route(call.op)) and not self.lowerings(call.op):
            return f"{forced} does not serve {self.chip} in graph mode {self.options.graph_mode!r}"
        return super().refusals(call)

    def _refusal(self, lowering: Lowering, call: Call) -> str | None:
        if reason := self.withheld.get(form := self.name_of_form(lowering.name)):
            return f"{form} {reason}"
        if lowering.package in self.missing_packages:
            return f"{lowering.name} {self.missing_packages[lowering.package]}"
        if self.cards and any(isinstance(each, torch.Tensor) and each.is_cpu for each in tree_leaves(call.args)):
            return "an operand is on the host, and the kernel reads only the card's memory"
        if self.chip == "310P" and call.dtype == torch.bfloat16:
            return "310P has no bfloat16; use float16"
        if (reason := super()._refusal(lowering, call)) or lowering.is_built_in:
            return reason
        if self.options.graph_mode == "ge":
            reason = extensions.tracing_refusal(lowering, call)
        elif self.options.graph_mode == "aclgraph" and not self.guarded:
            # vLLM captures the step whatever it holds, so we could not run it uncaptured.
            reason = self.capture_refusal(lowering, call)
        return reason and f"{lowering.name} {reason}"

    def capture_refusal(self, lowering: Lowering, call: Call) -> str | None:
        return extensions.capture_refusal(lowering, call)

    def lower(self, context: Context, routes: Mapping[Node, Lowering]) -> None:
        inliner = Inliner(context)
        for node, lowering in routes.items():
            for made in inliner.inline(node, lowering.run):
                made.meta["lowering"] = lowering
        context.graph.eliminate_dead_code()

    def advice(self, op: Op) -> str | None:
        if op is not ops.paged_attention or self.options.graph_mode != "aclgraph":
            return None
        needed = [each.package for each in reversed(self.routes(op)) if each.package]
        if not needed or any(each not in self.missing_packages for each in needed):
            return None
        wanted = " or ".join(dict.fromkeys(map(str, needed)))
        return f"With {wanted} installed, attention would cost each request's own length and need no host update."

    def notes(self) -> list[str]:
        missing = next((each.package for each in self.routes(ops.elementwise)), None)
        if missing not in self.missing_packages or self.has_lowering(ops.elementwise):
            return []
        return [
            f"No chain of elementwise ops is fused, since that {self.missing_packages[missing]}. "
            "Where it is installed, as it is beside vllm-ascend, the same graph may take fewer launches."
        ]

    def aten_decompositions(self) -> dict[OpOverload, Callable[..., Any]]:
        return decompositions()

    def needs_host(self, node: Node) -> bool:
        """Lengths that an operator takes as Python integers are frozen into a captured graph."""
        by_reference = OPS.get(node.target) in (ops.paged_attention, ops.paged_attention_kv_write)
        if node.target is host_lengths.by_host_lengths or by_reference:
            return True
        if not isinstance(node.target, OpOverload) or not self.knows(node.target):
            return False
        given = operands(node)
        lists = [given[name] for name in _LENGTH_ARGUMENTS if isinstance(given.get(name), list | tuple)]
        return "context_lens" in given or any(isinstance(each, SymInt | Node) for values in lists for each in values)

    def knows(self, op: OpOverload) -> bool:
        return op.namespace in vendor.NAMESPACES

    def identity(self) -> Any:
        installed = sorted(self.missing_packages.values()), packages.TORCH_NPU.installed_version()
        return super().identity(), self.longest_query, installed

    def device(self) -> Device:
        return _device(self.cards[0] if self.cards else None)

    def on_its_device(self, run: Callable[..., Any]) -> Callable[..., Any]:
        return functools.partial(call_on_card, self.cards[0], run) if len(self.cards) == 1 else run

    def standalone(self, lowering: Lowering) -> Callable[..., Any]:
        if self.options.graph_mode != "ge":
            return lowering.run

        def through_ge(*args: Any) -> Any:
            def of_tensors(*tensors: torch.Tensor) -> Any:
                given = iter(tensors)
                with derived.AllFrozen():
                    return results_of(
                        lowering.run(*(next(given) if isinstance(each, torch.Tensor) else each for each in args))
                    )

            tensors = [each for each in args if isinstance(each, torch.Tensor)]
            module = make_fx(of_tensors, tracing_mode="fake")(*tensors)
            # As in a served graph, what is derived once enters as an input.
            prologue = hoist(module.graph, self.derivations, (), ()).prologue
            run = self.executable(module)
            return (with_prologue(run, prologue, call_now) if prologue else run)(*tensors)

        return through_ge

    def executable(self, module: GraphModule) -> Callable[..., Any]:
        for node in module.graph.nodes:
            if node.target in vendor.REAL_NAMES:
                node.target = vendor.real(node.target)
        module.recompile()
        if self.options.graph_mode == "ge":
            return GeGraphs(module, self.options.ge_dump_dir)
        return functools.partial(run_across_cards, module) if len(self.cards) > 1 else module.forward


@functools.cache
def _device(card: torch.device | None) -> NpuDevice:
    """Each card has a pool and a stream of its own."""
    return NpuDevice(vendor.load_torch_npu().npu)
