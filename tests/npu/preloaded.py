"""What the process from which engines are forked imports. It must not start the card."""

import tests.conftest  # noqa: F401, I001 - it sets the environment, so it comes first
import torch  # noqa: F401
import transformers.modeling_utils  # noqa: F401
import vllm.entrypoints.llm
import vllm.v1.worker.gpu_worker  # noqa: F401
