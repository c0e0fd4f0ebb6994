"""The parts of the docs that are made from the code. `make docs` writes them, and a test keeps them true."""

import re
from pathlib import Path

import torch

import ascend_compile
from ascend_compile.options import CHIPS, GRAPH_MODES
from ascend_compile.targets.limits import FLOAT16S, describe
from ascend_compile.targets.lowering import LOWERINGS
from benchmarks.subgraphs import SUBGRAPHS

ROOT = Path(__file__).parent.parent
_MARKED = re.compile(r"(<!-- generated: (.+?) -->\n).*?(<!-- end -->)", re.DOTALL)


def launches(rule, **options):
    """What the rule's benchmark subgraph launches in a decode step."""
    with torch.device("meta"):
        function, args = SUBGRAPHS[rule](1)
    report = ascend_compile.explain(function, options)(*args).to_dict()
    named = {**report["routes"], **{name.rpartition(".")[0]: 0 for name in report["aten_ops"]}}
    return f"{report['launches']['after']} | {', '.join(f'`{name}`' for name in named)}"


def lowerings():
    lines = ["| Op | Route | Chips | Graph modes | Limits | Source |", "| --- | --- | --- | --- | --- | --- |"]
    for each in sorted(LOWERINGS, key=lambda each: each.op.name):
        limits = [
            *([f"the package `{each.package}`"] if each.package else []),
            *(["float16 or bfloat16"] if each.dtypes == FLOAT16S else []),
            *(str(need.__doc__) for need in each.needs),
            *(f"`{describe(limit)}`" for limit in each.limits),
        ]
        chips = "all" if each.chips == CHIPS else ", ".join(each.chips)
        modes = "all" if each.modes == GRAPH_MODES else ", ".join(each.modes)
        lines.append(f"| `{each.op.name}` | `{each.name}` | {chips} | {modes} | {'; '.join(limits)} | {each.source} |")
    return "\n".join(lines)


def generate(name):
    if name == "lowerings":
        return lowerings()
    before, after = launches(name, disable_passes=[name]), launches(name)
    return f"| Graph | Launches | Ops |\n| --- | --- | --- |\n| Before | {before} |\n| After | {after} |"


def pages():
    return [
        path
        for folder in ("docs", "passes")
        for path in sorted(ROOT.glob(f"{folder}/*.md"))
        if _MARKED.search(path.read_text())
    ]


def refreshed(page):
    return _MARKED.sub(lambda found: f"{found[1]}{generate(found[2])}\n{found[3]}", page.read_text())


if __name__ == "__main__":
    for page in pages():
        page.write_text(refreshed(page))
