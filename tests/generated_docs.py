"""The parts of the docs that are made from the code. `make docs` writes them, and a test keeps them true."""

import re
from pathlib import Path

from ascend_compile.targets.npu import registry

ROOT = Path(__file__).parent.parent
_MARKED = re.compile(r"(<!-- generated: (.+?) -->\n).*?(<!-- end -->)", re.DOTALL)


def generate(name):
    return {"lowerings": registry.markdown_table}[name]()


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
