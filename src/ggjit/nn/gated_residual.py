"""Qwen's hyper-connections: several residual streams, which gates mix into a block's input and weight its output by."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

from ggjit import ops
from ggjit.nn.linear import Linear, Linears, Norm
from ggjit.ops import Tensor
from ggjit.ops.hyperconnections import dsv4_hc_post, dsv4_hc_pre
from ggjit.runtime.model_loader import Weights
from ggjit.weights.mapping import TensorRule, linear, plus_one

MAX_STREAMS = 16


def stream_norm(weights: Weights, name: str, streams: int) -> Norm:
    """An RMS norm of each stream, with weights of its own."""
    weight = weights.vector(f"{name}.weight", streams * weights.width)
    return Norm(weight.reshape(streams, weights.width), weights.rms_eps)


@dataclass(frozen=True)
class GatedResidual:
    norm: Norm
    down: Linears  # to the gates' low rank, and to the weights of the block's output
    up: Linear

    @staticmethod
    def load(weights: Weights, name: str, streams: int, injects: bool = True) -> GatedResidual:
        """Before the output matrix it only mixes, and `injects` nothing."""
        total, rank = streams * weights.width, weights.settings.count("hyper_connection.low_rank")
        rows = {f"{name}_down": rank, **({f"{name}_inject": streams} if injects else {})}
        return GatedResidual(
            stream_norm(weights, f"{name}_norm", streams),
            Linears.load_fused(weights, f"{name}_down_inject", rows, total),
            Linear.load(weights, f"{name}_up", total, rank),
        )

    def read(self, x: Tensor) -> tuple[Tensor, list[Tensor]]:
        """From (tokens, streams, width) to the block's input, and each stream's weight for its output."""
        normed, share = self.norm(x), 1 / x.shape[1]
        low_rank, *injection = self.down(normed.reshape(x.shape[0], -1))
        mixed = dsv4_hc_pre(normed, self.up(ops.silu(low_rank * share)).reshape(x.shape), share, gated=True)
        return mixed, [2.0 * ops.sigmoid(each * share) for each in injection]

    def __call__(self, x: Tensor, block: Callable[[Tensor], Tensor]) -> Tensor:
        mixed, (weights,) = self.read(x)
        return dsv4_hc_post(block(mixed), x, weights)


def gated_residual_weights(
    name: str, source: str, width: int, streams: int, rank: int, injects: bool = True
) -> list[TensorRule]:
    total = streams * width
    rules = [
        TensorRule(f"{name}_norm.weight", f"{source}.hc_norm.weight", (total,), plus_one),
        *linear(f"{name}_up", f"{source}.input_mix_weight_up", (total, rank)),
    ]
    if not injects:
        return rules + linear(f"{name}_down", f"{source}.input_mix_weight_down", (rank, total))
    both = f"{source}.input_mix_weight_down.weight", f"{source}.block_inject_weight.weight"
    return [
        *rules,
        TensorRule(f"{name}_down_inject.weight", both, (rank, total), lambda *x: ops.concat(x), last=(streams, total)),
    ]
