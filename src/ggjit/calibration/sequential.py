"""Quantizes a model's matrices in the order in which it uses them, each for the inputs that it will really get.

Two streams pass through the layers: the original model's, and that of the model as quantized so far. A matrix that adds
to the residual stream is fitted to bring the second back to the first, and so it makes up for the errors before it.
"""

from collections.abc import Iterator, Mapping, Sequence
from functools import partial

import numpy as np

from ggjit.calibration.hessians import Hessian, add_inputs, rounded
from ggjit.calibration.layers import Arrays, Layer, Matmul, Stream, layers
from ggjit.dtypes import BlockFormat
from ggjit.ops import Tensor
from ggjit.ops.core.weight_packing import materialize_packed
from ggjit.weights.checkpoint import ModelFile


def calibrated(
    file: ModelFile, formats: Mapping[str, BlockFormat], windows: Sequence[list[int]]
) -> Iterator[tuple[str, Tensor]]:
    """Yields those of the tensors in `formats` that the model multiplies by, in those formats."""
    original, quantized = Stream(windows), Stream(windows)
    for layer in layers(file, "Calibrating"):
        run = layer.trace(original.shapes, lambda matmuls, results: results | _residuals(matmuls))
        wanted = [Arrays() for _ in windows] if layer.is_head else list(original.through(layer, run))
        done: dict[str, Tensor] = {}
        for matmul in layer.matmuls:
            if matrices := {name: (layer.tensor(name), formats[name]) for name in matmul.names if name in formats}:
                for name, tensor in rounded(matrices, _hessians(layer, matmul, quantized, done, wanted)).items():
                    yield name, tensor
                    done[name] = tensor if layer.is_head else materialize_packed([tensor])
        if not layer.is_head:
            layer.advance(quantized, layer.results(quantized, done))
        del run, wanted, done


def _residuals(matmuls: list[Matmul]) -> dict[str, Tensor]:
    return {each.names[0]: each.residual for each in matmuls if each.residual is not None}


def _observed(name: str, matmuls: list[Matmul], _: object) -> dict[str, Tensor]:
    (matmul,) = (each for each in matmuls if name in each.names)
    return matmul.tensors() | _residuals([matmul])


def _hessians(
    layer: Layer, matmul: Matmul, stream: Stream, done: dict[str, Tensor], wanted: list[Arrays]
) -> list[Hessian]:
    name = matmul.names[0]
    hessians, run = Hessian.for_each(layer.tensor(name)), layer.trace(stream.shapes, partial(_observed, name), done)
    for arrays, target in zip(map(run, stream.windows, stream.values), wanted, strict=True):
        x, ids = matmul.rows(arrays)
        if name not in target:
            add_inputs(hessians, x, ids)
            continue
        # A norm follows, so errors count relative to a token's size, and a first token's can be thousands.
        sizes = np.linalg.norm(target[name].reshape(len(x), -1), axis=1, keepdims=True)
        weight = 1 / np.maximum(sizes / (np.median(sizes) or 1), 1)
        hessians[0].add(x * weight, (target[name] - arrays[name]).reshape(len(x), -1) * weight)
    return hessians
