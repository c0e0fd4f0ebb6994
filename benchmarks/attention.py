"""Print the modelled time of our paged attention beside the vendor's: `make estimate-kernels`."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch

from ascend_compile import emulator

_BLOCK, _HEAD_SIZE = 128, 128
STEPS = {
    "1 decode at 4,096, 32 heads on 8 KV heads": ([(1, 4096)], 32, 8),
    "8 decodes at 16,384, 16 heads on 2": ([(1, 16384)] * 8, 16, 2),
    "1 decode at 16,384 beside 63 at 512, 16 heads on 2": ([(1, 16384), *[(1, 512)] * 63], 16, 2),
    "64 decodes at 2,000, 32 heads on 8": ([(1, 2000)] * 64, 32, 8),
    "63 decodes at 2,000 and a prompt of 448, 8 heads on 1": ([*[(1, 2000)] * 63, (448, 448)], 8, 1),
    "A prefill of 512, 32 heads on 8": ([(512, 512)], 32, 8),
    "A chunk of 512 that ends at 16,384, 32 heads on 8": ([(512, 16384)], 32, 8),
    "A prefill of 2,048, 32 heads on 8": ([(2048, 2048)], 32, 8),
}


class Rivals(NamedTuple):
    vendor_s: Callable[[], Any]
    ours: Callable[[], Any]
    lengths: torch.Tensor
    """Those that ours reads."""


def rivals(
    requests: Sequence[tuple[int, int]], heads: int, kv_heads: int, cores: int, longest_context: int = 0
) -> Rivals:
    """Each request is its number of tokens and its length."""
    from ascend_compile.targets.npu.kernels.paged_attention import attend

    counts, lengths = zip(*requests, strict=True)
    starts, blocks = torch.tensor([0, *counts]).cumsum(0), -(-max(*lengths, longest_context) // _BLOCK)
    query = torch.zeros(sum(counts), heads, _HEAD_SIZE, dtype=torch.bfloat16, device="npu")
    keys, values = query.new_zeros(2, blocks, _BLOCK, kv_heads, _HEAD_SIZE)
    table = torch.arange(blocks, dtype=torch.int32, device="npu").repeat(len(requests), 1)
    mask = torch.ones(2048, 2048, dtype=torch.int8).triu(1).to("npu")
    metadata = table, torch.tensor(lengths, device="npu"), starts.to("npu")

    def vendor_s() -> Any:
        return torch.ops.npu.npu_fused_infer_attention_score(
            query, keys.flatten(2), values.flatten(2), block_table=table, block_size=_BLOCK, input_layout="TND",
            actual_seq_lengths=starts[1:].tolist(), actual_seq_lengths_kv=lengths, sparse_mode=3, atten_mask=mask,
            num_heads=heads, num_key_value_heads=kv_heads,
        )  # fmt: skip

    def ours() -> Any:
        pages = keys, values, *metadata
        return attend(query, *pages, None, 1.0, True, 0, 0.0, max(counts), cores=cores, vector_cores=2 * cores)

    return Rivals(vendor_s, ours, metadata[1])


def kernel_microseconds(step: Callable[[], Any]) -> list[float]:
    """Of each kernel in a replay of the step."""
    npu: Any = torch.npu  # type: ignore[attr-defined]
    with npu.graph(graph := npu.NPUGraph()):
        step()
    with emulator.recording() as events:
        graph.replay()
    return [each.card.length for each in events if each.card]


if __name__ == "__main__":
    print("Modelled for an A2 with 20 cores, in microseconds. Nothing was run on a card.")
    for name, step in STEPS.items():
        vendor_s, ours = (kernel_microseconds(each) for each in rivals(*step, cores=20, longest_context=32768)[:2])
        print(f"{name}: the vendor's {sum(vendor_s):.0f}, ours {' + '.join(f'{each:.0f}' for each in ours)}")
