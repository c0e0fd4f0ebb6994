"""Read a transformers configuration as people have it, or say in one line what is wrong with it."""

import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import transformers

MOST_LAYERS, MOST_EXPERTS, LARGEST_SIZE = 256, 4096, 1 << 24
"""Planning takes about a second a layer, and transformers makes some lists as long as these sizes."""

_LIMITS = {
    r"(\w+_)?(num|n)_(\w+_)?layers?|(en|de)coder_layers": MOST_LAYERS,
    r"(num|n)_\w*experts": MOST_EXPERTS,
    r"(\w+_)?(hidden|intermediate|vocab)_size|\w+_heads?|\w*head_dim|d_model|n_embd|ffn_dim": LARGEST_SIZE,
}
_NEVER_ZERO = ("hidden_size", "vocab_size", "num_hidden_layers", "num_attention_heads", "num_key_value_heads")
_NESTED = ("text_config", "llm_config", "language_config", "thinker_config")
# These choose code and kernels on the machine that saved the file, and say nothing of the model.
_IGNORED = ("auto_map", "attn_implementation", "_attn_implementation", "_attn_implementation_autoset")

Settings = dict[str, Any]


class ConfigurationError(ValueError):
    """Its text is the cause alone."""


def read_settings(name: str) -> Settings:
    """`name` is a folder, a file, or a model's name on the hub."""
    file = _file_of(name)
    try:
        settings = json.loads(file.read_bytes(), object_hook=_without_ignored)
    except (ValueError, RecursionError) as error:
        raise ConfigurationError(f"{file.name} is not JSON: {error}") from error
    if not isinstance(settings, dict):
        raise ConfigurationError(f"{file.name} holds a {type(settings).__name__}, where an object is needed")
    for key, value in _fields(settings):
        _check_size(key, value)
    return settings


def _file_of(name: str) -> Path:
    path = Path(name).expanduser()
    if path.is_dir():
        if not (path / "config.json").is_file():
            raise ConfigurationError("the folder has no config.json")
        return path / "config.json"
    if path.is_file():
        return path
    if not re.fullmatch(r"(\w[\w.-]*/)?\w([\w.-]*\w)?", name, re.ASCII) or name.endswith(".json"):
        raise ConfigurationError("there is no such folder or file")
    try:
        return Path(transformers.utils.cached_file(name, "config.json"))
    except (OSError, ValueError) as error:
        cause = str(error).strip().splitlines()[0]
        raise ConfigurationError(
            f"there is no such folder, and the hub gives no config.json for it: {cause}"
        ) from error


def _without_ignored(settings: Settings) -> Settings:
    return {key: value for key, value in settings.items() if key not in _IGNORED}


def _fields(settings: Settings) -> Iterator[tuple[str, Any]]:
    for key, value in settings.items():
        yield from _fields(value) if isinstance(value, dict) else [(key, value)]


def _check_size(key: str, value: Any) -> None:
    most = next((limit for pattern, limit in _LIMITS.items() if re.fullmatch(pattern, key)), None)
    if most is None or not isinstance(value, int | float):
        return
    if value > most:
        raise ConfigurationError(f"{key} is {value:,}, and explain plans at most {most:,}")
    if key in _NEVER_ZERO and value < 1:
        raise ConfigurationError(f"{key} is {value}, and must be positive")


def quoted_numbers(settings: Settings) -> list[str]:
    """Each makes transformers fail somewhere, with a message that may not name it."""
    return [
        f'{key} is the text "{value}", so remove its quotes'
        for key, value in _fields(settings)
        if isinstance(value, str) and re.fullmatch(r"\s*-?[\d.]+(e[-+]?\d+)?\s*", value, re.IGNORECASE)
        if not re.search("version|name|path", key) and not key.isdecimal()
    ]


def nulls_behind(error: str, settings: Settings) -> str:
    """What to add to an error that comes of a null and does not name it. Many fields may rightly be null."""
    nulls = list(dict.fromkeys(key for key, value in _fields(settings) if value is None))
    is_unexplained = nulls and "None" in error and not any(key in error for key in nulls)
    return f". Give a value for whichever of these nulls it needs: {', '.join(nulls)}" if is_unexplained else ""


def unknown_names(error: Exception, settings: Settings) -> list[str]:
    """transformers looks up an activation or a kind of RoPE by name, and its KeyError does not give the field."""
    names = error.args if isinstance(error, KeyError) else ()
    return [
        f'{key} is "{value}", which transformers does not know'
        for key, value in _fields(settings)
        if isinstance(value, str) and value in names
    ]


def configuration(settings: Settings) -> Any:
    """A model that ships its own code is planned as transformers' class of the same architecture."""
    kind, architectures = settings.get("model_type"), settings.get("architectures") or []
    if isinstance(kind, str) and kind in transformers.CONFIG_MAPPING:
        return transformers.CONFIG_MAPPING[kind].from_dict(settings)
    for name in architectures if isinstance(architectures, list) else [architectures]:
        if known := getattr(getattr(transformers, str(name), None), "config_class", None):
            return known.from_dict({**settings, "model_type": known.model_type})
    if nested := next((settings[key] for key in _NESTED if isinstance(settings.get(key), dict)), None):
        return configuration(nested)
    if kind is None and not architectures:
        raise ConfigurationError("the configuration has neither model_type nor architectures")
    raise ConfigurationError(
        f"transformers {transformers.__version__} knows neither the model_type {kind!r} nor the architectures "
        f"{architectures}, and a model's own code is never run"
    )
