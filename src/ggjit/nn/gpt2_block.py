"""What GPT-2 and BERT share: LayerNorm, an MLP without a gate, and a learned table of positions."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field

from ggjit import ops
from ggjit.errors import ContextError
from ggjit.nn.linear import Linear
from ggjit.ops import Tensor
from ggjit.runtime.adapter_scales import Offsets
from ggjit.runtime.model_loader import Weights


@dataclass(frozen=True)
class LayerNorm:
    weight: Tensor
    bias: Tensor | None
    eps: float
    changes: Offsets = field(default_factory=Offsets)  # by adapters, to the weight

    @staticmethod
    def load(weights: Weights, name: str, bias: bool = True) -> LayerNorm:
        weight = weights.vector(f"{name}.weight", weights.width)
        shift = weights.vector(f"{name}.bias", weights.width) if bias else None
        changes = Offsets.load(weights, weights.loras.take_norm(f"{name}.weight", weight))
        return LayerNorm(weight, shift, weights.settings.number("attention.layer_norm_epsilon"), changes)

    def __call__(self, x: Tensor) -> Tensor:
        y = ops.norm(x, self.eps) * self.changes.added(self.weight, x)
        return y if self.bias is None else y + self.bias


@dataclass(frozen=True)
class Mlp:
    up: Linear
    down: Linear
    activation: Callable[[Tensor], Tensor]

    @staticmethod
    def load(weights: Weights, layer: str, activation: Callable[[Tensor], Tensor], hidden: int = 0) -> Mlp:
        width, hidden = weights.width, hidden or weights.settings.count("feed_forward_length")
        up = Linear.load(weights, f"{layer}.ffn_up", hidden, width)
        return Mlp(up, Linear.load(weights, f"{layer}.ffn_down", width, hidden), activation)

    def __call__(self, x: Tensor) -> Tensor:
        return self.down(self.activation(self.up(x)))


def load_positions(weights: Weights) -> Callable[[Tensor], Tensor]:
    """The learned position embedding, from (tokens,) to (tokens, width)."""
    if weights.context > weights.trained_context:
        raise ContextError(
            f"a context of {weights.context} tokens was asked for, "
            f"but this model has learned only {weights.trained_context} positions"
        )
    table = weights.place(weights.find("position_embd.weight", weights.trained_context, weights.width))
    return lambda positions: ops.get_rows(table, positions).astype("f32")
