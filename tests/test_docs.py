import dataclasses
import re

import pytest
import torch

from ascend_compile import passes
from ascend_compile.options import Options
from ascend_compile.passes import RULE_NAMES
from tests.generated_docs import ROOT, pages, refreshed
from tests.support import run


@pytest.mark.parametrize("page", pages(), ids=lambda page: page.name)
def test_generated_parts_are_current(page):
    assert page.read_text() == refreshed(page), "run `make docs`"


def test_every_option_and_rule_is_documented():
    text = (ROOT / "docs/options.md").read_text() + (ROOT / "passes/README.md").read_text()
    assert [
        name for name in (*(each.name for each in dataclasses.fields(Options)), *RULE_NAMES) if f"`{name}`" not in text
    ] == []


def test_the_readme_s_torch_compile_snippet_runs(capsys):
    exec(re.findall(r"```python\n(import torch.*?)```", (ROOT / "README.md").read_text(), re.DOTALL)[0], {})
    assert "1 x rms_norm" in capsys.readouterr().out


def test_the_catalogue_s_example_rule_works(monkeypatch):
    example = {}
    exec(re.findall(r"```python\n(.*?)```", (ROOT / "passes/README.md").read_text(), re.DOTALL)[0], example)
    monkeypatch.setattr(passes, "STAGES", [[example["silu"]]] * 2)

    def model(x, y):
        return x.sigmoid() * x, x * y.sigmoid()

    args = torch.randn(4), torch.randn(4)
    result = run(model, *args)
    assert result.fused == {"silu": 1} and result.refusals("silu") == ["x is not the same operand in each place"]
    torch.testing.assert_close(result.output, model(*args))


def test_links_between_pages_lead_somewhere():
    for page in [ROOT / "README.md", *ROOT.glob("docs/*.md"), *ROOT.glob("passes/*.md")]:
        for link in re.findall(r"\]\((?!http)([^)#]+)", page.read_text()):
            assert (page.parent / link).exists(), f"{page.name}: {link}"
