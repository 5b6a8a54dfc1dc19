"""GGUF files with a published model's shapes and random weights, written one tensor at a time."""

import functools
import math
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import platformdirs

import ggjit as gg
from ggjit import dtypes
from ggjit.backends import get_device
from ggjit.gguf.writer import write_gguf
from ggjit.ops.core.define import empty
from ggjit.text import tokenizer_metadata
from ggjit.weights.convert import QUANTIZATION_VERSION
from ggjit.weights.mapping import Settings, TensorRule
from ggjit.weights.quant_mixes import FILE_TYPES, choose_types
from ggjit.weights.registry import architecture_for
from ggjit.weights.sources import resolve

SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"  # whose tokenizer is padded to each model's size
FOLDER = platformdirs.user_cache_path("ggjit-benchmarks")
PERIOD = 4099  # runs of 256 weights, after which a tensor repeats. A prime keeps that many rows distinct.
# Matrices that ggjit converts as a pair, and that ik_llama.cpp reads only apart
_APART = {"attn_qkv_gate": ("attn_qkv", "attn_gate"), "ssm_beta_alpha": ("ssm_beta", "ssm_alpha")}

LLAMA_1B = {
    "model_type": "llama",
    "vocab_size": 128256,
    "hidden_size": 2048,
    "intermediate_size": 8192,
    "num_hidden_layers": 16,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "max_position_embeddings": 131072,
    "rms_norm_eps": 1e-5,
    "rope_parameters": {"rope_type": "llama3", "rope_theta": 500000.0, "factor": 32.0},
    "tie_word_embeddings": True,
}
_QWEN35 = {
    "model_type": "qwen3_5_text",
    "vocab_size": 248320,
    "head_dim": 256,
    "max_position_embeddings": 262144,
    "rope_parameters": {"rope_theta": 1e7, "partial_rotary_factor": 0.25},
    "linear_num_key_heads": 16,
    "linear_key_head_dim": 128,
    "linear_value_head_dim": 128,
    "tie_word_embeddings": True,
}
QWEN35_2B = _QWEN35 | {
    "num_hidden_layers": 24,
    "hidden_size": 2048,
    "intermediate_size": 6144,
    "num_attention_heads": 8,
    "num_key_value_heads": 2,
    "linear_num_value_heads": 16,
}
QWEN35_4B = _QWEN35 | {
    "num_hidden_layers": 32,
    "hidden_size": 2560,
    "intermediate_size": 9216,
    "num_attention_heads": 16,
    "num_key_value_heads": 4,
    "linear_num_value_heads": 32,
}
GEMMA4_E2B = {
    "model_type": "gemma4_text",
    "vocab_size": 262144,
    "hidden_size": 1536,
    "intermediate_size": 6144,
    "num_hidden_layers": 35,
    "layer_types": (["sliding_attention"] * 4 + ["full_attention"]) * 7,
    "num_attention_heads": 8,
    "num_key_value_heads": 1,
    "head_dim": 256,
    "global_head_dim": 512,
    "sliding_window": 512,
    "num_kv_shared_layers": 20,
    "use_double_wide_mlp": True,
    "hidden_size_per_layer_input": 256,
    "final_logit_softcapping": 30.0,
}
# Qwen3-30B-A3B's experts in Qwen3.5-35B-A3B's layers. With so few of them, a full vocabulary would hide the experts.
MIXTURE = _QWEN35 | {
    "model_type": "qwen3_5_moe_text",
    "vocab_size": 49152,
    "num_hidden_layers": 4,
    "hidden_size": 2048,
    "num_attention_heads": 16,
    "num_key_value_heads": 2,
    "linear_num_value_heads": 32,
    "num_experts": 128,
    "num_experts_per_tok": 8,
    "moe_intermediate_size": 768,
    "shared_expert_intermediate_size": 512,
    "tie_word_embeddings": False,
}
GRANITE_H_1B = {
    "model_type": "granitemoehybrid",
    "vocab_size": 100352,
    "num_hidden_layers": 40,
    "layer_types": ["attention" if index % 10 == 5 else "mamba" for index in range(40)],
    "hidden_size": 1536,
    "shared_intermediate_size": 4096,
    "num_local_experts": 0,
    "num_attention_heads": 12,
    "num_key_value_heads": 4,
    "mamba_n_heads": 48,
    "mamba_d_state": 128,
    "max_position_embeddings": 131072,
    "rms_norm_eps": 1e-5,
    "attention_multiplier": 0.0078125,
    "embedding_multiplier": 12,
    "residual_multiplier": 0.22,
    "logits_scaling": 6,
    "tie_word_embeddings": True,
}


