from support.variants import SIZES, Variant

# llama.cpp's converter writes neither the layers' pattern nor the scores' divisor, so both are as in Google's models.
TEXT = {**SIZES, "model_type": "gemma3_text", "num_hidden_layers": 6, "query_pre_attn_scalar": 32, "sliding_window": 21}
FILLS = {"*norm.weight": lambda random, shape: random.uniform(-0.5, 0.5, shape)}
VISION = {"hidden_size": 8, "intermediate_size": 8, "num_attention_heads": 1, "num_hidden_layers": 1}
LEFT_OUT = ("num_key_value_heads", "rms_norm_eps", "tie_word_embeddings")

VARIANTS = {
    "gemma3": Variant(
        {
            "architectures": ["Gemma3ForCausalLM"],
            **TEXT,
            "rope_parameters": {
                "full_attention": {"rope_type": "linear", "factor": 4.0, "rope_theta": 5000.0},
                "sliding_attention": {"rope_type": "default", "rope_theta": 300.0},
            },
            "final_logit_softcapping": 3.0,
        },
        FILLS,
    ),
    "gemma3-nested": Variant(
        {
            "architectures": ["Gemma3ForConditionalGeneration"],
            "model_type": "gemma3",
            "text_config": {
                **{key: value for key, value in TEXT.items() if key not in LEFT_OUT},
                "rope_scaling": {"rope_type": "linear", "factor": 8.0},
            },
            "vision_config": {**VISION, "image_size": 8, "patch_size": 4, "vision_use_head": False},
            "mm_tokens_per_image": 4,
        },
        FILLS,
    ),
}
