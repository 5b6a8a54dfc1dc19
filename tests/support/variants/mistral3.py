from support.variants import SIZES, Variant

YARN = {
    "rope_type": "yarn",
    "type": "yarn",
    "rope_theta": 5000.0,
    "factor": 16.0,
    "original_max_position_embeddings": 24,
}
VISION = {"model_type": "pixtral", "hidden_size": 8, "intermediate_size": 8, "num_attention_heads": 1, "head_dim": 8}

VARIANTS = {
    "mistral3": Variant(
        {
            "architectures": ["Mistral3ForConditionalGeneration"],
            "model_type": "mistral3",
            "text_config": {
                **SIZES,
                "model_type": "ministral3",
                "tie_word_embeddings": True,
                "rope_parameters": {**YARN, "mscale": 1.0, "mscale_all_dim": 1.0, "llama_4_scaling_beta": 0.5},
            },
            "vision_config": {**VISION, "num_hidden_layers": 1, "image_size": 8, "patch_size": 4},
        }
    ),
}
