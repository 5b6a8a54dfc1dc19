"""LFM2: gated short convolutions among layers of attention."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

from ggjit.nn.attention import Attention, AttentionShape
from ggjit.nn.decoder import DecoderLayer, Map, Mixer, decoder, rms_norm
from ggjit.nn.linear import GatedMlp
from ggjit.nn.rotary import Rotary
from ggjit.nn.short_conv import ShortConv, conv_weights, tap_count
from ggjit.nn.sliding_window import sliding_layers
from ggjit.runtime.model_loader import Weights
from ggjit.runtime.network import Network
from ggjit.weights.decoder_mapper import DecoderMapper
from ggjit.weights.mapping import Architecture, CheckpointMapping, Settings, TensorRule, in_layer, linear

LAST_NORM = "token_embd_norm"  # GGUF took this name from the checkpoints', but it comes last


def load(weights: Weights, mlp: Callable[[Weights, str], Map] = GatedMlp.load) -> Network:
    def mixer(weights: Weights, name: str) -> Mixer:
        if not weights.settings.count("attention.head_count_kv", least=0):
            return ShortConv.load(weights, name)
        shape = AttentionShape.read(weights.settings, weights.width)
        rotary = Rotary.load(weights, shape.size, "neox")
        return Attention.load(weights, name, weights.width, shape, rotary, norm_eps=weights.rms_eps)

    def layer(weights: Weights, name: str) -> DecoderLayer:
        return DecoderLayer.load(weights, name, mixer(weights, name), mlp(weights, name))

    weights.settings.get("shortconv.l_cache")  # given even if every layer attends
    return decoder(weights, layer, lambda weights, _: rms_norm(weights, LAST_NORM))


def dense_mlp(width: int, hidden: int) -> list[TensorRule]:
    return [
        *linear("ffn_gate", "feed_forward.w1", (hidden, width)),
        *linear("ffn_up", "feed_forward.w3", (hidden, width)),
        *linear("ffn_down", "feed_forward.w2", (width, hidden)),
    ]


def map_layers(
    model: DecoderMapper, settings: Mapping[str, Any], mlp: Callable[[int], list[TensorRule]]
) -> CheckpointMapping:
    """Maps all but the MLP, whose settings and whose rules for each layer are given."""
    config, width = model.config, model.width
    attending = config.get("full_attn_idxs", list(range(model.depth)))
    if not isinstance(attending, list):
        raise config.invalid("full_attn_idxs", attending, "a list of layers")
    convolves = sliding_layers(config, [index not in attending for index in range(model.depth)], sliding="conv")
    taps, bias, (rope, computed) = tap_count(config, "conv_L_cache", 3), config.flag("conv_bias"), model.full_rope(1e6)
    settings = {
        **model.settings(context=128000),
        **settings,
        **rope,
        "attention.head_count_kv": [0 if each else model.kv_heads for each in convolves],
        "attention.layer_norm_rms_epsilon": config.number("norm_eps", 1e-5),
        "shortconv.l_cache": taps,
    }
    norms = [
        TensorRule("attn_norm.weight", "operator_norm.weight", (width,)),
        TensorRule("ffn_norm.weight", "ffn_norm.weight", (width,)),
    ]
    conv = [
        *linear("shortconv.in_proj", "conv.in_proj", (3 * width, width), bias),
        *conv_weights("shortconv.conv", "conv.conv", width, taps, bias),
        *linear("shortconv.out_proj", "conv.out_proj", (width, width), bias),
    ]
    *qkv, projection = model.attention(bias=False, output_bias=False)
    attention = [
        *qkv,
        replace(projection, source="self_attn.out_proj.weight"),
        *(TensorRule(f"attn_{x}_norm.weight", f"self_attn.{x}_layernorm.weight", (model.head,)) for x in "qk"),
    ]
    table, _, output = model.outer_weights(tied=True)
    weights = [
        table,
        TensorRule(f"{LAST_NORM}.weight", "model.embedding_norm.weight", (width,)),
        replace(output, optional=config.flag("tie_embedding", output.optional)),
    ]
    for index, each in enumerate(convolves):
        weights += in_layer(index, norms + (conv if each else attention) + mlp(index))
    return CheckpointMapping(settings, weights, computed)


def map_checkpoint(config: Settings) -> CheckpointMapping:
    model = DecoderMapper.read(config.with_defaults({"num_key_value_heads": 8}))
    hidden = config.count("block_ff_dim", config.count("intermediate_size", 12288))
    if config.flag("block_auto_adjust_ff_dim", True):
        hidden, multiple = 2 * hidden // 3, config.count("block_multiple_of", 256)
        if config.values.get("block_ffn_dim_multiplier", 1) is not None:  # a null skips the rounding too
            hidden = -(-int(config.number("block_ffn_dim_multiplier", 1) * hidden) // multiple) * multiple
    return map_layers(model, {"feed_forward_length": hidden}, lambda _: dense_mlp(model.width, hidden))


ARCHITECTURE = Architecture("lfm2", {"Lfm2ForCausalLM": "lfm2", "LFM2ForCausalLM": "lfm2"}, map_checkpoint)
