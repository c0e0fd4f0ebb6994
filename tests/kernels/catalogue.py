"""The corner cases of every Triton kernel. Each is interpreted, compiled for each chip, and simulated as compiled.

A case has `operands(dtype)`, `launch(operands)`, which calls the real launcher, and `check(operands, result)`.
"""

from hypothesis import HealthCheck, settings

from tests.kernels import attention_cases, decode_cases, elementwise_cases, norm_cases, prolog_cases, quantization_cases

KERNELS = {
    "attention": attention_cases.CASES,
    "decode": decode_cases.CASES,
    "prolog": prolog_cases.CASES,
    "norm": norm_cases.CASES,
    "quantize": quantization_cases.CASES,
    "elementwise": elementwise_cases.CASES,
}
CASES = {f"{kernel}-{name}": case for kernel, cases in KERNELS.items() for name, case in cases.items()}
SLOW_CASES = attention_cases.SLOW_CASES | decode_cases.SLOW_CASES
"""The vendor's compiler takes these only in the sweeps."""


def examples(count):
    """Settings for a property test that draws the same cases on every run."""
    return settings(max_examples=count, derandomize=True, deadline=None, suppress_health_check=list(HealthCheck))
