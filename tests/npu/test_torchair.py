"""What the real torchair and npugraph_ex make of our graphs."""

from collections import Counter

import pytest
import torch
import torch_npu
import torchair
import transformers
from torchair._ge_concrete_graph import fx2ge_converter

from ascend_compile import ops
from ascend_compile._torch.distributed import all_reduce
from examples import gpt_fast
from tests.models import tiny
from tests.npu.support import Compiled, target
from tests.paged_llama import BLOCK, BLOCKS, PagedLlama
from tests.support import ALL_OPS

CHIP_NAMES = {"A2": "Ascend910B3", "A3": "Ascend910_9391", "A5": "Ascend950PR_9599", "310P": "Ascend310P3"}


class Converted(Exception):  # noqa: N818
    pass


@pytest.fixture
def to_ge(monkeypatch):
    """Runs a function until torchair would hand its graph to the device, and gives that graph."""

    optimise, graphs = fx2ge_converter.GeConcreteGraph.optimize_graph_without_runtime, []

    def stop(concrete, *args, **kwargs):
        optimise(concrete, *args, **kwargs)
        graphs.append(concrete)
        raise Converted("Converted")

    monkeypatch.setattr(fx2ge_converter.GeConcreteGraph, "optimize_graph_without_runtime", stop)

    def convert(function, *args, chip="A2", **kwargs):
        monkeypatch.setattr(torch_npu.npu, "get_device_name", lambda *_: CHIP_NAMES[chip])
        with pytest.raises(Exception, match="Converted"):
            function(*args, **kwargs)
        return graphs.pop()

    return convert


def on_meta(value):
    """torchair places every tensor that is not on the CPU on the NPU."""
    return torch.utils._pytree.tree_map_only(torch.Tensor, lambda each: each.to("meta"), value)


def producers(graph, op, name):
    """The ops that an input is computed from."""
    by_name, found = {each.name: each for each in graph.op}, {}
    pending = [source for described, source in zip(op.input_desc, op.input, strict=False) if described.name == name]
    while pending:
        node, _, port = pending.pop().rpartition(":")
        if node and port != "-1" and node not in found:
            found[node] = by_name[node]
            pending += by_name[node].input
    return list(found.values())


def data_shapes(nodes):
    return [list(each.output_desc[0].shape.dim) for each in nodes if each.type in ("Data", "RefData")]


@pytest.mark.parametrize("chip", ["A2", "A3", "A5"])
def test_a_whole_llama_decode_step_converts_with_its_metadata_as_data(to_ge, chip, tmp_path):
    model = PagedLlama(torch.bfloat16)
    inputs, model.caches = on_meta((model.inputs({0: 1, 1: 1, 2: 1}), model.caches))
    compiled = Compiled(model.to("meta"), chip, "ge", ge_dump_dir=tmp_path)
    concrete = to_ge(compiled, *inputs, chip=chip)
    graph, kinds = concrete.graph, Counter(op.type for op in concrete.graph.op)
    assert [kinds[kind] for kind in ("FusedInferAttentionScore", "ScatterPaKvCache", "AddRmsNorm", "SwiGlu")] == [
        2,
        2,
        4,
        2,
    ]
    assert concrete.config.experimental_config.tiling_schedule_optimize
    for op in graph.op:
        if op.type == "FusedInferAttentionScore":
            assert sorted(data_shapes(producers(graph, op, "actual_seq_lengths_kv"))) == [[3], [4]]
            assert [3, 2] in data_shapes(producers(graph, op, "block_table"))
        if op.type == "ScatterPaKvCache":
            for name, shape in (
                ("slot_mapping", [3]),
                ("key_cache", [BLOCKS, BLOCK, 2, 128]),
                ("value_cache", [BLOCKS, BLOCK, 2, 128]),
            ):
                assert data_shapes(sources := producers(graph, op, name)) == [shape] and len(sources) == 1
    assert not kinds.keys() & {"TensorMove", "Assign", "ViewCopy", "ScatterElements"}
    assert any("FusedInferAttentionScore" in path.read_text() for path in tmp_path.glob("*.pbtxt"))


