"""A mixture of experts: a router picks a few MLPs for each token, and their results are summed with weights."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

from ggjit import ops
from ggjit.backends import Device
from ggjit.errors import UnsupportedError
from ggjit.nn.decoder import Map
from ggjit.nn.linear import GatedMlp, Linear, Linears
from ggjit.nn.lora import LowRank, adapted
from ggjit.ops import Tensor
from ggjit.ops.core.define import full_like
from ggjit.ops.matmul import mul_mat_as_stored, mul_mat_id_as_stored
from ggjit.ops.moe import gather_scores, weighted_sum, within_best_groups
from ggjit.runtime.model_loader import Weights
from ggjit.weights.decoder_mapper import MAX_EXPERTS
from ggjit.weights.deepseek_mapper import SIGMOID as SIGMOID
from ggjit.weights.deepseek_mapper import SOFTMAX as SOFTMAX
from ggjit.weights.deepseek_mapper import UNSET
from ggjit.weights.hadamard import Rotation
from ggjit.weights.mapping import Settings

MAX_ROUTED = 1 << 20  # elements that a token's experts take or give together; published models have up to 60,000

# From (tokens, width) to the ids of each token's experts and their weights, both (tokens, used).
Route = Callable[[Tensor], tuple[Tensor, Tensor]]
Activation = Callable[..., Tensor]  # of the gate and up projections, or of up alone where an MLP is not gated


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
        if self.normalized:
            return ids, ops.soft_max(gather_scores(scores, ids))
        return ids, gather_scores(ops.soft_max(scores), ids)


@dataclass(frozen=True)
class GroupRouter:
    """Scores all experts by a softmax or by sigmoids, and picks the top ones, perhaps only within the best groups.

    With a softmax a group is judged by its best expert, as in DeepSeek-V2, and with sigmoids by its best two.
    """

    scores: Linear
    bias: Tensor | None  # biases which experts are picked, but not their weights
    sigmoid: bool
    groups: int
    groups_used: int
    used: int
    normalized: bool
    scale: float
    eps: float  # added to the sum that normalizes

    @staticmethod
    def load(
        weights: Weights,
        layer: str,
        shape: ExpertShape,
        gating: int = UNSET,
        normalized: bool = False,
        eps: float = 1e-20,
    ) -> GroupRouter:
        """`gating` and `normalized` are for a file that lacks those keys."""
        settings, name = weights.settings, f"{layer}.exp_probs_b.bias"
        bias = weights.vector(name, shape.count) if name in weights else None
        gating = settings.choice("expert_gating_func", UNSET, SOFTMAX, SIGMOID) or gating
        sigmoid = gating == SIGMOID or (gating == UNSET and bias is not None)  # of DeepSeek's, only V3 has the bias
        groups = settings.count("expert_group_count", 1, least=0) or 1
        if shape.count % groups or (sigmoid and 1 < groups == shape.count):
            raise settings.invalid("expert_group_count", groups, f"a count of equal groups of {shape.count} experts")
        fewest = -(-shape.used * groups // shape.count)
        return GroupRouter(
            Linear.load(weights, f"{layer}.ffn_gate_inp", shape.count, weights.width),
            bias,
            sigmoid,
            groups,
            settings.count("expert_group_used_count", most=groups, least=fewest) if groups > 1 else 1,
            shape.used,
            settings.flag("expert_weights_norm", normalized),
            settings.optional_number("expert_weights_scale") or 1.0,
            eps,
        )

    def __call__(self, x: Tensor) -> tuple[Tensor, Tensor]:
        scores = (ops.sigmoid if self.sigmoid else ops.soft_max)(self.scores(x))  # (tokens, experts)
        choice = scores if self.bias is None else scores + self.bias
        if self.groups_used < self.groups:
            choice = within_best_groups(choice, self.groups, self.groups_used, best_two=self.sigmoid)
        ids = ops.top_k(choice, self.used)
        shares = gather_scores(scores, ids)
        return ids, (shares / (ops.sum_rows(shares) + self.eps) if self.normalized else shares) * self.scale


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
    gate_up: tuple[_Matrices, ...]  # one where the two can be stacked, or there is no gate
    hidden: int
    gate: Activation
    down: _Matrices
    scales: Tensor | None  # of each expert's result: (count, 1)
    device: Device  # which may not be the layer's
    weighs_input: bool = False  # whether a share scales an expert's input, as in Llama 4, and not its result

    @staticmethod
    def load(
        weights: Weights,
        layer: str,
        shape: ExpertShape,
        gate: Activation = ops.swiglu,
        gated: bool = True,
        width: int = 0,
    ) -> Experts:
        """`width` is that of the experts' input and output, if it is not the model's."""
        weights, width = weights.at_experts(), width or weights.width
        if (routed := shape.used * max(width, shape.hidden)) > MAX_ROUTED:
            raise UnsupportedError(
                f"the {shape.used:,} experts of each token have {routed:,} elements, and the limit is {MAX_ROUTED:,}"
            )
        names, rows = [f"{layer}.ffn_up_exps"], shape.hidden
        if gated:
            names, both = [f"{layer}.ffn_gate_exps", *names], f"{layer}.ffn_gate_up_exps"
            fused = f"{both}.weight" in weights
            weights.loras.regroup(both, dict.fromkeys(names, rows), width, shape.count, fused=fused)
            if fused:
                names, rows = [both], 2 * rows
        types = {weights.find(f"{name}.weight", shape.count, rows, width).dtype for name in names}
        alike = len(types) == len({weights.rotation(name, width) for name in names}) == 1
        runs = [names] if weights.repack and alike else [[name] for name in names]
        gate_up = tuple(_Matrices.load(weights, run, shape.count, rows, width) for run in runs)
        down, scales = _Matrices.load(weights, [f"{layer}.ffn_down_exps"], shape.count, width, shape.hidden), None
        if (name := f"{layer}.ffn_down_exps.scale") in weights and down.biases is None:
            scales = weights.copy(weights.find(name, shape.count).astype("f32")[:, None])
        return Experts(gate_up, shape.hidden, gate, down, scales, weights.device)

    def __call__(self, x: Tensor, ids: Tensor, shares: Tensor) -> Tensor:
        """An id of -1 picks no expert."""
        source = x._ref.node.device
        x, ids, shares = (each.to(self.device) for each in (x, ids, shares))
        parts = [each(x, ids) for each in self.gate_up]  # (tokens, used, hidden)
        if parts[0].shape[-1] > self.hidden:
            parts = [parts[0][..., : self.hidden], parts[0][..., self.hidden :]]
        if self.weighs_input:
            parts, shares = [each * shares[..., None] for each in parts], full_like(shares, 1.0)
        if self.scales is not None:
            shares = shares * ops.get_rows(self.scales, ids)[..., 0]
        return weighted_sum(self.down(self.gate(*parts), ids), shares).to(source)  # (tokens, width)


def load_mlp(
    weights: Weights, layer: str, gate: Activation = ops.swiglu, gated: bool = True, hidden: int = 0, suffix: str = ""
) -> GatedMlp:
    """An MLP of either kind that experts come in. A shared expert's suffix is `_shexp`."""
    if gated:
        return GatedMlp.load(weights, layer, gate, hidden, suffix)
    width, hidden = weights.width, hidden or weights.settings.count("feed_forward_length")
    up = Linears.load(weights, {f"{layer}.ffn_up{suffix}": hidden}, width)
    return GatedMlp(up, Linear.load(weights, f"{layer}.ffn_down{suffix}", width, hidden), gate)


