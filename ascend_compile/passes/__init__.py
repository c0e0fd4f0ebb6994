"""The passes, and the order in which the rules run."""

from collections.abc import Callable

from ascend_compile import ops
from ascend_compile.passes.fusion import attention
from ascend_compile.passes.fusion import collectives
from ascend_compile.passes.fusion import gated_activation
from ascend_compile.passes.fusion import linear
from ascend_compile.passes.fusion import mla
from ascend_compile.passes.fusion import mla_prolog
from ascend_compile.passes.fusion import moe
from ascend_compile.passes.fusion import quantization
from ascend_compile.passes.fusion import quick_gelu
from ascend_compile.passes.fusion import rms_norm
from ascend_compile.passes.fusion import rope
from ascend_compile.passes.fusion import vendor_ops as vendor_forms
from ascend_compile.passes.canonical import canonicalise
from ascend_compile.diagnostics.report import Refusal, Report
from ascend_compile.rewrite.emit import Context
from ascend_compile.rewrite.nodes import arguments, source_line
from ascend_compile.rewrite.rule import apply_rule
from ascend_compile.rewrite.verify import Verifier

_TIDYING = "canonicalising"
_RECOGNISE = (
    *vendor_forms.RULES,
    linear.linear,
    linear.patch_embedding,
    quick_gelu.quick_gelu,
    rms_norm.rms_norm,
    rope.rope_of_whole_heads,
    rope.rope_of_halves,
    rope.rope_of_complex_pairs,
    attention.attention,
)
_FUSE = (
    gated_activation.gated_activation,
    rms_norm.add_rms_norm,
    rope.partial_rope,
    attention.grouped_heads,
    quantization.quantize,
    quantization.int8_linear,
    collectives.matmul_all_reduce,
)
_FUSE_FURTHER = (
    rope.qk_norm_rope,
    attention.dense_kv_write,
    attention.paged_kv_write,
    mla.mla_absorb,
    moe.moe,
    quantization.norm_quant,
    quantization.activation_quant,
)
_JOIN = (mla_prolog.mla_prolog, linear.joint_linear, linear.gate_of_joint_projection)

# The graph is tidied before each stage. Sharing equal values can hide a formula, whose inner value is then
# another's too, or reveal one, whose operand was computed twice. So single ops are sought both before and after.
STAGES = (_RECOGNISE, _RECOGNISE, _FUSE, _FUSE_FURTHER, _JOIN)
RULE_NAMES = tuple(dict.fromkeys(rule.name for stage in STAGES for rule in stage))


def fuse(context: Context, disabled: tuple[str, ...], report: Report, watch: Callable[[str], None]) -> None:
    """Apply every rule that is not disabled to a functional graph. `watch` is told the name of each change."""
    verifier = Verifier(context.graph)
    for index, stage in enumerate(STAGES):
        canonicalise(context, share_arithmetic=index > 0)
        watch(_TIDYING)
        for rule in stage:
            if rule.name in disabled:
                continue
            outcome = apply_rule(rule, context)
            if outcome.fired:
                verifier.check(rule.name)
                watch(rule.name)
            if rule.counted:
                report.fused.update([rule.name] * outcome.fired)
            if rule.counted and index > 0:
                report.refused += [Refusal(rule.name, reason, source_line(node)) for node, reason in outcome.refused]
    canonicalise(context, share_arithmetic=True)
    _spell_out_defaults(context)
    verifier.check(_TIDYING)
    watch(_TIDYING)


def _spell_out_defaults(context: Context) -> None:
    """Once a call is lowered, what it writes is found by pairing its arguments with its op's schema."""
    for node in context.graph.nodes:
        if (op := ops.OPS.get(node.target)) and op.writes:
            node.args, node.kwargs = tuple(arguments(node)), {}
