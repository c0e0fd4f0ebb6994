"""The backend's options, checked."""

import difflib
import os
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field, fields
from pathlib import Path
from typing import Any

import platformdirs

CHIPS = ("A2", "A3", "A5", "310P")
EMULATED_CHIP_VARIABLE = "ASCEND_COMPILE_EMULATED_CHIP"
"""Set in every process that runs under `ascend-compile emulate`."""

ATTENTION_ROUTES = (
    *("fused_infer_attention", "torch_npu_attention"),
    *("flash_attn_with_kvcache", "triton_attention", "tensor_length_attention"),
    *("constant_length_attention", "host_length_attention", "gathered_attention"),
    *("tensor_length_latent_attention", "triton_latent_attention"),
    *("sparse_attention_to_every_block", "sparse_attention_to_every_key", "gathered_latent_attention"),
)
_CHOICES = {
    "target": ("auto", "cpu", "npu"),
    "chip": CHIPS,
    "graph_mode": ("aclgraph", "ge", "eager"),
    "attention_route": ("auto", "platform", *ATTENTION_ROUTES),
}


@dataclass(frozen=True)
class Options:
    """docs/options.md says what each means."""

    target: str = "auto"
    chip: str | None = None
    graph_mode: str = "aclgraph"
    disable_passes: tuple[str, ...] = ()
    freeze_weights: bool = False
    strict: bool = False
    verify: bool = False
    ge_dump_dir: Path | None = None
    cache_dir: Path | None = field(default_factory=lambda: platformdirs.user_cache_path("ascend_compile"))
    attention_route: str = "auto"

    @classmethod
    def parse(cls, given: Mapping[str, Any] | None, rule_names: Collection[str]) -> "Options":
        if given is None:
            return cls()
        if not isinstance(given, Mapping):
            raise TypeError(f"ascend_compile's options must be a dict, not {type(given).__name__}")
        for name in given:
            require_choice("option", name, [option.name for option in fields(cls)])
        return cls(**{name: _checked(name, value, rule_names) for name, value in given.items()})


def _checked(name: str, value: Any, rule_names: Collection[str]) -> Any:
    if value is None and name in ("chip", "cache_dir", "ge_dump_dir"):
        return None
    if name in _CHOICES:
        return require_choice(name, value, _CHOICES[name])
    if name == "disable_passes":
        names = [value] if isinstance(value, str) else value or ()
        if not isinstance(names, Collection):
            raise TypeError(f"Option disable_passes must be a list of rule names, not {value!r}")
        return tuple(sorted({require_choice("rule", rule, rule_names) for rule in names}))
    if name in ("cache_dir", "ge_dump_dir"):
        if not isinstance(value, str | os.PathLike) or not os.fspath(value):
            raise TypeError(f"Option {name} must be a folder's path or None, not {value!r}")
        return Path(value).expanduser().absolute()
    if not isinstance(value, bool):
        raise TypeError(f"Option {name} must be True or False, not {value!r}")
    return value


def require_choice(kind: str, value: Any, choices: Collection[str]) -> str:
    """`value` if it is one of `choices`; otherwise an error that suggests the nearest."""
    if isinstance(value, str) and value in choices:
        return value
    by_folded = {choice.casefold(): choice for choice in choices}
    nearest = difflib.get_close_matches(str(value).casefold(), by_folded, n=1, cutoff=0.4)
    suggestion = f" Did you mean {by_folded[nearest[0]]!r}?" if nearest else ""
    raise ValueError(f"Unknown {kind} {value!r}.{suggestion} The choices are: {', '.join(choices)}.")
