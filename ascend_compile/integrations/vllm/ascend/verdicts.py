"""Run a trial at most once for each card, and remember its verdict even if it ends the process."""

import faulthandler
import fcntl
import hashlib
import json
import sys
from collections.abc import Callable, Mapping
from contextlib import ExitStack
from pathlib import Path
from typing import IO, Any

import torch
import torch_npu
from vllm.distributed import get_world_group
from vllm.logger import init_logger

from ascend_compile.compiler.cache import own_sources
from ascend_compile.errors import AscendCompileError
from ascend_compile.registration import extensions_key
from ascend_compile.targets import packages
from ascend_compile.targets.npu.lowerings import flash
from ascend_compile.targets.npu.runtime.device import card_name, is_emulated

logger = init_logger(f"vllm.{__name__}")

Trial = Callable[[], Any]
"""A text says why its subject must be dropped. Anything else that it gives must fit in JSON."""

FOLDER = "attention_routes"
UNFINISHED = "hung or ended the process as it was tried"
LONGEST_TRIAL_SECONDS = 900
"""With the compiling of its kernels. After that the process is ended, since a card that hangs cannot be interrupted."""


def failures(cache_dir: Path | None, trials: Mapping[str, tuple[Any, Trial]]) -> dict[str, str]:
    """What one rank drops, all drop. Each trial comes with all of the model that it depends on.

    The ranks meet after each trial, so one that is ended leaves no other in the middle of a later trial.
    """
    found, rank = {}, get_world_group().rank
    # The stages of a pipeline may have different layers.
    for name in sorted({name for names in _of_all_ranks(list(trials)) for name in names}):
        own = verdict(cache_dir, name, (trials[name][0], rank), watched(trials[name][1])) if name in trials else None
        if reason := next(filter(None, _of_all_ranks(own)), None):
            found[name] = reason
    return found


def watched(trial: Trial) -> Trial:
    def run() -> Any:
        faulthandler.dump_traceback_later(LONGEST_TRIAL_SECONDS, exit=True, file=sys.__stderr__ or 2)
        try:
            return trial()
        finally:
            faulthandler.cancel_dump_traceback_later()

    return run


def verdict_of_the_first_rank(cache_dir: Path | None, name: str, sizes: Any, trial: Trial) -> Any:
    """For a trial that all ranks must run together, or none."""
    world = get_world_group()
    if world.rank_in_group:
        while not (finished := world.broadcast_object()):
            trial()
        return finished[0]
    found = verdict(cache_dir, name, sizes, lambda: world.broadcast_object(()) or trial())
    return world.broadcast_object((found,))[0]


def _of_all_ranks(own: Any) -> list[Any]:
    gathered = [own] * (world := get_world_group()).world_size
    if world.world_size > 1:
        torch.distributed.all_gather_object(gathered, own, group=world.cpu_group)
    return gathered


def verdict(cache_dir: Path | None, name: str, sizes: Any, trial: Trial) -> Any:
    with ExitStack() as stack:
        file = None
        try:
            if cache_dir and extensions_key() is not None:
                (folder := cache_dir / FOLDER).mkdir(parents=True, exist_ok=True)
                file = stack.enter_context((folder / _key(name, sizes)).open("a+b", buffering=0))
                # Another engine may be in this very trial, and its mark is no verdict yet.
                fcntl.flock(file, fcntl.LOCK_EX)
                file.seek(0)
                if stored := file.read():
                    return json.loads(stored)
        except (OSError, ValueError) as error:
            logger.warning("ascend_compile tries %s again, since no verdict can be read: %s", name, error)
        return _tried(name, trial, lambda content: _store(file, content))


def _key(name: str, sizes: Any) -> str:
    """CANN holds the last stages of the kernels' compiler."""
    versions = [each.installed_version() for each in (packages.TORCH_NPU, packages.TRITON, flash.PACKAGE)]
    versions += [torch_npu.utils.get_cann_version(each) for each in ("CANN", "DRIVER")]
    key = own_sources(), extensions_key(), card_name(), is_emulated(), versions, name, sizes
    return hashlib.sha256(repr(key).encode()).hexdigest()


def _tried(name: str, trial: Trial, store: Callable[[str], None]) -> Any:
    logger.info("ascend_compile tries %s on this card.", name)
    store(json.dumps(UNFINISHED))
    found = None
    # An error may pass, so only the second counts.
    for _ in range(2):
        try:
            with torch.inference_mode():
                found = trial()
            break
        except torch.OutOfMemoryError:
            # That says nothing lasting.
            store("")
            return "could not be checked, because the card's memory is full"
        except Exception as error:
            # Triton's compiler and the card raise errors of many classes. The caller reports this one.
            found = f"failed to compile or run ({type(error).__name__}: {' '.join(str(error).split())[:300]})"
            _require_a_sound_card(name, found, store)
    store(json.dumps(found))
    return found


def _require_a_sound_card(name: str, failure: str, store: Callable[[str], None]) -> None:
    """After a fault every later launch fails too, which must not be held against other kernels."""
    try:
        torch.ones(1, device="npu").item()
    except RuntimeError as error:
        store(json.dumps(failure))
        raise AscendCompileError(
            f"{name} {failure}, and this process can no longer use its card. Start again: the next start serves "
            "without it, unless the option cache_dir is None."
        ) from error


def _store(file: IO[bytes] | None, content: str) -> None:
    try:
        if file:
            file.truncate(0)
            file.write(content.encode())
    except OSError as error:
        logger.warning("ascend_compile will try its kernels again at the next start: %s", error)
