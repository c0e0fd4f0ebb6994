"""What the process from which engines are forked imports. It must not start the card."""

import gc

import torch  # noqa: F401
import transformers.modeling_utils  # noqa: F401
import vllm.entrypoints.llm
import vllm.v1.worker.gpu_worker  # noqa: F401

import tests.conftest  # noqa: F401 - it sets the environment, so it comes first

# vLLM collects garbage many times as it starts.
gc.freeze()
