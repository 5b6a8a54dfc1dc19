"""Reads the image encoder that Ollama's converter put in a model's own file, as llama.cpp's `mmproj` file has it."""

import re
from collections.abc import Callable
from functools import partial
from typing import Any

from ggjit.errors import FormatError, UnsupportedError
from ggjit.gguf import GGUF, LazyTensors
from ggjit.ops import Tensor
from ggjit.weights.checkpoint import ModelFile
from ggjit.weights.mapping import Settings, pair_halves
from ggjit.weights.mmproj import CLIP_MEAN, CLIP_STD

Loaders = dict[str, Callable[[], Tensor]]

_HALVES = {"image_mean": [0.5] * 3, "image_std": [0.5] * 3}
# By architecture, the projector type and the settings that Ollama has in its code.
_TOWERS: dict[str, tuple[str, dict[str, Any]]] = {
    **dict.fromkeys(("qwen3vl", "qwen3vlmoe", "qwen35", "qwen35moe"), ("qwen3vl_merger", _HALVES)),
    "gemma3": ("gemma3", _HALVES | {"attention.layer_norm_epsilon": 1e-6}),
    "gemma4": ("gemma4v", {"image_mean": [0.0] * 3, "image_std": [1.0] * 3}),
    "mistral3": ("pixtral", {"image_mean": CLIP_MEAN, "image_std": CLIP_STD, "attention.layer_norm_epsilon": 1e-5}),
}
_KEYS = {"shortest_edge": "image_min_pixels", "longest_edge": "image_max_pixels"}
_NAMES = {
    "patch_(embed|embedding|conv)": "patch_embd",
    "pos_embed|position_embedding": "position_embd",
    "encoder_norm": "pre_ln",
    r"post_layernorm|merger\.norm": "post_ln",
    "layer_norm1|norm1|attn_norm": "ln1",
    "layer_norm2|norm2|ffn_norm": "ln2",
    "attn_output": "attn_out",
    r"mlp\.(linear_)?fc1": "ffn_up",
    r"mlp\.(linear_)?fc2": "ffn_down",
    r"v\.merger\.linear_fc1": "mm.0",
    r"v\.merger\.linear_fc2": "mm.2",
    "linear_(fc1|fc2|1|2)|mm_(input_projection|soft_emb_norm)": r"\1\2",
    r"patch_merger\.merging_layer": "patch_merger",
    r"mm\.norm": "mm.input_norm",
}


def has_tower(file: GGUF) -> bool:
    return any(name.startswith("v.") for name in file.tensors)


def read_ollama_tower(file: GGUF) -> ModelFile:
    architecture = file.metadata["general.architecture"]
    if architecture not in _TOWERS:
        raise UnsupportedError(f"ggjit takes only text with Ollama's files of the architecture {architecture!r:.80}")
    kind, defaults = _TOWERS[architecture]
    prefix, own = f"{architecture}.", dict(defaults)
    for key, value in file.metadata.items():
        name = key.removeprefix(prefix).removeprefix("vision.")
        if value and key.startswith((f"{prefix}vision.", f"{prefix}spatial_merge_size")):  # an absent setting is 0
            own[_KEYS.get(name, name)] = value
    own["projection_dim"] = file.metadata.get(f"{prefix}embedding_length")
    settings = Settings(own, f"the model's {prefix}vision.* metadata")
    names = [name for name in file.tensors if name.startswith(("v.", "mm.")) and name != "v.clamp_data"]  # a copy
    loaders: Loaders = {_renamed(name, settings): partial(file.tensors.__getitem__, name) for name in names}
    if kind == "qwen3vl_merger" and (both := loaders.get(name := "v.patch_embd.weight")):
        loaders |= {name: partial(_frame, both, 0), f"{name}.1": partial(_frame, both, 1)}
    for name, load in loaders.items():
        if kind == "pixtral" and name.endswith(("attn_q.weight", "attn_k.weight")):
            loaders[name] = partial(_paired, load, settings.count("attention.head_count"))
    metadata = {"general.architecture": "clip", "clip.has_vision_encoder": True, "clip.projector_type": kind}
    return ModelFile(
        metadata | {f"clip.vision.{key}": x for key, x in own.items()}, LazyTensors(loaders), paths=file.paths
    )


def _renamed(name: str, settings: Settings) -> str:
    for pattern, ours in _NAMES.items():
        name = re.sub(rf"\b(?:{pattern})(?=\.)", ours, name)
    blocks = settings.get("deepstack_visual_indexes")  # Ollama counts the mergers, and llama.cpp names their blocks
    for number, block in enumerate(blocks if isinstance(blocks, list) else ()):
        name = name.replace(f"deepstack_merger.{number}.", f"deepstack.{block}.")
    return name


def _frame(load: Callable[[], Tensor], index: int) -> Tensor:
    kernel = load()  # (width * 3, frames, size, size)
    if kernel.ndim != 4 or kernel.shape[0] % 3 or kernel.shape[1] != 2:
        raise FormatError(f"the image encoder's patch embedding has the shape {kernel.shape}, which is not two frames")
    return kernel[:, index].reshape(-1, 3, *kernel.shape[2:])


def _paired(load: Callable[[], Tensor], heads: int) -> Tensor:
    rows = load()
    return pair_halves(heads)(rows.astype("f16") if rows.dtype.block > 1 else rows)
