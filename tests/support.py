"""What many tests share."""

import contextlib
import copy
import gc
from collections import Counter
from dataclasses import dataclass
from unittest import mock

import torch
from torch.utils._pytree import tree_leaves, tree_map_only

import ascend_compile
from ascend_compile import ops
from ascend_compile.compiler import steps
from ascend_compile.compiler.pass_list import parse_options
from ascend_compile.compiler.pipeline import compile_graph, plan_graph
from ascend_compile.compiler.request import Request
from ascend_compile.rewrite.snapshot import Snapshot
from ascend_compile.targets import packages
from ascend_compile.targets.cpu.graph import CpuGraph
from ascend_compile.targets.npu import NpuTarget
from ascend_compile.targets.selection import select_target

DTYPES = [torch.float32, torch.bfloat16, torch.float16]
ALL_OPS = [
    op for op in ops.all_ops() if op not in (ops.linear_all_reduce, ops.linear_reduce_scatter, ops.contiguous_qkv)
]
"""Those that one process can run, and that a target is ever asked to."""
NPU_ONLY_OPS = (
    ops.rope_kv_write,
    ops.decode_attention,
    ops.qkv_rope,
    ops.prepared_mla_prolog,
    ops.partial_latent_attention,
    ops.topk_softmax,
    ops.grouped_topk,
    ops.combine_experts,
    ops.add_rms_norm_cast,
)
CPU_ONLY_OPS = (ops.linear_activation,)
CPU_OPS = [op for op in ALL_OPS if op not in NPU_ONLY_OPS]


def compiled(model, *, dynamic=None, fullgraph=True, **options):
    options = {"cache_dir": None, **options}
    return torch.compile(model, backend="ascend", options=options, dynamic=dynamic, fullgraph=fullgraph)


@contextlib.contextmanager
def counting():
    """How far each of the process's counters moved, once the block has ended."""
    before, moved = ascend_compile.stats(), {}
    yield moved
    moved.update({name: value - before[name] for name, value in ascend_compile.stats().items()})


@dataclass
class Result:
    report: dict
    output: object

    @property
    def ops(self):
        """Every kernel of the final graph, ours by name and ATen's by overload."""
        return dict(Counter(self.report["routes"]) + Counter(self.report["aten_ops"]))

    @property
    def fused(self):
        return self.report["fused"]

    def refusals(self, rule):
        return [each["reason"] for each in self.report["refused"] if each["rule"] == rule]


def named_fusions(report):
    """What the rules fused. How many chains lie between those depends on how a model makes its masks and angles."""
    return {rule: times for rule, times in report["fused"].items() if rule != "elementwise"}


def request_for(inputs, **options):
    """As the backend makes one, but with the counts that `explain` has."""
    target = select_target(parse_options({"cache_dir": None, **options}), inputs, guarded=True)
    return Request(target, counts=True)


def run(model, *args, dynamic=False, chains=False, disable_passes=(), **options):
    """Compile a model, and give its report and what a replay returns. Each call gets copies of the arguments.

    Without `chains`, what no rule takes stays as it is, where a test can see it.
    """
    reports, options = [], {"disable_passes": [*disable_passes, *["elementwise"] * (not chains)], **options}

    def backend(module, inputs):
        compilation = compile_graph(request_for(inputs, **options), module, inputs)
        reports.append(compilation.report)
        return compilation.run

    function = torch.compile(model, backend=backend, fullgraph=True, dynamic=dynamic, isolate_recompiles=True)
    outputs = [function(*copy.deepcopy(args)) for _ in range(3)]
    return Result(reports[-1].to_dict(), outputs[-1])


def with_triton_ascend():
    """Plans are then made as if it were installed."""
    why_unusable = packages.Package.why_unusable
    return mock.patch.object(
        packages.Package, "why_unusable", lambda package: None if package is packages.TRITON else why_unusable(package)
    )


def with_longest_query(tokens):
    """Plans for the NPU are then made for steps in which no request has more tokens, as vLLM's decode steps are."""
    return mock.patch.object(NpuTarget, "longest_query", property(lambda _: tokens, lambda *_: None))


def planned_for_npu(model, *args, **options):
    """The report of a plan for the NPU, and what its fused graph gives on the CPU, with each op as its reference."""
    reports, fused = [], []

    def keep(finished):
        if finished.name in ("canonicalise", "scaled_add", "elementwise"):
            fused[:] = [Snapshot(finished.module)]

    def backend(module, inputs):
        with mock.patch.object(steps, "Progress", lambda: keep):
            reports.append(plan_graph(request_for(inputs, target="npu", **options), module, inputs).report)
        return fused[0]

    function = torch.compile(model, backend=backend, fullgraph=True, dynamic=False, isolate_recompiles=True)
    output = function(*copy.deepcopy(args))
    return Result(reports[-1].to_dict(), output)


class _InFloat64(torch.overrides.TorchFunctionMode):
    """Runs a model as written, except that each cast to a narrower float is a cast to float64."""

    def __torch_function__(self, function, types, args=(), kwargs=None):
        if function in (torch.Tensor.float, torch.Tensor.bfloat16, torch.Tensor.half):
            function = torch.Tensor.double
        args, kwargs = tree_map_only(
            torch.dtype, lambda d: torch.float64 if d.is_floating_point else d, (args, kwargs or {})
        )
        return function(*args, **kwargs)


def in_float64(model, *args):
    def widen(tensor):
        return (
            tensor.double()
            if tensor.is_floating_point()
            else tensor.cdouble()
            if tensor.is_complex()
            else tensor.clone()
        )

    model = copy.deepcopy(model).double() if isinstance(model, torch.nn.Module) else model
    args = tree_map_only(torch.Tensor, widen, args)
    with _InFloat64():
        return model(*args)


def assert_as_accurate(actual, eager, exact):
    """Against float64, allow twice eager's own error, or one rounding of the largest value."""
    for ours, theirs, truth in zip(*map(tree_leaves, (actual, eager, exact)), strict=True):
        if ours is None and theirs is None:
            continue
        assert (ours.shape, ours.dtype) == (theirs.shape, theirs.dtype)
        if not ours.is_floating_point():
            assert torch.equal(ours, theirs)
            continue
        rounding = torch.finfo(ours.dtype).eps * truth.abs().max()
        assert (ours - truth).abs().max() <= max(2 * (theirs - truth).abs().max(), rounding)


def assert_as_accurate_as_eager(actual, model, *args):
    eager = copy.deepcopy(model)(*copy.deepcopy(args))
    assert_as_accurate(actual, eager, in_float64(model, *args))


def assert_like_eager(model, *args, **options):
    """Compare with eager, NaN and infinity included, and give what `run` gave."""
    result = run(model, *args, **options)
    for ours, theirs in zip(*map(tree_leaves, (result.output, model(*copy.deepcopy(args)))), strict=True):
        tolerance = ops.definition.TOLERANCE.get(theirs.dtype, 0)
        torch.testing.assert_close(ours, theirs, rtol=tolerance, atol=tolerance, equal_nan=True)
    return result


def with_value(tensor, index, value):
    changed = tensor.clone()
    changed[index] = value
    return changed


def poison(pool):
    """Fill a pool's scratch memory with bytes that are NaN in every float dtype."""
    pool.scratch().fill_(0xFF)


def live_graphs():
    gc.collect()
    return sum(type(each) is CpuGraph for each in gc.get_objects())
