"""What a user installs runs outside the checkout."""

import os
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest

ROOT = Path(__file__).parent.parent


@pytest.mark.slow
def test_a_wheel_carries_the_kernels_and_runs_the_example(tmp_path):
    def run(*command, **settings):
        finished = subprocess.run([sys.executable, *command], cwd=tmp_path, capture_output=True, text=True, **settings)
        assert finished.returncode == 0, finished.stderr
        return finished.stdout

    source = tmp_path / "source"
    shutil.copytree(
        ROOT, source, symlinks=True, ignore=shutil.ignore_patterns(".*", "build", "*.egg-info", "__pycache__")
    )
    run("-m", "pip", "wheel", "--no-deps", "--no-build-isolation", source)
    (wheel,) = tmp_path.glob("*.whl")
    names = {Path(name).name for name in zipfile.ZipFile(wheel).namelist()}
    assert names >= {"py.typed", "LICENSE", *(path.name for path in (ROOT / "ops").iterdir())}
    run("-m", "pip", "install", "--no-deps", "--target", "site", wheel)
    shutil.copy(ROOT / "examples/gpt_fast.py", tmp_path)
    program = "import ascend_compile, gpt_fast; print(ascend_compile.__file__); gpt_fast.main()"
    output = run("-c", program, env={**os.environ, "PYTHONPATH": str(tmp_path / "site")})
    assert output.startswith(str(tmp_path / "site")) and "2 x attention_kv_write" in output
