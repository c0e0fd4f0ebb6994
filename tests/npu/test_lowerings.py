"""Every lowering against the real schemas and Meta kernels, and its numbers on the emulated card."""

import gc

import pytest
import torch
import torch_npu
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

from ascend_compile import emulator, ops
from ascend_compile._torch.operators import schema
from ascend_compile.compiler.pass_list import parse_options
from ascend_compile.diagnostics.verify_ops import relative_error
from ascend_compile.ops.paged import sample_step
from ascend_compile.options import CHIPS, GRAPH_MODES
from ascend_compile.targets.lowering import LOWERINGS
from ascend_compile.targets.npu import vendor
from ascend_compile.targets.npu.lowerings import host_lengths, paged_write
from ascend_compile.targets.npu.runtime import derived
from ascend_compile.targets.trials import typical_calls
from ascend_compile.tools import doctor
from tests.models import tiny
from tests.npu.engines import model_of
from tests.npu.support import Compiled, on_card, target
from tests.paged_llama import PagedLlama
from tests.support import ALL_OPS, CPU_ONLY_OPS, DTYPES, NPU_ONLY_OPS
from tests.test_models import decode

CHECKED_BY_META = set()


@pytest.mark.parametrize("declared", vendor.REAL_NAMES, ids=str)
def test_each_declaration_binds_to_the_real_schema(declared):
    ours, theirs = schema(declared).arguments, schema(vendor.real(declared)).arguments
    by_name = {each.name: each for each in theirs}
    for index, argument in enumerate(ours):
        real = by_name[argument.name] if argument.kwarg_only else theirs[index]
        assert argument.kwarg_only == real.kwarg_only
        assert argument.is_write == real.is_write
        kinds = [str(each.type).replace("Optional[", "").replace("]", "") for each in (argument, real)]
        assert kinds[0] == kinds[1]
        assert not argument.has_default_value() or argument.default_value == real.default_value
    assert all(each.has_default_value() for each in theirs[sum(not each.kwarg_only for each in ours) :])


class AgainstMetaKernels(TorchDispatchMode):
    """Each vendor call also goes to the vendor's Meta kernel and to our declaration, which must agree with it."""

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        if op is host_lengths.by_host_lengths:
            with self:
                return host_lengths._attend_by_host_lengths(*args)
        result = op(*args, **(kwargs or {}))
        if op in vendor.REAL_NAMES:
            meta_args, meta_kwargs = tree_map_only(torch.Tensor, lambda each: each.to("meta"), (args, kwargs or {}))
            theirs, ours = vendor.real(op)(*meta_args, **meta_kwargs), op(*meta_args, **meta_kwargs)
            for declared, real, computed in zip(*map(tree_leaves, (ours, theirs, result)), strict=ours is not None):
                if declared is not None and declared.numel():
                    assert (
                        (declared.shape, declared.dtype) == (real.shape, real.dtype) == (computed.shape, computed.dtype)
                    ), op
            CHECKED_BY_META.add(op)
        return result


def served(npu, op):
    for dtype in DTYPES:
        for call in typical_calls(op, npu.lowerings(op), dtype, "cpu"):
            yield from ((lowering, call.args) for lowering in npu.serving(call))


@pytest.mark.usefixtures("flash_package")
def test_every_lowering_gives_the_reference_s_results():
    seen = set()
    for npu in (target(chip, mode) for chip in CHIPS for mode in GRAPH_MODES):
        for op in ALL_OPS:
            routes = list(served(npu, op))
            assert routes or op in (*NPU_ONLY_OPS, *CPU_ONLY_OPS, ops.elementwise, ops.add_layer_norm), (
                f"{npu.name} has no lowering of {op}"
            )
            for lowering, args in routes if not {(op, each.name) for each, _ in routes} <= seen else ():
                with AgainstMetaKernels():
                    error = relative_error(op, lowering.run, on_card(args))[1]
                assert error <= ops.Call(op, args).tolerance / 2, (npu.name, lowering.name, ops.Call(op, args).dtype)
            seen |= {(op, each.name) for each, _ in routes}
    assert seen >= {(each.op, each.name) for each in LOWERINGS if each.op in ALL_OPS and each.target == "npu"}
    needs_ranks = {vendor.npu_mm_all_reduce_base, vendor.npu_mm_reduce_scatter_base}
    called_by_passes = {vendor.npu_apply_rotary_pos_emb}
    assert set(vendor.REAL_NAMES) - CHECKED_BY_META == called_by_passes | needs_ranks


