from support.variants import SIZES, Variant

# llama.cpp takes a head's size to be the width over the heads.
PHI3 = {"architectures": ["Phi3ForCausalLM"], "model_type": "phi3", **SIZES, "rope_theta": 5000.0}
del PHI3["head_dim"]


def longrope(kind, pairs):
    short, long = ([1 + step * (pair + 1) for pair in range(pairs)] for step in (0.1, 0.7))
    return {"type": kind, "short_factor": short, "long_factor": long}


VARIANTS = {
    "phi3-long": Variant(
        {
            **PHI3,
            "partial_rotary_factor": 0.75,
            "original_max_position_embeddings": 48,
            "rope_scaling": longrope("longrope", 6),
            "tie_word_embeddings": True,
        }
    ),
    "phi3-window": Variant(
        {
            **PHI3,
            "original_max_position_embeddings": SIZES["max_position_embeddings"],  # so the short factors apply
            "rope_scaling": longrope("su", 8),
            "sliding_window": 37,
        },
        peer_differs="llama.cpp turns Phi-3's sliding window off",
    ),
}
