import importlib

import pytest


def pytest_collection_modifyitems(items):
    """vLLM's CPU stand-ins replace parts of torch for good, so its tests come last."""
    ours = [item for item in items if "tests/vllm/" in item.nodeid]
    for item in ours:
        item.add_marker(pytest.mark.slow)
    items[:] = [item for item in items if item not in ours] + ours


@pytest.fixture
def kernel_registry():
    """By name, each of vLLM's kernels that we replace, and its replacement."""
    importlib.import_module("ascend_compile.integrations.vllm.cpu_platform.worker").prepare_process()
    importlib.import_module("ascend_compile.integrations.vllm.cpu_platform.launcher").replace_triton_kernels()
    return importlib.import_module("vllm.triton_utils.dispatcher")._registry
