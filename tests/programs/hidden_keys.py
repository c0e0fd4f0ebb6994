"""The one way in which docs/options.md lets attention differ from eager.

A key that a mask hides from every query is not read, so a NaN in it does not spread. Nor does one reach a query that
precedes it in causal attention. The float64 reference reads no such key either, and a result may agree with the
reference or with eager.
"""

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.overrides import TorchFunctionMode


def _sdpa(query, key, value, *, attn_mask=None, is_causal=False, **settings):
    if is_causal and attn_mask is None and not key.isfinite().all():
        return _query_by_query(query, key, value, **settings)
    seen = torch.ones(query.shape[-2], key.shape[-2], dtype=torch.bool)
    seen = seen.tril() if is_causal else seen
    if attn_mask is not None:
        seen = seen & (attn_mask != -torch.inf if attn_mask.is_floating_point() else attn_mask)
    unread = ~seen.flatten(0, -2).any(0)[:, None]
    if not (key.isfinite().all() and value.isfinite().all()):
        key, value = key.masked_fill(unread, 0), value.masked_fill(unread, 0)
    settings.update(attn_mask=attn_mask, is_causal=is_causal)
    result = F.scaled_dot_product_attention(query, key, value, **settings)
    if not (query.isfinite().all() and key.isfinite().all()):
        # torch's fused kernel turns NaN to 0 in a row that is shorter than one vector. Its math backend does not.
        with sdpa_kernel(SDPBackend.MATH):
            result.masked_fill_(F.scaled_dot_product_attention(query, key, value, **settings).isnan(), torch.nan)
    return result


def _query_by_query(query, key, value, **settings):
    """torch's fused kernel keeps a NaN of a future key from a query too. Its math backend adds -inf to it."""
    result = F.scaled_dot_product_attention(query, key, value, is_causal=True, **settings)
    for end in range(1, query.shape[-2] + 1):
        past = key[..., :end, :], value[..., :end, :]
        result[..., end - 1 : end, :] = _sdpa(query[..., end - 1 : end, :], *past, **settings)
    return result


def _add_mask(first, second):
    total = first + second
    for mask in (first, second):
        if isinstance(mask, Tensor) and mask.is_floating_point() and mask.dim() > 1 and total.dim() > 2:
            total.masked_fill_((mask == -torch.inf).all(-2, keepdim=True), -torch.inf)
    return total


class HiddenKeysUnread(TorchFunctionMode):
    def __init__(self):
        super().__init__()
        self._stand_ins = {
            F.scaled_dot_product_attention: _sdpa,
            Tensor.add: _add_mask,
            Tensor.softmax: self._softmax,
            Tensor.matmul: self._weigh_values,
        }
        self._hidden = None

    def _softmax(self, scores, *args, **kwargs):
        # The weights cannot tell which keys were hidden: one score that is not finite makes its whole row NaN.
        self._hidden = scores == -torch.inf
        return scores.softmax(*args, **kwargs)

    def _weigh_values(self, weights, value):
        follows_softmax = self._hidden is not None and self._hidden.shape == weights.shape
        if follows_softmax and weights.dim() > 2 and value.dim() > 1 and not value.isfinite().all():
            value = torch.where(self._hidden.all(-2)[..., None], 0, value)
        return weights @ value

    def __torch_function__(self, function, types, args=(), kwargs=None):
        return self._stand_ins.get(function, function)(*args, **(kwargs or {}))
