"""vLLM's worker, less what only a GPU has."""

import contextlib
from typing import Any

import psutil
import torch

# vLLM's own stand-ins for streams, events and pinned memory. They must precede its GPU modules.
import vllm.v1.worker.cpu.shm  # noqa: F401
from vllm.config import CUDAGraphMode, set_current_vllm_config
from vllm.logger import init_logger
from vllm.model_executor.layers.vocab_parallel_embedding import UnquantizedEmbeddingMethod, VocabParallelEmbedding
from vllm.utils.gc_utils import freeze_gc_heap
from vllm.utils.torch_utils import set_random_seed
from vllm.v1.worker.gpu_worker import Worker, init_worker_distributed_environment
from vllm.v1.worker.worker_base import CompilationTimes

from ascend_compile._torch.tensors import tree_leaves
from ascend_compile.integrations.vllm import fit, patches
from ascend_compile.integrations.vllm.config import has_sparse_attention, wants_ascend
from ascend_compile.integrations.vllm.cpu_platform import ngram, sleep
from ascend_compile.integrations.vllm.engine import ascend_report
from ascend_compile.targets.cpu.build import native
from ascend_compile.targets.cpu.lowerings.matmul import linear

logger = init_logger(f"vllm.{__name__}")

_USUAL_CACHE_BYTES = 2 << 30
# Any count above 1 would do: Dynamo traces the token dimension symbolically from it.
_TRACED_TOKENS = 16


class _NativeLogits(UnquantizedEmbeddingMethod):
    """vLLM multiplies by the output embedding outside the compiled graph."""

    def apply(self, layer: Any, x: torch.Tensor, bias: torch.Tensor | None = None) -> torch.Tensor:
        return linear(x, layer.weight, bias)


def prepare_process() -> None:
    for group in (patches.CPU, patches.RENAMED, {**patches.LOADING, **patches.CPU_WORKER}):
        fit.install(group)


class CpuWorker(Worker):
    def __init__(self, *args: Any, **kwargs: Any) -> None:
        prepare_process()
        super().__init__(*args, **kwargs)

    def init_device(self) -> None:
        native()
        fit.install(patches.RECURRENT if self.model_config.is_hybrid else {})
        fit.install(patches.SPARSE if has_sparse_attention(self.vllm_config) else {})
        self.device = torch.device("cpu")
        init_worker_distributed_environment(
            self.vllm_config, self.rank, self.distributed_init_method, self.local_rank, "gloo"
        )
        set_random_seed(self.model_config.seed)
        self._init_workspace_and_model_runner()

    def load_model(self, *, load_dummy_weights: bool = False) -> None:
        super().load_model(load_dummy_weights=load_dummy_weights)
        for layer in self.model_runner.get_model().modules() if wants_ascend(self.vllm_config) else ():
            if isinstance(layer, VocabParallelEmbedding) and type(layer.quant_method) is UnquantizedEmbeddingMethod:
                layer.quant_method = _NativeLogits()

    def determine_available_memory(self) -> int:
        with set_current_vllm_config(self.vllm_config):
            self.model_runner._dummy_run(self._traced_tokens, skip_attn=True, is_profile=True)
        if asked := self.cache_config.kv_cache_memory_bytes:
            return int(asked)
        # The machine's memory is not ours alone: take what a full batch needs, within reason.
        layers = self.get_kv_cache_layer_configs().values()
        one_request = sum(layer.max_memory_usage_bytes(self.vllm_config) for layer in layers)
        wanted = max(min(one_request * (self.scheduler_config.max_num_seqs + 1), _USUAL_CACHE_BYTES), 2 * one_request)
        return int(min(wanted, psutil.virtual_memory().available // (2 * self.parallel_config.world_size)))

    @property
    def _traced_tokens(self) -> int:
        return int(min(_TRACED_TOKENS, self.scheduler_config.max_num_batched_tokens))

    def compile_or_warm_up_model(self) -> CompilationTimes:
        with set_current_vllm_config(self.vllm_config):
            self.model_runner._dummy_run(self._traced_tokens, skip_eplb=True)
            if self.compilation_config.cudagraph_mode != CUDAGraphMode.NONE:
                self.model_runner.capture_model()
        set_random_seed(self.model_config.seed)
        freeze_gc_heap()
        return CompilationTimes(language_model=self.compilation_config.compilation_time, encoder=0.0)

    def execute_model(self, scheduler_output: Any) -> Any:
        if ngram.may_skip_drafts(self.vllm_config):
            scheduler_output = ngram.without_idle_drafts(scheduler_output, self.model_runner.speculator)
        return super().execute_model(scheduler_output)

    def sleep(self, level: int = 1) -> None:
        """Level 1 would move the weights to the host, where they are already."""
        self.discard(("kv_cache",))
        if level == 2:
            model = self.model_runner.get_model()
            discardable, weights = self._discardable_parameters(model), self._get_sleep_parameters(model).values()
            freed = sleep.release(each for each in weights if each.untyped_storage().data_ptr() in discardable)
            logger.info("Sleep mode freed %.2f GiB of weights.", freed / 2**30)

    def discard(self, tags: tuple[str, ...]) -> None:
        layers = self.compilation_config.static_forward_context.values() if "kv_cache" in tags else ()
        caches = tree_leaves([getattr(layer, "kv_cache", ()) for layer in layers])
        logger.info("Sleep mode freed %.2f GiB of KV cache.", sleep.release(caches) / 2**30)

    def wake_up(self, tags: list[str] | None = None) -> None:
        """Released pages come back when they are written."""

    def _maybe_get_memory_pool_context(self, tag: str) -> contextlib.AbstractContextManager[None]:
        return contextlib.nullcontext()

    ascend_report = ascend_report
