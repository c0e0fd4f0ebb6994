"""Spare Triton's interpreter the work that changes no result."""

import dataclasses
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

import triton.language as tl
from triton.runtime import interpreter

from ascend_compile import foreign
from ascend_compile.emulator import triton_plans


def hasten_interpreter() -> None:
    foreign.wrap(interpreter, "_patch_attr", _patch_builtin)
    # It swaps the language's functions in and out at every call, which is most of its time.
    interpreter._patch_lang(SimpleNamespace(__globals__={"tl": tl, "core": tl.core}))
    foreign.replace(interpreter, "_patch_lang", lambda _: interpreter._LangPatchScope())
    # It would copy every operand's whole storage, a KV cache too, to the host and back. Ours are there already.
    foreign.replace(interpreter.GridExecutor, "_init_args_hst", lambda _, args, kwargs: (list(args), kwargs))
    foreign.replace(interpreter.GridExecutor, "_restore_args_dev", lambda *_: None)
    # Checks for integer overflow, which only a debug build acts on, are a third of its time.
    builder = interpreter.interpreter_builder
    foreign.replace(builder, "options", dataclasses.replace(builder.options, sanitize_overflow=False))
    find_dtype, found = interpreter._get_np_dtype, dict[str, Any]()
    foreign.replace(
        interpreter, "_get_np_dtype", lambda kind: found.get(kind.name) or found.setdefault(kind.name, find_dtype(kind))
    )


def _patch_builtin(patch: Callable[..., None], owner: Any, name: str, builtin: Any, builder: Any, scope: Any) -> None:
    if name in triton_plans.PLANNED and owner is not tl.core.tensor_descriptor_base:
        scope.set_attr(owner, name, triton_plans.planned(builtin))
    else:
        patch(owner, name, builtin, builder, scope)
