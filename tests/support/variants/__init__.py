"""A tiny model of each architecture, with every parameter random. Each file here has a dict `VARIANTS`.

Nothing here knows a tensor's name: tests/reference/architectures.py asks transformers for the names and shapes, and
stores them with what transformers and llama.cpp's converter made of the model.
"""

import fnmatch
import importlib
import json
import math
import pkgutil
import zlib
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
import pytest

from support import tiny

IDS, COLUMNS = tiny.IDS, tiny.COLUMNS[::2]
STATES = np.s_[:, 1::26, ::4]  # of (layers, tokens, width), those that are stored
TOLERANCE = 3e-3
# Between them, these have each kind of layer and of cache.
QUICK = {"llama3", "mixtral", "qwen3", "gemma3", "gemma4", "gpt2", "gpt-oss-mxfp4", "phi3-long", "deepseek-v3"}
QUICK |= {"qwen35", "zaya1", "granitehybrid", "bert"}
# Kernels are specialized on sizes, so variants that share these compile few of their own.
SIZES = {
    "vocab_size": tiny.VOCAB,
    "hidden_size": 64,
    "intermediate_size": 160,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 32,
    "max_position_embeddings": tiny.CONTEXT,
    "rms_norm_eps": 1e-3,  # large, so that leaving it out shows
    "bos_token_id": 1,
    "eos_token_id": 2,
    "pad_token_id": 0,
    "tie_word_embeddings": False,
}


@dataclass(frozen=True)
class Variant:
    config: dict  # config.json, spelt as published checkpoints spell it
    fills: dict = field(default_factory=dict)  # a glob of names, and a function of (random, shape) that fills them
    # From the names and shapes that transformers saves to those of a published checkpoint, where they differ.
    published: Callable[[dict], dict] = dict
    optional: tuple = ()  # endings of the names of tensors that a file may lack
    converter_flags: tuple = ()
    unwritten: tuple = ()  # keys for what llama.cpp lacks: its converter's file is given ours
    peer_differs: str = ""  # why llama.cpp is known not to compute what transformers does
    converted: bool = True  # llama.cpp's converter takes this checkpoint
    peer_runs: bool = True  # llama.cpp runs the file that we write
    on_gpus: bool = False  # it has kernels that no other variant checks there
    encoder: bool = False  # its results are its last hidden states, and it reads a sequence whole
    seed: int = 0


def everything():
    modules = [importlib.import_module(f"{__name__}.{each.name}") for each in pkgutil.iter_modules(__path__)]
    return {name: variant for module in modules for name, variant in module.VARIANTS.items()}


def params(names):
    """Parameters of a test. Without --exhaustive, it runs only on those in QUICK."""
    quick = [pytest.mark.xdist_group("models")]  # one process for them all, so that their kernels are compiled once
    return [
        pytest.param(name, marks=quick if name in QUICK else [pytest.mark.exhaustive, pytest.mark.xdist_group(name)])
        for name in names
    ]


def stored_path(name):
    return tiny.REFERENCE / "architectures" / f"{name}.npz"


def reference(name):
    """transformers' "shapes", "logits" and "states"; the "metadata" and tensor "prints" of llama.cpp's converter."""
    assert stored_path(name).exists(), f"record it first: python tests/reference/architectures.py LLAMA_CPP {name}"
    with np.load(stored_path(name)) as stored:
        return {**stored, **json.loads(stored["json"].tobytes())}


def _fill(variant, name, shape):
    random = np.random.RandomState(zlib.crc32(name.encode()) ^ variant.seed)
    for pattern, fill in variant.fills.items():
        if fnmatch.fnmatchcase(name, pattern):
            return fill(random, shape)
    if "bias" in name.rpartition(".")[2]:
        return random.normal(0, 0.3, shape)
    if len(shape) < 2:
        return random.uniform(0.5, 1.5, shape)
    return random.normal(0, 0.3 if "embed" in name else shape[-1] ** -0.5, shape)


def arrays(name, shapes=None):
    shapes, variant = shapes or reference(name)["shapes"], everything()[name]
    filled = {key: _fill(variant, key, tuple(shape)) for key, shape in shapes.items()}
    return {
        key: array if array.dtype in (np.uint8, np.int64) else array.astype(np.float32) for key, array in filled.items()
    }


def build(folder, name, shapes=None):
    """Writes the checkpoint, and returns its folder."""
    folder, variant = Path(folder), everything()[name]
    folder.mkdir(parents=True, exist_ok=True)
    tiny.write_json(folder / "config.json", variant.config)
    tiny.write_tokenizer(folder)
    tiny.write_safetensors(folder / "model.safetensors", arrays(name, shapes))
    return folder


def fingerprint(array):
    """The shape, the norm, and a sum that any reordering of the elements would change by about the norm."""
    flat = array.astype(np.float64).ravel()
    return [list(array.shape), math.sqrt(flat @ flat), float(flat @ np.random.RandomState(0).normal(size=flat.size))]


def sample(results):
    """The columns that are stored: of logits, or of an encoder's states."""
    return results[:, COLUMNS] if results.shape[1] == tiny.VOCAB else results[:, ::2]


def error(logits, expected):
    return float(np.linalg.norm(logits - expected) / np.linalg.norm(expected))
