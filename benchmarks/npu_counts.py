"""What the emulated card counts in a decode step of the real vllm-ascend engine, without our backend and with it."""

import json
import subprocess
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from ascend_compile.emulator import installation


def measure() -> Iterator[dict[str, Any]]:
    installation.install()
    command = [sys.executable, str(Path(__file__).parents[1] / "examples" / "vllm_ascend_chat.py"), "--json"]
    output = subprocess.run(
        command, env=installation.environment("A2", None), check=True, stdout=subprocess.PIPE
    ).stdout
    for run in json.loads(output.splitlines()[-1]):
        yield {name: value for name, value in run.items() if name != "text"}
