"""Show a comparison as text, or as a page."""

from collections.abc import Callable, Mapping, Sequence
from itertools import zip_longest
from typing import Any

from ascend_compile.diagnostics import page
from ascend_compile.diagnostics.drawing import Launch, draw
from ascend_compile.tools.compare import Figures


def _megabytes(count: int) -> str:
    return f"{count / 1e6:,.2f} MB"


_FIGURES: dict[str, tuple[str, Callable[[Any], str]]] = {
    "launches": ("Launches in the graph", str),
    "host_launches": ("Launches outside it", str),
    "host_updates": ("Host updates", str),
    "bytes_moved": ("Bytes moved", _megabytes),
    "memory_bytes": ("Memory beside the KV cache", _megabytes),
    "ms_per_token": ("Time a token, on the card", "{:.2f} ms".format),
}


def _tables(sides: Mapping[str, Figures]) -> list[page.Rows]:
    baseline, ours = sides["baseline"], sides["ours"]
    matched = (
        {"with its QK-norm pass matching": baseline["with_qk_norm_pass"]} if "with_qk_norm_pass" in baseline else {}
    )
    columns = {"vllm-ascend": baseline, **matched, 'backend "ascend"': ours}
    figures = [
        (label, *(show(each[key]) if key in each else "" for each in columns.values()))
        for key, (label, show) in _FIGURES.items()
        if key in ours
    ]
    layers = [[name.removeprefix("npu::") for name in each["layer"]] for each in columns.values()]
    operators = [(str(number), *row) for number, row in enumerate(zip_longest(*layers, fillvalue=""), 1)]
    return [[("One step", *columns), *figures], [("One layer", *columns), *operators]]


def _remarks(sides: Mapping[str, Figures]) -> dict[str, list[str]]:
    ours = sides["ours"]
    method = ["Counted on an emulated card, with shapes only and no weights."]
    if "same_tokens" in ours:
        total = sum(map(len, ours["tokens"]))
        method.append(
            f"On the card, {ours['same_tokens']} of {total} greedy tokens agree before the first that differs."
        )
    else:
        method.append("No card was used, so there are no times.")
    remarks = {
        "Extra memory": [_megabytes(ours["extra_memory_bytes"])],
        "Of vllm-ascend's, we turn off": ours["turned_off"] or ["nothing"],
        "Left to vllm-ascend": [f"{each['op']} {each['reason']}" for each in ours["report"]["fallbacks"]],
        "Notes": [*ours["report"]["notes"], *method],
    }
    return {title: lines for title, lines in remarks.items() if lines}


def as_text(title: str, sides: Mapping[str, Figures]) -> str:
    blocks = [title]
    for rows in _tables(sides):
        widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
        blocks.append("\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in rows))
    blocks += ["\n- ".join([f"{heading}:", *lines]) for heading, lines in _remarks(sides).items()]
    return "\n\n".join(blocks)


def _drawing(layer: Sequence[str], other: Sequence[str], mark: str) -> str:
    """A replay runs its launches in one order, so they are drawn as a chain."""
    launches = []
    for number, name in enumerate(layer):
        library, _, op = name.rpartition("::")
        launches.append(Launch(str(number), op, library, [str(number - 1)]))
    return draw(launches, {str(number) for number, name in enumerate(layer) if name not in other}, mark)


def as_html(title: str, sides: Mapping[str, Figures]) -> str:
    ((heading, *rows), _), ours = _tables(sides), sides["ours"]
    best = sides["baseline"].get("with_qk_norm_pass", sides["baseline"])
    figures = {
        label: f"{show(best[key])} stock, {show(ours[key])} ours"
        for key, (label, show) in _FIGURES.items()
        if key in ("launches", "host_launches", "host_updates")
    }
    drawings = {
        f"vllm-ascend at its best: {len(best['layer'])} launches": _drawing(best["layer"], ours["layer"], "gone"),
        f'Backend "ascend": {len(ours["layer"])} launches': _drawing(ours["layer"], best["layer"], "new"),
    }
    parts = [page.cards(figures), "<h2>One layer, in the order of its launches</h2>", page.side_by_side(drawings)]
    parts.append(page.section("All figures", rows, heading))
    parts += [page.section(name, [[each] for each in lines]) for name, lines in _remarks(sides).items()]
    return page.document(title, "One decode step of the real engine, counted on an emulated card", parts)
