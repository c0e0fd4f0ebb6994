"""Every private or experimental name of torch that we use. tests/test_torch_canaries.py checks each."""

import torch

from ascend_compile.errors import AscendCompileError

if not torch.__version__.startswith(("2.13.", "2.14.")):
    raise AscendCompileError(
        f"ascend_compile needs torch 2.13 or 2.14, and this is {torch.__version__}. Run: pip install 'torch==2.14.*'"
    )

TRACE_PICKLER = "torch._dynamo.aot_compile:AOTCompilePickler"
