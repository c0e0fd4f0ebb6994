"""Take Triton launches through the vendor's compiler, as far as it goes without CANN."""

import functools
import json
import os
import re
import subprocess
import tempfile
from dataclasses import dataclass
from pathlib import Path

import ascendnpuir
from triton._C.libtriton import ir
from triton.backends.compiler import GPUTarget
from triton.compiler.compiler import ASTSource, make_backend
from triton.runtime.jit import mangle_type

TOOLS = Path(ascendnpuir.__file__).parent / "bin"


@dataclass(frozen=True)
class Chip:
    name: str
    target: str
    ub_bytes: int

    @property
    def is_a5(self):
        return self.name == "A5"


A2, A3 = Chip("A2", "Ascend910B3", 192 * 1024), Chip("A3", "Ascend910_9382", 192 * 1024)
CHIPS = [A2, A3, Chip("A5", "Ascend950PR_9579", 248 * 1024)]


class CompilerError(Exception):
    """The vendor's compiler refused a kernel. The message is its log."""


def _run_stages(launch, chip, names):
    backend = make_backend(GPUTarget("npu", chip.target, 0))
    # triton-ascend takes these defaults from the card that it finds.
    options = backend.parse_options({"compile_on_910_95": chip.is_a5, "enable_select_analysis": chip.is_a5})
    stages, context = {}, ir.context()
    backend.add_stages(stages, options)
    ir.load_dialects(context)
    signature = {name: mangle_type(value) for name, value in launch.runtime_arguments.items()}
    source = ASTSource(launch.kernel, signature, launch.constants)
    module = source.make_ir(options, backend.get_codegen_implementation(), {}, context)
    try:
        for name in names:
            module = stages[name](module, {**vars(options), "hash": ""})
    except subprocess.CalledProcessError as error:
        raise CompilerError(error.stderr.decode()) from error
    return str(module)


def linalg_ir(launch, chip=A2):
    """The kernel after triton-ascend's pointer and mask analysis, as the device compiler gets it."""
    return re.sub(r', mix_mode = "\w+"', "", _run_stages(launch, chip, ["ttir", "ttadapter"]))


@functools.cache
def _build(linalg, chip):
    """Run every stage before `hivmc`, which only CANN has. Return the IR that it would read, and the bytes of UB."""
    flags = [
        f"--target={chip.target}",
        "--enable-hfusion-compile=true",
        "--enable-triton-kernel-compile=true",
        # With threads, about one build in ten fails at random.
        "--mlir-disable-threading",
        "--save-temps=stages",
    ]
    if chip.is_a5:
        flags += ["--enable-print-memory-allocated-size"]
    else:
        flags += ["--enable-auto-multi-buffer=true", "--enable-auto-bind-sub-block=true", "--enable-memory-display"]

    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        (folder / "kernel.mlir").write_text(linalg)

        def build(*more_flags):
            command = [TOOLS / "bishengir-compile", "kernel.mlir", "-o", "kernel", *flags, *more_flags]
            done = subprocess.run(command, cwd=folder, env={**os.environ, "PATH": str(TOOLS)}, capture_output=True)
            return (done.stdout + done.stderr).decode()

        # Tuning mode stops the compiler from retrying with less buffering, but on A5 it also hides the reason.
        log = build("--enable-tuning-mode")
        # Every build fails for want of `hivmc`, so acceptance shows as the file that `hivmc` would read.
        last = folder / "stages/module.hivm.opt.mlir"
        if not last.exists():
            raise CompilerError(re.sub(r"loc\(.*?\): ", "", build() if chip.is_a5 else log))
        if chip.is_a5:
            return last.read_text(), max(int(bits) for bits in re.findall(r"UB size = (\d+) bits", log)) // 8
        plans = json.loads((folder / "memory_info_aiv.json").read_text())["Record"]
        buffers = [buffer for plan in plans for buffer in plan["memory_info_array"]]
        return last.read_text(), max(max(buffer["offset"]) + buffer["extent"] // 8 for buffer in buffers)


def planned_ub_bytes(launch, chip):
    return _build(linalg_ir(launch, chip), chip)[1]


def last_ir(launch, chip=A2):
    """What `hivmc` would read for an A2 or A3, in MLIR's generic form."""
    command = [TOOLS / "bishengir-opt", "--mlir-print-op-generic", "--mlir-print-local-scope"]
    text, _ = _build(linalg_ir(launch, chip), chip)
    return subprocess.run(command, input=text, stdout=subprocess.PIPE, text=True, check=True).stdout
