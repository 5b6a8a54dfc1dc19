"""Llama's forward pass in f64 NumPy, over GGUF's names and conventions. It shares no code with ggjit."""

import numpy as np


def logits(metadata, arrays, ids, kept=np.asarray, states=False):
    """(len(ids), vocab). `arrays` maps GGUF's tensor names to NumPy arrays, dequantized. `kept` rounds k and v.

    With `states` it gives the final states, (len(ids), width).
    """
    arrays = {name: np.asarray(array).astype(np.float64) for name, array in arrays.items()}
    heads, kv_heads = metadata["llama.attention.head_count"], metadata["llama.attention.head_count_kv"]
    size, count = metadata["llama.rope.dimension_count"], len(ids)

    def norm(x, name):
        mean_square = (x * x).mean(-1, keepdims=True) + metadata["llama.attention.layer_norm_rms_epsilon"]
        return x / np.sqrt(mean_square) * arrays[f"{name}.weight"]

    def linear(x, name):
        return x @ arrays[f"{name}.weight"].T + arrays.get(f"{name}.bias", 0)

    frequencies = metadata["llama.rope.freq_base"] ** (-np.arange(0, size, 2) / size)
    frequencies /= arrays.get("rope_freqs.weight", 1) * metadata.get("llama.rope.scaling.factor", 1)
    rotations = np.exp(1j * np.arange(count)[:, None, None] * frequencies)  # (tokens, 1, size / 2)

    rotations *= metadata.get("llama.rope.scaling.attn_factor", 1)
    back, window = np.subtract.outer(np.arange(count), np.arange(count)), metadata.get("llama.attention.sliding_window")
    causal = metadata.get("llama.attention.causal", True)
    seen = (back >= 0) & (back < (window or count)) if causal else abs(back) <= (window or count)

    def rope(x):  # neighbours are the two parts of a complex number
        return (x.reshape(count, -1, size).view(np.complex128) * rotations).view(np.float64)

    x = arrays["token_embd.weight"][ids]
    for block in (f"blk.{index}" for index in range(metadata["llama.block_count"])):
        h = norm(x, f"{block}.attn_norm")
        q, k = rope(linear(h, f"{block}.attn_q")), rope(linear(h, f"{block}.attn_k"))
        v = linear(h, f"{block}.attn_v").reshape(count, kv_heads, size)
        k, v = (kept(each).repeat(heads // kv_heads, axis=1) for each in (k, v))
        scores = np.where(seen, np.einsum("thd,shd->hts", q, k) / np.sqrt(size), -np.inf)
        shares = np.exp(scores - scores.max(-1, keepdims=True))
        mixed = np.einsum("hts,shd->thd", shares / shares.sum(-1, keepdims=True), v)
        x = x + linear(mixed.reshape(count, -1), f"{block}.attn_output")
        h = norm(x, f"{block}.ffn_norm")
        gate = linear(h, f"{block}.ffn_gate")
        x = x + linear(gate * np.exp(-np.logaddexp(0, -gate)) * linear(h, f"{block}.ffn_up"), f"{block}.ffn_down")
    x = norm(x, "output_norm")
    return x if states else linear(x, "output" if "output.weight" in arrays else "token_embd")