STEPS = {"prefill": ({0: 9, 1: 4}, 0), "mixed": ({0: 1, 1: 6, 2: 3}, 0), "decode": ({0: 1, 1: 1, 2: 1}, 1)}
ROUTES = [
    ("A2", "aclgraph", "flash", "scatter_pa_kv_cache+flash_attn_with_kvcache"),
    pytest.param("A3", "aclgraph", "flash", "scatter_pa_kv_cache+flash_attn_with_kvcache", marks=pytest.mark.sweep),
    ("A3", "aclgraph", "auto", "scatter_pa_kv_cache+triton_attention"),
    ("A5", "aclgraph", "flash", "scatter_pa_kv_cache+triton_attention"),
    ("A2", "aclgraph", "constant_length_attention", "scatter_pa_kv_cache+constant_length_attention"),
    ("A3", "ge", "auto", "scatter_pa_kv_cache+tensor_length_attention"),
    ("A5", "eager", "auto", "scatter_pa_kv_cache+host_length_attention"),
    ("310P", "aclgraph", "auto", "scatter_nd_update+gathered_attention"),
]


def options_for(choice, request):
    """With "flash", that package is installed and the choice is ours."""
    if choice == "flash":
        request.getfixturevalue("flash_package")
    return {"attention_route": "auto" if choice == "flash" else choice}


@pytest.mark.parametrize(("chip", "mode", "choice", "route"), ROUTES)
def test_lowered_prefill_mixed_and_decode_graphs(request, chip, mode, choice, route):
    model = PagedLlama(device="npu", **{"model_type": "mistral", "sliding_window": 7} if chip == "A3" else {})
    compiled, with_flash = Compiled(model, chip, mode, dynamic=None, **options_for(choice, request)), "flash" in route
    for new_tokens, padding in STEPS.values():
        with emulator.recording() as events:
            assert model.error(compiled(*model.inputs(new_tokens, padding)), new_tokens) < 0.01
        assert compiled.report["routes"][route] == 2
        assert compiled.report["host_updates"] == 0 and compiled.report["fallbacks"] == []
        calls = [each.name.removeprefix("flash::") for each in events if each.name.startswith("flash::")]
        assert calls == ["schedule", "attention", "attention"] * with_flash
    if with_flash:
        assert compiled.report["graph_inputs"][-1].startswith("flash_schedule")
        assert "one launch a step outside the graph" in compiled.report["notes"][0]


def test_a_flash_package_whose_source_was_not_read_is_not_used(tmp_path, monkeypatch):
    (record := tmp_path / "flash_attn_npu-0.3.0.dist-info").mkdir()
    (record / "METADATA").write_text("Name: flash_attn_npu\nVersion: 0.3.0\n")
    monkeypatch.syspath_prepend(tmp_path)
    routes = doctor.attention_routes(npu := target())
    assert routes["flash_attn_with_kvcache"] == "needs flash_attn_npu_3 0.4.2.post1, and 0.3.0 is installed"
    call = ops.Call(ops.paged_attention, next(ops.paged_attention.samples(torch.float16)))
    assert npu.choose(call).name == "triton_attention"


