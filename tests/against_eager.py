"""Compare a compiled function with the eager one: values, strides, aliasing and what becomes of the inputs."""

from itertools import combinations

import torch
from torch.testing import assert_close
from torch.utils._pytree import tree_leaves

from ascend_compile.compiler.pipeline import compile_graph
from tests.support import request_for


class Watched:
    """A compiled function whose reports can be read after any call."""

    def __init__(self, function, *, dynamic=None, fullgraph=True, **options):
        self._compilations = []

        def backend(module, inputs):
            self._compilations.append(compile_graph(request_for(inputs, **options), module, inputs))
            return self._compilations[-1].run

        self.eager = function
        self._compiled = torch.compile(
            function, backend=backend, dynamic=dynamic, fullgraph=fullgraph, isolate_recompiles=True
        )

    def __call__(self, *args):
        return self._compiled(*args)

    @property
    def report(self):
        return self._compilations[-1].report.to_dict()

    @property
    def fallbacks(self):
        return [each["reason"] for each in self.report["fallbacks"]]

    def check(self, make_args, calls=1):
        """`make_args` is called twice a call with one seed, so the arguments may share memory in any way."""
        for seed in range(calls):
            torch.manual_seed(seed)
            ours = make_args()
            torch.manual_seed(seed)
            theirs = make_args()
            actual, expected = (_tensors(each) for each in ((self(*ours), ours), (self.eager(*theirs), theirs)))
            assert_close(actual, expected, equal_nan=True)
            assert list(map(_strides, actual)) == list(map(_strides, expected))
            assert _sharing(actual) == _sharing(expected)
            assert_close(
                *([_whole_storage(each) for each in _tensors(args)] for args in (ours, theirs)), equal_nan=True
            )


def _tensors(values):
    return [each for each in tree_leaves(values) if isinstance(each, torch.Tensor)]


def _strides(tensor):
    return [stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True) if size > 1]


def _sharing(tensors):
    return [
        first == second for first, second in combinations((each.untyped_storage().data_ptr() for each in tensors), 2)
    ]


def _whole_storage(tensor):
    return tensor.new_empty(0).set_(tensor.untyped_storage())
