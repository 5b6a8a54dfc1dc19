"""DeepSeek-V4's hyper-connections (mHC): a block reads a mix of several residual streams, and adds to each of them."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

from ggjit import ops
from ggjit.nn.linear import Linear
from ggjit.ops import Tensor
from ggjit.ops.hyperconnections import MAX_ROUNDS, MAX_STREAMS, dsv4_hc_comb, dsv4_hc_post, dsv4_hc_pre
from ggjit.runtime.model_loader import Weights


@dataclass(frozen=True)
class HyperConnection:
    mixes: Linear  # to the weights for reading, then those for writing, then those between streams
    base: Tensor
    scale: Tensor  # of each of those three
    streams: int
    norm_eps: float
    eps: float
    rounds: int

    @staticmethod
    def load(weights: Weights, name: str, writes: bool = True) -> HyperConnection:
        settings = weights.settings
        streams = settings.count("hyper_connection.count", most=MAX_STREAMS)
        rows = (2 + streams) * streams if writes else streams
        return HyperConnection(
            Linear.load(weights, f"{name}_fn", rows, streams * weights.width),
            weights.vector(f"{name}_base.weight", rows),
            weights.vector(f"{name}_scale.weight", 3 if writes else 1),
            streams,
            weights.rms_eps,
            settings.number("hyper_connection.epsilon"),
            settings.count("hyper_connection.sinkhorn_iterations", most=MAX_ROUNDS),
        )

    def __call__(self, x: Tensor, block: Callable[[Tensor], Tensor] | None = None) -> Tensor:
        """(tokens, streams * width) to the same, around a block. Without one, it gives what a block would read."""
        streams, mixes = x.reshape(x.shape[0], self.streams, -1), self.mixes(ops.rms_norm(x, self.norm_eps))

        def gates(number: int) -> Tensor:
            part = slice(number * self.streams, (number + 1) * self.streams)
            return ops.sigmoid(mixes[:, part] * self.scale[number : number + 1] + self.base[part])  # (tokens, streams)

        read = dsv4_hc_pre(streams, gates(0) + self.eps)  # (tokens, width)
        if block is None:
            return read
        between = dsv4_hc_comb(mixes, self.scale, self.base, self.eps, self.rounds)
        return dsv4_hc_post(block(read), streams, gates(1) * 2.0, between).reshape(x.shape)
