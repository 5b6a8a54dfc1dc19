"""Nemotron-H: each layer is one block, of Mamba 2, attention without positions, an MLP or a mixture of experts."""

from dataclasses import replace
from typing import Any

from ggjit import ops
from ggjit.nn.attention import Attention, AttentionShape
from ggjit.nn.decoder import Map, decoder
from ggjit.nn.experts import SIGMOID, Experts, ExpertShape, GroupRouter, load_mlp
from ggjit.nn.linear import Linear, Norm
from ggjit.nn.mamba import Mamba, MambaShape
from ggjit.ops import Tensor
from ggjit.runtime.model_loader import Weights
from ggjit.runtime.network import Layer, Network
from ggjit.weights.decoder_mapper import MAX_EXPERTS, DecoderMapper
from ggjit.weights.mapping import MAX_LAYERS, Architecture, CheckpointMapping, Settings, TensorRule, in_layer, linear

_LETTERS = {"mamba": "M", "linear_attention": "M", "attention": "*", "full_attention": "*", "mlp": "-", "moe": "E"}


def _relu2(x: Tensor) -> Tensor:
    return ops.sqr(ops.relu(x))


def _mixture(weights: Weights, layer: str) -> Map:
    """The routed experts may work in a narrower, latent space. The router and the shared expert never do."""
    settings, width, shape = weights.settings, weights.width, ExpertShape.read(weights.settings)
    latent, hidden = settings.count("moe_latent_size", 0, least=0), settings.count("expert_shared_feed_forward_length")
    route = GroupRouter.load(weights.requiring("exp_probs_b.bias"), layer, shape, SIGMOID)
    experts = Experts.load(weights, layer, shape, _relu2, gated=False, width=latent)
    shared = load_mlp(weights, layer, _relu2, gated=False, hidden=hidden, suffix="_shexp")
    if not latent:
        return lambda x: experts(x, *route(x)) + shared(x)
    down = Linear.load(weights, f"{layer}.ffn_latent_down", latent, width)
    up = Linear.load(weights, f"{layer}.ffn_latent_up", width, latent)
    return lambda x: up(experts(down(x), *route(x))) + shared(x)


def load(weights: Weights) -> Network:
    settings = weights.settings
    eps = settings.optional_number("attention.layer_norm_epsilon") or weights.rms_eps
    settings.read.update(key for key in settings.values if key.startswith(("ssm.", "moe_")))  # even with no such layer

    def load_norm(weights: Weights, name: str) -> Norm:
        return Norm.load(weights, name, weights.width, eps)

    def layer(weights: Weights, name: str) -> Layer:
        own, norm = weights.settings, load_norm(weights, f"{name}.attn_norm")
        hidden, up = own.count("feed_forward_length", least=0), f"{name}.ffn_up.weight"
        if not hidden and up in weights:  # llama.cpp's converter may have given the size of experts only
            hidden = weights.find(up, None, weights.width).shape[0]
        if hidden:
            is_dense = up in weights or not own.get("expert_count")
            mlp = load_mlp(weights, name, _relu2, gated=False, hidden=hidden) if is_dense else _mixture(weights, name)
            return lambda x, batch, last: (kept := batch.wanted(x, last)) + mlp(norm(kept))
        shape = AttentionShape.read(own, weights.width) if own.count("attention.head_count_kv", least=0) else None
        mixer = Attention.load(weights, name, weights.width, shape, None) if shape else Mamba.load(weights, name, eps)
        return lambda x, batch, last: batch.wanted(x + mixer(norm(x), batch), last)

    return decoder(weights, layer, load_norm)


def _pattern(config: Settings) -> str:
    """A letter for each layer."""
    key = next((x for x in ("layers_block_type", "layer_types") if config.get(x)), "hybrid_override_pattern")
    kinds = config.get(key, "ME*-")
    if not isinstance(kinds, str | list) or not 0 < len(kinds) <= MAX_LAYERS:
        raise config.invalid(key, kinds, f"the kinds of up to {MAX_LAYERS:,} layers")
    letters = [_LETTERS.get(str(each), each) for each in kinds]
    if any(each not in _LETTERS.values() for each in letters):
        raise config.invalid(key, kinds, "made of M (mamba), * (attention), - (mlp) and E (moe)")
    return "".join(letters)


def _mlp(ending: str, source: str, width: int, hidden: int, bias: bool) -> list[TensorRule]:
    up = linear(f"ffn_up{ending}", f"{source}.up_proj", (hidden, width), bias)
    return up + linear(f"ffn_down{ending}", f"{source}.down_proj", (width, hidden), bias)


