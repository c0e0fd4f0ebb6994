"""An Ascend card emulated in host memory, under the real torch_npu and vllm-ascend. docs/emulator.md describes it.

Every Python process that runs under the emulator imports this package as it starts, so it imports little.
"""

from ascend_compile.emulator.activity import counts, recording

__all__ = ["counts", "recording"]
