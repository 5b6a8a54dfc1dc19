"""Measures how far the model's predictions move when one tensor alone is quantized, for every tensor in one sweep.

Each tensor gets a probe: a short stream that leaves the original's at that tensor's layer. All probes pass through a
layer while it is in memory.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import cast

import numpy as np

from ggjit import dtypes, ops
from ggjit.calibration.hessians import Hessian, add_inputs, capped, rounded
from ggjit.calibration.layers import Floats, Layer, Run, Stream, layers, spread
from ggjit.ops import Tensor
from ggjit.runtime.network import STREAM
from ggjit.weights.checkpoint import ModelFile
from ggjit.weights.mapping import PER_LAYER_TABLE, TABLE

PROBE_WINDOWS, PROBE_TOKENS = 3, 96  # the time goes with their product, and with the square of the number of layers
HESSIAN_WINDOWS = 8  # enough to show how much error feedback will help each tensor


@dataclass
class Sensitivity:
    divergence: float = 0.0  # with this tensor alone in its `probe_type`
    importance: Floats | None = None  # the sum of each column's squared inputs, capped
    # The same for their errors, once a matmul has rounded them to int8 in runs of 32, or of 256 as ggml's K-quants do.
    noise: dict[int, Floats] = field(default_factory=dict)


def probe_type(tensor: Tensor) -> dtypes.BlockFormat:
    """A tensor's own type would change nothing, and so measure nothing."""
    return cast(dtypes.BlockFormat, dtypes.dtype("q4_0" if tensor.dtype.name == "iq4_nl" else "iq4_nl"))


def sensitivities(file: ModelFile, names: Collection[str], windows: Sequence[list[int]]) -> dict[str, Sensitivity]:
    """For those of the named tensors that text passes through."""
    sample = spread(windows, HESSIAN_WINDOWS + PROBE_WINDOWS)
    held_out = spread(sample, PROBE_WINDOWS)  # or error feedback would seem better than it is
    text = Stream([each for each in sample if each not in held_out] or sample)
    original = Stream([each[:PROBE_TOKENS] for each in held_out])
    probes: list[tuple[str, Stream]] = []
    found: defaultdict[str, Sensitivity] = defaultdict(Sensitivity)
    for layer in layers(file, "Measuring each tensor's effect"):
        run, probed = layer.results(original), _probed(layer, names, text, found)
        if layer.is_head:
            wanted = [(_softmax(each), each) for each in _logits(original, run)]
            for name, probe in probes:
                found[name].divergence += _divergence(wanted, _logits(probe, run))
            for name, tensor in probed:
                found[name].divergence += _divergence(
                    wanted, _logits(original, layer.results(original, {name: tensor}))
                )
            continue
        for _, probe in probes:
            layer.advance(probe, run)
        for name, tensor in probed:
            probes.append((name, probe := original.copy()))
            layer.advance(probe, layer.results(probe, {name: tensor}))
        layer.advance(original, run)
    return dict(found)


def _probed(
    layer: Layer, names: Collection[str], text: Stream, found: Mapping[str, Sensitivity]
) -> Iterator[tuple[str, Tensor]]:
    """Yields each of a layer's tensors as rounding leaves it, in floats so that no activation is rounded."""
    hessians: dict[tuple[str, ...], list[Hessian]] = {}
    for matmul, x, ids in layer.observe(text):
        if own := tuple(name for name in matmul.names if name in names):
            add_inputs(hessians.get(own) or hessians.setdefault(own, Hessian.for_each(layer.tensor(own[0]))), x, ids)
            for run, noise in _rounding_noise(x):
                for sums in (found[name].noise for name in own):
                    sums[run] = (sums.get(run, 0) + noise / len(hessians[own])).astype(np.float32)
    for own, group in hessians.items():
        matrices = {name: (layer.tensor(name), probe_type(layer.tensor(name))) for name in own}
        for name, tensor in rounded(matrices, group).items():
            found[name].importance = capped(np.mean([np.diag(one.sum) for one in group], 0))
            yield name, tensor.astype("bf16")
    for name in (TABLE, PER_LAYER_TABLE) if layer.index == 0 else ():
        if name in names:  # a tied table has a second probe at the head
            yield name, layer.tensor(name).astype(probe_type(layer.tensor(name)))


def _rounding_noise(x: Floats) -> Iterator[tuple[int, Floats]]:
    for run in (run for run in (32, 256) if x.shape[1] % run == 0):
        peaks = abs(x).reshape(len(x), -1, run).max(2)
        peaks = np.minimum(peaks, np.quantile(peaks, 0.99, axis=0))  # a first token's huge ones do little harm
        yield run, np.repeat(np.square(peaks / 127).sum(0) / 12, run)


def _logits(stream: Stream, head: Run) -> Iterator[Floats]:
    """Those of each window's second half, since the tokens before have little context."""
    for window, values in zip(stream.windows, stream.values, strict=True):
        half = len(window) // 2
        yield head(window[half:], {name: each[half:] for name, each in values.items()})[STREAM]


def _softmax(logits: Floats) -> Floats:
    return ops.soft_max(ops.tensor(logits)).numpy()


def _divergence(wanted: list[tuple[Floats, Floats]], logits: Iterator[Floats]) -> float:
    """To second order, KL is half the variance of the change in the logits, which rounding cannot make negative."""
    variances = []
    for (probabilities, before), change in zip(wanted, logits, strict=True):
        change -= before
        change -= np.vecdot(probabilities, change)[:, None]
        variances.append(np.vecdot(probabilities, np.square(change, out=change)))
    return float(np.concatenate(variances).mean()) / 2
