import pytest
import torch
import torch.nn.functional as F

from tests.support import run


def test_projections_of_one_input_become_one_op():
    def model(x, gate, up, down):
        return F.linear(F.silu(F.linear(x, gate)) * F.linear(x, up), down)

    args = torch.randn(2, 3, 16), torch.randn(24, 16), torch.randn(24, 16), torch.randn(16, 24)
    result = run(model, *args, dynamic=True)
    assert result.ops == {"joint_linear": 1, "gated_activation": 1, "linear": 1}
    torch.testing.assert_close(result.output, model(*args), rtol=1e-4, atol=1e-4)


def test_projections_that_the_caller_gets_stay_apart():
    args = torch.randn(3, 16), torch.randn(24, 16), torch.randn(24, 16)
    result = run(lambda x, first, second: (F.linear(x, first), F.linear(x, second)), *args)
    assert result.ops == {"linear": 2} and all(each.is_contiguous() for each in result.output)


@pytest.mark.parametrize(
    ("image", "patch", "settings", "is_linear"),
    [
        ((8, 12), (4, 2), {}, True),
        ((2, 4, 6), (2, 2, 3), {}, True),
        ((12,), (3,), {}, True),
        ((9, 12), (4, 2), {}, False),
        ((8, 12), (4, 2), {"stride": 2}, False),
        ((8, 12), (4, 2), {"padding": 1}, False),
        ((8, 12), (4, 2), {"groups": 3}, False),
        ((8, 12), (4, 2), {"dilation": 2}, False),
    ],
)
def test_a_convolution_over_patches_is_a_matmul(image, patch, settings, is_linear):
    model, x = (
        getattr(torch.nn, f"Conv{len(image)}d")(3, 6, patch, **{"stride": patch, **settings}),
        torch.randn(2, 3, *image),
    )
    result = run(model, x)
    assert ("linear" in result.ops) == is_linear != ("aten.convolution.default" in result.ops)
    torch.testing.assert_close(result.output, model(x), check_stride=True)
