"""Our backend under vllm-ascend, which keeps the device, the worker, graph capture and its metadata builders."""
