"""PyTorch's own operator and module samples give eager's results through the backend, replay included."""

import copy
import functools
import random

import pytest
import torch
from torch.utils._pytree import tree_leaves, tree_map_only

from tests.support import compiled, counting

EXCLUDED = {
    "empty": "its values are whatever the memory held",
    "new_empty": "its values are whatever the memory held",
    "resize_": "its new values are whatever the memory held",
    "jiterator": "it needs CUDA",
}
TOLERANCE = {torch.float32: 1e-4, torch.bfloat16: 4e-2, torch.int64: 1e-4}


def drawn(items, count):
    items = list(items)
    return random.Random(0).sample(items, min(count, len(items)))


def operators(share, dtype):
    """Each sample as a name, a function and its arguments."""
    from torch.testing._internal.common_methods_invocations import op_db

    for info in drawn(op_db, int(share * len(op_db))):
        if dtype in info.supported_dtypes("cpu") and not info.name.startswith(tuple(EXCLUDED)):
            for sample in drawn(info.sample_inputs("cpu", dtype), 2):
                yield info.formatted_name, info.op, (sample.input, *sample.args), sample.kwargs


def modules(share, dtype):
    from torch.testing._internal.common_modules import module_db

    for info in drawn(module_db, int(share * len(module_db))):
        if torch.float32 in info.dtypes:
            for sample in drawn(info.module_inputs_func(info, "cpu", dtype, requires_grad=False, training=False), 2):
                made, given = sample.constructor_input, sample.forward_input
                module = info.module_cls(*made.args, **made.kwargs).to(dtype).eval()
                yield info.name, module, given.args, given.kwargs


def cause_of(outcome):
    """An error's type and first line. None for results."""
    return f"{type(outcome).__name__}: {outcome}".splitlines()[0][:300] if isinstance(outcome, Exception) else None


def outcome(function, args, kwargs, tolerance):
    """Either "replayed" or "right"; "untraced" if the fault is Dynamo's own; None if eager has no kernel for the dtype;
    otherwise what went wrong."""

    def model(*args, **kwargs):
        return function(*args, **kwargs)

    def results(candidate):
        torch.compiler.reset()
        given, named = copy.deepcopy((args, kwargs))
        calls = []
        for seed in range(3):
            torch.manual_seed(seed)
            calls.append(tree_map_only(torch.Tensor, torch.clone, candidate(*given, **named)))
        return calls

    def results_or_error(candidate):
        try:
            return results(candidate)
        except Exception as error:
            return error

    def difference(found, wanted):
        if isinstance(found, Exception) or isinstance(wanted, Exception):
            return None if cause_of(found) == cause_of(wanted) else cause_of(found) or "no error"
        try:
            torch.testing.assert_close(found, wanted, equal_nan=True, rtol=tolerance, atol=tolerance)
        except (AssertionError, TypeError) as error:
            return str(error)[:300]
        return None

    if any(isinstance(each, torch.Tensor) and each.layout != torch.strided for each in tree_leaves(args[:1])):
        return "untraced"
    try:
        expected = results(model)
    except NotImplementedError:
        return None
    except RuntimeError:
        return "untraced"
    with counting() as counts:
        found = results_or_error(compiled(model, fullgraph=False))
    if fault := difference(found, expected):
        # Dynamo runs before any backend. A fault is its own only if its graph, run as it is, gives the very same.
        return fault if difference(found, results_or_error(torch.compile(model, backend="eager"))) else "untraced"
    return "replayed" if counts["replays"] else "right"


sweep = functools.partial(pytest.param, marks=pytest.mark.sweep)


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    ("samples", "share", "dtype"),
    [
        (operators, 0.06, torch.float32),
        (operators, 0.03, torch.bfloat16),
        (operators, 0.03, torch.int64),
        (modules, 0.08, torch.float32),
        *(sweep(operators, 1, dtype) for dtype in TOLERANCE),
        *(sweep(modules, 1, dtype) for dtype in (torch.float32, torch.bfloat16)),
    ],
    ids=lambda each: getattr(each, "__name__", str(each)),
)
def test_samples_equal_eager(samples, share, dtype):
    outcomes = [(name, found) for name, *call in samples(share, dtype) if (found := outcome(*call, TOLERANCE[dtype]))]
    assert [each for each in outcomes if each[1] not in ("replayed", "right", "untraced")] == []
    names, replayed = {name for name, _ in outcomes}, {name for name, result in outcomes if result == "replayed"}
    print(f"{len(replayed)} of {len(names)} replayed; not {sorted(names - replayed)}")
    assert names and len(replayed) >= (0.9 if share == 1 else 0.75) * len(names)


@pytest.mark.parametrize("shape", [(4,), (1, 4)])
def test_a_lone_sample_s_multilabel_loss_has_eager_s_shape(shape):
    loss, args = (
        torch.nn.MultiLabelMarginLoss(reduction="none"),
        (torch.randn(shape), torch.tensor([3, 0, -1, 1]).view(shape)),
    )
    assert outcome(loss, args, {}, 1e-6) == "replayed"
