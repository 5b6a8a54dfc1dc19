"""Qwen 3.5 with a mixture of experts, and beside it a shared expert that has a gate of its own."""

from __future__ import annotations

from dataclasses import dataclass

from ggjit import ops
from ggjit.models import qwen35
from ggjit.nn.experts import MAX_EXPERTS, Mixture
from ggjit.nn.linear import GatedMlp
from ggjit.nn.lora import LowRank, adapted
from ggjit.ops import Tensor
from ggjit.ops.matmul import product
from ggjit.runtime.model_loader import Weights
from ggjit.runtime.network import Network
from ggjit.weights.mapping import Architecture, CheckpointMapping, Config, Weight


@dataclass(frozen=True)
class SharedMixture:
    mixture: Mixture
    shared: GatedMlp
    gate: Tensor  # (1, width)
    change: LowRank | None  # of the gate

    def __call__(self, x: Tensor) -> Tensor:
        return self.mixture(x) + self.shared(x) * ops.sigmoid(adapted(product(self.gate, x), self.change, x))


def load(weights: Weights) -> Network:
    settings = weights.settings
    hidden = settings.count("expert_shared_feed_forward_length", settings.get("feed_forward_length"))

    def mlp(layer: str, width: int) -> SharedMixture:
        name = f"{layer}.ffn_gate_inp_shexp.weight"
        # llama.cpp's converter writes one row, and its quantizer then drops that axis.
        gate = weights.find(name, *(1, width)[-weights.axes(name) :]).reshape(1, width)
        shared = GatedMlp.load(weights, layer, width, hidden, suffix="_shexp")
        change = LowRank.load(weights, weights.changes.take(f"{layer}.ffn_gate_inp_shexp", 1, width))
        return SharedMixture(Mixture.load(weights, layer, width), shared, weights.copy(gate), change)

    return qwen35.hybrid(weights, mlp)


def _translate(config: Config) -> CheckpointMapping:
    model = qwen35.text_model(config, {"hidden_size": 2048, "num_hidden_layers": 40, "num_key_value_heads": 2})
    text, width = model.config, model.width
    experts, hidden = text.count("num_experts", 256, most=MAX_EXPERTS), text.count("moe_intermediate_size", 512)
    shared = text.count("shared_expert_intermediate_size", 512)
    settings = {
        "expert_count": experts,
        "expert_used_count": text.count("num_experts_per_tok", 8, most=experts),
        "expert_feed_forward_length": hidden,
        "expert_shared_feed_forward_length": shared,
    }
    mlps = []
    for block, layer in model.layers():
        mlps += [
            Weight(f"{block}.ffn_gate_inp.weight", f"{layer}.mlp.gate.weight", (experts, width)),
            *model.experts(block, f"{layer}.mlp.experts", experts, hidden),
            Weight(f"{block}.ffn_gate_inp_shexp.weight", f"{layer}.mlp.shared_expert_gate.weight", (1, width)),
            *model.mlp(block, f"{layer}.mlp.shared_expert", shared, suffix="_shexp"),
        ]
    return qwen35.translation(model, settings, mlps, joined=False)


_CLASSES = {"Qwen3_5MoeForConditionalGeneration": "qwen3_5_moe", "Qwen3_5MoeForCausalLM": "qwen3_5_moe_text"}
CHECKPOINT = Architecture("qwen35moe", _CLASSES, _translate)
