"""Qwen 3.5 with a mixture of experts, and beside it a shared expert that has a gate of its own."""

from ggjit import ops
from ggjit.models import qwen35
from ggjit.nn.decoder import Map
from ggjit.nn.experts import Mixture
from ggjit.nn.linear import GatedMlp
from ggjit.nn.lora import LowRank, adapted
from ggjit.ops.matmul import mul_mat_as_stored
from ggjit.runtime.model_loader import Weights
from ggjit.runtime.network import Network
from ggjit.weights.decoder_mapper import MAX_EXPERTS
from ggjit.weights.mapping import (
    Architecture,
    CheckpointMapping,
    Settings,
    linear,
)


def load(weights: Weights) -> Network:
    width, settings = weights.width, weights.settings
    hidden = settings.count("expert_shared_feed_forward_length", settings.get("feed_forward_length"))

    def mlp(weights: Weights, layer: str) -> Map:
        name = f"{layer}.ffn_gate_inp_shexp"
        # llama.cpp's converter writes one row, and its quantizer then drops that axis.
        shape = (1, width)[-weights.axes(f"{name}.weight") :]
        gate = weights.copy(weights.find(f"{name}.weight", *shape).reshape(1, width))
        lora = LowRank.load(weights, weights.loras.take(name, 1, width))
        routed, shared = Mixture.load(weights, layer), GatedMlp.load(weights, layer, hidden=hidden, suffix="_shexp")
        return lambda x: (
            routed(x) + shared(x) * ops.sigmoid(adapted(mul_mat_as_stored(gate, x), lora, x))
        )  # (tokens, width)

    return qwen35.load(weights, mlp)


def map_checkpoint(config: Settings) -> CheckpointMapping:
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
    mlp = [
        *model.experts(experts, hidden),
        *linear("ffn_gate_inp_shexp", "mlp.shared_expert_gate", (1, width)),
        *model.mlp(shared, "mlp.shared_expert", suffix="_shexp"),
    ]
    return qwen35.map_layers(model, settings, mlp, joined=False)


_CLASSES = {"Qwen3_5MoeForConditionalGeneration": "qwen3_5_moe", "Qwen3_5MoeForCausalLM": "qwen3_5_moe_text"}
ARCHITECTURE = Architecture("qwen35moe", _CLASSES, map_checkpoint)
