"""Why an engine or a step keeps vLLM's own code around the model, or vllm-ascend's pieces for its mixed steps."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from vllm.config.model import PROCESSED_LOGPROBS_MODES
from vllm.v1.worker.gpu.kv_connector import ActiveKVConnector, KVConnector
from vllm.v1.worker.gpu.sample.sampler import Sampler
from vllm_ascend.ascend_config import get_ascend_config
from vllm_ascend.distributed.expert_transfer import expert_offload_utils
from vllm_ascend.utils import lmhead_tp_enable
from vllm_ascend.worker.v2.model_states.default import AscendModelState

from ascend_compile.foreign import read
from ascend_compile.integrations.vllm.ascend.layers import attention_layers
from ascend_compile.integrations.vllm.engine import Engine

_SPECULATORS = ("AscendEagleSpeculator", "AscendMTPSpeculator")
_OWN_PROCESSORS = 3


def _first(reasons: Mapping[str, Any]) -> str | None:
    return next((reason for reason, applies in reasons.items() if applies), None)


def of_the_layers(runner: Any, step_label: str) -> str | None:
    """A graph that is replayed without vllm-ascend's metadata must hold no layer that reads it."""
    plan = Engine.of(runner.vllm_config).report.plan
    groups = [*runner.attn_groups, *vars(runner.speculator or runner).get("attn_groups", ())]
    names = (name for some in groups for group in some for name in group.layer_names)
    ours = {name for (name, step), each in plan.items() if step == step_label and each.is_ours}
    return next((f"{name} keeps vllm-ascend's implementation" for name in names if name not in ours), None)


def of_the_model(runner: Any) -> str | None:
    if type(runner.model_state) is not AscendModelState or hasattr(runner.model, "prepare_engram_inputs"):
        return "the model keeps a state of its own between steps"
    return _first(
        {
            "its projections are divided among replicas": read(runner, "_finegrained_tp_requires_graph"),
            "its context is sharded": runner.dcp_size > 1 or runner.pcp_manager,
            "it has LoRA": runner.lora_config,
            "an image's tokens attend to later ones": read(runner.model_state, "mm_prefix_ranges") is not None,
            "its experts are offloaded": expert_offload_utils.get_manager(runner.model),
            "its verification is adaptive": runner.adaptive_verification,
        }
    )


def of_the_engine(runner: Any) -> str | None:
    """Each of these runs Python, or launches kernels, between the parts of a step."""
    sampler, speculator, parallel = runner.sampler, runner.speculator, runner.parallel_config
    if runner.use_pp or runner.is_pooling_model:
        return "it is a pipeline stage" if runner.use_pp else "it pools"
    return _first(
        {
            "it takes images or embeddings": runner.uses_inputs_embeds or runner.model_state.rope_state,
            "it balances its experts' load": parallel.enable_eplb,
            "it tolerates faults of other ranks": parallel.enable_fault_tolerance or runner.check_ep_fault,
            "its sampling is divided among ranks": runner.batch_sharder or lmhead_tp_enable(),
            "its KV cache is shared by a pipeline or with the host": runner.kvpp.scheduler
            or type(runner.kv_connector) not in (KVConnector, ActiveKVConnector),
            "it returns or dumps more than tokens": runner.aux_output_connector or runner.debugger,
            "later layers skip the prompt": runner.fast_prefill,
            "its sampler is not vLLM's plain one": type(sampler) is not Sampler
            or len(sampler.logits_processors) != _OWN_PROCESSORS
            or any(read(sampler, name) for name in ("compute_nans", "trace_replay_state", "return_sampling_mask")),
            "its drafts are not those of EAGLE or MTP": runner.num_speculative_steps
            and type(speculator).__name__ not in _SPECULATORS,
            "its number of drafts varies": speculator and runner.speculative_config.uses_dynamic_speculative_decoding(),
        }
    )


def of_the_race(runner: Any) -> str | None:
    config, model, kernels = runner.vllm_config, runner.model_state, get_ascend_config().ascend_compilation_config
    return _first(
        {
            "vllm-ascend's attention would be wrong": any(each.platform_fault() for each in attention_layers(config)),
            "its context is sharded": runner.dcp_size > 1 or runner.pcp_manager,
            "it has LoRA": runner.lora_config,
            "its verification is adaptive": runner.adaptive_verification,
            "its projections are divided among replicas": read(runner, "_finegrained_tp_requires_graph"),
            "it has an encoder's graphs or cache": runner.is_encoder_decoder
            or (model.supports_mm_inputs and model.encoder_runner.has_cudagraph()),
            "static kernels would be built for each rival": kernels.enable_static_kernel,
            "its graphs are breakable": runner.cudagraph_manager.use_breakable_cg,
        }
    )


def has_rare_options(runner: Any, scheduled: Any, batch: Any) -> bool:
    """Whether a request of this step needs more than a temperature, top-k, top-p and the logits' log-probabilities."""
    sampler, states, prompts = runner.sampler, batch.idx_mapping_np, runner.prompt_logprobs_worker
    biases, penalties, bad_words = sampler.logits_processors
    by_request = [biases.use_logit_bias, penalties.use_penalty, bad_words.num_bad_words.np]
    by_request += [sampler.sampling_states.min_p.np]
    if (budgets := sampler.thinking_budget_state).enabled:
        by_request += [budgets.use_thinking_budget]
    return bool(
        scheduled.has_structured_output_requests
        or any(each[states].any() for each in by_request)
        or (sampler.logprobs_mode in PROCESSED_LOGPROBS_MODES and sampler.get_logprobs_dims(states))
        or np.any(prompts.uses_prompt_logprobs[states] & batch.is_prefilling_np)
        or prompts.token_id_scores
        or not runner.runtime_guard.is_fully_off()
    )
