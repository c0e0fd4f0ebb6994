"""Run a case as the vendor compiles it, and find the Triton functions that cases must cover."""

import importlib
from pathlib import Path

import torch
from triton.runtime.jit import JITFunction

import ascend_compile
from tests.kernels.launches import record_launches
from tests.kernels.simulator.cores import NAN, Kernel
from tests.kernels.toolchain import A2, last_ir


def simulate(case, operands, chip=A2, poison=NAN, edit=str):
    """A control gives `edit`, which changes each kernel's IR."""
    result, launches = record_launches(case.launch, operands)
    for launch in launches:
        Kernel(edit(last_ir(launch, chip))).launch(launch.programs, launch.runtime_arguments, poison)
    return result


def assert_agrees_with_reference(case, dtype=torch.bfloat16, *args, **kwargs):
    operands = case.operands(dtype)
    case.check(operands, simulate(case, operands, *args, **kwargs))


def triton_modules():
    """Each of our modules that defines a Triton function or generates one."""
    root = Path(ascend_compile.__file__).parent
    files = [each for each in sorted(root.rglob("*.py")) if "@triton.jit" in each.read_text()]
    return [importlib.import_module(".".join(each.relative_to(root.parent).with_suffix("").parts)) for each in files]


def triton_functions():
    return {each for module in triton_modules() for each in vars(module).values() if isinstance(each, JITFunction)}


def functions_of(case):
    """The kernels that it launches, and the Triton functions that those name."""
    found = {launch.kernel for launch in record_launches(case.launch, case.operands(torch.bfloat16))[1]}
    unread = list(found)
    while unread:
        function = unread.pop().fn
        named = (function.__globals__.get(name) for name in function.__code__.co_names)
        new = {each for each in named if isinstance(each, JITFunction)} - found
        found |= new
        unread += new
    return found
