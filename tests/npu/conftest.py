"""These tests need the vendor's wheels: run them with `make test-npu`, or with pytest on a machine with a card."""

import importlib.util
import os
from pathlib import Path

import pytest
import torch

if importlib.util.find_spec("torch_npu") is None:
    collect_ignore_glob = ["test_*.py"]
else:
    import torch_npu  # noqa: F401

    if any(Path(folder, "libcann_stubs.so").exists() for folder in os.environ.get("LD_LIBRARY_PATH", "").split(":")):
        # The stubs answer that there is one device, which fake tensors need. Nothing may try to start it.
        torch.npu.is_available = torch.accelerator.is_available = lambda: False


def pytest_collection_modifyitems(items):
    for item in items:
        if "card" in item.keywords and not torch.npu.is_available():
            item.add_marker(pytest.mark.skip(reason="needs an Ascend card"))


@pytest.fixture
def flash_packages(monkeypatch):
    from tests.npu import flash_stand_ins

    return flash_stand_ins.install(monkeypatch)
