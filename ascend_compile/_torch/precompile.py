"""torch's two ways to carry compiled graphs to another process: cache artifacts, and `aot_compile`."""

import contextlib
from collections.abc import Iterator
from pathlib import Path

from torch._dynamo.aot_compile_types import GraphModuleSerializableCallable, SerializableCallable
from torch._functorch import config as functorch_config
from torch._functorch._aot_autograd.autograd_cache import AOTAutogradCache, AOTAutogradCacheArtifact
from torch.compiler._cache import CacheArtifactManager
from torch.fx import GraphModule

__all__ = [
    "SerializableCallable",
    "dynamo_graph_from_bytes",
    "dynamo_graph_to_bytes",
    "is_compiling_ahead_of_time",
    "loaded_artifacts",
    "offer_artifact",
    "without_autograd_cache",
]


def offer_artifact(key: str, content: bytes) -> None:
    """For `torch.compiler.save_cache_artifacts`.

    A program may load artifacts before anything has imported us, so they cannot have a type of our own. Those of
    AOTAutograd's type are only written to a folder named by their key, where torch never looks for ours.
    """
    CacheArtifactManager.record_artifact(AOTAutogradCacheArtifact.type(), f"ascend_{key}", content)


def loaded_artifacts(key: str) -> list[Path]:
    """The files that `torch.compiler.load_cache_artifacts` has made of those with this key."""
    return sorted(Path(AOTAutogradCache._get_tmp_dir_for_key(f"ascend_{key}")).glob("[!.]*"))


def is_compiling_ahead_of_time() -> bool:
    """In a backend: whether `aot_compile` has called it."""
    return bool(functorch_config.force_autograd_cache and functorch_config.bypass_autograd_cache_key)


@contextlib.contextmanager
def without_autograd_cache() -> Iterator[None]:
    """`aot_compile` insists that AOTAutograd store its result, which only Inductor's results allow."""
    with functorch_config.patch(force_autograd_cache=False, strict_autograd_cache=False, bundled_autograd_cache=False):
        yield


def dynamo_graph_to_bytes(module: GraphModule) -> bytes:
    """It clears the notes on the module's nodes."""
    for node in module.graph.nodes:
        node.meta = {}
    return GraphModuleSerializableCallable.serialize_compile_artifacts(GraphModuleSerializableCallable(module))


def dynamo_graph_from_bytes(data: bytes) -> GraphModule:
    module: GraphModule = GraphModuleSerializableCallable.deserialize_compile_artifacts(data).graph_module
    return module
