"""Alternating updates (AltUp): a layer computes one of several residual streams, and corrects the others by it."""

from __future__ import annotations

from dataclasses import dataclass

from ggjit import ops
from ggjit.nn.decoder import rms_norm
from ggjit.nn.linear import Linear, Norm
from ggjit.ops import Tensor
from ggjit.ops.matmul import mul_mat_as_stored
from ggjit.runtime.model_loader import Weights

MAX_STREAMS = 8  # a kernel is unrolled over them


@dataclass(frozen=True)
class AltUp:
    """The streams are (tokens, streams, width)."""

    norm: Norm
    router: Linear
    predictor: Linear
    corrector: Linear

    @staticmethod
    def load(weights: Weights, layer: str, count: int) -> AltUp:
        return AltUp(
            rms_norm(weights, f"{layer}.altup_router_norm"),
            Linear.load(weights, f"{layer}.altup_router", count, weights.width),
            Linear.load(weights, f"{layer}.altup_predict_coef", count * count, count),
            Linear.load(weights, f"{layer}.altup_correct_coef", count, count),
        )

    def _route(self, x: Tensor) -> Tensor:
        return ops.tanh(self.router(self.norm(x)) * (1 / x.shape[1]))

    def predict(self, streams: Tensor) -> Tensor:
        tokens, count, _ = streams.shape
        shares = self.predictor(self._route(streams[:, 0])).reshape(tokens, count, count)
        return sum((shares[:, :, n : n + 1] * streams[:, n : n + 1] for n in range(count)), streams)

    def correct(self, predicted: Tensor, first: Tensor) -> Tensor:
        gains = self.corrector(self._route(first)) + 1.0
        return predicted + gains[:, :, None] * (first - predicted[:, 0])[:, None]


@dataclass(frozen=True)
class StreamProjections:
    """A matrix for each stream but the first, which leads into the streams or out of them."""

    matrices: list[Tensor]

    @staticmethod
    def load(weights: Weights, name: str, count: int) -> StreamProjections:
        stored = weights.find(f"{name}.weight", count - 1, weights.width, weights.width)
        return StreamProjections([weights.stack([stored[n]]) for n in range(count - 1)])

    def __call__(self, first: Tensor, others: list[Tensor]) -> list[Tensor]:
        """`first`, and the products of the `others` scaled to its size."""
        size = ops.sqrt(ops.mean(first * first, -1, keepdims=True))
        products = map(mul_mat_as_stored, self.matrices, others)
        return [
            first,
            *(
                y * (size / ops.sqrt(ops.clamp(ops.mean(y * y, -1, keepdims=True), 1e-5, float("inf"))))
                for y in products
            ),
        ]
