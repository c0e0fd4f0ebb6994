"""What a user installs runs outside the checkout."""

import os
import re
import shutil
import subprocess
import sys
import tomllib
from pathlib import Path

import pytest

from benchmarks.configurations import write_configuration

ROOT = Path(__file__).parent.parent


pytestmark = pytest.mark.slow


def run(folder, *command):
    environment = {**os.environ, "PYTHONPATH": str(folder / "site")}
    finished = subprocess.run(command, cwd=folder, capture_output=True, text=True, env=environment)
    assert finished.returncode == 0, finished.stderr
    return finished.stdout


def pip(folder, command, *args):
    return run(folder, sys.executable, "-m", "pip", command, "--no-deps", "--no-build-isolation", *args)


def from_a_wheel(folder, source):
    pip(folder, "wheel", source)
    (wheel,) = folder.glob("*.whl")
    return wheel


def from_git(folder, source):
    identity = ("-c", "user.name=tests", "-c", "user.email=tests@example.invalid")
    for command in (["init"], ["add", "."], ["commit", "-m", "The tree under test"]):
        run(source, "git", *identity, *command)
    return f"git+file://{source}"


def install(folder, requirement):
    """Into `site`. The result runs a program there, and checks that it took that copy."""
    source = folder / "source"
    left_out = shutil.ignore_patterns(".*", "build", "*.egg-info", "__pycache__")
    shutil.copytree(ROOT, source, symlinks=True, ignore=left_out)
    pip(folder, "install", "--target", "site", requirement(folder, source))
    shutil.copytree(source / "examples", folder, dirs_exist_ok=True)
    shutil.rmtree(source)

    def python(program):
        # The demo sends later output to its log.
        first = "import ascend_compile; print(ascend_compile.__file__, flush=True)"
        output = run(folder, sys.executable, "-c", f"{first}\n{program}")
        assert str(folder / "site" / "ascend_compile" / "__init__.py") in output
        return output

    return python


def test_every_package_is_listed_for_the_wheel():
    settings = tomllib.loads((ROOT / "pyproject.toml").read_text())["tool"]["setuptools"]
    found = {".".join(file.parent.relative_to(ROOT).parts) for file in (ROOT / "ascend_compile").rglob("*.py")}
    assert set(settings["packages"]) == found | settings["package-dir"].keys()


@pytest.mark.parametrize("requirement", [pytest.param(from_a_wheel, marks=pytest.mark.sweep), from_git])
def test_an_install_carries_the_kernels_and_runs_the_example(tmp_path, requirement):
    python = install(tmp_path, requirement)
    names = {path.name for path in (tmp_path / "site").rglob("*")}
    assert names >= {
        "py.typed",
        "LICENSE",
        "runtime.c",
        "page.css",
        "sitecustomize.py",
        *(path.name for path in (ROOT / "ops").iterdir()),
    }
    timing = "print(ascend_compile.benchmark_passes(torch.nn.RMSNorm(8))(torch.ones(2, 8)))"
    output = python(f"import ascend_compile, gpt_fast, torch; gpt_fast.main(); {timing}")
    assert "2 x attention_kv_write" in output and re.search(r"rms_norm +1 .*x +±", output)


_ON_THE_CARD = """
import ascend_compile, torch, torch_npu
model, x = torch.nn.RMSNorm(64).npu().half(), torch.ones(2, 64).npu().half()
print(ascend_compile.__file__, ascend_compile.benchmark_passes(model)(x))
"""


@pytest.mark.sweep
@pytest.mark.parametrize("requirement", [from_a_wheel, from_git])
def test_an_install_runs_the_emulator(tmp_path, requirement):
    install(tmp_path, requirement)
    command = [tmp_path / "site" / "bin" / "ascend-compile", "emulate", "--install", "--chip", "910b", "--"]
    output = run(tmp_path, *command, sys.executable, "-c", _ON_THE_CARD)
    assert str(tmp_path / "site") in output and "npu (A2, aclgraph)" in output and "these times mean nothing" in output


@pytest.mark.sweep
@pytest.mark.parametrize("requirement", [from_a_wheel, from_git])
def test_an_install_runs_the_vllm_example(tmp_path, requirement):
    output = install(tmp_path, requirement)("import vllm_chat; vllm_chat.main()")
    assert "attention_kv_write x30" in output and "host updates: 0" in output


@pytest.mark.sweep
@pytest.mark.parametrize("requirement", [from_a_wheel, from_git])
def test_an_install_runs_the_readme_s_model_and_compares(tmp_path, requirement):
    (snippet,) = re.findall(r"```python\n(import torch.*?)```", (ROOT / "README.md").read_text(), re.DOTALL)
    assert "1 x rms_norm" in install(tmp_path, requirement)(snippet)
    command = tmp_path / "site" / "bin" / "ascend-compile"
    run(tmp_path, command, "emulate", "--install")
    model = write_configuration(tmp_path, "Qwen3-0.6B", num_hidden_layers=2)
    assert "as fast as" in run(tmp_path, command, "compare", model)


@pytest.mark.sweep
def test_an_install_runs_the_readme_s_vllm_snippet(tmp_path):
    (snippet,) = re.findall(r"```python\n(from vllm.*?)```", (ROOT / "README.md").read_text(), re.DOTALL)
    assert "for cpu, every step: fused" in install(tmp_path, from_a_wheel)(snippet)
