import dataclasses
import re

import pytest
import torch

from ascend_compile import extend
from ascend_compile.compiler.pass_list import pass_list, rule_names
from ascend_compile.options import Options
from tests.extensions import forgetting_extensions
from tests.generated_docs import ROOT, pages, refreshed
from tests.support import run


@pytest.mark.skipif(not torch.__version__.startswith("2.13"), reason="the pages show the graphs of torch 2.13")
@pytest.mark.parametrize("page", pages(), ids=lambda page: page.name)
def test_generated_parts_are_current(page):
    assert page.read_text() == refreshed(page), "run `make docs`"


def undocumented(names, page):
    text = (ROOT / page).read_text()
    return [name for name in names if f"`{name}`" not in text]


def test_every_option_pass_and_name_for_extensions_is_documented():
    assert undocumented((each.name for each in dataclasses.fields(Options)), "docs/options.md") == []
    assert undocumented((each.name for each in pass_list()), "passes/README.md") == []
    assert undocumented(extend.__all__, "docs/extending.md") == []


def test_every_rule_has_a_page_with_its_graphs():
    assert [
        name for name in rule_names() if f"generated: {name} " not in (ROOT / f"passes/{name}.md").read_text()
    ] == []


def test_the_readme_s_torch_compile_snippet_runs(capsys):
    exec(re.findall(r"```python\n(import torch.*?)```", (ROOT / "README.md").read_text(), re.DOTALL)[0], {})
    assert "1 x rms_norm" in capsys.readouterr().out


def test_the_manual_s_extension_works():
    def model(x, y):
        return torch.tanh(x / 30) * 30, torch.tanh(y / 30) * 50

    args = 40 * torch.randn(2, 4, 8)
    with forgetting_extensions():
        example = {"__name__": "manual"}
        for block in re.findall(r"```python\n(.*?)```", (ROOT / "docs/extending.md").read_text(), re.DOTALL):
            exec(block, example)
        result = run(model, *args)
    assert result.fused == {"softcap": 1} and result.refusals("softcap") == [
        "k is 30.0 in one place and 50.0 in another"
    ]
    assert "softcap_in_place" in result.ops
    torch.testing.assert_close(result.output, model(*args))


def test_links_between_pages_lead_somewhere():
    beside_code = [page for each in ("ascend_compile", "ops", "tests") for page in (ROOT / each).rglob("README.md")]
    for page in [ROOT / "README.md", *ROOT.glob("docs/*.md"), *ROOT.glob("passes/*.md"), *beside_code]:
        for file, anchor in re.findall(r"\]\((?!http)([^)# ]*)#?([^) ]*)\)", page.read_text()):
            target = page.parent / file if file else page
            assert target.exists(), f"{page.name}: {file}"
            headings = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE) if anchor else [""]
            assert anchor in [each.lower().replace(" ", "-") for each in headings], f"{page.name}: {file}#{anchor}"
