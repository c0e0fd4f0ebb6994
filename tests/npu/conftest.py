"""These tests need a card. `make test-npu` runs them on the emulated one."""

import importlib.util

import pytest

if importlib.util.find_spec("torch_npu") is None:
    collect_ignore_glob = ["test_*.py"]


@pytest.fixture
def flash_package(monkeypatch):
    from tests.npu.engines import FLASH_PACKAGE

    monkeypatch.syspath_prepend(FLASH_PACKAGE)
