from pathlib import Path

import pytest
import torch

from ascend_compile.targets.cpu import build, graph

_NAMES = list(build.INSTRUCTION_SETS)
OTHER_SETS = {name: build.INSTRUCTION_SETS[name] for name in _NAMES[: _NAMES.index(build.instruction_set())]}
OTHER_SETS["emulated avx512_bf16"] = [
    *(f"-D__{feature}__" for feature in ("AVX2", "AVX512F", "AVX512BF16")),
    f"-I{Path(__file__).parent / 'emulated_avx512'}",
]
# Each set is a build of every kernel, so CI adds only the commonest to the machine's own.
_MARKS = {name: pytest.mark.slow if name == "avx2" else pytest.mark.sweep for name in OTHER_SETS}


@pytest.fixture(params=["native", *(pytest.param(name, marks=mark) for name, mark in _MARKS.items())])
def _instruction_set(request, monkeypatch):
    if request.param != "native":
        module = build.load(OTHER_SETS[request.param])
        monkeypatch.setattr(graph, "native", lambda: module)
    threads = torch.get_num_threads()
    yield
    torch.set_num_threads(threads)
