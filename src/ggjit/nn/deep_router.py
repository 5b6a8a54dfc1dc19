"""ZAYA1's router: a small MLP whose input also includes that of the previous layer's router."""

from __future__ import annotations

from dataclasses import dataclass

from ggjit import ops
from ggjit.nn.linear import Linear, Norm
from ggjit.ops import Tensor
from ggjit.ops.moe import gather_scores, skip_missing_experts
from ggjit.ops.sorting import last_argmax
from ggjit.runtime.model_loader import Weights
from ggjit.runtime.network import Batch


@dataclass(frozen=True)
class DeepRouter:
    count: int  # of experts; one more class stands for none
    down: Linear
    carry: Tensor | None  # scales the previous router's input
    norm: Norm
    hidden: tuple[Linear, ...]
    scores: Linear
    balance: Tensor  # biases which expert is picked, but not its weight

    @staticmethod
    def load(weights: Weights, layer: str, count: int) -> DeepRouter:
        size, name = weights.settings.count("router_hidden_size"), f"{layer}.ffn_router"
        weights = weights.requiring(f"{layer}.ffn_gate_inp.bias", f"{name}_fc1.bias", f"{name}_fc2.bias")
        if first := weights.index == 0:
            weights.pass_over(f"{name}_eda.weight")
        return DeepRouter(
            count,
            Linear.load(weights, f"{layer}.ffn_gate_inp", size, weights.width),
            None if first else weights.vector(f"{name}_eda.weight", size),
            Norm.load(weights, f"{name}_norm", size, weights.rms_eps),
            tuple(Linear.load(weights, f"{name}_fc{number}", size, size) for number in (1, 2)),
            Linear.load(weights, f"{name}_out", count + 1, size),
            weights.vector(f"{layer}.exp_probs_b.bias", count + 1),
        )

    def __call__(self, x: Tensor, batch: Batch, last: bool) -> tuple[Tensor, Tensor]:
        """Each token's expert, or -1, and its weight: both (tokens, 1)."""
        x = self.down(x)
        if self.carry is not None:
            x = x + batch.wanted(batch.carried["router"], last) * self.carry
        batch.carried["router"], x = x, self.norm(x)
        for linear in self.hidden:
            x = ops.gelu_erf(linear(x))
        shares = ops.soft_max(self.scores(x))
        ids = last_argmax(shares + self.balance)[:, None]
        return skip_missing_experts(ids, self.count), gather_scores(shares, ids)
