"""Random adapters and control vectors, laid out as llama.cpp and peft lay them out, and what merging them gives."""

import zlib

import numpy as np

import ggjit as gg
from ggjit.weights.checkpoint import ModelFile
from support import tiny

TABLE = "token_embd.weight"
ALPHA = 6.0
NOT_PRODUCTS = ("position_embd", "token_types", "per_layer_token_embd", "conv", "tid2eid", "_ape", "attn_rel_b")
NOT_PRODUCTS += ("altup_proj", "altup_unembd_proj", "ssm_norm")


def matrices(file):
    """The shape of each tensor that an adapter may change."""
    shapes = {name: tensor.shape for name, tensor in file.tensors.items() if name.endswith(".weight")}
    return {name: shape for name, shape in shapes.items() if len(shape) > 1 and not any(map(name.count, NOT_PRODUCTS))}


def random_tensors(shapes, rank=4, seed=0):
    tensors = {}
    for name, (*stack, rows, columns) in shapes.items():
        random = np.random.RandomState(zlib.crc32(name.encode()) ^ seed)
        first, second = ((rows, rank), (columns, rank)) if name == TABLE else ((rank, columns), (rows, rank))
        tensors[f"{name}.lora_a"] = random.normal(0, columns**-0.5, (*stack, *first)).astype(np.float32)
        tensors[f"{name}.lora_b"] = random.normal(0, 0.05 * rank**0.5, (*stack, *second)).astype(np.float32)
    return tensors


def write(path, architecture, tensors, dtype=None, metadata=()):
    settings = {"general.architecture": architecture, "general.type": "adapter", "adapter.type": "lora"}
    stored = {name: gg.tensor(array, dtype) for name, array in tensors.items()}
    gg.save_gguf(path, stored, {**settings, "adapter.lora.alpha": ALPHA, **dict(metadata)})
    return path


def change(tensors, name, scale=1.0, alpha=ALPHA):
    a, b = (np.asarray(tensors[f"{name}.lora_{half}"], np.float64) for half in "ab")
    return scale * (alpha / b.shape[-1] if alpha else 1) * (a @ b.T if name == TABLE else b @ a)


def merged(file, path, scale=1.0):
    """The model in f32, with the adapter's products added to its weights."""
    adapter = gg.GGUF(path)
    tensors = {name: x if x.dtype == "i32" else x.astype("f32") for name, x in file.tensors.items()}
    halves = {name: tensor.numpy() for name, tensor in adapter.tensors.items()}
    for name in (key.removesuffix(".lora_a") for key in halves if key.endswith(".lora_a")):
        total = tensors[name].numpy() + change(halves, name, scale, adapter.metadata["adapter.lora.alpha"])
        tensors[name] = gg.tensor(total.astype(np.float32))
    return ModelFile(file.metadata, tensors)


def write_control_vector(path, layers, width=64, seed=0):
    """Returns the direction for each layer."""
    random = np.random.RandomState(seed)
    directions = {layer: random.normal(0, 0.5, width).astype(np.float32) for layer in layers}
    metadata = {"general.architecture": "controlvector", "controlvector.layer_count": len(directions)}
    gg.save_gguf(path, {f"direction.{layer}": gg.tensor(each) for layer, each in directions.items()}, metadata)
    return directions


def write_peft(folder, config, shapes, more=()):
    """A PEFT adapter with random tensors of these names and shapes, and the arrays in `more`."""
    folder.mkdir(parents=True, exist_ok=True)
    tensors = {name: np.random.RandomState(zlib.crc32(name.encode())).normal(0, 0.08, x) for name, x in shapes.items()}
    tiny.write_json(folder / "adapter_config.json", config)
    tiny.write_safetensors(folder / "adapter_model.safetensors", tensors | dict(more))
    return folder
