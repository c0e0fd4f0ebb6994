"""Tiny random transformers models."""

import torch
import transformers

SIZES = {
    "vocab_size": 256,
    "hidden_size": 64,
    "intermediate_size": 128,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 16,
    "max_position_embeddings": 512,
    "initializer_range": 0.15,
    "pad_token_id": 0,
    "bos_token_id": 1,
    "eos_token_id": 2,
}
EXPERTS = {"num_experts_per_tok": 2, "moe_intermediate_size": 32}
FAMILIES = {
    "qwen3_moe": {**EXPERTS, "num_experts": 6},
    "deepseek_v3": {
        **EXPERTS,
        "n_routed_experts": 8,
        "n_group": 2,
        "topk_group": 1,
        "topk_method": "noaux_tc",
        "scoring_func": "sigmoid",
        "first_k_dense_replace": 1,
        "num_key_value_heads": 4,
        "head_dim": 8,
        "qk_rope_head_dim": 8,
        "qk_nope_head_dim": 16,
        "v_head_dim": 24,
        "kv_lora_rank": 32,
        "q_lora_rank": 40,
    },
}
_LOCAL_THEN_GLOBAL = {"sliding_window": 6, "layer_types": ["sliding_attention", "full_attention"]}
FAMILIES |= {
    "gemma2": {**_LOCAL_THEN_GLOBAL, "attn_logit_softcapping": 2.0, "query_pre_attn_scalar": 16, "head_dim": 64},
    "gpt_oss": {**_LOCAL_THEN_GLOBAL, "num_local_experts": 4, "num_experts_per_tok": 2, "intermediate_size": 32},
    "opt": {"ffn_dim": 128, "word_embed_proj_dim": 64, "init_std": 0.15, "num_key_value_heads": 4},
    # Its last two layers read the caches of the first two.
    "gemma4_text": {
        "num_hidden_layers": 4,
        "num_kv_shared_layers": 2,
        "sliding_window": 4,
        "layer_types": _LOCAL_THEN_GLOBAL["layer_types"] * 2,
        "head_dim": 256,
        "global_head_dim": 512,
        "hidden_size_per_layer_input": 0,
        "initializer_range": 0.05,
    },
    "qwen3_next": {
        **EXPERTS,
        "num_experts": 4,
        "shared_expert_intermediate_size": 32,
        "layer_types": ["linear_attention", "full_attention"],
        "linear_num_key_heads": 2,
        "linear_num_value_heads": 4,
        "linear_key_head_dim": 16,
        "linear_value_head_dim": 16,
    },
}
FAMILIES["deepseek_v2"] = {
    **FAMILIES["deepseek_v3"],
    "topk_method": "greedy",
    "n_group": 1,
    "scoring_func": "softmax",
    "q_lora_rank": None,
}


# The indexer has enough heads that no key's score is 0, so that no two keys tie.
FAMILIES["deepseek_v32"] = {**FAMILIES["deepseek_v3"], "index_topk": 12, "index_n_heads": 24, "index_head_dim": 16}
FAMILIES["glm_moe_dsa"] = {
    **FAMILIES["deepseek_v32"],
    "indexer_types": ["full", "shared"],
    "index_topk_pattern": "FS",
    "indexer_rope_interleave": True,
}
FAMILIES["llama4_text"] = {
    "num_local_experts": 4,
    "intermediate_size_mlp": 128,
    "attention_chunk_size": 16,
    "no_rope_layers": [1, 0],
}


def tiny(model_type, dtype=torch.float32, *, attention="sdpa", seed=0, **overrides):
    torch.manual_seed(seed)
    config = transformers.AutoConfig.for_model(model_type, **{**SIZES, **FAMILIES.get(model_type, {}), **overrides})
    model = transformers.AutoModelForCausalLM.from_config(config, attn_implementation=attention)
    return randomise_norms(model).to(dtype).eval()


def tiny_qwen2_vl(**text_sizes):
    """The model, and its inputs for one image of four tokens."""
    torch.manual_seed(0)
    rope = {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [2, 3, 3]}
    tower = {"depth": 2, "embed_dim": 32, "hidden_size": 64, "num_heads": 2, "patch_size": 14, "initializer_range": 0.1}
    marks = {"image_token_id": 3, "video_token_id": 4, "vision_start_token_id": 5, "vision_end_token_id": 6}
    config = transformers.Qwen2VLConfig(
        text_config={**SIZES, "rope_parameters": rope, **text_sizes}, vision_config=tower, **marks
    )
    tokens = torch.tensor([[9, 5, 3, 3, 3, 3, 6, 10]])
    image = {"pixel_values": torch.randn(16, 3 * 2 * 14 * 14), "image_grid_thw": torch.tensor([[1, 4, 4]])}
    model = randomise_norms(transformers.Qwen2VLForConditionalGeneration(config)).eval()
    return model, {"input_ids": tokens, "mm_token_type_ids": (tokens == 3).int(), **image}


def randomise_norms(model):
    """Norms, biases and sinks start as ones or zeros, which would hide a weight that is dropped or swapped."""
    with torch.no_grad():
        for name, parameter in model.named_parameters():
            if "norm" in name or name.endswith(("bias", "sinks")):
                parameter += 0.2 * torch.randn_like(parameter)
    return model
