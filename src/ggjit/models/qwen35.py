"""Qwen 3.5: DeltaNet layers among layers of gated attention. Of a checkpoint, only the text model is read."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import partial
from typing import Any

from ggjit.nn.attention import Attention, AttentionShape
from ggjit.nn.decoder import DecoderLayer, Map, decoder
from ggjit.nn.delta_net import DeltaNet, DeltaShape, delta_weights
from ggjit.nn.linear import GatedMlp
from ggjit.nn.rotary import Rotary
from ggjit.nn.short_conv import tap_count
from ggjit.nn.sliding_window import periodic, sliding_layers
from ggjit.runtime.model_loader import Weights
from ggjit.runtime.network import Network
from ggjit.weights import mapping
from ggjit.weights.decoder_mapper import DecoderMapper
from ggjit.weights.mapping import (
    Architecture,
    CheckpointMapping,
    Settings,
    TensorRule,
    in_every_layer,
    in_layer,
    linear,
    plus_one,
)


def recurrent_layers(weights: Weights) -> list[bool]:
    """Whether each layer is DeltaNet. A prediction layer always attends."""
    settings = weights.settings
    count, interval = settings.count("block_count"), settings.count("full_attention_interval", 4)
    listed = settings.get("attention.recurrent_layers", periodic(interval, count))
    recurrent = listed if isinstance(listed, list) else [listed] * count
    if len(recurrent) != count or not all(isinstance(each, int) for each in recurrent):
        raise settings.invalid("attention.recurrent_layers", listed, f"true or false for each of {count} layers")
    return [bool(each) and index < len(weights.split.layers) for index, each in enumerate(recurrent)]


def load_attention(weights: Weights, layer: str) -> Attention:
    shape = AttentionShape.read(weights.settings, weights.width)
    rotary = Rotary.load(weights, shape.size, "neox")  # for text, all of the rotation's sections have one position
    scale = weights.settings.optional_number("attention.scale") or None
    return Attention.load(
        weights, layer, weights.width, shape, rotary, norm_eps=weights.rms_eps, gated=True, scale=scale
    )


def load(weights: Weights, mlp: Callable[[Weights, str], Map] = GatedMlp.load, grouped: bool = False) -> Network:
    """For `grouped`, see `DeltaNet.load`."""
    delta, recurrent = DeltaShape.read(weights.settings), recurrent_layers(weights)

    def layer(weights: Weights, name: str) -> DecoderLayer:
        recurs = recurrent[weights.index]
        mixer = DeltaNet.load(weights, name, delta, grouped) if recurs else load_attention(weights, name)
        return DecoderLayer.load(weights, name, mixer, mlp(weights, name), "post_attention_norm")

    return decoder(weights, layer, nextn=True)


# transformers' defaults, for both architectures.
_DEFAULTS = {"vocab_size": 248320, "num_attention_heads": 16, "head_dim": 256}


def text_model(config: Settings, defaults: Mapping[str, Any]) -> DecoderMapper:
    text = mapping.text_config(config)
    given = {key: value for key, value in text.values.items() if value is not None}
    tied = config.flag("tie_word_embeddings") or text.flag("tie_word_embeddings")
    return DecoderMapper.read(replace(text, values={**_DEFAULTS, **defaults, **given, "tie_word_embeddings": tied}))


def map_layers(
    model: DecoderMapper,
    settings: Mapping[str, Any],
    mlp: list[TensorRule],
    delta_rules: Callable[[int, DeltaShape], list[TensorRule]],
) -> CheckpointMapping:
    """Maps all but the MLP, whose settings and rules are given."""
    config = model.config
    config.choice("hidden_act", "silu", "swish")
    config.choice("attn_output_gate", True)
    rope, computed = mapping.rope(config, model.rotated(0.25))
    interval, size = config.count("full_attention_interval", 4), config.count("linear_key_head_dim", 128)
    recurrent = sliding_layers(config, periodic(interval, model.depth), sliding="linear_attention")
    key_heads, heads = config.count("linear_num_key_heads", 16), config.count("linear_num_value_heads", 32)
    if heads % key_heads:
        raise config.invalid("linear_num_key_heads", key_heads, f"a divisor of the {heads} value heads")
    value_size, bias = config.count("linear_value_head_dim", 128), config.flag("attention_bias")
    delta = DeltaShape(key_heads, heads, size, value_size, tap_count(config, "linear_conv_kernel_dim", 4))
    settings = {
        **model.settings(context=32768),
        **settings,
        **rope,
        **mapping.mrope_sections(config, [11, 11, 10]),
        "ssm.conv_kernel": delta.taps,
        "ssm.state_size": size,
        "ssm.group_count": key_heads,
        "ssm.time_step_rank": heads,
        "ssm.inner_size": delta.inner,
        "attention.recurrent_layers": recurrent,
        "full_attention_interval": interval,
    }
    attention = linear("attn_q", "self_attn.q_proj", (2 * model.heads * model.head, model.width), bias)  # with its gate
    attention += model.attention(bias, bias)[len(attention) :] + model.head_norms(plus_one)
    weights, norms = model.outer_weights(norm=plus_one), model.norms("post_attention_norm", plus_one)
    for index, recurs in enumerate(recurrent):
        weights += in_layer(index, norms + (delta_rules(model.width, delta) if recurs else attention))
    ignored = ["model.visual.*", "visual.*", "mtp.*", "model.mtp.*"]
    nextn = CheckpointMapping(
        {"block_count": model.depth + 1, "nextn_predict_layers": 1, "attention.recurrent_layers": [*recurrent, False]},
        _nextn_weights(model, norms + attention + mlp),
    )
    return CheckpointMapping(settings, weights + in_every_layer(model.depth, mlp), computed, ignored, nextn)


def _nextn_weights(model: DecoderMapper, layer: list[TensorRule]) -> list[TensorRule]:
    norms = {"enorm": "pre_fc_norm_embedding", "hnorm": "pre_fc_norm_hidden", "shared_head_norm": "norm"}
    rules = [
        *linear("nextn.eh_proj", "fc", (model.width, 2 * model.width)),
        *(TensorRule(f"nextn.{ours}.weight", f"{x}.weight", (model.width,), plus_one) for ours, x in norms.items()),
        *(replace(each, source=tuple(f"layers.0.{x}" for x in each.sources)) for each in layer),
    ]
    return [
        replace(each, name=f"blk.{model.depth}.{each.name}", source=tuple(f"{prefix}.{x}" for x in each.sources))
        for prefix in ("mtp", "model.mtp")
        for each in rules
    ]


def map_checkpoint(config: Settings) -> CheckpointMapping:
    model = text_model(config, {"hidden_size": 4096, "num_hidden_layers": 32, "num_key_value_heads": 4})
    hidden = model.config.count("intermediate_size", 12288)
    return map_layers(model, {"feed_forward_length": hidden}, model.mlp(hidden), partial(delta_weights, joined=True))


_CLASSES = {"Qwen3_5ForConditionalGeneration": "qwen3_5", "Qwen3_5ForCausalLM": "qwen3_5_text"}
ARCHITECTURE = Architecture("qwen35", _CLASSES, map_checkpoint)
