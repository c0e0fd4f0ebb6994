"""What the kernels' tests share."""

import random

import torch

from tests.support import DTYPES


class Draw(random.Random):
    """The sizes and tensors of one seed."""

    def __init__(self, seed):
        super().__init__(seed)
        self.dtype = self.choice(DTYPES)

    def size(self, most, least=1):
        return self.randint(least, most)

    def values(self, *shape):
        """Often a view into a larger tensor of NaN, so that a read beyond it shows."""
        if self.random() < 0.4:
            return torch.randn(shape, dtype=self.dtype)
        whole = torch.full([length + 2 for length in shape], torch.nan, dtype=self.dtype)
        return whole[(slice(1, -1),) * len(shape)].normal_()

    def maybe(self, *shape):
        return self.choice([None, self.values(*shape)])


def dense_attention(query, keys, values, scale=1.0, window=0):
    """Unpadded causal attention of one request's last tokens."""
    distance = torch.arange(len(keys) - len(query), len(keys))[:, None] - torch.arange(len(keys))
    seen = (distance >= 0) & (distance < (window or len(keys)))
    heads_first = (each.transpose(0, 1) for each in (query, keys, values))
    attended = torch.nn.functional.scaled_dot_product_attention(*heads_first, seen, scale=scale, enable_gqa=True)
    return attended.transpose(0, 1)
