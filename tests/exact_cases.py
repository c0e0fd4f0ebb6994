"""Chains whose results a kernel can get wrong by far more than the last digits. Both targets run them."""

import torch
import torch.nn.functional as F

EXACT_CASES = {}
"""Each gives a function and its arguments."""


def _case(make):
    EXACT_CASES[make.__name__] = make
    return make


def assert_exact(results, model, args):
    """Only the last digit of each value may differ from eager's, so a 0 must be 0 and a NaN a NaN."""
    for ours, eager in zip(results, model(*args), strict=True):
        digit = torch.finfo(eager.dtype).eps * (4 if eager.itemsize == 4 else 1) if eager.is_floating_point() else 0
        torch.testing.assert_close(ours, eager, rtol=digit, atol=0, equal_nan=True)


def flat_rows(width):
    return torch.tensor([0.0, 1e-30, -0.013, 7.7, 101325.3, -3.3e12])[:, None].repeat(1, width)


def _moments(x):
    return x.std(-1), x.var(-1, correction=0), *torch.var_mean(x, -1)


@_case
def moments_of_flat_rows():
    return _moments, [torch.cat((flat_rows(2500), torch.full((1, 2500), 3e38)))]


@_case
def moments_of_huge_tiny_and_nearly_flat_rows():
    x = 1 + torch.rand(70)
    return _moments, [torch.stack((x * 1e20, x * 1e38, x * 1e-25, x * 1e-36, 1000 + x * 1e-4))]


@_case
def moments_of_one_value():
    return lambda x: [(x * 2).std(-1, correction=0), (x * 2).var(-1, correction=0)], [torch.randn(4, 1)]


@_case
def layer_norm_of_flat_rows():
    return lambda x: [F.layer_norm(x * 2, [768], eps=1e-12).tanh()], [flat_rows(768)]


@_case
def numbers_meet_16_bits():
    def model(x, scalar):
        sums = (x - 0.9).sqrt(), (0.9 - x).sqrt(), torch.add(x, -x / x, alpha=0.9), (x - scalar) * 2
        return *sums, (x * 0.9 - x).abs(), scalar * x - x * scalar, x / 0.9 - 1, torch.div(0.9, x) - 1

    return model, [torch.linspace(0.9, 1, 16).bfloat16(), torch.tensor(0.9)]


@_case
def integers_meet_16_bits():
    positions = torch.arange(3000, 3016, dtype=torch.int32)
    return lambda a, b, c: [(a - b) * 2, a / b - 1, (c - a) * 2], [positions, positions.bfloat16(), positions.half()]


@_case
def a_mask_absorbs_its_scores():
    def model(scores, mask):
        masked = scores + mask
        return masked.softmax(-1), (masked - masked.amax(-1, keepdim=True)).exp(), masked - mask

    mask = torch.tensor([torch.finfo(torch.float16).min, -1e4, 0])[:, None].repeat(1, 16)
    return model, [(torch.randn(3, 16) * 3).half(), mask.half()]


@_case
def inner_values_of_16_bits():
    def model(x, y, product):
        return (x * y - product).sqrt(), (x * 1000).sin(), (x + 256) - 256, (x.half() * 6e4 * 9) / 9

    x, y = torch.randn(2, 4, 16).bfloat16()
    return model, [x, y, x * y]


@_case
def bytes_viewed_as_bools():
    def model(mask, x):
        mask = mask.view(torch.bool)
        return x * mask + 1, mask.float() + mask

    return model, [torch.tensor([0, 255, 2, 128] * 5, dtype=torch.uint8), torch.randn(20)]


@_case
def signed_zeros():
    def model(x):
        return 1 / x.amin(-1), 1 / (-x).amax(-1), 1 / x.min(-1).values, 1 / (x * -0.0).amax(-1)

    return model, [torch.tensor([[0.0, 1.0, 2.0]] * 8)]


@_case
def one_element_as_a_vector():
    def model(x):
        return (x - 1)[0, 1].view(1) * 2, (x * 3)[1, 2].view(1, 1) + x, (x + 2)[0, 0][None].expand(4)[1:] * 2

    return model, [torch.randn(2, 4)]
