"""A transformers Llama over a paged cache, as the vLLM integration presents one: our ops, with metadata as tensors."""

import torch
import transformers

from ascend_compile import ops
from tests.models import tiny

BLOCK, PAGES, BLOCKS = 128, 2, 64


def _attend(module, query, key, value, _mask, scaling, *, step, **_):
    caches, slots, *metadata = step
    keys, values = caches[module.layer_idx]
    query, key, value = (each[0].transpose(0, 1) for each in (query, key, value))
    new_keys, new_values = ops.kv_write.functional(key, value, keys, values, slots)
    keys.copy_(new_keys), values.copy_(new_values)
    window = getattr(module.config, "sliding_window", None) or 0
    return ops.paged_attention.functional(query, keys, values, *metadata, None, scaling, True, window, 0.0)[None], None


transformers.AttentionInterface.register("paged_for_tests", _attend)


class PagedLlama(torch.nn.Module):
    def __init__(self, dtype=torch.float16, model_type="llama", device="cpu", **sizes):
        super().__init__()
        sizes = {"head_dim": 128, "initializer_range": 0.08, **sizes}
        self.dense = [tiny(model_type, dtype, **sizes)]
        self.model = tiny(model_type, dtype, attention="paged_for_tests", **sizes).to(device)
        config = self.model.config
        shape = (BLOCKS, BLOCK, config.num_key_value_heads, config.head_dim)
        self.caches = [
            [torch.zeros(shape, dtype=dtype, device=device) for _ in range(2)] for _ in range(config.num_hidden_layers)
        ]
        self.history, self.device = {}, device

    def forward(self, tokens, positions, slots, table, lengths, starts):
        step = (self.caches, slots, table, lengths, starts)
        return self.model(tokens[None], position_ids=positions[None], use_cache=False, step=step).logits[0]

    def inputs(self, new_tokens, padding=0):
        """For a step in which each request, by number, takes this many new tokens. Padding is idle requests."""
        tokens, positions, slots, table = [], [], [], []
        for request, count in new_tokens.items():
            known, blocks = self.history.setdefault(request, []), [1 + request + 20 * page for page in range(PAGES)]
            fresh = range(len(known), len(known) + count)
            known += torch.randint(3, 256, (count,)).tolist()
            tokens, positions, table = tokens + known[fresh.start :], positions + list(fresh), [*table, blocks]
            slots += [blocks[position // BLOCK] * BLOCK + position % BLOCK for position in fresh]
        tensors = (
            torch.tensor(tokens + [0] * padding),
            torch.tensor(positions + [0] * padding),
            torch.tensor(slots + [-1] * padding, dtype=torch.int32),
            torch.tensor(table + [[0] * PAGES] * padding, dtype=torch.int32),
            torch.tensor([len(self.history[request]) for request in new_tokens] + [0] * padding, dtype=torch.int32),
            torch.tensor([0, *new_tokens.values()] + [0] * padding).cumsum(0).int(),
        )
        return tuple(each.to(self.device) for each in tensors)

    def error(self, logits, new_tokens):
        """Of the step just run, against the dense model over each request's whole history."""
        expected = torch.cat(
            [self.dense[0](torch.tensor([self.history[r]])).logits[0, -count:] for r, count in new_tokens.items()]
        )
        return float(
            (logits[: len(expected)].cpu().float() - expected.float()).abs().max() / expected.float().abs().max()
        )
