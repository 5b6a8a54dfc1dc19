"""Llama 4's text model: layers with RoPE attend within a chunk, and the others everywhere, with growing queries."""

from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from ggjit import ops
from ggjit.lang import Value
from ggjit.nn.attention import Attention, AttentionShape
from ggjit.nn.decoder import DecoderLayer, decoder
from ggjit.nn.experts import Experts, ExpertShape, Mixture
from ggjit.nn.linear import GatedMlp, Linear
from ggjit.nn.rotary import Rotary
from ggjit.nn.sliding_window import SIZE, periodic, sliding_layers
from ggjit.ops import Tensor
from ggjit.ops.moe import gather_scores
from ggjit.runtime.model_loader import Weights
from ggjit.runtime.network import Network
from ggjit.weights.decoder_mapper import MAX_EXPERTS, DecoderMapper
from ggjit.weights.mapping import Architecture, CheckpointMapping, Settings, TensorRule, in_every_layer, in_layer

_PERIOD, _CHUNK, _BETA = 4, 8192, 0.1
_ROTATES, _CHUNK_SIZE, _NORMS = "attention.rope_pattern", "attention.chunk_size", "use_qk_norm"


@dataclass(frozen=True)
class SameChunk:
    size: int

    def __call__(self, query: Value, key: Value) -> Value:
        return key >= query - query % self.size


def _mixture(weights: Weights, layer: str) -> Mixture:
    """An expert's weight is a sigmoid, and scales its input."""
    shape = ExpertShape.read(weights.settings)
    router = Linear.load(weights, f"{layer}.ffn_gate_inp", shape.count, weights.width)

    def route(x: Tensor) -> tuple[Tensor, Tensor]:
        ids = ops.top_k(scores := router(x), shape.used)
        return ids, ops.sigmoid(gather_scores(scores, ids))

    experts = replace(Experts.load(weights, layer, shape), weighs_input=True)
    return Mixture(route, experts, GatedMlp.load(weights, layer, hidden=shape.hidden, suffix="_shexp"))


def load(weights: Weights) -> Network:
    """llama.cpp's files lack most of these keys, and mark a model that has no chunks by a window of 0."""
    settings, width = weights.settings, weights.width
    shape, chunked = AttentionShape.read(settings, width), settings.get(SIZE) != 0
    rotary, usual = (
        Rotary.load(weights, shape.size, "normal"),
        periodic(_PERIOD * chunked, settings.count("block_count")),
    )
    chunk = settings.count(_CHUNK_SIZE, _CHUNK * chunked, least=0)
    beta = settings.optional_number(key) if settings.get(key := "attention.temperature_scale") is not None else _BETA
    temperature = (beta, settings.count("attention.temperature_length", _CHUNK), 1) if beta else None
    normed, step = (
        settings.flag(_NORMS, settings.get("expert_count") != 128),
        settings.count("interleave_moe_layer_step", least=0),
    )
    norms = (partial(ops.rms_norm, eps=weights.rms_eps),) * 2 if normed else ()

    def layer(weights: Weights, name: str) -> DecoderLayer:
        if weights.settings.flag(_ROTATES, usual[weights.index]):
            mask = SameChunk(chunk) if 0 < chunk < weights.context else None
            attention = Attention.load(weights, name, width, shape, rotary, window=chunk, mask=mask)
            attention = replace(attention, norms=norms, norms_after_rope=True)
        else:
            attention = Attention.load(weights, name, width, shape, None, temperature=temperature)
        mlp = _mixture(weights, name) if step and (weights.index + 1) % step == 0 else GatedMlp.load(weights, name)
        return DecoderLayer.load(weights, name, attention, mlp)

    return decoder(weights, layer)


