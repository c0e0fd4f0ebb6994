"""Faults of vllm-ascend that we correct. Each correction does no harm to a release that has fixed its fault."""

import inspect
from typing import Any

from torch.overrides import TorchFunctionMode

from ascend_compile.foreign import read
from ascend_compile.integrations.vllm.ascend.layers import IGNORES_SOFTCAP, SOFTCAP_ATTRIBUTE, WINDOW_ATTRIBUTE
from ascend_compile.integrations.vllm.engine import Engine
from ascend_compile.integrations.vllm.hooks import Original
from ascend_compile.integrations.vllm.layers import wrong_results

_EXCESS_ATTRIBUTE = "ascend_compile_excess_keys"


def keep_settings(initialise: Original, impl: Any, *args: Any, **kwargs: Any) -> None:
    initialise(impl, *args, **kwargs)
    given = inspect.signature(initialise).bind(impl, *args, **kwargs).arguments
    vars(impl).update({SOFTCAP_ATTRIBUTE: given["logits_soft_cap"], WINDOW_ATTRIBUTE: given["sliding_window"]})


class _EarlierKeys(TorchFunctionMode):
    """Notes how many keys before its own the vendor's operator is told that a query sees."""

    seen: int | None = None

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        self.seen = (kwargs or {}).get("pre_tokens", self.seen)
        return function(*args, **kwargs or {})


def attend(forward: Original, impl: Any, query: Any, key: Any, value: Any, *rest: Any, **kwargs: Any) -> Any:
    """A causal window of W keys has W - 1 earlier ones. The first call shows whether vllm-ascend asks for W."""
    # Start-up refuses such a layer. This is for a graph that falls back to eager PyTorch later.
    if vars(impl).get(SOFTCAP_ATTRIBUTE) and not Engine.of(read(impl, "vllm_config")).rehearsal:
        raise wrong_results("a layer", IGNORES_SOFTCAP, "it runs outside our graphs")
    window, step = vars(impl).get(WINDOW_ATTRIBUTE) or 0, rest[1]
    if window <= 1 or not read(step, "causal") or read(step, "diffusion_causal") is not None:
        return forward(impl, query, key, value, *rest, **kwargs)
    if _EXCESS_ATTRIBUTE not in vars(impl):
        with _EarlierKeys() as earlier:
            forward(impl, query, key, value, *rest, **kwargs)
        setattr(impl, _EXCESS_ATTRIBUTE, int(earlier.seen == window))
    excess = vars(impl)[_EXCESS_ATTRIBUTE]
    impl.sliding_window -= excess
    try:
        return forward(impl, query, key, value, *rest, **kwargs)
    finally:
        impl.sliding_window += excess


def zeroed(make: Original, *args: Any, **kwargs: Any) -> dict[str, Any]:
    made = make(*args, **kwargs)
    return made | {name: made[name].zero_() for name in ("input_offset", "quant_bias") if name in made}
