"""The parts of the docs that are made from the code. `make docs` writes them, and a test keeps them true."""

import re

from ascend_compile.compiler.pass_list import rule_names
from ascend_compile.options import CHIPS, GRAPH_MODES
from ascend_compile.targets.limits import FLOAT16S, describe
from ascend_compile.targets.lowering import LOWERINGS, lowerings_of
from tests import catalogue
from tests.catalogue import ROOT

_MARKED = re.compile(r"(<!-- generated: (.+?) -->\n).*?(<!-- end -->)", re.DOTALL)


def lowerings():
    lines = ["| Op | Route | Chips | Graph modes | Limits | Source |", "| --- | --- | --- | --- | --- | --- |"]
    ops = sorted({each.op for each in LOWERINGS}, key=lambda op: op.name)
    for each in (each for op in ops for each in lowerings_of(op, "npu")):
        limits = [
            *([f"the package `{each.package}`"] if each.package else []),
            *([f"the option `{each.option}`"] if each.option else []),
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
    if name == "rules":
        return ", ".join(f"[`{rule}`]({rule}.md)" for rule in sorted(rule_names()))
    return catalogue.section(name)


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
