"""Run a launch on the CPU in the form that triton-ascend hands to the device compiler."""

import ctypes
import re
import subprocess
import tempfile
from pathlib import Path

import torch

from tests.kernels.toolchain import TOOLS, linalg_ir

TO_BUFFERS = [
    "convert-elementwise-to-linalg",
    "empty-tensor-to-alloc-tensor",
    "one-shot-bufferize=allow-return-allocs-from-loops",
]
TO_LLVM = [
    "convert-linalg-to-loops",
    "expand-strided-metadata",
    "lower-affine",
    "convert-scf-to-cf",
    "arith-expand=include-bf16",
    "convert-math-to-llvm",
    "finalize-memref-to-llvm",
    "convert-func-to-llvm",
    "convert-cf-to-llvm",
    "convert-arith-to-llvm",
    "convert-index-to-llvm",
    "reconcile-unrealized-casts",
]
LLVM = Path("/usr/lib/llvm-19/bin")


def _pipe(text, *command):
    return subprocess.run(command, input=text, stdout=subprocess.PIPE, text=True, check=True).stdout


def _run_passes(code, passes):
    return _pipe(code, TOOLS / "bishengir-opt", *(f"--{each}" for each in passes))


def _build(launch):
    code = _run_passes(linalg_ir(launch), TO_BUFFERS)
    # A strided memref.copy would call MLIR's runtime library, whereas linalg.copy becomes plain loops.
    code = re.sub(r"memref\.copy (\S+), (\S+) : (.*) to (.*)", r"linalg.copy ins(\1 : \3) outs(\2 : \4)", code)
    code = _pipe(_run_passes(code, TO_LLVM), LLVM / "mlir-translate", "--mlir-to-llvmir")
    assembly = _pipe(code, LLVM / "llc", "-O1", "--relocation-model=pic")
    with tempfile.TemporaryDirectory() as folder:
        library = Path(folder, "kernel.so")
        _pipe(assembly, "cc", "-shared", "-x", "assembler", "-", "-lm", "-o", library)
        return ctypes.CDLL(str(library))[launch.name]


def _as_c(value):
    if torch.is_tensor(value):
        # A memref is passed as its allocation, its data, an offset, a size and a stride.
        return [ctypes.c_int64(each) for each in (value.data_ptr(), value.data_ptr(), 0, value.numel(), 1)]
    return [ctypes.c_float(value) if isinstance(value, float) else ctypes.c_int32(value)]


def run_lowered(launch):
    entry, lock, workspace = _build(launch), torch.empty(0), torch.empty(0)
    arguments = [each for value in (lock, workspace, *launch.runtime_arguments.values()) for each in _as_c(value)]
    # The last program runs first, as the interpreter has the other order and a card may have any.
    for program in reversed(range(launch.programs)):
        entry(*arguments, launch.programs, 1, 1, program, 0, 0)
