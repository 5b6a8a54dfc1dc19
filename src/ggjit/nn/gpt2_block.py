"""What GPT-2 and BERT share: LayerNorm, an MLP without a gate, and a learned table of positions."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

from ggjit import ops
from ggjit.errors import ContextError
from ggjit.nn.linear import Linear
from ggjit.ops import Tensor
from ggjit.runtime.model_loader import Weights


@dataclass(frozen=True)
class LayerNorm:
    weight: Tensor
    bias: Tensor
    eps: float

    @staticmethod
    def load(weights: Weights, name: str, width: int, eps: float) -> LayerNorm:
        return LayerNorm(weights.vector(f"{name}.weight", width), weights.vector(f"{name}.bias", width), eps)

    def __call__(self, x: Tensor) -> Tensor:
        return ops.norm(x, self.eps) * self.weight + self.bias


@dataclass(frozen=True)
class Mlp:
    up: Linear
    down: Linear
    activation: Callable[[Tensor], Tensor]

    @staticmethod
    def load(weights: Weights, layer: str, width: int, hidden: int, activation: Callable[[Tensor], Tensor]) -> Mlp:
        up = Linear.load(weights, f"{layer}.ffn_up", hidden, width)
        return Mlp(up, Linear.load(weights, f"{layer}.ffn_down", width, hidden), activation)

    def __call__(self, x: Tensor) -> Tensor:
        return self.down(self.activation(self.up(x)))


@dataclass(frozen=True)
class Positions:
    table: Tensor

    @staticmethod
    def load(weights: Weights, width: int) -> Positions:
        if weights.context > weights.trained_context:
            raise ContextError(
                f"a context of {weights.context} tokens was asked for, "
                f"but this model has learned only {weights.trained_context} positions"
            )
        return Positions(weights.place(weights.find("position_embd.weight", weights.trained_context, width)))

    def __call__(self, positions: Tensor) -> Tensor:
        return ops.get_rows(self.table, positions).astype("f32")
