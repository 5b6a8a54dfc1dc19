"""Quantizes a model's matrices in the order in which it uses them, each for the inputs that it will really get.

Two streams pass through the layers: the original model's, and that of the model as quantized so far. A matrix is
fitted so that from the second's inputs it gives the first's results, and so it makes up for errors before it.
"""

from collections.abc import Iterator, Mapping, Sequence
from functools import partial

import numpy as np

from ggjit.calibration.hessians import Hessian, add_inputs, rounded
from ggjit.calibration.layers import Layer, Matmul, Stream, layers
from ggjit.dtypes import BlockFormat
from ggjit.ops import Tensor
from ggjit.ops.core.weight_packing import materialize_packed
from ggjit.weights.checkpoint import ModelFile
from ggjit.weights.mapping import TABLE


def calibrated(
    file: ModelFile, formats: Mapping[str, BlockFormat], windows: Sequence[list[int]]
) -> Iterator[tuple[str, Tensor]]:
    """Yields those of the tensors in `formats` that the model multiplies by, in those formats."""
    original, quantized = Stream(windows), Stream(windows)
    for layer in layers(file, "Calibrating"):
        done: dict[str, Tensor] = {}
        whole = layer.results(original)
        pending = [each for each in layer.matmuls if formats.keys() & each.names]
        for matmul in pending:
            matrices = {name: (layer.tensor(name), formats[name]) for name in matmul.names if name in formats}
            hessians = _hessians(layer, matmul, original, quantized, done)
            for name, tensor in rounded(matrices, hessians, matmul.total is not None).items():
                yield name, tensor
                done[name] = tensor if layer.is_head else materialize_packed([tensor])
        if not layer.is_head:
            layer.advance(original, whole)
            layer.advance(quantized, layer.results(quantized, done))


def _hessians(
    layer: Layer, matmul: Matmul, original: Stream, quantized: Stream, done: dict[str, Tensor]
) -> list[Hessian]:
    name = matmul.names[0]
    hessians = Hessian.for_each(layer.tensor(name))
    # The streams may pick different experts. A tied table must still give each token's own embedding.
    follows = not matmul.slots and name != TABLE
    select = partial(_observed, name)
    run = layer.trace(quantized.shapes, select, done)
    run_original = layer.trace(original.shapes, select) if follows else None
    for window, given, given_original in zip(quantized.windows, quantized.values, original.values, strict=True):
        x, ids = matmul.rows(own := run(window, given))
        if run_original:
            key = "x" if matmul.total is None else "total"
            wanted = run_original(window, given_original)[key].reshape(len(x), -1)
            drift = wanted - own[key].reshape(wanted.shape)
            # A norm follows, so errors count relative to a token's size, and a first token's can be thousands.
            sizes = np.linalg.norm(wanted, axis=1, keepdims=True)
            weight = 1 / np.maximum(sizes / (np.median(sizes) or 1), 1)
            hessians[0].add(x * weight, drift * weight)
        else:
            add_inputs(hessians, x, ids)
    return hessians


def _observed(name: str, matmuls: list[Matmul], _: object) -> dict[str, Tensor]:
    (matmul,) = (each for each in matmuls if name in each.names)
    return matmul.tensors() | ({} if matmul.total is None else {"total": matmul.total})
