"""PyTorch's own operator samples give eager's results through the backend, replay included."""

import copy
import random

import pytest
import torch
from torch.utils._pytree import tree_leaves, tree_map_only

from tests.support import compiled, counting

UNINITIALISED = ("empty", "new_empty", "resize_")
CUDA_ONLY = ("jiterator",)


def samples(share, dtype):
    from torch.testing._internal.common_methods_invocations import op_db

    for info in random.Random(0).sample(op_db, int(share * len(op_db))):
        if dtype in info.supported_dtypes("cpu") and not info.name.startswith(UNINITIALISED + CUDA_ONLY):
            found = list(info.sample_inputs("cpu", dtype))
            yield from ((info, sample) for sample in random.Random(0).sample(found, min(2, len(found))))


def outcome(info, sample):
    """Either "replayed" or "right"; "untraced" if the fault is PyTorch's own; otherwise what went wrong."""

    def model(*args, **kwargs):
        return info.op(*args, **kwargs)

    def results(function):
        torch.compiler.reset()
        args, kwargs = copy.deepcopy(((sample.input, *sample.args), sample.kwargs))
        calls = []
        for seed in range(3):
            torch.manual_seed(seed)
            calls.append(tree_map_only(torch.Tensor, torch.clone, function(*args, **kwargs)))
        return calls

    def differs(function):
        try:
            torch.testing.assert_close(results(function), expected, equal_nan=True, rtol=1e-4, atol=1e-4)
        except Exception as error:
            return f"{type(error).__name__}: {str(error)[:300]}"
        return None

    if any(isinstance(each, torch.Tensor) and each.layout != torch.strided for each in tree_leaves(sample.input)):
        return "untraced"
    expected = results(model)
    with counting() as counts:
        fault = differs(compiled(model, fullgraph=False))
    if fault:
        return "untraced" if differs(torch.compile(model, backend="aot_eager")) else fault
    return "replayed" if counts["replays"] else "right"


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    ("share", "dtype"),
    [
        (0.06, torch.float32),
        (0.03, torch.int64),
        *(pytest.param(1, dtype, marks=pytest.mark.sweep) for dtype in (torch.float32, torch.int64)),
    ],
)
def test_operators_equal_eager(share, dtype):
    outcomes = [(info.formatted_name, outcome(info, sample)) for info, sample in samples(share, dtype)]
    assert [each for each in outcomes if each[1] not in ("replayed", "right", "untraced")] == []
    assert sum(result == "replayed" for _, result in outcomes) > 0.75 * len(outcomes)
