"""The `ascend-compile` command."""

import argparse
import csv
import dataclasses
import importlib.util
import io
import json
import math
import os
import shutil
import sys
from collections.abc import Sequence
from pathlib import Path

from ascend_compile.errors import AscendCompileError
from ascend_compile.options import CHIPS, EMULATED_CHIP_VARIABLE, GRAPH_MODES, Options, chip_of, require_chip

_EMULATED_CHIPS = ("A2", "A3", "A5")
_CHIP_HELP = f"{', '.join(CHIPS)}, or a card's name such as 910B3; by default the card's, else A2"


def main(arguments: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="ascend-compile", description='Tools of the torch.compile backend "ascend".')
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    doctor = commands.add_parser("doctor", help="check this machine's target, and print a table for a bug report")
    doctor.add_argument(
        "--target", choices=("auto", "cpu", "npu"), default="auto", help="auto: the NPU if there is one"
    )
    doctor.add_argument("--chip", type=_chip, help=_CHIP_HELP)
    doctor.set_defaults(command=_doctor)
    explain = commands.add_parser("explain", help="plan a language model's decode step from its configuration alone")
    explain.add_argument("model", help="a hub name, a folder, or a config.json")
    explain.add_argument("--target", choices=("cpu", "npu"), default="cpu")
    explain.add_argument("--chip", type=_chip, help=_CHIP_HELP)
    explain.add_argument("--graph-mode", choices=GRAPH_MODES, default="aclgraph")
    explain.add_argument("--freeze-weights", action="store_true", help="plan with the freeze_weights option")
    explain.add_argument("--batch", type=_positive, default=1, help="requests in the step (default: 1)")
    explain.add_argument("--context", type=_positive, default=2048, help="positions in the cache (default: 2048)")
    explain.add_argument("--tensor-parallel-size", type=_positive, default=1, help="plan one of so many ranks")
    explain.add_argument("--json", action="store_true", help="print JSON in place of text")
    explain.add_argument("--html", type=Path, metavar="FILE", help="also write the report as a page")
    explain.set_defaults(command=_explain)
    compare = commands.add_parser(
        "compare",
        help="model a step of vllm-ascend's engine as it is, at its best, and with our backend",
        usage="%(prog)s MODEL [any flag of `vllm serve`] [options]",
        description="MODEL is a hub name, or a folder that needs only a configuration. Other flags go to vLLM.",
        allow_abbrev=False,
    )
    compare.add_argument(
        "--step", choices=("decode", "prefill", "mixed"), help="mixed is a prompt beside decodes (default: decode)"
    )
    compare.add_argument("--batch", type=_positive, default=1, help="requests that decode, on each engine (default: 1)")
    compare.add_argument("--tokens", type=_positive, help="of the prompt in a prefill or a mixed step (default: 512)")
    compare.add_argument("--context", type=_positive, help="positions of each (default: 2048, or the model's most)")
    compare.add_argument("--chip", type=_chip, choices=_EMULATED_CHIPS, help=_CHIP_HELP)
    compare.add_argument("--json", action="store_true", help="print JSON in place of text")
    compare.add_argument("--html", type=Path, metavar="FILE", help="also write the comparison as a page")
    compare.set_defaults(command=_compare)
    emulate = commands.add_parser(
        "emulate",
        help="run a program with an Ascend card emulated on the CPU",
        usage="%(prog)s [--install] [--chip CHIP] [--record FILE] [--slow-kernels FACTOR] [-- COMMAND ...]",
    )
    emulate.add_argument("--install", action="store_true", help="install the vendor's wheels in the user's cache")
    emulate.add_argument(
        "--chip", type=_chip, choices=_EMULATED_CHIPS, default="A2", help="or a card's name; default: A2"
    )
    emulate.add_argument("--record", type=Path, metavar="FILE", help="write what the card does there, as JSON lines")
    emulate.add_argument(
        "--slow-kernels",
        type=_factor,
        metavar="FACTOR",
        help="on the card's clock, our kernels take so many times as long",
    )
    emulate.add_argument("program", nargs=argparse.REMAINDER, metavar="COMMAND", help="any command, with its arguments")
    emulate.set_defaults(command=_emulate)
    given, engine_flags = parser.parse_known_args(arguments)
    given.engine_flags = engine_flags
    if given.engine_flags and given.command is not _compare:
        parser.error(f"unrecognized arguments: {' '.join(given.engine_flags)}")
    if isinstance(sys.stdout, io.TextIOWrapper):
        # A folder's name may have bytes that the terminal's encoding lacks.
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        return int(given.command(given))
    except (AscendCompileError, OSError) as error:
        print(f"ascend-compile: {error}", file=sys.stderr)
        return 2
    except KeyboardInterrupt:
        return 130


