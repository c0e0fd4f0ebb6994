"""The report as text, and its page in a real browser."""

import os
import re
import shutil
from pathlib import Path

import pytest
import torch
import transformers

import ascend_compile
from ascend_compile.diagnostics.report import LayerPlan, Report
from ascend_compile.diagnostics.units import readable_bytes
from ascend_compile.tools import cli


@pytest.mark.parametrize(
    ("count", "text"),
    [(0, "0 B"), (999, "999 B"), (999_600, "1 MB"), (15_453_550_000, "15.5 GB"), (2e15, "2,000.00 TB")],
)
def test_bytes_are_readable(count, text):
    assert readable_bytes(count) == text


def test_unfused_ops_are_ranked_by_bytes_with_the_user_s_line():
    def model(small, large):
        first = small.cumsum(0)
        return first, large.flip(0)

    report = ascend_compile.explain(model)(torch.randn(4), large=torch.randn(50, 50))
    first_line = model.__code__.co_firstlineno
    assert [tuple(each.values()) for each in report.to_dict()["unfused"]] == [
        ("aten.flip.default", f"{__file__}:{first_line + 2}", 1, 20_000),
        ("aten.cumsum.default", f"{__file__}:{first_line + 1}", 1, 32),
    ]
    assert str(report).startswith("model: one call with float32[4], large=float32[50, 50]; 1 graph for cpu")
    assert "20 kB  1 x aten.flip.default" in str(report)


def test_no_source_line_is_ours(tmp_path, capsys):
    transformers.LlamaConfig(num_hidden_layers=1).save_pretrained(tmp_path)
    assert cli.main(["explain", str(tmp_path), "--target", "npu", "--tensor-parallel-size", "2"]) == 0
    output = capsys.readouterr().out
    assert "matmul_all_reduce" in output and str(Path(ascend_compile.__file__).parent) not in output


@pytest.fixture(scope="module")
def browser():
    from playwright.sync_api import sync_playwright

    program = os.environ.get("CHROMIUM") or shutil.which("chromium")
    assert program, "Install chromium, or set CHROMIUM to its path"
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=program)


@pytest.mark.sweep
@pytest.mark.parametrize(
    ("config", "rule"),
    [
        (transformers.Qwen3Config(num_hidden_layers=2), "attention_kv_write"),
        (transformers.DeepseekV3Config(num_hidden_layers=4), "moe"),
    ],
    ids=["dense", "DeepSeek-V3"],
)
def test_the_page_steps_through_the_passes_in_a_browser(browser, tmp_path, config, rule):
    config.save_pretrained(folder := tmp_path / "<img src=x onerror=alert(1)>")
    file = tmp_path / "page.html"
    assert cli.main(["explain", str(folder), "--target", "npu", "--html", str(file)]) == 0
    page, requests = browser.new_page(), []
    page.on("request", lambda request: requests.append(request.url))
    page.goto(file.as_uri())
    assert page.inner_text("h1") == str(folder) and page.locator("img").count() == 0 and requests == [file.as_uri()]
    assert re.search(r"Bytes moved\s+[\d.]+ GB before", page.inner_text("dl"))

    shown = page.locator(".steps section:visible")
    assert "all passes" in shown.inner_text()
    page.locator("label").filter(has_text=re.compile(rf"^{rule} \d")).click()
    before, after = map(int, re.search(rf"{rule}: (\d+) launches before, (\d+) after", shown.inner_text()).groups())
    assert [figure.locator("rect").count() for figure in shown.locator("figure").all()] == [before, after]
    assert before > after and rule in "".join(shown.locator(".new").all_text_contents())
    page.keyboard.press("ArrowRight")
    assert f", {rule}:" not in shown.locator("h3").inner_text()
    for width in (1280, 400):
        page.set_viewport_size({"width": width, "height": 800})
        assert page.evaluate("document.documentElement.scrollWidth") <= width


def test_layers_with_one_plan_share_a_line():
    plans = [LayerPlan(f"layers.{number}.attn", "decode", "triton_attention") for number in (0, 1, 2, 5)]
    plans.append(LayerPlan("layers.3.attn", "decode", reason="it has <ALiBi>"))
    report = Report(plan={(each.layer, each.step): each for each in plans})
    assert "layers.[0-2,5].attn, decode: triton_attention\n" in str(report)
    assert "layers.3.attn, decode: platform (it has &lt;ALiBi&gt;)" in report.to_html()
