"""A mixture of experts: a router picks a few gated MLPs for each token, and their results are summed with weights."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

from ggjit import ops
from ggjit.backends import Device
from ggjit.errors import UnsupportedError
from ggjit.nn.linear import Gate, Linear
from ggjit.nn.lora import LowRank, adapted
from ggjit.ops import Tensor
from ggjit.ops.matmul import mul_mat_id_as_stored
from ggjit.ops.moe import gather_scores, weighted_sum
from ggjit.runtime.model_loader import Weights
from ggjit.weights.decoder_mapper import MAX_EXPERTS
from ggjit.weights.hadamard import Rotation
from ggjit.weights.mapping import Settings

MAX_ROUTED = 1 << 20  # elements that a token's experts take or give together; published models have up to 60,000

# From (tokens, width) to the ids of each token's experts and their weights, both (tokens, used).
Route = Callable[[Tensor], tuple[Tensor, Tensor]]


@dataclass(frozen=True)
class ExpertShape:
    count: int
    used: int  # by each token
    hidden: int

    @staticmethod
    def read(settings: Settings) -> ExpertShape:
        count = settings.count("expert_count", most=MAX_EXPERTS)
        key = "expert_feed_forward_length" if settings.get("expert_feed_forward_length") else "feed_forward_length"
        return ExpertShape(count, settings.count("expert_used_count", most=count), settings.count(key))


@dataclass(frozen=True)
class Router:
    """Picks the top experts. Their weights are a softmax over those picked if `normalized`, and else over all."""

    scores: Linear
    used: int
    normalized: bool

    def __call__(self, x: Tensor) -> tuple[Tensor, Tensor]:
        scores = self.scores(x)  # (tokens, count)
        ids = ops.top_k(scores, self.used)
        return ids, ops.soft_max(gather_scores(scores, ids)) if self.normalized else gather_scores(
            ops.soft_max(scores), ids
        )


@dataclass(frozen=True)
class _Matrices:
    """One matrix for each expert."""

    matrices: Tensor  # (count, rows, columns)
    biases: Tensor | None
    lora: LowRank | None
    rotation: Rotation | None

    @staticmethod
    def load(weights: Weights, names: list[str], count: int, rows: int, columns: int) -> _Matrices:
        matrices = weights.stack([weights.find(f"{name}.weight", count, rows, columns) for name in names])
        lora = LowRank.load(weights, weights.loras.take_stacked(dict.fromkeys(names, rows), columns, count), count)
        rotation = weights.rotation(names[0], columns)
        if not any(f"{name}.bias" in weights for name in names):
            return _Matrices(matrices, None, lora, rotation)
        biases = [weights.find(f"{name}.bias", count, rows).astype("f32") for name in names]
        return _Matrices(matrices, weights.copy(ops.concat(biases, 1)), lora, rotation)

    def __call__(self, x: Tensor, ids: Tensor) -> Tensor:
        matmul = partial(mul_mat_id_as_stored, ids=ids)
        y = adapted(matmul(self.matrices, self.rotation(x) if self.rotation else x), self.lora, x, matmul)
        return y if self.biases is None else ops.add_id(y, self.biases, ids)


@dataclass(frozen=True)
class Experts:
    gate_up: tuple[_Matrices, ...]  # one where the two can be stacked
    down: _Matrices
    gate: Gate
    device: Device  # which may not be the layer's

    @staticmethod
    def load(weights: Weights, layer: str, shape: ExpertShape, gate: Gate = ops.swiglu) -> Experts:
        weights, width = weights.at_experts(), weights.width
        if (routed := shape.used * max(width, shape.hidden)) > MAX_ROUTED:
            raise UnsupportedError(
                f"the {shape.used:,} experts of each token have {routed:,} elements, and the limit is {MAX_ROUTED:,}"
            )
        names, rows = [f"{layer}.ffn_gate_exps", f"{layer}.ffn_up_exps"], shape.hidden
        both = f"{layer}.ffn_gate_up_exps"
        fused = f"{both}.weight" in weights
        weights.loras.regroup(both, dict.fromkeys(names, rows), width, shape.count, fused=fused)
        if fused:
            names, rows = [both], 2 * rows
        types = {weights.find(f"{name}.weight", shape.count, rows, width).dtype for name in names}
        alike = len(types) == len({weights.rotation(name, width) for name in names}) == 1
        runs = [names] if weights.repack and alike else [[name] for name in names]
        gate_up = tuple(_Matrices.load(weights, run, shape.count, rows, width) for run in runs)
        down = _Matrices.load(weights, [f"{layer}.ffn_down_exps"], shape.count, width, shape.hidden)
        return Experts(gate_up, down, gate, weights.device)

    def __call__(self, x: Tensor, ids: Tensor, shares: Tensor) -> Tensor:
        """An id of -1 picks no expert."""
        source = x._ref.node.device
        x, ids, shares = (each.to(self.device) for each in (x, ids, shares))
        parts = [each(x, ids) for each in self.gate_up]
        if len(parts) == 1:
            hidden = parts[0].shape[-1] // 2
            parts = [parts[0][..., :hidden], parts[0][..., hidden:]]
        return weighted_sum(self.down(self.gate(*parts), ids), shares).to(
            source
        )  # (tokens, used, width) -> (tokens, width)


@dataclass(frozen=True)
class Mixture:
    route: Route
    experts: Experts

    @staticmethod
    def load(weights: Weights, layer: str, gate: Gate = ops.swiglu, normalized: bool = True) -> Mixture:
        shape = ExpertShape.read(weights.settings)
        scores = Linear.load(weights, f"{layer}.ffn_gate_inp", shape.count, weights.width)
        return Mixture(Router(scores, shape.used, normalized), Experts.load(weights, layer, shape, gate))

    def __call__(self, x: Tensor) -> Tensor:
        return self.experts(x, *self.route(x))
