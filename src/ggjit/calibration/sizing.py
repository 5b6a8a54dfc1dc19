"""Chooses each tensor's type so that a file of a given size changes the model's predictions least.

While errors are small, the KL divergence is about a sum over the tensors, each term in proportion to that tensor's
squared error. So one probe for each tensor gives its factor, and a knapsack then shares out the bytes.
"""

from __future__ import annotations

import math
import re
from collections.abc import Mapping, Sequence
from fractions import Fraction

import numpy as np

from ggjit import dtypes, ops
from ggjit.calibration.sensitivity import Sensitivity, probe_type, sensitivities
from ggjit.dtypes import DType
from ggjit.errors import ArgumentError
from ggjit.gguf import spec
from ggjit.gguf.writer import layout
from ggjit.ops import Tensor
from ggjit.system.progress import track
from ggjit.weights.checkpoint import ModelFile
from ggjit.weights.convert import QUANTIZATION_VERSION, float_shapes
from ggjit.weights.quant_mixes import Choice, choose_types

# Left out are the formats for models trained at 1 or 2 bits, and those that another of their size always beats.
TYPES = (
    *("iq1_s", "iq1_m", "iq2_xxs", "iq2_xs", "iq2_s", "q2_k", "iq3_xxs", "iq3_s", "iq4_xs", "q4_k", "q5_k", "q6_k"),
    *("mxfp4", "iq4_nl", "q4_0", "q4_1", "q5_0", "q5_1", "q8_0", "f16"),
)
SAMPLED = 1 << 15  # elements of a tensor on which each type is tried
STEPS = 1 << 16  # into which the knapsack divides the spare bytes

_SIZE = re.compile(r"(\d{1,3}(?:[,_]\d{3}){1,5}|\d{0,18}\.?\d{1,18})\s*(?:([kmgt])(i?))?(?:b|bytes)?")


def parse_size(size: object) -> int:
    """Bytes, from a number of them or from a size such as 80MB, 80M or 1.5 GiB."""
    if not (found := _SIZE.fullmatch(str(size).strip().lower())) or ("," in found[1] and found[2]):
        raise ArgumentError(f"the size must be such as 80MB, 1.5GiB or a number of bytes, not {size!r:.60}")
    unit = (1024 if found[3] else 1000) ** " kmgt".index(found[2] or " ")
    return int(Fraction(found[1].replace(",", "")) * unit)


def choose_types_within(limit: int, model: ModelFile, windows: Sequence[list[int]]) -> dict[str, Choice]:
    """The type of each matrix that a mix would convert, for a file of at most `limit` bytes."""
    added = {"general.file_type": 0, "general.quantization_version": QUANTIZATION_VERSION}
    header, infos, alignment = layout(model.tensors, model.metadata | added)
    shapes = float_shapes(model)

    def padded(nbytes: int) -> int:
        return nbytes + spec.padding(nbytes, alignment)

    sizes = {
        name: {each: padded(each.nbytes(math.prod(shapes[name]))) for each in _types_for(shapes[name][-1])}
        for name in choose_types("q8_0", model.metadata, shapes)
    }
    least = padded(len(header)) + sum(padded(each.nbytes) for each in infos if each.name not in sizes)
    least += sum(min(each.values()) for each in sizes.values())
    if least > limit:
        raise ArgumentError(
            f"this model does not fit in {limit:,} bytes: the least is {least:,}, or {math.ceil(least / 1e5) / 10:g}MB"
        )
    measured = sensitivities(model, [name for name in sizes if probe_type(model.tensors[name]) in sizes[name]], windows)
    losses = _losses(model, sizes, measured)
    return {name: Choice(each.name) for name, each in knapsack(sizes, losses, limit - least).items()}


def _types_for(columns: int) -> list[DType]:
    return [each for each in map(dtypes.dtype, TYPES) if columns % each.block == 0]


def _losses(
    model: ModelFile, sizes: Mapping[str, Mapping[DType, int]], measured: Mapping[str, Sensitivity]
) -> dict[str, dict[DType, float]]:
    """The KL divergence that each tensor would add in each type."""
    rates = [each.divergence / sizes[name][probe_type(model.tensors[name])] for name, each in measured.items()]
    losses = {}
    for name in track(sizes, "Trying types"):
        # A tensor that text does not reach, such as a draft layer's, counts as a typical one.
        typical = Sensitivity(float(np.median(rates or [1.0])) * min(sizes[name].values()))
        losses[name] = _losses_of(model.tensors[name], list(sizes[name]), measured.get(name, typical))
    return losses


def _losses_of(tensor: Tensor, types: list[DType], measured: Sensitivity) -> dict[DType, float]:
    """Scales the probe's divergence by the weighted squared error of some rows in each type."""
    matrix = tensor.reshape(-1, columns := tensor.shape[-1])
    rows = matrix[:: max(matrix.size // max(SAMPLED, 16 * columns), 1)].astype("f32").numpy()
    x, weights = ops.tensor(rows), np.ones(columns, np.float32) if measured.importance is None else measured.importance
    errors = {each: float((np.square(rows - x.astype(each, weights).numpy()) @ weights).sum()) for each in types}
    noise = {run: float((np.square(rows) @ each).sum()) for run, each in measured.noise.items()}
    if tensor.dtype in errors:  # it would be copied, not rounded again
        errors[tensor.dtype] = 0.0
    factor = measured.divergence / (errors.get(probe_type(tensor)) or 1.0)
    return {each: factor * (error + noise.get(each.block, 0.0)) for each, error in errors.items()}


def knapsack(
    sizes: Mapping[str, Mapping[DType, int]], losses: Mapping[str, Mapping[DType, float]], spare: int
) -> dict[str, DType]:
    """The types with the least total loss that take at most `spare` bytes more than the smallest."""
    extra = {name: {each: size - min(own.values()) for each, size in own.items()} for name, own in sizes.items()}
    step = max(math.gcd(*(size for own in extra.values() for size in own.values())), -(-spare // STEPS), 1)
    best, picks = np.zeros(spare // step + 1), {}  # the least loss of the tensors so far, for each number of steps
    for name, own in extra.items():
        totals = np.full((len(own), len(best)), np.inf)
        for total, (each, size) in zip(totals, own.items(), strict=True):
            cost = -(-size // step)
            total[cost:] = best[: max(len(best) - cost, 0)] + losses[name][each]
        best, picks[name] = totals.min(0), totals.argmin(0).astype(np.uint8)
    chosen, left = {}, len(best) - 1
    for name in reversed(extra):
        chosen[name] = list(extra[name])[picks[name][left]]
        left += -extra[name][chosen[name]] // step
    return chosen
