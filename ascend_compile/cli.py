"""The `ascend-compile` command."""

import argparse
import dataclasses
import importlib.util
import sys
from collections.abc import Sequence

from ascend_compile.errors import AscendCompileError
from ascend_compile.options import CHIPS, Options


def main(arguments: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="ascend-compile", description='Tools of the torch.compile backend "ascend".')
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    doctor = commands.add_parser("doctor", help="check this machine's target, and print a table for a bug report")
    doctor.add_argument(
        "--target", choices=("auto", "cpu", "npu"), default="auto", help="auto: the NPU if there is one"
    )
    doctor.add_argument("--chip", choices=CHIPS, help="by default the card's, else A2")
    doctor.set_defaults(command=_doctor)
    given = parser.parse_args(arguments)
    try:
        return int(given.command(given))
    except AscendCompileError as error:
        print(f"ascend-compile: {error}", file=sys.stderr)
        return 2


def _doctor(given: argparse.Namespace) -> int:
    import torch

    from ascend_compile import doctor
    from ascend_compile.targets.cpu import CpuTarget, build
    from ascend_compile.targets.npu import NpuTarget, card_name, vendor

    if importlib.util.find_spec("torch_npu") and given.target != "cpu":
        vendor.load_torch_npu()
    card, options = card_name(), Options(chip=given.chip)
    npu_targets = [
        NpuTarget(dataclasses.replace(options, graph_mode=mode), guarded=True) for mode in ("aclgraph", "ge", "eager")
    ]
    facts = {
        **doctor.versions(),
        "card": card or "none",
        "chip": npu_targets[0].chip,
        "CPU kernels": build.instruction_set(),
    }
    for target in npu_targets:
        routes = ", ".join(f"{name} ({state})" for name, state in doctor.attention_routes(target).items())
        facts[f"NPU attention, {target.options.graph_mode}"] = routes
    print("\n".join(f"- {name}: {value}" for name, value in facts.items()))
    if given.target == "npu" and card is None:
        raise AscendCompileError("No NPU was found, so no lowering was run. See docs/npu.md for the install steps.")

    on_card = card is not None and given.target != "cpu"
    print("\n| Target | Op | Route | Outcome | Detail |\n| --- | --- | --- | --- | --- |")
    failed = False
    torch.manual_seed(0)
    for checked in npu_targets if on_card else [CpuTarget(options, guarded=True)]:
        with torch.no_grad():
            for check in doctor.checks(checked, checked.device_type):
                print(f"| {' | '.join((checked.name, *dataclasses.astuple(check)))} |", flush=True)
                failed |= check.failed
    return failed
