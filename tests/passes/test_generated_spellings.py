"""Seeded spellings of each formula, half of them with one slip. None may give a wrong value."""

import functools
import math
import random

import pytest
import torch
import torch.nn.functional as F

from tests.support import DTYPES, in_float64, run


class Speller:
    """Writes a formula as source text. One of its `slip` calls may take the wrong choice."""

    def __init__(self, seed):
        self.draw = random.Random(seed)
        self.slips_left, self.slipped = self.draw.randrange(4) if self.draw.random() < 0.5 else -1, False

    def pick(self, *choices):
        return self.draw.choice(choices)

    def slip(self, right, *wrong):
        self.slips_left -= 1
        self.slipped |= self.slips_left == -1
        return self.pick(*wrong) if self.slips_left == -1 else right

    def _joined(self, sign, terms):
        return functools.reduce(
            lambda a, b: self.pick(f"({a} {sign} {b})", f"({b} {sign} {a})"), self.draw.sample(terms, len(terms))
        )

    def product(self, *factors):
        return self._joined("*", factors)

    def total(self, *terms):
        return self._joined("+", terms)

    def sigmoid(self, x):
        return self.pick(f"torch.sigmoid({x})", f"({x}).sigmoid()", f"(1 / (1 + torch.exp({self.slip('-', '')}({x}))))")

    def quick_gelu(self):
        return self.product("x", self.sigmoid(self.product(self.slip("1.702", "1.7", "-1.702"), self.slip("x", "y"))))

    def rms_norm(self, x="x"):
        square, dim = self.pick(f"{x}.pow(2)", f"({x} * {x})", f"{x}.square()", f"({x} ** 2)"), self.slip(-1, 0, 1)
        mean = self.pick(
            f"{square}.mean({dim}, keepdim=True)", f"({square}.sum({dim}, keepdim=True) / {self.slip(16, 15)})"
        )
        variance = self.total(mean, self.pick("1e-6", "3e-4", "0.5"))
        root = self.pick(
            f"torch.rsqrt({variance})", f"{variance}.pow({self.slip(-0.5, -1, 0.5)})", f"(1 / {variance}.sqrt())"
        )
        return self.product(self.slip(x, "y"), root, self.pick("w", "(1 + w)"))

    def add_rms_norm(self):
        return f"(lambda total: {self.rms_norm('total')})(x {self.slip('+', '-')} y)"

    def gated_activation(self):
        gate, up = self.pick(
            ("x", "y"), ("x[..., :8]", "x[..., 8:]"), ("x[..., 8:]", "x[..., :8]"), ("x[..., ::2]", "x[..., 1::2]")
        )
        spelled = self.product(gate, self.sigmoid(self.slip(gate, up)))
        return self.product(
            self.pick(f"F.silu({gate})", f"F.gelu({gate})", f"F.gelu({gate}, approximate='tanh')", spelled), up
        )

    def rope(self, x="x"):
        low, high = self.slip(
            (f"{x}[..., :8]", f"{x}[..., 8:]"), (f"{x}[..., 8:]", f"{x}[..., :8]"), (f"{x}[..., :8]", "y[..., 8:]")
        )
        even, odd, sign = f"{x}[..., ::2]", f"{x}[..., 1::2]", self.slip("-", "")
        partners = self.pick(
            f"torch.cat(({sign}{high}, {low}), -1)",
            f"torch.stack(({sign}{odd}, {even}), {self.slip(-1, -2)}).flatten(-2)",
        )
        return self.total(self.product(self.slip(x, "y"), "cos"), self.product(partners, "sin"))

    def qk_norm_rope(self):
        return f"(lambda normed: {self.rope('normed')})({self.rms_norm()})"


RULES = ("quick_gelu", "rms_norm", "add_rms_norm", "gated_activation", "rope", "qk_norm_rope")


@pytest.mark.parametrize(
    "seeds",
    [pytest.param(range(60), marks=pytest.mark.slow), pytest.param(range(60, 600), marks=pytest.mark.sweep)],
    ids=["few", "many"],
)
def test_spellings_fuse_and_near_misses_keep_their_values(seeds):
    for seed in seeds:
        torch.compiler.reset()
        torch.manual_seed(seed)
        speller, rule = Speller(seed), RULES[seed % len(RULES)]
        text, dtype = getattr(speller, rule)(), speller.pick(*DTYPES)
        model = eval(f"lambda x, y, w, cos, sin: {text}", {"torch": torch, "F": F})
        args = [torch.randn(shape).to(dtype) for shape in ((3, 16, 16), (3, 16, 16), 16, (16, 16), (16, 16))]
        result, exact, eager = run(model, *args, dynamic=seed % 5 == 0), in_float64(model, *args), model(*args)
        allowed = max(2 * (eager - exact).abs().max(), 2 * torch.finfo(dtype).eps * exact.abs().max())
        assert math.isfinite(allowed) and (result.output - exact).abs().max() <= allowed, (seed, text)
        assert speller.slipped or rule in result.fused, (seed, text, result.report["refused"])
