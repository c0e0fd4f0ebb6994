"""Print the vendor's cost model's estimate of paged attention on a 910B1: `make estimate-kernels`."""

from dataclasses import dataclass

import torch

from tests.kernels.attention_cases import Step
from tests.kernels.cost_model import CORES, HBM_BYTES_PER_US, estimate
from tests.kernels.launches import record_launches

STEPS = {
    "1 x 4,096 keys, 8 KV heads, group 4": Step(((1, 4096),), kv_heads=8, group=4, cores=CORES),
    "8 x 16,384 keys, 2 KV heads, group 8": Step(((1, 16384),) * 8, kv_heads=2, group=8, cores=CORES),
}


@dataclass(frozen=True)
class Estimate:
    launch_us: list[float]
    modelled_bytes: int
    cache_bytes: int

    @property
    def read_us(self):
        return self.cache_bytes / HBM_BYTES_PER_US

    @property
    def ratio(self):
        return sum(self.launch_us) / self.read_us


def estimate_step(step):
    _, launches = record_launches(step.launch, step.operands(torch.bfloat16))
    times, reads = zip(*map(estimate, launches), strict=True)
    keys = sum(length for _, length in step.requests)
    return Estimate(list(times), sum(reads), 2 * keys * step.kv_heads * step.head_size * torch.bfloat16.itemsize)


if __name__ == "__main__":
    print("Estimates for a 910B1, without launch costs. Nothing was run on a card.")
    for name, step in STEPS.items():
        result = estimate_step(step)
        times = " + ".join(f"{each:.1f}" for each in result.launch_us)
        print(f"{name}: {times} us, {result.ratio:.2f} times the {result.read_us:.1f} us of its reads")