def _positive(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"{text!r} is not a positive whole number")
    return int(text)


def _factor(text: str) -> float:
    if not 0 < float(text) < math.inf:
        raise argparse.ArgumentTypeError(f"{text!r} is not a positive number")
    return float(text)


def _chip(name: str) -> str:
    try:
        return require_chip(name)
    except ValueError as error:
        raise argparse.ArgumentTypeError(str(error)) from error


def _require_a_place_for(page: Path | None) -> None:
    """Checked first, so that minutes of work are not lost."""
    if page and not page.parent.is_dir():
        raise AscendCompileError(f"There is no folder {page.parent} for the page.")
    if page and page.is_dir():
        raise AscendCompileError(f"--html needs a file's name, and {page} is a folder.")


def _emulate(given: argparse.Namespace) -> int:
    from ascend_compile.emulator import installation

    program = given.program[1:] if given.program[:1] == ["--"] else given.program
    if not program and not given.install:
        raise AscendCompileError("emulate needs --install or a command, as in: ascend-compile emulate -- python run.py")
    if program:
        print(f"This is an emulation of an Ascend {given.chip} card on the CPU. No time on it is a card's.", flush=True)
    if given.install:
        print(f"The emulator is installed in {installation.install()}", flush=True)
    if program:
        environment = installation.environment(given.chip, given.record, slow_kernels=given.slow_kernels)
        if not shutil.which(program[0]):
            raise AscendCompileError(f"The command {program[0]!r} was not found, or is not executable.")
        if given.record:
            given.record.write_text("")
        os.execvpe(program[0], program, environment)
    return 0


def _compare(given: argparse.Namespace) -> int:
    from ascend_compile.tools.compare import Workload, compare, text, web_page

    if not given.engine_flags:
        raise AscendCompileError("compare needs a model, as in: ascend-compile compare Qwen/Qwen3-8B")
    _require_a_place_for(given.html)
    card_chip = _chip_of_a_real_card()
    chip = given.chip or card_chip or os.environ.get(EMULATED_CHIP_VARIABLE, "A2")
    if chip not in _EMULATED_CHIPS:
        raise AscendCompileError(
            f"compare counts on an emulated {', '.join(_EMULATED_CHIPS)}, and the card is a {chip}."
        )
    if sys.stderr.isatty():
        print("Starting the engines, which takes a few minutes...", file=sys.stderr)
    workload = Workload(given.engine_flags, given.batch, given.context, given.step, given.tokens)
    sides = compare(workload, chip, on_card=chip == card_chip)
    title, command = f"{sides['ours']['model']} on {chip}", text.serve_command(given.engine_flags)
    if given.html:
        given.html.write_text(web_page.as_html(title, command, sides), encoding="utf-8")
    if given.json:
        for each in sides.values():
            each.pop("timeline", None)
        print(json.dumps(sides, indent=2))
        return 0
    print(text.as_text(title, sides))
    if "measured_ms" in sides["ours"]:
        print(f"\n{text.for_an_issue(sides, _facts_of_a_card(command, text.step_in_words(sides['ours']['step'])))}")
    return 0


