"""Each row of the table of patches checks what it patches, and `doctor` says so without a model."""

import dataclasses
import subprocess
import sys
import types

import pytest

from ascend_compile.integrations.vllm import patches
from ascend_compile.integrations.vllm.patching import Replace, StandIn, Subclass, Wrap
from ascend_compile.tools import doctor
from tests.models import tiny
from tests.vllm.engines import saved


def test_doctor_finds_that_every_patch_fits():
    fits, verdict = doctor.fit_of_vllm()
    assert fits and verdict.endswith("patches fit. These releases are tested."), verdict


def test_only_torch_s_and_triton_s_names_may_have_any_signature():
    rows = [
        row for groups in patches.BY_PLATFORM.values() for group in groups for rows in group.values() for row in rows
    ]
    assert all("(" in row.target for row in rows if isinstance(row, Wrap))
    assert all(row.target.startswith(("torch", "triton")) for row in rows if "(...)" in row.target)


def kernel(logits_ptr, logits_stride, vocab_size, BLOCK_SIZE): ...  # noqa: N803


def with_a_flag(logits_ptr, logits_stride, vocab_size, IS_SORTED): ...  # noqa: N803


@pytest.mark.parametrize(
    ("row", "upstream", "misfit"),
    [
        (Wrap("upstream:name(a, b)", print), lambda a, b: 0, None),
        (Wrap("upstream:name(a, b)", print), lambda b, a: 0, "it takes (b, a), and we expect (a, b)"),
        (Replace("upstream:name(a)", print), lambda a, **new: 0, "it takes (a, **new), and we expect (a)"),
        (StandIn("upstream:name", lambda grid, logits: 0, ignores="vocab_size"), kernel, None),
        (StandIn("upstream:name", lambda grid, logits: 0), kernel, "it takes vocab_size, which we would drop"),
        (StandIn("upstream:name", lambda grid, logits, vocab_size: 0), with_a_flag, "it takes IS_SORTED, which we"),
        (StandIn("upstream:name", lambda grid, logits, vocab_size, mask: 0), kernel, "it does not take mask"),
    ],
)
def test_a_row_says_how_upstream_differs(monkeypatch, row, upstream, misfit):
    monkeypatch.setitem(sys.modules, "upstream", types.SimpleNamespace(name=upstream))
    assert [each[: len(misfit)] for each in row.misfits()] == [misfit] * bool(misfit)


def test_a_subclass_must_override_what_exists_and_take_its_parameters(monkeypatch):
    class Base:
        def apply(self, x, scale): ...

    methods = {"apply": lambda self, x, **_: 0, "renamed": lambda self: 0, "__module__": patches.__name__}
    row = Subclass("upstream:Base", type("Ours", (Base,), methods))
    monkeypatch.setitem(sys.modules, "upstream", types.SimpleNamespace(Base=Base))
    assert sorted(row.misfits()) == [
        "it has no method renamed to override",
        "its apply takes (x, scale), and ours (self, x, **_)",
    ]
    assert not any(dataclasses.replace(row, ignores="scale", adds="renamed").misfits())


CHANGED_VLLM = """
import sys
from vllm import LLM
import vllm.v1.worker.cpu.shm
from vllm.v1.worker.gpu import input_batch
from vllm.utils import torch_utils
from tests.vllm.quick_start import starting_quickly

torch_utils.weak_ref_tensor = lambda tensor, strict: tensor
kernel = input_batch._post_update_num_computed_tokens_kernel
kernel.fn = lambda idx_mapping_ptr, num_computed_tokens_ptr, query_start_loc_ptr, SKIPS_PADDING: None
with starting_quickly():
    LLM(sys.argv[1], skip_tokenizer_init=True, compilation_config={"backend": "ascend"})
"""


def test_start_up_stops_with_one_message_that_names_every_patch_that_does_not_fit(tmp_path):
    command = [sys.executable, "-c", CHANGED_VLLM, saved(tiny("qwen3"), tmp_path)]
    heading, *misfits = subprocess.run(command, capture_output=True, text=True).stderr.strip().splitlines()[-3:]
    first, second = sorted(misfits)
    assert "does not fit" in heading and "tested with vllm 0.35.0 or 0.36.0" in heading
    assert "weak_ref_tensor: it takes (tensor, strict), and we expect (tensor)" in first
    assert "_post_update_num_computed_tokens_kernel: it takes SKIPS_PADDING, which we would drop" in second
