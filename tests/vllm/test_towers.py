"""The vision towers that use QuickGELU: CLIP's and Qwen2-VL's."""

import sys
from unittest import mock

import numpy as np
import pytest
import torch
import transformers
from PIL import Image

from tests.models import randomise_norms, tiny_qwen2_vl
from tests.support import counting
from tests.vllm.engines import engine, report, saved, word_tokenizer


@pytest.fixture(scope="module")
def clip():
    torch.manual_seed(0)
    sizes = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 3, "num_attention_heads": 2}
    text = {**sizes, "vocab_size": 256, "max_position_embeddings": 128, "eos_token_id": 2, "projection_dim": 32}
    config = transformers.CLIPConfig(
        text_config=text, vision_config={**sizes, "image_size": 16, "patch_size": 4}, projection_dim=32
    )
    images = transformers.CLIPImageProcessorPil(size={"shortest_edge": 16}, crop_size={"height": 16, "width": 16})
    return randomise_norms(transformers.CLIPModel(config)).eval(), transformers.CLIPProcessor(images, word_tokenizer())


@pytest.fixture(scope="module")
def llm(clip, tmp_path_factory):
    folder = tmp_path_factory.mktemp("clip")
    with engine(saved(clip[1], saved(clip[0], folder)), skip_tokenizer_init=False, runner="pooling") as llm:
        yield llm


def test_clip_s_tower_is_compiled_and_fused(llm, clip):
    model, processor = clip
    images = [
        Image.fromarray(each) for each in np.random.default_rng(0).integers(0, 255, (2, 16, 16, 3), dtype="uint8")
    ]
    outputs = llm.embed([{"prompt": "", "multi_modal_data": {"image": image}} for image in images])
    expected = model.get_image_features(**processor(images=images, return_tensors="pt")).pooler_output
    actual = torch.tensor([each.outputs.embedding for each in outputs])
    torch.testing.assert_close(actual, torch.nn.functional.normalize(expected), rtol=1e-3, atol=1e-4)
    # The image tower's blocks share one graph, and we trace the three of the text tower too.
    assert (report(llm)["fused"]["quick_gelu"], report(llm)["routes"]["attention"]) == (1 + 3, 1)
    assert report(llm)["fallbacks"] == []


def test_qwen2_vl_s_tower_is_compiled_once_for_images_of_any_size(llm, monkeypatch):
    from vllm.config import set_current_vllm_config

    from ascend_compile.integrations.vllm.towers import compile_towers

    # It needs torchvision, whose wheel does not load beside a CPU build of torch.
    monkeypatch.setitem(sys.modules, "transformers.models.qwen2_vl.image_processing_qwen2_vl", mock.Mock())
    from vllm.model_executor.models.qwen2_vl import Qwen2VisionTransformer

    expected, config = tiny_qwen2_vl()[0].model.visual, llm.llm_engine.vllm_config
    with set_current_vllm_config(config):
        tower = Qwen2VisionTransformer(expected.config)
    tower.load_weights(expected.state_dict().items())
    compile_towers(tower, config)
    for grid in ([[1, 4, 6], [1, 2, 2]], [[1, 8, 6], [1, 2, 4], [1, 6, 6]]):
        with counting() as counts:
            pixels = torch.randn(sum(height * width for _, height, width in grid), 3 * 2 * 14 * 14)
            torch.testing.assert_close(
                tower(pixels, grid), expected(pixels, torch.tensor(grid)).pooler_output, rtol=1e-3, atol=1e-3
            )
    assert counts["compiles"] == 0 and report(llm)["fallbacks"] == []
    assert report(llm)["routes"]["paged_attention"] > 0


def test_a_quick_gelu_outside_any_graph_is_our_kernel(llm):
    from vllm.config import set_current_vllm_config
    from vllm.model_executor.layers.activation import QuickGELU

    with set_current_vllm_config(llm.llm_engine.vllm_config):
        layer, x = QuickGELU(), torch.randn(3, 8)
    with torch.profiler.profile() as profile:
        result = layer(x)
    assert "aten::sigmoid" not in [each.name for each in profile.events()]
    torch.testing.assert_close(result, x * torch.sigmoid(1.702 * x))