def write(path: Path, config: Mapping[str, Any], mix: str) -> Path:
    """The model that this config.json describes, with the types of `mix`."""
    checkpoint = architecture_for(Settings(config))[0]
    model, cpu = checkpoint.map_checkpoint(Settings(config)), get_device("cpu")
    metadata = {
        "general.architecture": checkpoint.architecture,
        "general.name": path.stem,
        "general.file_type": FILE_TYPES[mix],
        "general.quantization_version": QUANTIZATION_VERSION,
        **{f"{checkpoint.architecture}.{key}": value for key, value in model.settings.items()},
        **tokenizer_metadata(resolve(SMOLLM2), model.settings["vocab_size"]),
    }
    shapes = {name: shape for weight in model.weights if not weight.optional for name, shape in _shapes(weight).items()}
    shapes |= {name: values.shape for name, values in model.computed.items()}
    types = {name: choice.dtype for name, choice in choose_types(mix, metadata, shapes).items()}
    types["per_layer_model_proj.weight"] = "bf16"  # as in published files: the quantizer leaves it as it is
    random = np.random.default_rng(0)

    def content(name: str) -> Any:
        if name in model.computed:
            return model.computed[name]
        shape, dtype = shapes[name], dtypes.dtype(types.get(name, "f32"))
        if checkpoint.architecture == "gemma4" and "attn_k_norm" in name:  # nothing else scales its scores down
            return np.full(shape, shape[0] ** -0.5, np.float32)
        if len(shape) == 1 or name.endswith(("ssm_a", "ssm_d", "ssm_norm.weight")):
            return np.full(shape, -0.1 if name.endswith("ssm_a") else 1, np.float32)  # the first is a log of decay
        # A large token table keeps tokens unlike, so that they spread over experts. Tied, it would swamp the logits.
        is_large = "ssm_conv1d" in name or (name == "token_embd.weight" and "output.weight" in shapes)
        run = np.roll(_run(dtype.name, 0.5 if is_large else 0.02), random.integers(PERIOD), axis=0)
        return gg.from_bytes(np.resize(run, dtype.nbytes(math.prod(shape))), dtype.name, shape)

    described = {name: empty(cpu, dtypes.dtype(types.get(name, "f32")), shape) for name, shape in shapes.items()}
    path.parent.mkdir(parents=True, exist_ok=True)
    write_gguf(path, described, metadata, content, progress=True)
    return path


def _shapes(weight: TensorRule) -> dict[str, tuple[int, ...]]:
    """Ops are lazy, so a transform gives its shape without reading anything."""
    for joined, parts in _APART.items():
        if joined in weight.name:
            return {
                weight.name.replace(joined, parts[0]): weight.shape,
                weight.name.replace(joined, parts[1]): weight.last,
            }
    sources = [empty(get_device("cpu"), dtypes.F32, weight.shape_of(source)) for source in weight.sources]
    return {weight.name: weight.transform(*sources).shape if weight.transform else weight.shape}


@functools.cache
def _run(dtype: str, deviation: float) -> np.ndarray:
    values = np.random.default_rng(1).normal(0, deviation, (PERIOD, 256)).astype(np.float32)
    return np.frombuffer(gg.tensor(values, dtype).tobytes(), np.uint8).reshape(PERIOD, -1)
