"""Building the CPU kernels, with a module of a few lines in their place."""

import shutil

import pytest

from ascend_compile.errors import AscendCompileError
from ascend_compile.targets.cpu import build

BINDING = """
#include <Python.h>
static PyModuleDef module = {PyModuleDef_HEAD_INIT, "ascend_kernels", "built"};
PyMODINIT_FUNC PyInit_ascend_kernels() { return PyModuleDef_Init(&module); }
"""


@pytest.fixture(autouse=True)
def _small_sources(tmp_path, monkeypatch):
    (tmp_path / "replay.cpp").write_text(BINDING)
    (tmp_path / "kernel.h").touch()
    monkeypatch.setattr(build, "SOURCES", tmp_path)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "first"))


@pytest.mark.parametrize("damage", [lambda data: data[: len(data) // 2], lambda data: data.replace(b"built", b"guilt")])
def test_damaged_files_are_built_again(tmp_path, monkeypatch, damage):
    assert build.load(()).__doc__ == "built"
    # In a copy, since this process has mapped the first library.
    for path in shutil.copytree(tmp_path / "first", tmp_path / "second").rglob("*.*o"):
        path.write_bytes(damage(path.read_bytes()))
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "second"))
    assert build.load(()).__doc__ == "built"
    monkeypatch.delattr(build, "_build")
    assert build.load(()).__doc__ == "built"


def test_a_blank_cxx_is_as_none(monkeypatch):
    monkeypatch.setenv("CXX", " ")
    assert build.load(()).__doc__ == "built"


def test_a_cxx_with_an_open_quote_is_named(monkeypatch):
    monkeypatch.setenv("CXX", "'g++")
    with pytest.raises(AscendCompileError, match=r"CXX is .* no command"):
        build.load(())