def or_dense(load_mixture: Callable[..., Map], **options: object) -> Callable[[Weights, str], Map]:
    """For an architecture in which any layer may have a plain MLP in place of experts."""

    def load(weights: Weights, layer: str) -> Map:
        is_dense = any(f"{layer}.ffn_{part}.weight" in weights for part in ("up", "down"))
        return GatedMlp.load(weights, layer) if is_dense else load_mixture(weights, layer, **options)

    return load


def load_weighted_shared_expert(weights: Weights, layer: str, hidden: int) -> Callable[[Tensor], Tensor]:
    """Qwen's shared expert, whose result each token weights by a sigmoid."""
    name, width = f"{layer}.ffn_gate_inp_shexp", weights.width
    row = weights.vector(f"{name}.weight", 1, width)
    lora = LowRank.load(weights, weights.loras.take(name, 1, width))
    expert = GatedMlp.load(weights, layer, hidden=hidden, suffix="_shexp")
    return lambda x: expert(x) * ops.sigmoid(adapted(mul_mat_as_stored(row, x), lora, x))


@dataclass(frozen=True)
class Mixture:
    route: Route
    experts: Experts
    shared: Callable[[Tensor], Tensor] | None = None  # an expert that every token passes through

    @staticmethod
    def load(
        weights: Weights, layer: str, gate: Activation = ops.swiglu, normalized: bool = True, shared: int = 0
    ) -> Mixture:
        """With a `Router`. `shared` is the hidden size of the shared expert, if there is one."""
        shape = ExpertShape.read(weights.settings)
        router = Router(
            Linear.load(weights, f"{layer}.ffn_gate_inp", shape.count, weights.width), shape.used, normalized
        )
        experts = Experts.load(weights, layer, shape, gate)
        return Mixture(router, experts, GatedMlp.load(weights, layer, gate, shared, "_shexp") if shared else None)

    @staticmethod
    def load_grouped(
        weights: Weights, layer: str, gating: int = UNSET, normalized: bool = False, eps: float = 1e-20
    ) -> Mixture:
        """With a `GroupRouter`, and as many shared experts as the file says, which it stores as one."""
        settings, shape = weights.settings, ExpertShape.read(weights.settings)
        router = GroupRouter.load(weights, layer, shape, gating, normalized, eps)
        experts, count = Experts.load(weights, layer, shape), settings.count("expert_shared_count", 0, least=0)
        hidden = count * shape.hidden or settings.count("expert_shared_feed_forward_length", 0, least=0)
        return Mixture(
            router, experts, GatedMlp.load(weights, layer, hidden=hidden, suffix="_shexp") if hidden else None
        )

    def __call__(self, x: Tensor, routed: Tensor | None = None) -> Tensor:
        """The router sees `routed`, if that is not the experts' input."""
        y = self.experts(x, *self.route(x if routed is None else routed))
        return y if self.shared is None else y + self.shared(x)
