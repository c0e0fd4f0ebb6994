"""vLLM inspects each new architecture in a new interpreter, whose imports take longer than a tiny engine's start."""

import concurrent.futures
import multiprocessing
from unittest import mock

import cloudpickle


def inspecting_models_in_a_fork():
    """A fork has made those imports already, and still keeps the model's module out of this process."""
    return mock.patch("vllm.model_executor.models.registry._run_in_subprocess", _run_in_a_fork)


def _run_in_a_fork(function):
    with concurrent.futures.ProcessPoolExecutor(1, multiprocessing.get_context("fork")) as executor:
        return executor.submit(_call, cloudpickle.dumps(function)).result(timeout=300)


def _call(function):
    return cloudpickle.loads(function)()
