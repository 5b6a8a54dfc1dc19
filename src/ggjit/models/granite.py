"""Granite: Llama with four multipliers. Its other two GGUF names, with experts and with Mamba 2, load the same way."""

from collections.abc import Mapping, Sequence
from typing import Any

from ggjit.nn.attention import Attention, AttentionShape
from ggjit.nn.decoder import DecoderLayer, Mixer, decoder
from ggjit.nn.experts import Mixture
from ggjit.nn.linear import GatedMlp
from ggjit.nn.mamba import Mamba
from ggjit.nn.rotary import Rotary
from ggjit.runtime.model_loader import Weights
from ggjit.runtime.network import Network
from ggjit.weights.decoder_mapper import DecoderMapper
from ggjit.weights.mapping import Architecture, CheckpointMapping, Settings, TensorRule, in_layer

USES_ROPE = "rope.scaling.finetuned"  # which means that for Granite alone
_MULTIPLIERS = {
    "attention.scale": "attention_multiplier",
    "embedding_scale": "embedding_multiplier",
    "residual_scale": "residual_multiplier",
    "logit_scale": "logits_scaling",  # which divides
}


def load(weights: Weights) -> Network:
    settings = weights.settings
    attention_scale, embedding_scale, residual_scale, logit_divisor = map(settings.optional_number, _MULTIPLIERS)
    shared = settings.count("expert_shared_feed_forward_length", 0, least=0)
    settings.read.update(key for key in settings.values if key.startswith("ssm."))  # given even if every layer attends

    def mixer(weights: Weights, name: str) -> Mixer:
        if not weights.settings.count("attention.head_count_kv", 1, least=0):
            return Mamba.load(weights, name, weights.rms_eps)
        shape = AttentionShape.read(weights.settings, weights.width)
        rotary = Rotary.load(weights, shape.size, "normal") if settings.flag(USES_ROPE, True) else None
        return Attention.load(weights, name, weights.width, shape, rotary, scale=attention_scale or None)

    def layer(weights: Weights, name: str) -> DecoderLayer:
        has_experts = settings.get("expert_count")
        mlp = Mixture.load(weights, name, shared=shared) if has_experts else GatedMlp.load(weights, name, hidden=shared)
        return DecoderLayer.load(weights, name, mixer(weights, name), mlp, residual_scale=residual_scale or 1)

    return decoder(weights, layer, embedding_scale=embedding_scale or 1, logit_scale=1 / (logit_divisor or 1))


def map_layers(
    model: DecoderMapper,
    settings: Mapping[str, Any],
    mlp: list[TensorRule],
    mixers: Sequence[list[TensorRule] | None] = (),
    uses_rope: bool = True,
) -> CheckpointMapping:
    """Maps all but the MLP. `mixers` has the rules for what each layer has in place of attention, or None."""
    config, bias = model.config, model.config.flag("attention_bias")
    config.choice("hidden_act", "silu", "swish")
    rope, computed = model.full_rope() if uses_rope else ({USES_ROPE: False}, {})
    multipliers = {ours: config.number(theirs, 1.0) for ours, theirs in _MULTIPLIERS.items()}
    weights, attention = model.outer_weights(), model.attention(bias, bias, paired=True)
    for index, mixer in enumerate(mixers or [None] * model.depth):
        weights += in_layer(index, model.norms() + (mixer or attention) + mlp)
    return CheckpointMapping({**model.settings(), **rope, **multipliers, **settings}, weights, computed)


def map_checkpoint(config: Settings) -> CheckpointMapping:
    model, hidden = DecoderMapper.read(config), config.count("intermediate_size", 11008)
    return map_layers(model, {"feed_forward_length": hidden}, model.mlp(hidden, bias=config.flag("mlp_bias")))


ARCHITECTURE = Architecture("granite", {"GraniteForCausalLM": "granite"}, map_checkpoint)