def _attention(config: Settings, depth: int) -> dict[str, Any]:
    rotates = config.get("no_rope_layers") or periodic(config.count("no_rope_layer_interval", _PERIOD), depth)
    if not isinstance(rotates, list) or len(rotates) < depth or any(each not in (0, 1) for each in rotates):
        raise config.invalid("no_rope_layers", rotates, f"1 or 0 for each of {depth} layers")
    rotates = [bool(each) for each in rotates[:depth]]  # despite the name, 1 is a layer with RoPE
    chunk = config.count("attention_chunk_size", 0, least=0)
    chunked = sliding_layers(config, [each and chunk > 0 for each in rotates], sliding="chunked_attention")
    if any(chunked) and (chunked != rotates or not chunk):
        raise config.invalid("layer_types", config.get("layer_types"), "chunked in the layers with RoPE, or in none")
    tuned = bool(config.get("attn_temperature_tuning", True))  # the published configs have a 4
    return {
        **({_CHUNK_SIZE: chunk} if any(chunked) else {SIZE: 0}),
        _ROTATES: rotates,
        _NORMS: config.flag("use_qk_norm", True),
        "attention.temperature_scale": config.optional_number("attn_scale") * tuned,
        "attention.temperature_length": config.count("floor_scale", _CHUNK),
    }


def _experts(model: DecoderMapper, count: int, hidden: int) -> list[TensorRule]:
    """transformers stores each expert as (inputs, outputs). FP8 checkpoints have a matrix for each."""
    router, *apart = model.experts(count, hidden, "feed_forward")[:4]
    both, down = (f"feed_forward.experts.{part}_proj" for part in ("gate_up", "down"))
    shape = count, model.width, 2 * hidden
    return [
        replace(router, source="feed_forward.router.weight"),
        *apart,
        TensorRule("ffn_gate_exps.weight", both, shape, lambda x: x.permute(0, 2, 1)[:, :hidden]),
        TensorRule("ffn_up_exps.weight", both, shape, lambda x: x.permute(0, 2, 1)[:, hidden:]),
        TensorRule("ffn_down_exps.weight", down, (count, hidden, model.width), lambda x: x.permute(0, 2, 1)),
        *model.mlp(hidden, "feed_forward.shared_expert", suffix="_shexp"),
    ]


_DEFAULTS = {"head_dim": 128, "num_key_value_heads": 8, "attention_chunk_size": _CHUNK, "attn_scale": _BETA}


def map_checkpoint(whole: Settings) -> CheckpointMapping:
    model = DecoderMapper.of_text(whole, _DEFAULTS)
    config, depth, bias = model.config, model.depth, model.config.flag("attention_bias")
    config.choice("hidden_act", "silu", "swish")
    hidden, narrow = config.count("intermediate_size_mlp", 16384), config.count("intermediate_size", 8192)
    step = 0 if config.get("moe_layers") == [] else config.count("interleave_moe_layer_step", 1)
    sparse = config.choice("moe_layers", list(range(step - 1, depth, step)) if step else [])
    experts, (rope, computed) = config.count("num_local_experts", 16, MAX_EXPERTS, int(step > 0)), model.full_rope(5e5)
    settings = {
        **model.settings(131_072, 1e-5),
        **rope,
        **_attention(config, depth),
        "feed_forward_length": hidden,
        "interleave_moe_layer_step": step,
        "expert_feed_forward_length": narrow,
        "expert_count": experts if step else 0,
        "expert_used_count": config.count("num_experts_per_tok", 1, most=experts) if step else 0,
    }
    weights = model.outer_weights() + in_every_layer(depth, model.norms() + model.attention(bias, bias))
    for index in range(depth):
        weights += in_layer(
            index, _experts(model, experts, narrow) if index in sparse else model.mlp(hidden, "feed_forward")
        )
    return CheckpointMapping(settings, weights, computed, ignored=["*vision_model.*", "*multi_modal_projector.*"])


_CLASSES = {"Llama4ForCausalLM": "llama4_text", "Llama4ForConditionalGeneration": "llama4"}
ARCHITECTURE = Architecture("llama4", _CLASSES, map_checkpoint)