def _map_experts(model: DecoderMapper, bias: bool) -> tuple[dict[str, Any], list[TensorRule]]:
    config, width = model.config, model.width
    count = config.count("n_routed_experts", config.get("num_local_experts", 8), most=MAX_EXPERTS)
    hidden, shared = (config.count(f"moe{each}_intermediate_size", 7688) for each in ("", "_shared_expert"))
    latent = config.count("moe_latent_size", 0, least=0)
    settings = {
        "expert_count": count,
        "expert_used_count": config.count("num_experts_per_tok", 2, most=count),
        "expert_feed_forward_length": hidden,
        "expert_shared_feed_forward_length": shared,
        "expert_group_count": config.count("n_group", 1),
        "expert_group_used_count": config.count("topk_group", 1),
        "expert_weights_norm": config.flag("norm_topk_prob", True),
        "expert_weights_scale": config.number("routed_scaling_factor", 1.0),
        "moe_latent_size": latent,
    }
    router, *gated = replace(model, width=latent or width).experts(count, hidden, "mixer")
    rules = [
        replace(router, shape=(count, width)),
        TensorRule("exp_probs_b.bias", "mixer.gate.e_score_correction_bias", (count,)),
        *(each for each in gated if "gate" not in each.sources[0]),
        TensorRule("ffn_up_exps.weight", "mixer.experts.up_proj", (count, hidden, latent or width)),
        *_mlp("_shexp", "mixer.shared_experts", width, shared, bias),
    ]
    if latent:
        rules += linear("ffn_latent_down", "mixer.fc1_latent_proj", (latent, width), bias)
        rules += linear("ffn_latent_up", "mixer.fc2_latent_proj", (width, latent), bias)
    return settings, rules


def map_checkpoint(config: Settings) -> CheckpointMapping:
    pattern, eps = _pattern(config), config.number("layer_norm_epsilon", 1e-5)
    given = {"num_key_value_heads": 8, **config.values, "num_hidden_layers": len(pattern)}
    model = DecoderMapper.read(replace(config, values=given), config.count("attention_head_dim", 128))
    config.choice("mlp_hidden_act", "relu2")
    config.choice("mamba_hidden_act", "silu", "swish")

    def spelt(older: str, newer: str) -> str:
        return older if config.get(older) is not None else newer

    width, hidden, bias = model.width, config.count("intermediate_size", 21504), config.flag("mlp_bias")
    groups, taps = spelt("mamba_n_groups", "n_groups"), spelt("mamba_d_conv", "conv_kernel")
    sizes = {"mamba_num_heads": 128, groups: 8, "ssm_state_size": 128, taps: 4}
    shape = MambaShape.named(config, config.count("mamba_num_heads", 128) * config.count("mamba_head_dim", 64), **sizes)
    conv_bias, mamba_bias = config.flag(spelt("mamba_conv_bias", "use_conv_bias"), True), config.flag("use_bias")
    expert_settings, experts = _map_experts(model, bias) if "E" in pattern else ({}, [])
    attention = model.attention(False, False, paired=True)  # as llama.cpp's converter does, though nothing rotates
    blocks = {
        "M": shape.weights(width, "mixer", conv_bias, mamba_bias, mamba_bias),
        "*": [replace(each, source=each.sources[0].replace("self_attn", "mixer")) for each in attention],
        "-": _mlp("", "mixer", width, hidden, bias),
        "E": experts,
    }
    hidden_sizes = {"-": hidden, "E": expert_settings.get("expert_feed_forward_length")}
    settings = {
        **model.settings(context=4096),
        **shape.settings(config, spelt("mamba_dt_limit", "time_step_limit")),
        **expert_settings,
        **dict.fromkeys(("attention.layer_norm_epsilon", "attention.layer_norm_rms_epsilon"), eps),
        "attention.head_count_kv": [model.kv_heads * (each == "*") for each in pattern],
        "feed_forward_length": [hidden_sizes.get(each, 0) for each in pattern],
    }
    table, norm, output = model.outer_weights()  # "backbone.", in a published checkpoint, is a wrapper's prefix
    weights = [replace(table, source="model.embeddings.weight"), replace(norm, source="model.norm_f.weight"), output]
    for index, each in enumerate(pattern):
        weights += in_layer(index, [TensorRule("attn_norm.weight", "norm.weight", (width,)), *blocks[each]])
    return CheckpointMapping(settings, weights, ignored=["mtp.*"], architecture="nemotron_h" + "_moe" * bool(experts))


ARCHITECTURE = Architecture("nemotron_h", {"NemotronHForCausalLM": "nemotron_h"}, map_checkpoint)
