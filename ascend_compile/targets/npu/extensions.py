"""Whether a graph may hold an extension's lowering. A replay repeats its launches, and none of its Python."""

from ascend_compile._torch.operators import OpOverload
from ascend_compile.ops import Call
from ascend_compile.targets.dry_run import DryRun
from ascend_compile.targets.lowering import Lowering
from ascend_compile.targets.npu import vendor

_UNDECLARED = "is not declared with capturable=True"


def capture_refusal(lowering: Lowering, call: Call) -> str | None:
    if lowering.capturable is not None:
        return None if lowering.capturable else "is declared with capturable=False"
    operators = _operators(lowering, call)
    if isinstance(operators, str):
        return f"{_UNDECLARED} and {operators}"
    unknown = [each for each in operators if each.namespace not in ("aten", "prims", *vendor.NAMESPACES)]
    return f"{_UNDECLARED} and calls {unknown[0]}, which is unknown to us" if unknown else None


def tracing_refusal(lowering: Lowering, call: Call) -> str | None:
    operators = _operators(lowering, call)
    return f"{operators}, so torchair cannot convert it" if isinstance(operators, str) else None


def _operators(lowering: Lowering, call: Call) -> list[OpOverload] | str:
    """Those that it calls, or why they cannot be found."""
    try:
        launches = DryRun(opens_bodies=True).launches(lowering.run, call.args, {})
    except Exception as error:
        # An extension's code may raise anything, and the caller reports it.
        return f"does not run on fake tensors ({f'{type(error).__name__}: {error}'.splitlines()[0]})"
    return [each.operator for each in launches if each.operator]