def test_a_deepseek_v3_step_converts_at_real_layer_sizes(to_ge):
    config = transformers.DeepseekV3Config(num_hidden_layers=2, first_k_dense_replace=1)
    with torch.device("meta"):
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).eval()
    cache, token = transformers.StaticCache(config, 256), torch.zeros(2, 1, dtype=torch.long, device="meta")
    model(token, cache=cache)
    compiled = Compiled(model, "A3", "ge")
    kinds = Counter(op.type for op in to_ge(compiled, token, cache=cache, chip="A3").graph.op)
    assert (kinds["MoeGatingTopK"], kinds["MoeInitRoutingV3"], kinds["GroupedMatmul"]) == (1, 1, 2)
    assert compiled.report["fused"]["mla_absorb"] == 2 and compiled.report["fallbacks"] == []


@pytest.mark.parametrize(("chip", "dtype"), [("A2", torch.bfloat16), ("A5", torch.bfloat16), ("310P", torch.float16)])
def test_a_transformers_step_with_a_static_cache_converts(to_ge, chip, dtype):
    model = tiny("llama", dtype, num_hidden_layers=1).to("meta")
    cache = transformers.StaticCache(config=model.config, max_cache_len=16)
    cache.early_initialization(1, 2, 16, dtype, "meta")
    for layer in cache.layers:
        layer.cumulative_length = layer.cumulative_length.to("meta")
    token = torch.zeros(1, 1, dtype=torch.long, device="meta")
    kinds = Counter(op.type for op in to_ge(Compiled(model, chip, "ge"), token, cache=cache, chip=chip).graph.op)
    assert kinds["FusedInferAttentionScore"] == (chip != "310P") and kinds["AddRmsNorm"] == 2
    assert "TensorMove" not in kinds


@pytest.mark.parametrize(
    ("chip", "tokens", "collective"),
    [("A2", 130, "MatmulAllReduce"), ("A2", 1, "HcomAllReduce"), ("A3", 1, "HcomAllReduce")],
)
def test_a_tensor_parallel_step_converts_with_its_collectives(to_ge, monkeypatch, tmp_path, chip, tokens, collective):
    # The one call that needs a card.
    monkeypatch.setattr("ascend_compile.targets.npu.lowerings.collectives.hccl_name", lambda group: f"hccl_{group}")
    model = PagedLlama(torch.bfloat16, num_hidden_layers=1)
    inputs, model.caches = on_meta((model.inputs({0: tokens, 1: tokens}), model.caches))
    torch.distributed.init_process_group("gloo", f"file://{tmp_path}/store", rank=0, world_size=1)
    try:
        group = torch.distributed.group.WORLD.group_name
        for name, layer in model.named_modules():
            if name.endswith(("o_proj", "down_proj")):
                layer.register_forward_hook(lambda _, __, result: all_reduce(result, group))
        graph = to_ge(Compiled(model.to("meta"), chip, "ge", fused_all_reduce=True), *inputs, chip=chip).graph
    finally:
        torch.distributed.destroy_process_group()
    assert [op.type for op in graph.op if "AllReduce" in op.type] == [collective] * 2


def test_a_gpt_fast_prefill_converts(to_ge):
    shape = gpt_fast.Shape(layers=1, width=64, heads=4, kv_heads=2, hidden=96, vocabulary=128)
    model = gpt_fast.Decoder(shape, batch=1, context=16).bfloat16().to("meta")
    inputs = on_meta((torch.zeros(1, 5, dtype=torch.long), torch.arange(5)))
    kinds = Counter(op.type for op in to_ge(Compiled(model, "A2", "ge"), *inputs).graph.op)
    assert kinds["FusedInferAttentionScore"] == 1 and "TensorMove" not in kinds


@pytest.mark.parametrize("chip", ["A2", "310P"])
def test_every_route_that_ge_may_take_converts(to_ge, chip):
    npu, seen = target(chip, "ge"), set()
    for op in ALL_OPS:
        for args in (*op.samples(torch.float16), *op.samples(torch.bfloat16)):
            for lowering in npu.serving(ops.Call(op, args)):
                if lowering.name not in seen:
                    seen.add(lowering.name)
                    assert len(to_ge(npu.standalone(lowering), *on_meta(args), chip=chip).graph.op) > 2
    assert seen >= {each.name for op in ALL_OPS for each in npu.routes(op)}


