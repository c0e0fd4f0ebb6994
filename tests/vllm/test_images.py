"""Qwen2-VL and LLaVA whole, with an image. Their processors need torchvision, which `make test-torch-2.14` has."""

import numpy as np
import pytest
import torch
import transformers
from PIL import Image
from safetensors.torch import load_file, save_file

from tests.models import SIZES, randomise_norms, tiny_qwen2_vl
from tests.support import counting
from tests.vllm.engines import engine, report, saved, word_tokenizer

pytest.importorskip("torchvision")


def qwen2_vl():
    tokenizer = word_tokenizer("<|image_pad|>", "<|video_pad|>", "<|vision_start|>", "<|vision_end|>")
    size = {"shortest_edge": 28 * 28, "longest_edge": 16 * 28 * 28}
    images, videos = transformers.Qwen2VLImageProcessor(size=size), transformers.Qwen2VLVideoProcessor(size=size)
    processor = transformers.Qwen2VLProcessor(images, tokenizer, videos)
    return tiny_qwen2_vl()[0], processor, "w9 <|vision_start|><|image_pad|><|vision_end|> w10 w11"


def llava():
    sizes = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 3, "num_attention_heads": 2}
    config = transformers.LlavaConfig(
        vision_config=transformers.CLIPVisionConfig(**sizes, image_size=16, patch_size=4),
        text_config=transformers.LlamaConfig(**SIZES, architectures=["LlamaForCausalLM"]),
        image_token_index=3,
    )
    images = transformers.CLIPImageProcessor(size={"shortest_edge": 16}, crop_size={"height": 16, "width": 16})
    features = {"patch_size": 4, "vision_feature_select_strategy": "default", "num_additional_image_tokens": 1}
    processor = transformers.LlavaProcessor(images, word_tokenizer("<image>"), **features)
    return randomise_norms(transformers.LlavaForConditionalGeneration(config)).eval(), processor, "w9 <image> w10 w11"


def with_published_names(folder):
    """LLaVA's checkpoints have one more level in the tower's names than transformers saves today."""
    weights = load_file(file := folder / "model.safetensors")
    save_file({name.replace("vision_tower.", "vision_tower.vision_model."): weights[name] for name in weights}, file)
    return folder


@pytest.mark.parametrize("family", [qwen2_vl, llava])
def test_an_image_passes_the_fused_tower_and_its_answer_is_replayed(family, tmp_path):
    from vllm import SamplingParams

    model, processor, prompt = family()
    random = np.random.default_rng(0)
    images = [Image.fromarray(random.integers(0, 255, (*size, 3), dtype="uint8")) for size in ((56, 84), (112, 56))]
    settings = {"skip_tokenizer_init": False, "limit_mm_per_prompt": {"image": 1, "video": 0}}
    with (
        engine(saved(processor, with_published_names(saved(model, tmp_path))), **settings) as llm,
        counting() as counts,
    ):
        requests = [{"prompt": prompt, "multi_modal_data": {"image": image}} for image in images]
        outputs = llm.generate(requests, SamplingParams(temperature=0, max_tokens=8, logprobs=0, ignore_eos=True))
        found = report(llm)
    assert counts["replays"] >= 7 and counts["host_updates"] == 0 and found["fallbacks"] == []
    assert found["fused"]["quick_gelu"] > 0 and found["fused"]["attention_kv_write"] == 2

    for image, output in zip(images, outputs, strict=True):
        (completion,), inputs = output.outputs, processor(images=image, text=prompt, return_tensors="pt")
        scored = {"output_logits": True, "return_dict_in_generate": True, "eos_token_id": None}
        expected = torch.cat(model.generate(**inputs, max_new_tokens=8, do_sample=False, **scored).logits)
        assert expected.argmax(-1).tolist() == list(completion.token_ids)
        actual = [each[token].logprob for each, token in zip(completion.logprobs, completion.token_ids, strict=True)]
        torch.testing.assert_close(torch.tensor(actual), expected.log_softmax(-1).amax(-1), rtol=0, atol=5e-3)
