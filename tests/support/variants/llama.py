from support.variants import SIZES, Variant

LLAMA = {"architectures": ["LlamaForCausalLM"], "model_type": "llama", **SIZES, "rope_theta": 5000.0}
# Of the 16 frequencies of a head, these settings keep two, blend two and divide the rest.
LLAMA3 = {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 64}

VARIANTS = {
    "llama3": Variant({**LLAMA, "rope_scaling": {**LLAMA3, "original_max_position_embeddings": 48}}),
    "llama-yarn": Variant({**LLAMA, "rope_scaling": YARN, "attention_bias": True}, optional=(".bias",)),
    "mixtral": Variant(
        {
            **LLAMA,
            "architectures": ["MixtralForCausalLM"],
            "model_type": "mixtral",
            "num_local_experts": 6,
            "num_experts_per_tok": 2,
        },
        on_gpus=True,
    ),
}
