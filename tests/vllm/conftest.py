import pytest


def pytest_collection_modifyitems(items):
    """vLLM's CPU stand-ins replace parts of torch for good, so its tests come last."""
    ours = [item for item in items if "tests/vllm/" in item.nodeid]
    for item in ours:
        item.add_marker(pytest.mark.slow)
    items[:] = [item for item in items if item not in ours] + ours
