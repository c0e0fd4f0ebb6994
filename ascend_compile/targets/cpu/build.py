"""Compile the native kernels for this CPU on first use, and load them."""

import functools
import hashlib
import importlib.util
import logging
import os
import platform
import shlex
import shutil
import subprocess
import sysconfig
import tempfile
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from types import ModuleType

import filelock
import platformdirs
import torch

from ascend_compile.errors import AscendCompileError

logger = logging.getLogger(__name__)

_PACKAGED = Path(__file__).with_name("sources")
# A wheel has the repository's ops/ beside this file.
SOURCES = _PACKAGED if _PACKAGED.is_dir() else Path(__file__).parents[3] / "ops"
MODULE = "ascend_kernels"
_BINDING = "replay.cpp"
_AVX2 = ("-mavx2", "-mfma", "-mf16c")
_AVX512 = (*_AVX2, "-mavx512f", "-mavx512bw", "-mavx512vl", "-mavx512dq")
_VNNI = (*_AVX512, "-mavx512vnni")
# Arm's NEON needs no flag, so it is part of the baseline.
INSTRUCTION_SETS = {
    "baseline": (),
    "avx2": _AVX2,
    "avx512": _AVX512,
    "avx512_vnni": _VNNI,
    "avx512_bf16": (*_VNNI, "-mavx512bf16"),
}


def instruction_set() -> str:
    """The best one that torch itself uses here, so ATEN_CPU_CAPABILITY lowers both."""
    capability = torch.backends.cpu.get_cpu_capability()
    if capability == "AVX512":
        features = torch.cpu.get_capabilities()
        if not features.get("avx512_vnni"):
            return "avx512"
        return "avx512_bf16" if features.get("avx512_bf16") else "avx512_vnni"
    return "avx2" if capability == "AVX2" else "baseline"


@functools.cache
def native() -> ModuleType:
    """The kernels for this CPU."""
    return load(INSTRUCTION_SETS[instruction_set()])


def load(kernel_flags: Sequence[str]) -> ModuleType:
    """The kernels as compiled with these flags."""
    folder = platformdirs.user_cache_path("ascend_compile") / "kernels"
    library = folder / f"{MODULE}-{_digest(sorted([*SOURCES.glob('*.cpp'), *SOURCES.glob('*.h')]), kernel_flags)}.so"
    if not _is_intact(library):
        try:
            folder.mkdir(mode=0o700, parents=True, exist_ok=True)
            with filelock.FileLock(folder / "build.lock"):
                if not _is_intact(library):
                    _build(library, kernel_flags)
        except OSError as error:
            raise AscendCompileError(
                f"Cannot build the CPU kernels in {folder}: {error}. Set XDG_CACHE_HOME to a folder you can write to."
            ) from error
    spec = importlib.util.spec_from_file_location(f"{library.stem}.{MODULE}", library)
    assert spec is not None and spec.loader is not None
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


def _publish(built: Path, destination: Path) -> None:
    """With its checksum at its end, where neither the linker nor the loader looks."""
    contents = built.read_bytes()
    built.write_bytes(contents + hashlib.sha256(contents).digest())
    built.replace(destination)


def _is_intact(path: Path) -> bool:
    """Loading a library that was cut short kills the process."""
    contents = path.read_bytes() if os.access(path, os.R_OK) else b""
    return hashlib.sha256(contents[:-32]).digest() == contents[-32:]


def _compiler() -> list[str]:
    try:
        return shlex.split(os.environ.get("CXX", "")) or ["c++"]
    except ValueError as error:
        raise AscendCompileError(f"CXX is {os.environ['CXX']!r}, which is no command: {error}.") from error


def _digest(sources: Sequence[Path], flags: Sequence[str]) -> str:
    context = [*flags, _compiler(), torch.__version__, platform.machine(), sysconfig.get_config_var("SOABI")]
    contents = b"".join(path.read_bytes() for path in (*sources, Path(__file__)))
    return hashlib.sha256(repr(context).encode() + contents).hexdigest()[:16]


def _build(library: Path, kernel_flags: Sequence[str]) -> None:
    compiler = _compiler()
    if shutil.which(compiler[0]) is None:
        raise AscendCompileError(
            f"The CPU target compiles its kernels on first use, and there is no C++ compiler named {compiler[0]!r}. "
            "Install one (on Debian or Ubuntu: apt install g++) or point CXX at one. The NPU target needs none."
        )
    logger.warning("Building ascend_compile's CPU kernels. This takes about a minute, once.")
    torch_folder = Path(torch.__file__).parent
    includes = [
        torch_folder / "include",
        torch_folder / "include/torch/csrc/api/include",
        sysconfig.get_path("include"),
    ]
    common = [*compiler, "-std=c++20", "-fPIC", "-fopenmp", "-fvisibility=hidden", *(f"-isystem{i}" for i in includes)]
    # torch's headers make the binding slow to compile, so builds with other flags share its object file.
    binding = library.with_name(f"binding-{_digest([SOURCES / _BINDING, SOURCES / 'kernel.h'], ())}.o")
    with tempfile.TemporaryDirectory(dir=library.parent) as folder, ThreadPoolExecutor(os.cpu_count()) as pool:

        def compile_source(source: Path) -> Path:
            target = Path(folder, f"{source.stem}.o")
            if source.name != _BINDING:
                _run(
                    [*common, "-O3", "-ffp-contract=fast", "-fno-math-errno", *kernel_flags, "-c", source, "-o", target]
                )
                return target
            if not _is_intact(binding):
                _run([*common, "-O1", "-c", source, "-o", target])
                _publish(target, binding)
            return binding

        objects = list(pool.map(compile_source, sorted(SOURCES.glob("*.cpp"), key=lambda s: s.name != _BINDING)))
        linked = Path(folder, library.name)
        libraries = [f"-L{torch_folder / 'lib'}", "-lc10", "-ltorch_cpu", "-ltorch_python"]
        _run([*compiler, "-shared", "-fopenmp", *objects, *libraries, "-o", linked])
        _publish(linked, library)


def _run(command: Sequence[str | Path]) -> None:
    finished = subprocess.run(command, capture_output=True, text=True, check=False)
    if finished.returncode:
        raise AscendCompileError(
            "The CPU kernels did not compile. They need a C++20 compiler with OpenMP, and Python's headers.\n"
            f"{shlex.join(map(str, command))}\n{finished.stderr[-4000:]}"
        )
