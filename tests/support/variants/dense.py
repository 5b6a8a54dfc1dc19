"""Decoders that each differ from Llama in a few ways."""

from support.variants import SIZES, Variant

FOUR = {"num_hidden_layers": 4}
# llama.cpp takes the size of these architectures' heads to be the width over their number.
NARROW = {"num_attention_heads": 2, "num_key_value_heads": 1}
TIED = {"tie_word_embeddings": True}
YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 32, "attention_factor": 1.1386294361}
LLAMA3 = {
    "rope_type": "llama3",
    "factor": 16.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 32,
}
COHERE = {**NARROW, **TIED, "layer_norm_eps": 1e-2, "logit_scale": 0.25}


def config(name, kind, layer_norm=False, **own):
    sizes = {key: value for key, value in SIZES.items() if not (layer_norm and key == "rms_norm_eps")}
    return {"architectures": [f"{name}ForCausalLM"], "model_type": kind, **sizes, "rope_theta": 5000.0, **own}


VARIANTS = {
    "smollm3": Variant(config("SmolLM3", "smollm3", **FOUR, **NARROW, **TIED, no_rope_layers=[1, 1, 1, 0])),
    "olmo3": Variant(config("Olmo3", "olmo3", **FOUR, **NARROW, sliding_window=21, rope_theta=5e5, rope_scaling=YARN)),
    "glm4": Variant(config("Glm4", "glm4", partial_rotary_factor=0.5, attention_bias=True)),
    "exaone4": Variant(
        config(
            "Exaone4",
            "exaone4",
            **NARROW,
            sliding_window=21,
            sliding_window_pattern="LG",
            layer_types=["sliding_attention", "full_attention"],
            rope_scaling=LLAMA3,
        ),
        peer_differs="llama.cpp has sliding layers only in a model of 64 layers",
    ),
    "seed_oss": Variant(config("SeedOss", "seed_oss", attention_bias=True)),
    "command-r": Variant(config("Cohere", "cohere", True, **COHERE)),
    "cohere2": Variant(config("Cohere2", "cohere2", True, **COHERE, **FOUR, sliding_window=21, rotary_pct=1.0)),
    "starcoder2": Variant(
        config("Starcoder2", "starcoder2", True, **NARROW, **TIED, norm_epsilon=1e-2, sliding_window=21),
        unwritten=("attention.sliding_window",),
        peer_differs="llama.cpp has no sliding window",
    ),
    "phi2": Variant(  # llama.cpp's converter assumes the published proportions
        config(
            "Phi",
            "phi",
            True,
            num_attention_heads=2,
            intermediate_size=256,
            rope_theta=1e4,
            layer_norm_eps=1e-2,
            partial_rotary_factor=0.5,
        )
    ),
}
