"""These tests need a process of their own, so they are collected only when asked for alone: see `make test-kernels`.

Triton's interpreter patches `triton.language`, and triton-ascend takes the place of the `triton` package.
"""

import importlib.util
import os
from pathlib import Path

HAS_TOOLCHAIN = importlib.util.find_spec("ascendnpuir") is not None


def _asked_for_alone(config):
    return all(Path(argument).resolve().is_relative_to(Path(__file__).resolve().parent) for argument in config.args)


def pytest_configure(config):
    if HAS_TOOLCHAIN and _asked_for_alone(config):
        os.environ["TRITON_INTERPRET"] = "0"


def pytest_ignore_collect(collection_path, config):
    needs_toolchain = collection_path.name.startswith("test_vendor_")
    return True if not _asked_for_alone(config) or needs_toolchain != HAS_TOOLCHAIN else None
