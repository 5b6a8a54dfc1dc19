from support.variants import SIZES, Variant

VISION = {"depth": 1, "hidden_size": 8, "intermediate_size": 8, "num_heads": 1, "patch_size": 2, "out_hidden_size": 64}
QWEN3 = {**SIZES, "rope_theta": 5000.0, "rope_scaling": {"rope_type": "default", "mrope_section": [6, 5, 5]}}
EXPERTS = {"intermediate_size": 96, "moe_intermediate_size": 160, "num_experts": 6, "num_experts_per_tok": 2}


def nested(name, kind, text):
    return {
        "architectures": [f"{name}ForConditionalGeneration"],
        "model_type": kind,
        "text_config": {**text, "model_type": f"{kind}_text"},
        "vision_config": {**VISION, "num_position_embeddings": 4, "deepstack_visual_indexes": [0]},
    }


def inputs_first(shapes):
    """As the experts were published."""
    joined = {"gate_up_proj": [6, 64, 320], "down_proj": [6, 160, 64]}
    return {name: joined.get(name.rpartition(".experts.")[2], shape) for name, shape in shapes.items()}


VARIANTS = {
    "qwen2vl": Variant(
        {
            "architectures": ["Qwen2_5_VLForConditionalGeneration"],
            "model_type": "qwen2_5_vl",
            **{key: value for key, value in SIZES.items() if key != "head_dim"},
            "num_attention_heads": 2,
            "num_key_value_heads": 1,
            "rms_norm_eps": 1e-6,  # llama.cpp does not read it
            "rope_theta": 5000.0,
            "rope_scaling": {"type": "mrope", "mrope_section": [4, 6, 6]},
            "vision_config": VISION,
        }
    ),
    "qwen3vl": Variant(nested("Qwen3VL", "qwen3_vl", QWEN3)),
    "qwen3vlmoe": Variant(nested("Qwen3VLMoe", "qwen3_vl_moe", QWEN3 | EXPERTS), published=inputs_first),
}
