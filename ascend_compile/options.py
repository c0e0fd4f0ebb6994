"""The backend's options, checked."""

import difflib
import os
import re
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field, fields
from pathlib import Path
from typing import Any

import platformdirs

CHIPS = ("A2", "A3", "A5", "310P")
GRAPH_MODES = ("aclgraph", "ge", "eager")
EMULATED_CHIP_VARIABLE = "ASCEND_COMPILE_EMULATED_CHIP"
"""Set in every process that runs under `ascend-compile emulate`."""

# What the names on the cards begin with, after "Ascend".
_CHIP_PREFIXES = {"910B": "A2", "910C": "A3", "910_93": "A3", "950": "A5", "910_95": "A5", "310P": "310P"}
_CHOICES = {
    "target": ("auto", "cpu", "npu"),
    "graph_mode": GRAPH_MODES,
}
_FOLDERS = ("cache_dir", "dump_dir", "ge_dump_dir")


@dataclass(frozen=True)
class Options:
    """docs/options.md says what each means."""

    target: str = "auto"
    chip: str | None = None
    graph_mode: str = "aclgraph"
    disable_passes: tuple[str, ...] = ()
    freeze_weights: bool = False
    fused_all_reduce: bool = False
    strict: bool = False
    verify: bool = False
    ge_dump_dir: Path | None = None
    cache_dir: Path | None = field(default_factory=lambda: platformdirs.user_cache_path("ascend_compile"))
    attention_route: str = "auto"
    race: bool = True
    dump_dir: Path | None = None

    @classmethod
    def parse(cls, given: Mapping[str, Any] | None, passes: Collection[str], routes: Collection[str]) -> "Options":
        """`passes` names those that may be disabled, and `routes` the lowerings of attention."""
        if given is None:
            return cls()
        if not isinstance(given, Mapping):
            raise TypeError(f"ascend_compile's options must be a dict, not {type(given).__name__}")
        for name in given:
            require_choice("option", name, [option.name for option in fields(cls)])
        return cls(**{name: _checked(name, value, passes, routes) for name, value in given.items()})


def _checked(name: str, value: Any, passes: Collection[str], routes: Collection[str]) -> Any:
    if value is None and name in ("chip", *_FOLDERS):
        return None
    if name == "chip":
        return require_chip(value)
    if name in _CHOICES:
        return require_choice(name, value, _CHOICES[name])
    if name == "attention_route":
        return require_choice(name, value, ("auto", "platform", *routes))
    if name == "disable_passes":
        names = [value] if isinstance(value, str) else value or ()
        if not isinstance(names, Collection):
            raise TypeError(f"Option disable_passes must be a list of the passes' names, not {value!r}")
        return tuple(sorted({require_choice("rule or optional pass", each, passes) for each in names}))
    if name in _FOLDERS:
        if not isinstance(value, str | os.PathLike) or not os.fspath(value):
            raise TypeError(f"Option {name} must be a folder's path or None, not {value!r}")
        return Path(value).expanduser().absolute()
    if not isinstance(value, bool):
        raise TypeError(f"Option {name} must be True or False, not {value!r}")
    return value


def chip_of(name: str) -> str | None:
    """The family of a chip that is named as `npu-smi` or torch_npu names it, or by the family itself."""
    bare = re.sub(r"^(ASCEND|ATLAS)[-_ ]*", "", name.strip().upper())
    families = (chip for prefix, chip in _CHIP_PREFIXES.items() if re.fullmatch(rf"{prefix}[-\w]*", bare))
    return bare if bare in CHIPS else next(families, None)


def require_chip(name: Any) -> str:
    # A YAML file makes a number of 950.
    if isinstance(name, str | int) and (chip := chip_of(str(name))):
        return chip
    raise ValueError(
        f"Unknown chip {name!r}. The choices are A2 (910B), A3 (910C or 910_93), A5 (950) and 310P, "
        "or a card's whole name, such as Ascend910B3."
    )


def require_choice(kind: str, value: Any, choices: Collection[str]) -> str:
    """`value` if it is one of `choices`; otherwise an error that suggests the nearest."""
    if isinstance(value, str) and value in choices:
        return value
    raise ValueError(f"Unknown {kind} {value!r}.{suggestion(value, choices)} The choices are: {', '.join(choices)}.")


def suggestion(value: Any, choices: Collection[str]) -> str:
    """A sentence that names the nearest choice, with a space before it. Empty if none is near."""
    by_folded = {choice.casefold(): choice for choice in choices}
    nearest = difflib.get_close_matches(str(value).casefold(), by_folded, n=1, cutoff=0.4)
    return f" Did you mean {by_folded[nearest[0]]!r}?" if nearest else ""
