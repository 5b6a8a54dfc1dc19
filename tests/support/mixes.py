"""Made-up models that between them meet each rule by which llama.cpp chooses a tensor's type."""

import numpy as np

import ggjit as gg
from ggjit.weights.quant_mixes import FILE_TYPES

MIXES = [mix for mix in FILE_TYPES if mix not in ("mxfp4", "nvfp4")]  # llama.cpp's quantizer writes neither

_DENSE = ("attn_q", "attn_k", "attn_v", "attn_output", "ffn_gate", "ffn_up", "ffn_down")
_FUSED = ("attn_qkv", "attn_output", "ffn_up", "ffn_down")
_EXPERTS = (*_DENSE[:4], "ffn_gate_inp", "ffn_up_exps", "ffn_down_exps", "ffn_down_shexp")
_OTHERS = ("attn_kv_b", "ssm_conv1d", "ssm_out", "time_mix_w1", "time_mix_key", "altup_router", "attn_q_norm")
# The architecture, layers, key heads (of 8), experts, each layer's matrices, the length of a row, and whether tied.
MODELS = {
    "grouped": ("llama", 34, 2, 0, _DENSE, 256, False),
    "tied": ("llama", 9, 8, 0, _DENSE, 256, True),
    "narrow": ("llama", 17, 4, 0, _DENSE, 384, True),
    "odd": ("llama", 2, 4, 0, _DENSE, 48, False),
    "70b": ("llama", 80, 1, 0, ("attn_v",), 256, False),
    "65b": ("llama", 80, 8, 0, ("attn_v",), 256, False),
    "eight-experts": ("llama", 17, 2, 8, _EXPERTS, 256, False),
    "four-experts": ("llama", 17, 2, 4, _EXPERTS, 256, False),
    "few-groups": ("llama", 9, 8, 4, _EXPERTS, 256, False),
    "falcon": ("falcon", 32, 1, 0, _FUSED, 256, False),
    "other-names": ("llama", 9, 8, 0, _OTHERS, 256, False),
}


def metadata(model):
    architecture, layers, key_heads, experts, *_ = MODELS[model]
    settings = {
        "block_count": layers,
        "context_length": 64,
        "embedding_length": 256,
        "feed_forward_length": 256,
        "vocab_size": 2,
        "attention.head_count": 8,
        "attention.head_count_kv": key_heads,
        "attention.layer_norm_rms_epsilon": 1e-5,
        "attention.layer_norm_epsilon": 1e-5,
        "expert_count": experts,
        "expert_used_count": min(experts, 2),
    }
    return {"general.architecture": architecture, **{f"{architecture}.{key}": each for key, each in settings.items()}}


def shapes(model):
    _, layers, _, experts, matrices, columns, tied = MODELS[model]
    found = {"token_embd.weight": (2, columns), "output_norm.weight": (columns,), "position_embd.bias": (2, columns)}
    for layer in reversed(range(layers)):  # the order in a file must not matter
        for name in matrices:
            found[f"blk.{layer}.{name}.weight"] = (experts, 2, columns) if "_exps" in name else (2, columns)
    return found if tied else found | {"output.weight": (2, columns)}


def write(model, path):
    rng = np.random.default_rng(0)
    gg.save_gguf(
        path, {name: rng.standard_normal(shape, "f") for name, shape in shapes(model).items()}, metadata(model)
    )
    return path
