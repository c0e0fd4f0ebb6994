"""Every name of vLLM, vllm-ascend, torch or Triton that we patch or stand in for, under the reason why.

Our code is written for the newest tested release. How an older one differs is said here, and nowhere else.
"""

from ascend_compile.integrations.vllm.patches.ascend import ASCEND, ASCEND_WORKER, GE
from ascend_compile.integrations.vllm.patches.ascend_experts import EXPERTS
from ascend_compile.integrations.vllm.patches.ascend_steps import STEPS
from ascend_compile.integrations.vllm.patches.common import ANY_OTHER_PLATFORM, LIFTED, LOADING, SERVER
from ascend_compile.integrations.vllm.patches.cpu import CPU, CPU_WORKER, KERNELS, RAY, RECURRENT, RENAMED, SPARSE

TESTED = {"vllm": ("0.35.0", "0.36.0"), "vllm-ascend": ("0.35.0rc1",)}

BY_PLATFORM = {
    "ascend_compile": [CPU, RENAMED, LOADING, LIFTED, CPU_WORKER, KERNELS, RECURRENT, SPARSE, RAY, SERVER],
    "vllm_ascend": [ANY_OTHER_PLATFORM, LOADING, LIFTED, ASCEND, ASCEND_WORKER, EXPERTS, STEPS, GE, SERVER],
}
"""By the package of vLLM's platform."""
