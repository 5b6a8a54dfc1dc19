"""Hunyuan: Qwen3's layers, but with the norms of queries and keys after RoPE."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

from ggjit.nn.attention import Attention, AttentionShape
from ggjit.nn.decoder import DecoderLayer, Map, decoder
from ggjit.nn.linear import GatedMlp
from ggjit.nn.rotary import Rotary
from ggjit.runtime.model_loader import Weights
from ggjit.runtime.network import Network
from ggjit.weights import mapping
from ggjit.weights.decoder_mapper import DecoderMapper
from ggjit.weights.mapping import Architecture, CheckpointMapping, Settings, TensorRule, in_every_layer


def load(weights: Weights, mlp: Callable[[Weights, str], Map] = GatedMlp.load) -> Network:
    shape, eps = AttentionShape.read(weights.settings, weights.width), weights.rms_eps
    rotary = Rotary.load(weights, shape.size, "neox")

    def layer(weights: Weights, name: str) -> DecoderLayer:
        attention = Attention.load(weights, name, weights.width, shape, rotary, norm_eps=eps)
        return DecoderLayer.load(weights, name, replace(attention, norms_after_rope=True), mlp(weights, name))

    return decoder(weights, layer)


def _rope(model: DecoderMapper) -> tuple[dict[str, Any], mapping.Computed]:
    """With an `alpha`, RoPE of the type "dynamic" only has a larger base."""
    scaling = mapping.rope_section(model.config)
    if scaling.get("rope_type", scaling.get("type")) != "dynamic" or not scaling.get("alpha") or model.head <= 2:
        return model.full_rope()
    base = scaling.number("rope_theta", model.config.number("rope_theta", 10000.0))
    base *= scaling.number("alpha") ** (model.head / (model.head - 2))
    return mapping.rope(Settings({"rope_theta": base}, model.config.origin), model.head)


def map_layers(model: DecoderMapper, own: dict[str, Any], mlp: list[TensorRule]) -> CheckpointMapping:
    config, bias, (rope, computed) = model.config, model.config.flag("attention_bias"), _rope(model)
    config.choice("hidden_act", "silu", "swish")
    config.choice("use_cla", False)
    names = {"q": "query", "k": "key"}
    norms = [
        TensorRule(f"attn_{x}_norm.weight", f"self_attn.{names[x]}_layernorm.weight", (model.head,)) for x in names
    ]
    layer = model.norms() + model.attention(bias, bias) + norms + mlp
    settings = {**model.settings(eps=1e-5), **rope, "feed_forward_length": config.count("intermediate_size"), **own}
    return CheckpointMapping(settings, model.outer_weights() + in_every_layer(model.depth, layer), computed)


def map_checkpoint(config: Settings) -> CheckpointMapping:
    model = DecoderMapper.read(config)
    return map_layers(model, {}, model.mlp(config.count("intermediate_size")))


ARCHITECTURE = Architecture("hunyuan-dense", {"HunYuanDenseV1ForCausalLM": "hunyuan_v1_dense"}, map_checkpoint)
