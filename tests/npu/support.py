"""Compile for the NPU target with CPU tensors, so that the stand-ins can run the result."""

import torch

from ascend_compile.options import Options
from ascend_compile.pipeline import Compilation
from ascend_compile.targets.npu import NpuTarget
from tests.npu import stand_ins  # noqa: F401


def target(chip="A2", graph_mode="aclgraph", **options):
    return NpuTarget(
        Options(target="npu", chip=chip, graph_mode=graph_mode, **{"cache_dir": None, **options}), guarded=True
    )


class Compiled:
    """A model compiled for the NPU. Unless `through_ge`, a graph lowered for GE runs operator by operator."""

    def __init__(
        self, model, chip="A2", graph_mode="aclgraph", *, capture=False, through_ge=False, dynamic=False, **options
    ):
        self.compilations = []

        def backend(module, inputs):
            npu = target(chip, graph_mode, **options)
            if graph_mode == "ge" and not through_ge:
                npu.executable = lambda lowered: lowered.forward
            self.compilations.append(Compilation(npu, capture=capture))
            return self.compilations[-1].compile(module, inputs)

        self._function = torch.compile(model, backend=backend, fullgraph=True, dynamic=dynamic, isolate_recompiles=True)

    def __call__(self, *args, **kwargs):
        return self._function(*args, **kwargs)

    @property
    def report(self):
        return self.compilations[-1].report.to_dict()

    @property
    def module(self):
        return self.compilations[-1].lowered.module
