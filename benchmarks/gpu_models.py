"""Llamas with random weights, made in memory, so that the GPU benchmarks download nothing."""

import functools
import math
from typing import Any, NamedTuple

import numpy as np

import ggjit as gg
from ggjit import dtypes
from ggjit.backends import get_device
from ggjit.gguf import LazyTensors
from ggjit.models import llama
from ggjit.weights.checkpoint import ModelFile
from ggjit.weights.mapping import Settings
from ggjit.weights.quant_mixes import Choice, choose_types, mix_named

RUNS = 4099  # of 256 weights, from which each matrix draws its own, since quantizing all would take minutes


class Shape(NamedTuple):
    vocab_size: int
    hidden_size: int
    intermediate_size: int
    num_hidden_layers: int
    num_attention_heads: int
    num_key_value_heads: int


SHAPES = {
    "tiny": Shape(512, 256, 512, 4, 4, 2),
    "small": Shape(512, 512, 1792, 2, 4, 1),  # two layers of "8b", an eighth as wide
    "1b": Shape(128256, 2048, 8192, 16, 32, 8),  # Llama 3.2 1B
    "8b": Shape(128256, 4096, 14336, 32, 32, 8),  # Llama 3.1 8B
}


def outline(shape: Shape, quant: str) -> tuple[dict[str, Any], dict[str, tuple[int, ...]], dict[str, Choice]]:
    """A model's metadata, and its tensors' shapes and types."""
    config = shape._asdict()
    model = llama.ARCHITECTURE.map_checkpoint(Settings(config))
    metadata = {"general.architecture": "llama", **{f"llama.{key}": value for key, value in model.settings.items()}}
    shapes = {each.name: each.shape for each in model.weights}
    return metadata, shapes, choose_types(mix_named(quant), metadata, shapes)


def bytes_per_token(shape: Shape, quant: str) -> int:
    """Of the matrices that a token reads: all but the table, of which it takes one row."""
    _, shapes, choices = outline(shape, quant)
    unread = "token_embd.weight" if "output.weight" in shapes else None
    matrices = [name for name, sizes in shapes.items() if len(sizes) > 1 and name != unread]
    return sum(dtypes.dtype(choices[name].dtype).nbytes(math.prod(shapes[name])) for name in matrices)


@functools.cache
def _runs(dtype: str, spread: float) -> np.ndarray:
    values = spread * np.random.default_rng(0).standard_normal((RUNS, 256), np.float32)
    return np.frombuffer(gg.tensor(values, dtype).tobytes(), np.uint8).reshape(RUNS, -1)


def random_model(shape: Shape, quant: str, dequantized: bool = False) -> ModelFile:
    metadata, shapes, choices = outline(shape, quant)

    def make(number: int, name: str, sizes: tuple[int, ...]) -> gg.Tensor:
        if len(sizes) == 1:
            return gg.tensor(np.ones(sizes), "f32")
        dtype, (rows, columns) = choices[name].dtype, sizes
        spread = 1.0 if name.startswith("token_embd") else 0.3 / math.sqrt(columns)
        picks = np.random.default_rng(number).integers(RUNS, size=rows * columns // 256)
        weights = gg.from_bytes(_runs(dtype, spread).take(picks, axis=0), dtype, sizes)
        return weights.astype("f32") if dequantized else weights

    makers = {name: functools.partial(make, n, name, sizes) for n, (name, sizes) in enumerate(shapes.items())}
    return ModelFile(metadata, LazyTensors(makers))


def load(file: ModelFile, device: str) -> gg.Model:
    return gg.Model(file, get_device(device), threads=None, context=None, repack=True, draft=None)
