"""Leave out what takes most of a tiny engine's start, and has no bearing on what it serves."""

import concurrent.futures
import contextlib
import functools
import gc
import multiprocessing
from unittest import mock

import cloudpickle


@contextlib.contextmanager
def starting_quickly():
    """vLLM inspects each new architecture in a new interpreter. A fork has made that one's imports already."""
    with mock.patch("vllm.model_executor.models.registry._run_in_subprocess", _run_in_a_fork), collecting_quickly():
        yield


def collecting_quickly():
    """vLLM asks for a dozen full collections, each of which would walk all that the earlier tests have left."""
    return mock.patch.object(gc, "collect", functools.partial(_collect_the_young, gc.collect))


def _collect_the_young(collect, generation=1):
    return collect(min(generation, 1))


def _run_in_a_fork(function):
    with concurrent.futures.ProcessPoolExecutor(1, multiprocessing.get_context("fork")) as executor:
        return executor.submit(_call, cloudpickle.dumps(function)).result(timeout=300)


def _call(function):
    return cloudpickle.loads(function)()