def _facts_of_a_card(command: str, step: str) -> dict[str, str]:
    from ascend_compile.targets.npu import card_name
    from ascend_compile.tools import doctor

    return {**doctor.versions(), "card": str(card_name()), "command": command, "step": step}


def _chip_of_a_real_card() -> str | None:
    if EMULATED_CHIP_VARIABLE in os.environ or not importlib.util.find_spec("torch_npu"):
        return None
    from ascend_compile.targets.npu import card_name, vendor

    vendor.load_torch_npu()
    return (card := card_name()) and (chip_of(card) or card)


def _explain(given: argparse.Namespace) -> int:
    if not importlib.util.find_spec("transformers"):
        raise AscendCompileError("Explaining a model by name needs transformers: pip install transformers")
    import torch

    from ascend_compile.tools.planning import explain_decode

    if given.target == "cpu" and (given.chip or given.graph_mode == "ge"):
        raise AscendCompileError("--chip and --graph-mode ge need --target npu")
    _require_a_place_for(given.html)
    options = {
        "target": given.target,
        "chip": given.chip,
        "graph_mode": given.graph_mode,
        "freeze_weights": given.freeze_weights,
    }
    dtype = torch.float16 if given.chip == "310P" else torch.bfloat16
    report = explain_decode(
        given.model, options, batch=given.batch, context=given.context, dtype=dtype, ranks=given.tensor_parallel_size
    )
    print(json.dumps(report.to_dict(), indent=2) if given.json else report)
    if given.html:
        given.html.write_text(report.to_html(), encoding="utf-8")
    return 0


def _doctor(given: argparse.Namespace) -> int:
    import torch

    from ascend_compile.targets.cpu import CpuTarget, build
    from ascend_compile.targets.npu import NpuTarget, card_name, vendor
    from ascend_compile.tools import calibration, doctor

    if importlib.util.find_spec("torch_npu") and given.target != "cpu":
        vendor.load_torch_npu()
    card, options = card_name(), Options(chip=given.chip)
    npu_targets = [NpuTarget(dataclasses.replace(options, graph_mode=mode), guarded=True) for mode in GRAPH_MODES]
    vllm_fits, verdict = doctor.fit_of_vllm()
    facts = {
        **doctor.versions(),
        "vLLM integration": verdict.replace("\n", "\n  "),
        "card": card or "none",
        "chip": npu_targets[0].chip,
        "CPU kernels": build.instruction_set(),
        "extensions": doctor.extensions(),
    }
    for target in npu_targets:
        routes = ", ".join(f"{name} ({state})" for name, state in doctor.attention_routes(target).items())
        facts[f"NPU attention, {target.options.graph_mode}"] = routes
    print("\n".join(f"- {name}: {value}" for name, value in facts.items()))
    if given.target == "npu" and card is None:
        raise AscendCompileError(
            "No NPU was found, so no lowering was run. See docs/first-day.md for the install steps."
        )

    on_card = card is not None and given.target != "cpu"
    print("\n| Target | Op | Route | Outcome | Detail |\n| --- | --- | --- | --- | --- |")
    failed = not vllm_fits
    torch.manual_seed(0)
    for checked in npu_targets if on_card else [CpuTarget(options, guarded=True)]:
        with torch.no_grad():
            for check in doctor.checks(checked, checked.device_type):
                print(f"| {' | '.join((checked.name, *dataclasses.astuple(check)))} |", flush=True)
                failed |= check.failed
    if not failed and on_card and EMULATED_CHIP_VARIABLE not in os.environ:
        print("\nKernel times, as rows for the table to which the emulated card's clock is fitted:\n\n```csv")
        target = NpuTarget(options, guarded=True, withheld={"flash_attn_with_kvcache": "is not ours"}, longest_query=1)
        csv.writer(sys.stdout, lineterminator="\n").writerows((calibration.Row._fields, *calibration.rows(target)))
        print("```")
    return failed
