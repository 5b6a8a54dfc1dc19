"""DeepSeek's older file layout."""

import ggjit as gg
from ggjit.weights.checkpoint import ModelFile


def unsplit(file):
    """As llama.cpp wrote it before April 2025: one matrix for keys and values, and a head's sizes as the lengths."""
    metadata, tensors, prefix = dict(file.metadata), dict(file.tensors), "deepseek2.attention."
    for length in ("key_length", "value_length"):
        metadata[prefix + length] = metadata.pop(f"{prefix}{length}_mla")
    metadata[f"{prefix}head_count_kv"] = metadata[f"{prefix}head_count"]
    for name in [name for name in tensors if name.endswith("attn_k_b.weight")]:
        keys, values = tensors.pop(name), tensors.pop(name.replace("k_b", "v_b"))
        both = gg.concat([keys.permute(0, 2, 1), values], 1)
        tensors[name.replace("k_b", "kv_b")] = both.reshape(-1, both.shape[-1])
    return ModelFile(metadata, tensors)
