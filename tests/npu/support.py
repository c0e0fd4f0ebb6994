"""Compile for any chip's target, whichever card runs the result."""

import os
from pathlib import Path
from unittest import mock

import torch
from torch.utils._pytree import tree_map_only

from ascend_compile.compiler.pipeline import compile_graph
from ascend_compile.compiler.request import Request
from ascend_compile.emulator import installation
from ascend_compile.options import Options
from ascend_compile.targets.npu import NpuTarget
from ascend_compile.tools.compare import process


def on_card(values):
    return tree_map_only(torch.Tensor, lambda each: each.to("npu", copy=True), values)


def target(chip="A2", graph_mode="aclgraph", **options):
    return NpuTarget(
        Options(target="npu", chip=chip, graph_mode=graph_mode, **{"cache_dir": None, **options}), guarded=True
    )


class Compiled:
    """A model compiled for the NPU, with its report and its lowered graph."""

    def __init__(self, model, chip="A2", graph_mode="aclgraph", *, capture=False, dynamic=False, **options):
        self.compilations = []

        def backend(module, inputs):
            npu = target(chip, graph_mode, **options)
            request = Request(npu, caller_captures=not capture, counts=True)
            self.compilations.append(compile_graph(request, module, inputs))
            return self.compilations[-1].run

        self._function = torch.compile(model, backend=backend, fullgraph=True, dynamic=dynamic, isolate_recompiles=True)

    def __call__(self, *args, **kwargs):
        return self._function(*args, **kwargs)

    @property
    def report(self):
        return self.compilations[-1].report.to_dict()

    @property
    def module(self):
        return self.compilations[-1].compiled.module


def environment_without_a_card():
    """For a process outside the emulator, as on a machine without torch_npu."""
    kept = {name: value for name, value in os.environ.items() if not name.startswith(("ASCEND_", "LD_LIBRARY_PATH"))}
    return {**kept, "PYTHONPATH": str(Path(__file__).parents[2])}


def environment_of_a_user():
    """The emulator is in the user's cache, and the tests keep a cache of their own."""
    import torch_npu

    return environment_without_a_card() | {"XDG_CACHE_HOME": str(Path(torch_npu.__file__).parents[4])}


def counted(side, workload, chip="A2", task="count", slow_kernels=None):
    """One engine of `compare`, or with the task "check" only its refusal of a bad command."""
    with mock.patch.dict(os.environ, environment_of_a_user(), clear=True):
        # Engines of one environment share their imports.
        del os.environ["PYTEST_CURRENT_TEST"]
        emulated = installation.environment(chip, None, shapes_only=True, slow_kernels=slow_kernels)
    return process.run(task, side, workload, emulated)
