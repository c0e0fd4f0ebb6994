"""Real models give eager's results through torch.compile, and replay where their shapes repeat."""

import pytest
import torch
import transformers

from tests.support import compiled, counting

pytestmark = pytest.mark.slow
SWEEP = pytest.mark.sweep


@SWEEP
@pytest.mark.parametrize("cache", ["static", "dynamic"])
@pytest.mark.parametrize("name", ["openai-community/gpt2", "HuggingFaceTB/SmolLM2-135M-Instruct"])
def test_generate_gives_eager_s_tokens(name, cache):
    model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    prompt = transformers.AutoTokenizer.from_pretrained(name)("The capital of France is", return_tensors="pt")
    settings = {"max_new_tokens": 10, "min_new_tokens": 10, "do_sample": False, "cache_implementation": cache}
    expected = model.generate(**prompt, **settings)
    model.forward = compiled(model.forward, fullgraph=False)
    with counting() as counts:
        assert torch.equal(model.generate(**prompt, **settings), expected)
    assert cache == "dynamic" or counts["replays"] >= 5


@pytest.mark.parametrize(
    ("name", "inputs"),
    [
        ("sentence-transformers/all-MiniLM-L6-v2", lambda: {"input_ids": torch.randint(999, 9999, (2, 24))}),
        pytest.param("google/vit-base-patch16-224", lambda: {"pixel_values": torch.randn(1, 3, 224, 224)}, marks=SWEEP),
        pytest.param("microsoft/resnet-50", lambda: {"pixel_values": torch.randn(1, 3, 224, 224)}, marks=SWEEP),
        pytest.param(
            "openai/whisper-tiny",
            lambda: {"input_features": torch.randn(1, 80, 3000), "decoder_input_ids": torch.tensor([[50258, 50259]])},
            marks=SWEEP,
        ),
    ],
)
def test_a_forward_pass_equals_eager_s_and_replays(name, inputs):
    model = transformers.AutoModel.from_pretrained(name, dtype=torch.float32)
    function = compiled(model, fullgraph=False)
    with counting() as counts:
        for given in [inputs() for _ in range(4)]:
            torch.testing.assert_close(function(**given)[0], model(**given)[0], rtol=2e-3, atol=2e-3)
    assert counts["replays"] > 0