@pytest.mark.usefixtures("flash_package")
def test_each_route_is_right_on_caches_that_are_strided_by_page_or_does_not_take_them():
    served = set()
    for args in ops.paged_attention_kv_write.samples(torch.float16):
        for npu in (target("A3", mode) for mode in GRAPH_MODES):
            query, key, value, keys, values, *rest = on_card(args)
            both = torch.stack((keys, values), dim=1).repeat(8, 1, 1, 1, 1)
            strided = (query, key, value, both[:, 0], both[:, 1], *rest)
            whole = ops.Call(ops.paged_attention_kv_write, strided)
            attention = ops.Call(ops.paged_attention, tuple(whole[name] for name in ops.paged_attention.parameters))
            for call in (whole, attention):
                for lowering in npu.serving(call):
                    if (name := (lowering.name.split("+")[-1], call.op, *args[-3:])) not in served:
                        assert relative_error(call.op, lowering.run, call.args)[1] < call.tolerance, lowering.name
                        served.add(name)
    fast = {"flash_attn_with_kvcache", "triton_attention", "host_length_attention", "constant_length_attention"}
    assert {name for name, *_ in served} == {*fast, "gathered_attention"}


def test_the_option_names_every_route_of_attention():
    attentions = (ops.attention, ops.paged_attention, ops.paged_latent_attention)
    routes = {each.name for each in LOWERINGS if each.op in attentions and each.target == "npu"}
    assert len(routes) == 14 and {parse_options({"attention_route": each}).attention_route for each in routes} == routes


@pytest.mark.parametrize(
    ("name", "swap"),
    [
        pytest.param("npu_rotary_mul", lambda x, cos, sin, mode: (x, sin, cos, mode), marks=pytest.mark.sweep),
        pytest.param("npu_rotary_mul", lambda x, cos, sin, mode: (x, cos, sin, "interleave"), marks=pytest.mark.sweep),
        ("npu_scatter_pa_kv_cache", lambda key, value, *rest: (value, key, *rest)),
    ],
)
def test_control_a_swapped_argument_or_layout_shows(monkeypatch, name, swap):
    operator = getattr(vendor, name)
    monkeypatch.setattr(vendor, name, lambda *args, **kwargs: operator(*swap(*args), **kwargs))
    model, new_tokens = PagedLlama(num_hidden_layers=1, device="npu"), {0: 9}
    assert model.error(Compiled(model)(*model.inputs(new_tokens)), new_tokens) > 0.1
    with pytest.raises(RuntimeError, match="differs from the reference"):
        Compiled(model, verify=True)(*model.inputs(new_tokens))


@pytest.mark.parametrize(("chip", "dtype"), [("A2", torch.bfloat16), ("A5", torch.float16), ("310P", torch.float16)])
def test_a_static_cache_is_served(chip, dtype):
    model, tokens = tiny("llama", dtype, initializer_range=0.08).npu(), torch.randint(3, 256, (2, 9)).npu()
    compiled = Compiled(model, chip, verify=True)
    actual, expected = decode(compiled, model, tokens), decode(model, model, tokens)
    assert (actual - expected).abs().max() < 0.04 * expected.abs().max()
    assert compiled.report["fused"]["attention_kv_write"] == 2


def test_an_idle_step_writes_nothing_where_padding_cannot_be_skipped():
    key, value, keys, values, slots = on_card(next(ops.kv_write.samples(torch.float16)))
    before = keys.clone(), values.clone()
    paged_write.scatter_nd_update(key, value, keys, values, torch.full_like(slots, -1))
    torch.testing.assert_close((keys, values), before, rtol=0, atol=0)


def test_a_lowered_graph_is_loaded_from_the_cache_with_its_schedule(tmp_path, flash_package):
    for from_cache in (False, True):
        model, new_tokens = PagedLlama(num_hidden_layers=1, device="npu"), {0: 5}
        compiled = Compiled(model, cache_dir=tmp_path)
        assert model.error(compiled(*model.inputs(new_tokens)), new_tokens) < 0.01
        assert compiled.compilations[-1].from_cache == from_cache
    other_chip = Compiled(model, "A5", cache_dir=tmp_path)
    other_chip(*model.inputs({0: 5}))
    assert not other_chip.compilations[-1].from_cache


@pytest.mark.parametrize(
    "mode", [pytest.param(each, marks=[pytest.mark.sweep] * (each != "aclgraph")) for each in GRAPH_MODES]
)
def test_the_doctor_finds_nothing_wrong(mode):
    assert [check for check in doctor.checks(target(None, mode), "npu") if check.failed] == []


