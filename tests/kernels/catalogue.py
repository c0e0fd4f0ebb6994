"""The corner cases of every Triton kernel. Each is interpreted, compiled for each chip, and run after lowering.

A case has `operands(dtype)`, `launch(operands)`, which calls the real launcher, and `check(operands, result)`.
"""

from tests.kernels import attention_cases

KERNELS = {"attention": attention_cases.CASES}
CASES = {f"{kernel}-{name}": case for kernel, cases in KERNELS.items() for name, case in cases.items()}
