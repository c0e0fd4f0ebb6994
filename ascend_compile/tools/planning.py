"""Plan the decode step of a transformers model from its configuration alone."""

import contextlib
import logging
import warnings
from collections.abc import Iterator, Mapping
from typing import Any

import torch
import transformers

from ascend_compile._torch.distributed import fake_process_group
from ascend_compile.backend import explainer
from ascend_compile.diagnostics.report import Report
from ascend_compile.errors import AscendCompileError
from ascend_compile.tools import sharding
from ascend_compile.tools.configuration import (
    LARGEST_SIZE,
    ConfigurationError,
    configuration,
    nulls_behind,
    quoted_numbers,
    read_settings,
    unknown_names,
)

logger = logging.getLogger(__name__)

_MOST_REQUESTS, _MOST_RANKS = 1 << 16, 1024
# These read the largest position on the host at each step, to see whether their frequencies must change.
_ROPES_THAT_READ_POSITIONS = ("dynamic", "longrope")


def explain_decode(
    name: str, options: Mapping[str, Any], *, batch: int, context: int, dtype: torch.dtype, ranks: int = 1
) -> Report:
    """`name` is a hub name, a folder or a file. No weight is read or allocated."""
    sizes = (batch, _MOST_REQUESTS, "batch"), (context, LARGEST_SIZE, "context"), (ranks, _MOST_RANKS, "ranks")
    for size, most, what in sizes:
        if size > most:
            raise AscendCompileError(f"The {what} may be at most {most:,}, not {size:,}")
    with _failing_in_one_line(f"{name} is not a causal language model that transformers can read", {}):
        settings = read_settings(name)
    with _failing_in_one_line(f"{name} is not a causal language model that transformers can read", settings):
        config = configuration(settings)
        model, notes = _language_model(config, dtype, ranks)
    with (
        _failing_in_one_line(f"A decode step of {name} cannot be traced without its weights", settings),
        torch.no_grad(),
        fake_process_group(ranks) if ranks > 1 else contextlib.nullcontext() as group,
    ):
        blocks = sharding.blocks_to_sum(model, model.config) if ranks > 1 else []
        inputs = _step_inputs(model, batch, context, dtype)
        for block in blocks:
            sharding.sum_over_ranks(block, str(group))
        report = explainer(model, options)(**inputs)
    report.model = name
    report.workload = f"one decode step in {str(dtype).removeprefix('torch.')}, batch {batch:,}, context {context:,}"
    if settings.get("quantization_config"):
        notes.append(f"The checkpoint is quantised, but this plan is for weights in {dtype}.")
    if ranks > 1:
        notes.append(f"This is one of {ranks} ranks. Attention and MLPs are split, and the embeddings are whole.")
    notes.append(f"This is transformers' model. For the step that vLLM runs on Ascend: ascend-compile compare {name}")
    report.notes += notes
    return report


@contextlib.contextmanager
def _failing_in_one_line(heading: str, settings: dict[str, Any]) -> Iterator[None]:
    """A configuration can make transformers raise any error at all, and warn at length before it does."""
    verbosity = transformers.logging.get_verbosity()
    transformers.logging.set_verbosity(logging.CRITICAL)
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    except AscendCompileError:
        raise
    except Exception as error:
        logger.debug(heading, exc_info=True)
        text = " ".join(str(error).split("\n\n")[0].split())[:300]
        is_ours = isinstance(error, ConfigurationError)
        cause = text if is_ours else f"{type(error).__name__}: {text}{nulls_behind(text, settings)}"
        fields = quoted_numbers(settings) or unknown_names(error, settings)
        raise AscendCompileError(f"{heading}: {'; '.join(fields) or cause}") from error
    finally:
        transformers.logging.set_verbosity(verbosity)


class _DecoderWithHead(torch.nn.Module):
    """The language model inside a multimodal one, for which transformers has no class."""

    def __init__(self, whole: Any) -> None:
        super().__init__()
        self.model, self.lm_head = whole.get_decoder(), whole.get_output_embeddings()
        self.config = self.model.config

    def forward(self, input_ids: torch.Tensor, cache: Any) -> Any:
        return self.lm_head(self.model(input_ids=input_ids, cache=cache).last_hidden_state)


def _is_encoder(config: Any) -> bool:
    """Some decoders, such as GPT-NeoX, also have `is_decoder` False, and never read it."""
    kind = type(config)
    only_decodes = (
        kind in transformers.MODEL_FOR_CAUSAL_LM_MAPPING and kind not in transformers.MODEL_FOR_MASKED_LM_MAPPING
    )
    return getattr(config, "is_decoder", True) is False and not only_decodes


def _language_model(config: Any, dtype: torch.dtype, ranks: int) -> tuple[Any, list[str]]:
    """On the meta device, with notes on how it differs from the configuration."""
    text, notes = config.get_text_config(), []
    if getattr(config, "is_encoder_decoder", False) or _is_encoder(text):
        kind = "an encoder and a decoder" if getattr(config, "is_encoder_decoder", False) else "an encoder"
        if not any("CausalLM" in each for each in config.architectures or ()):
            raise ConfigurationError(
                f"{config.model_type} is {kind}. In Python, ascend_compile.explain takes any model"
            )
    if text is not config:
        notes.append("Only the language model is planned, since a decode step runs nothing else.")
    if ranks > 1:
        sharding.shard(text, ranks)
    with torch.device("meta"):
        if type(text) in transformers.MODEL_FOR_CAUSAL_LM_MAPPING:
            model = transformers.AutoModelForCausalLM.from_config(text, dtype=dtype)
        elif type(config) in transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING:
            model = _DecoderWithHead(transformers.AutoModelForImageTextToText.from_config(config, dtype=dtype))
        else:
            raise ConfigurationError(f"{config.model_type} has no language-model head")
    for module in model.modules():
        if getattr(module, "rope_type", None) in _ROPES_THAT_READ_POSITIONS:
            notes.append(f"RoPE of type {module.rope_type} is planned with fixed frequencies.")
            module.rope_type = "default"
    return model.eval(), notes


def _step_inputs(model: Any, batch: int, context: int, dtype: torch.dtype) -> dict[str, Any]:
    """With a cache that has allocated its tensors. From its second step on, its length is a tensor too."""
    tokens = torch.zeros(batch, 1, dtype=torch.int64, device="meta")
    inputs = {"input_ids": tokens, "cache": transformers.StaticCache(config=model.config, max_cache_len=context)}
    with _experts_that_run_on_meta(model, dtype):
        try:
            model(**inputs)
            model(**inputs)
        except RuntimeError:
            # Some models size their own mask and positions by the cache's length, which a meta tensor does not hold.
            logger.debug("The step needs its mask and positions given", exc_info=True)
            mask = torch.ones(batch, 1, 1, context, dtype=torch.bool, device="meta")
            inputs |= {"attention_mask": mask, "position_ids": tokens.clone()}
            model(**inputs)
    return inputs


@contextlib.contextmanager
def _experts_that_run_on_meta(model: Any, dtype: torch.dtype) -> Iterator[None]:
    """The grouped matmul's meta kernel takes only bfloat16. transformers avoids it under tracing, but not in eager."""
    is_grouped = getattr(model.config, "_experts_implementation", None) == "grouped_mm" and dtype != torch.bfloat16
    if is_grouped:
        model.config._experts_implementation = "batched_mm"
    yield
    if is_grouped:
        model.config._experts_implementation = "grouped_mm"
