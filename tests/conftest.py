import os
import shutil
from pathlib import Path
from unittest import mock

# The tests keep a cache of their own. Downloaded models stay where the user has them.
os.environ.setdefault("HF_HOME", str(Path(os.environ.get("XDG_CACHE_HOME", "~/.cache")).expanduser() / "huggingface"))
CACHE = Path(__file__).parent.parent / "build" / "test-cache"
os.environ.update(
    XDG_CACHE_HOME=str(CACHE),
    VLLM_NO_USAGE_STATS="1",
    DO_NOT_TRACK="1",
    VLLM_HOST_IP="127.0.0.1",
    GLOO_SOCKET_IFNAME="lo",
    VLLM_ENABLE_V1_MULTIPROCESSING="0",
    TRITON_INTERPRET="1",
    # Several test processes share the cores.
    OMP_WAIT_POLICY="PASSIVE",
    OPENBLAS_NUM_THREADS="1",
    # Inductor would start a pool of workers, which import torch, in each engine's process.
    TORCHINDUCTOR_COMPILE_THREADS="1",
    RAY_USAGE_STATS_ENABLED="0",
    # Keeps Ray on loopback, on Linux too. Ray reads it when it is first imported.
    RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER="0",
)

import pytest  # noqa: E402
import torch  # noqa: E402


def pytest_sessionstart(session):
    if hasattr(session.config, "workerinput"):
        return
    for stale in (CACHE / "ascend_compile" / "graphs", CACHE / "vllm"):
        shutil.rmtree(stale, ignore_errors=True)


@pytest.fixture(autouse=True, scope="session")
def _untimed_guards():
    """Dynamo flushes the CPU's caches to time each set of guards for a log, a seventh of a small compilation."""
    with mock.patch("torch._dynamo.guards.profile_guard_manager", lambda *_: 0.0):
        yield


@pytest.fixture(autouse=True)
def _fresh_inference_state():
    torch.compiler.reset()
    torch.manual_seed(0)
    with torch.no_grad():
        yield


@pytest.fixture
def without_asking_vllm(monkeypatch):
    """`doctor` takes a quarter of a minute for that, which tests/vllm/test_patches.py covers."""
    monkeypatch.setattr("ascend_compile.tools.doctor.fit_of_vllm", lambda: (True, "not asked"))
