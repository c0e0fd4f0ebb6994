"""Each rule's page in passes/ shows a real graph, as the rule found it and as the rule left it."""

import inspect
from pathlib import Path
from unittest import mock

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.distributed._functional_collectives import all_reduce, reduce_scatter_tensor
from torch.fx import Node
from torch.nn.attention.flex_attention import create_block_mask, flex_attention

import ascend_compile
from ascend_compile._torch.distributed import fake_process_group
from ascend_compile._torch.dynamo import input_name
from ascend_compile.compiler import steps
from ascend_compile.rewrite.nodes import fake
from ascend_compile.rewrite.rule import RULES
from benchmarks.subgraphs import SUBGRAPHS
from tests.passes import test_attention_prolog, test_moe_router
from tests.support import with_longest_query, with_triton_ascend

ROOT = Path(__file__).parent.parent


def _written_out_attention(query, key, value, mask):
    return torch.softmax(query @ key.mT * 0.125 + mask, dim=-1) @ value


def _attention_with_repeated_heads(query, key, value):
    key, value = (each[:, :, None].expand(1, 8, 4, 512, 128).reshape(1, 32, 512, 128) for each in (key, value))
    return F.scaled_dot_product_attention(query, key, value)


def _gated_mlp(x, gate_weight, up_weight):
    return F.silu(F.linear(x, gate_weight)) * F.linear(x, up_weight)


def _written_out_gelu(x):
    return 0.5 * x * (1 + torch.erf(x / 2**0.5))


def _causal_flex_attention():
    def attend(query, key, value):
        return flex_attention(query, key, value, lambda score, *_: 30 * torch.tanh(score / 30), mask)

    with torch.device("cpu"):
        mask = create_block_mask(lambda batch, head, i, j: i >= j, None, None, 128, 128, device="cpu")
        return attend, [torch.zeros(1, 8, 128, 64) for _ in range(3)]


def _example(rule, group):
    """A rule's benchmark subgraph for one token, where it has one."""
    if rule in SUBGRAPHS:
        return SUBGRAPHS[rule](1)
    if rule == "moe_router":
        return test_moe_router.with_router(test_moe_router.renormalized)
    if rule in ("rope_kv_write", "decode_attention"):
        with torch.device("cpu"):
            return test_attention_prolog.layer(test_attention_prolog.normed), test_attention_prolog.inputs()
    if rule == "qkv_rope":
        with torch.device("cpu"):
            return test_attention_prolog.before_foreign_attention(), test_attention_prolog.inputs()[:4]
    if rule == "flex_attention":
        return _causal_flex_attention()
    function, *shapes = {
        "attention": (_written_out_attention, (1, 8, 1, 64), (1, 8, 512, 64), (1, 8, 512, 64), (1, 1, 1, 512)),
        "gelu": (_written_out_gelu, (1, 3072)),
        "grouped_heads": (_attention_with_repeated_heads, (1, 32, 1, 128), (1, 8, 512, 128), (1, 8, 512, 128)),
        "joint_linear": (_gated_mlp, (1, 4096), (14336, 4096), (14336, 4096)),
        "linear": (lambda x, weight: x @ weight.T, (1, 4096), (1024, 4096)),
        "matmul_all_reduce": (lambda x, weight: all_reduce(F.linear(x, weight), "sum", group), (1, 512), (4096, 512)),
        "matmul_reduce_scatter": (
            lambda x, weight: reduce_scatter_tensor(F.linear(x, weight), "sum", 0, group),
            (8, 512),
            (4096, 512),
        ),
    }[rule]
    return function, [torch.empty(shape, dtype=torch.bfloat16) for shape in shapes]


def _type_of(value):
    if isinstance(value, Tensor):
        return f"{str(value.dtype).removeprefix('torch.')}{list(value.shape)}"
    return f"({', '.join(map(_type_of, value))})" if isinstance(value, list | tuple) else type(value).__name__


def _listing(graph, input_names):
    names = dict(zip(graph.find_nodes(op="placeholder"), input_names, strict=True))

    def spell(value):
        if isinstance(value, list | tuple):
            return f"[{', '.join(map(spell, value))}]"
        return names.get(value, value.target) if isinstance(value, Node) else repr(value)

    lines = [f"{name}: {_type_of(fake(node))}" for node, name in names.items()]
    for number, node in enumerate(each for each in graph.nodes if each.op == "call_function"):
        names[node] = f"t{number}"
        target = str(node.target).removesuffix(".default") if "." in str(node.target) else node.target.__name__
        placement = ("device", "layout", "pin_memory")
        keywords = [f"{name}={spell(each)}" for name, each in node.kwargs.items() if name not in placement]
        lines.append(f"t{number}: {_type_of(fake(node))} = {target}({', '.join([*map(spell, node.args), *keywords])})")
    return "\n".join([*lines, f"return {spell(graph.output_node().args[0])[1:-1]}"])


def _graphs_around(rule):
    input_names, listings, around = [], [], []

    def watch(finished):
        graph = finished.module.graph
        if finished.name == "dynamo":
            input_names.extend(map(input_name, graph.find_nodes(op="placeholder")))
        elif not around and (listings or finished.name == "aot_autograd"):
            listings.append(_listing(graph, input_names))
            around.extend(listings[-2:] if finished.name == rule and finished.changed else ())

    with fake_process_group(2) as group, mock.patch.object(steps, "Progress", lambda: watch):
        with torch.device("meta"):
            function, args = _example(rule, group)
        has_one_target = any(each.only_for for each in RULES if each.name == rule)
        target = "npu" if has_one_target and rule != "linear_activation" else "cpu"
        with torch.no_grad(), with_triton_ascend(), with_longest_query(2 if rule == "decode_attention" else None):
            ascend_compile.explain(function, {"target": target})(*args)
    assert around, f"{rule} does not fire on its example"
    return around


def section(rule):
    before, after = _graphs_around(rule)
    files = sorted({Path(inspect.getfile(each.rewrite)).relative_to(ROOT) for each in RULES if each.name == rule})
    links = ", ".join(f"[`{file.name}`](../{file})" for file in files)
    return f"Before:\n\n```text\n{before}\n```\n\nAfter:\n\n```text\n{after}\n```\n\nSource: {links}."