@pytest.fixture
def host_updated_ops(monkeypatch):
    """What npugraph_ex would refresh from the host at each replay of a function."""
    torchair.get_npu_backend()  # both define the same operators, and only this order survives that
    from npugraph_ex._acl_concrete_graph.fx2acl_converter import AclConcreteGraph

    optimise = AclConcreteGraph.optimize_graph_without_runtime

    def stop(concrete, *args, **kwargs):
        optimise(concrete, *args, **kwargs)
        found.append(concrete._aclgraph_cache_info.ops_update_rulers)
        raise Converted

    monkeypatch.setattr(AclConcreteGraph, "optimize_graph_without_runtime", stop)
    found = []

    def analyse(function, *args, dynamic):
        with pytest.raises(Exception, match="Converted"):
            torch.compile(function, backend="npugraph_ex", fullgraph=True, dynamic=dynamic)(*args)
        return found.pop()

    return analyse


_WITHOUT_TRITON = ["elementwise", "gated_activation"]


def lowered_call(compiled, *args, **kwargs):
    """The lowered graph, with the bare vendor operators in it, and the arguments it is run with."""
    compiled(*args, **kwargs)
    module = compiled.module
    inputs = [node.meta["val"] for node in module.graph.find_nodes(op="placeholder")]
    calls = [torch.empty_strided(each.shape, each.stride(), dtype=each.dtype, device="npu") for each in inputs]
    assert "torch.ops.npu.npu_fused_infer_attention_score_v2" in module.code and "ascend_npu" not in module.code
    return module.forward, *calls


def test_npugraph_ex_finds_nothing_to_update_in_our_graphs(host_updated_ops):
    model = PagedLlama(num_hidden_layers=1, device="npu")
    compiled = Compiled(model, attention_route="constant_length_attention", disable_passes=_WITHOUT_TRITON)
    assert host_updated_ops(*lowered_call(compiled, *model.inputs({0: 1, 1: 1})), dynamic=False) == {}
    static = tiny("llama", torch.float16, num_hidden_layers=1).npu()
    cache = transformers.StaticCache(config=static.config, max_cache_len=16)
    static(torch.tensor([[5, 6]]).npu(), cache=cache)
    assert (
        host_updated_ops(
            *lowered_call(Compiled(static, disable_passes=_WITHOUT_TRITON), torch.tensor([[7]]).npu(), cache=cache),
            dynamic=False,
        )
        == {}
    )


def test_control_with_list_lengths_both_it_and_we_count_host_updates(host_updated_ops):
    def attend(query, keys, table, lengths):
        heads = {"num_query_heads": 2, "num_key_value_heads": 2, "block_size": 128}
        return torch_npu.npu_fused_infer_attention_score_v2(
            query, keys, keys, actual_seq_kvlen=lengths, block_table=table, **heads
        )[0]

    args = (
        torch.randn(2, 1, 256).half().npu(),
        torch.randn(4, 128, 256).half().npu(),
        torch.tensor([[1], [2]], dtype=torch.int32).npu(),
        [5, 9],
    )
    assert host_updated_ops(attend, *args, dynamic=True)
    compiled = Compiled(attend, dynamic=True)
    compiled(*args)
    assert compiled.report["host_updates"] == 1


@pytest.mark.parametrize(
    ("dtype", "tokens", "kv_heads", "masking"),
    [
        (torch.float16, 1, 4, "bool"),
        (torch.float16, 3, 2, "bias"),
        (torch.float32, 3, 2, "bool"),
        (torch.float32, 5, 2, "causal"),
    ],
)
def test_ge_takes_attention_with_any_mask_and_a_query_that_sees_no_key(dtype, tokens, kv_heads, masking):
    def attend(query, key, value, mask):
        return torch.nn.functional.scaled_dot_product_attention(
            query, key, value, mask, is_causal=mask is None, enable_gqa=True
        )

    seen = torch.rand(2, 1, tokens, 5) > 0.3
    seen[0, 0, 0] = False
    masks = {"bool": seen, "bias": torch.randn(seen.shape, dtype=dtype).masked_fill(~seen, -torch.inf), "causal": None}
    args = torch.randn(2, 4, tokens, 16, dtype=dtype), *torch.randn(2, 2, kv_heads, 5, 16, dtype=dtype), masks[masking]
    compiled = torch.compile(attend, backend="ascend", options={"graph_mode": "ge", "strict": True})
    found = compiled(*(each if each is None else each.npu() for each in args))
    torch.testing.assert_close(found.cpu(), attend(*args), atol=4 * torch.finfo(dtype).eps, rtol=1e-3)