def test_derived_weights_are_made_once_follow_a_reload_and_die_with_their_sources():
    def check():
        actual, expected = decode(compiled, model, tokens), decode(model, model, tokens)
        assert (actual - expected).abs().max() < 0.02 * expected.abs().max()

    model, tokens = (
        tiny("qwen3", torch.float16, head_dim=64, initializer_range=0.08).npu(),
        torch.randint(3, 256, (2, 6)).npu(),
    )
    compiled, before = Compiled(model, freeze_weights=True), set(derived._DERIVED)
    check()
    assert compiled.module.code.count("npu_apply_rotary_pos_emb.default(") == 2
    made = {key: each.result.data_ptr() for key, each in derived._DERIVED.items() if key not in before}
    assert len(made) == 4
    model.load_state_dict(tiny("qwen3", head_dim=64, initializer_range=0.08, seed=1).state_dict())
    check()
    model.model.layers[0].mlp.up_proj.weight.data.neg_()
    derived.STALE.set()
    derived.refresh()
    check()
    assert all(derived._DERIVED[key].result.data_ptr() == address for key, address in made.items())
    model.float()
    gc.collect()
    assert made.keys().isdisjoint(derived._DERIVED)


VARIANTS = {
    "window": ({}, True, 5, 0.0),
    "softcap": ({}, True, 0, 2.0),
    "heads of 256 with a window": ({"head_size": 256}, True, 4, 0.0),
    "heads of 512": ({"head_size": 512}, True, 0, 0.0),
    "heads of 64 with a window": ({"head_size": 64}, True, 4, 0.0),
    "encoder": ({}, False, 0, 0.0),
}


@pytest.mark.parametrize("variant", VARIANTS)
@pytest.mark.parametrize(
    ("chip", "mode", "choice"), [("A2", "aclgraph", "flash"), ("A3", "aclgraph", "auto"), ("A3", "ge", "auto")]
)
def test_attention_variants_lower_for_steps_of_drafts_over_a_shared_cache(request, variant, chip, mode, choice):
    (sizes, causal, *scalars), options = VARIANTS[variant], options_for(choice, request)
    query, key, value, keys, values, slots, table, lengths, starts = sample_step(
        torch.float16, [(4, 130), (4, 9)], padding=2, **sizes
    )
    keys, values = (torch.cat([each] * 5) for each in (keys, values))

    def two_layers(query, key, value, keys, values, slots, table, *metadata):
        for cache, written in zip(
            (keys, values), ops.kv_write.functional(key, value, keys, values, slots), strict=True
        ):
            cache.copy_(written)
        seen = (keys, values, table) if causal else (key[None], value[None], None)
        return [
            ops.paged_attention.functional(each, *seen, *metadata, None, 0.1, causal, *scalars)[:8]
            for each in (query, -query)
        ]

    args, compiled = (
        (query, key, value, keys, values, slots, table, lengths, starts),
        Compiled(two_layers, chip, mode, **options),
    )
    torch.testing.assert_close(compiled(*on_card(args)), two_layers(*args), rtol=0, atol=5e-3, check_device=False)
    assert compiled.report["host_updates"] == 0 and compiled.report["fallbacks"] == []


@pytest.mark.parametrize("chip", ["A2", "A5"])
def test_derived_weights_of_the_mla_prolog_stay_in_the_nz_format(chip):
    torch.npu.config.allow_internal_format = False
    model, tokens = model_of("deepseek_v3", num_hidden_layers=1).npu(), torch.randint(3, 256, (2, 6)).npu()
    compiled = Compiled(model, chip, freeze_weights=True)
    for _ in range(2):
        actual, expected = decode(compiled, model, tokens), decode(model, model, tokens)
        assert (actual - expected).abs().max() < 0.04 * expected.abs().max()
        model.model.layers[0].self_attn.q_a_proj.weight.neg_()
    assert compiled.report["routes"]["mla_prolog_v3"] == 1
    assert torch_npu._C._npu_getOption("ALLOW_INTERNAL_FORMAT") == b"disable"
