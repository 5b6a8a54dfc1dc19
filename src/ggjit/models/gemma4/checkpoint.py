"""Maps a Gemma 4 checkpoint, whose layers differ in their sizes and in which tensors they have, to GGUF."""

from dataclasses import replace
from typing import Any

import numpy as np

from ggjit.errors import UnsupportedError
from ggjit.nn.sliding_window import periodic, sliding_layers
from ggjit.weights import mapping
from ggjit.weights.decoder_mapper import MAX_EXPERTS, DecoderMapper
from ggjit.weights.mapping import PER_LAYER_TABLE, CheckpointMapping, Settings, TensorRule, in_layer, linear

PERIOD = 6
FULL_BASE, SLIDING_BASE = 1e6, 1e4
_STILL = 1e30  # llama.cpp's divisor for the frequencies of pairs that do not turn
_KINDS = ("full_attention", "sliding_attention")
_DEFAULTS = {
    "vocab_size": 262_144,
    "hidden_size": 2304,
    "intermediate_size": 9216,
    "num_hidden_layers": 30,
    "num_attention_heads": 8,
    "num_key_value_heads": 4,
    "head_dim": 256,
    "rope_parameters": {"full_attention": {"rope_type": "proportional", "partial_rotary_factor": 0.25}},
}
TOWERS = ("*vision_tower.*", "*audio_tower.*", "*embed_vision.*", "*embed_audio.*", "*vision_embedder.*")


def map_checkpoint(whole: Settings) -> CheckpointMapping:
    unified = "unified" in whole.get("model_type")  # which has neither per-layer inputs nor experts
    model = DecoderMapper.of_text(whole, _DEFAULTS, tied=True)
    config, width, depth = model.config, model.width, model.depth
    config.choice("hidden_activation", "gelu_pytorch_tanh", "gelu_new")
    config.choice("use_bidirectional_attention", None, "vision")
    slides = [*sliding_layers(config, periodic(PERIOD, depth))[:-1], False]  # transformers makes the last one full
    keys_as_values, bias = config.flag("attention_k_eq_v"), config.flag("attention_bias")
    layers = _layer_sizes(model, slides, keys_as_values)
    full, sliding = layers[-1], layers[slides.index(True)] if any(slides) else model
    shared = shared_layers(config, slides)
    hidden, doubled = config.count("intermediate_size"), config.flag("use_double_wide_mlp")
    hiddens = [hidden * (1 + (doubled and index >= depth - shared)) for index in range(depth)]
    size = 0 if unified else config.count("hidden_size_per_layer_input", 256, least=0)
    rope, computed = _rope(config, full.head, sliding.head)
    settings = {
        **full.settings(context=262_144 if unified else 131_072),
        **rope,
        "feed_forward_length": hiddens if doubled else hidden,
        "attention.head_count_kv": [each.kv_heads for each in layers],
        "attention.key_length_swa": sliding.head,
        "attention.value_length_swa": sliding.head,
        "attention.sliding_window": config.count("sliding_window", 1024 if unified else 512),
        "attention.sliding_window_pattern": slides,
        "attention.shared_kv_layers": shared,
        "embedding_length_per_layer_input": size,
    }
    if cap := config.optional_number("final_logit_softcapping"):
        settings["final_logit_softcapping"] = cap

    weights = model.outer_weights()
    common = [*model.norms_on_both_sides(), TensorRule("layer_output_scale.weight", "layer_scalar", (1,))]
    if size:
        rows = config.count("vocab_size_per_layer_input", 262_144, least=model.vocab)
        outer, inner_rules = per_layer_rules(model, size, rows)
        weights, common = weights + outer, common + inner_rules
    if not unified and config.flag("enable_moe_block"):
        count, inner = config.count("num_experts", most=MAX_EXPERTS), config.count("moe_intermediate_size")
        used = config.count("top_k_experts", most=count)
        settings |= {"expert_count": count, "expert_used_count": used, "expert_feed_forward_length": inner}
        common += _experts(count, inner, width)
    for index, layer in enumerate(layers):
        attention = layer.attention(bias, bias) + layer.head_norms()
        if keys_as_values and not slides[index]:
            attention = [each for each in attention if not each.name.startswith("attn_v")]
        attention = sharing(attention) if index >= depth - shared else attention
        weights += in_layer(index, common + attention + model.mlp(hiddens[index]))
    return CheckpointMapping(settings, weights, computed, TOWERS)


def shared_layers(config: Settings, slides: list[bool]) -> int:
    shared = config.count("num_kv_shared_layers", 0, least=0, most=len(slides) - 1)
    if set(slides[: len(slides) - shared]) != set(slides):
        raise config.invalid("num_kv_shared_layers", shared, "small enough to leave each kind of layer a cache")
    return shared


def sharing(attention: list[TensorRule]) -> list[TensorRule]:
    """Published checkpoints have keys and values in a layer that reads another's, and newer ones do not."""
    return [replace(each, optional=each.name.startswith(("attn_k", "attn_v"))) for each in attention]


def per_layer_rules(model: DecoderMapper, size: int, rows: int) -> tuple[list[TensorRule], list[TensorRule]]:
    """Those outside the layers, with the table first, and those of a layer."""
    total, width = model.depth * size, model.width
    return [
        TensorRule(PER_LAYER_TABLE, "model.embed_tokens_per_layer.weight", (rows, total)),
        TensorRule("per_layer_proj_norm.weight", "model.per_layer_projection_norm.weight", (size,)),
        *linear("per_layer_model_proj", "model.per_layer_model_projection", (total, width)),
    ], [
        *linear("inp_gate", "per_layer_input_gate", (size, width)),
        *linear("proj", "per_layer_projection", (width, size)),
        TensorRule("post_norm.weight", "post_per_layer_input_norm.weight", (width,)),
    ]


def _layer_sizes(model: DecoderMapper, slides: list[bool], keys_as_values: bool) -> list[DecoderMapper]:
    """Newer configs list what differs in each layer. Older ones have two keys for the full layers."""
    config = model.config
    if "per_layer_config" in config.values:
        listed = config.section("per_layer_config")
        own = {key.lstrip("0") or "0": listed.section(key).values for key in listed.values}
        changes = [own.pop(str(index), {}) for index in range(model.depth)]
        if other := min(
            {*own, *(key for each in changes for key in each)} - {"head_dim", "num_key_value_heads"}, default=None
        ):
            raise UnsupportedError(f"{listed.origin} has {other!r:.80}; only a layer's heads may differ in ggjit")
    else:
        heads = config.count("num_global_key_value_heads", model.kv_heads) if keys_as_values else model.kv_heads
        full = {"head_dim": config.count("global_head_dim", 512), "num_key_value_heads": heads}
        changes = [{} if each else full for each in slides]
    layers = [DecoderMapper.read(replace(config, values={**config.values, **each})) for each in changes]
    if len({(each, layer.head) for each, layer in zip(slides, layers, strict=True)}) > len(set(slides)):
        raise UnsupportedError(f"per_layer_config in {config.origin} gives layers of one kind different head_dim")
    return layers


def _rope(config: Settings, full_size: int, sliding_size: int) -> tuple[dict[str, Any], mapping.Computed]:
    """Proportional RoPE has the frequencies of a whole head, and turns only the fastest pairs."""
    full, sliding = (config.section("rope_parameters").section(kind) for kind in _KINDS)
    mapping.rope_type(sliding)
    divisors = np.ones(full_size // 2, np.float32)
    if mapping.rope_type(full, "proportional", "linear") != "default":
        divisors *= full.number("factor", 1.0)
        if full.get("rope_type") != "proportional":
            full.choice("partial_rotary_factor", 1)
        divisors[int(min(full.number("partial_rotary_factor", 1.0), 1) * full_size // 2) :] = _STILL
    settings = {
        "rope.dimension_count": full_size,
        "rope.dimension_count_swa": sliding_size,
        "rope.freq_base": full.number("rope_theta", FULL_BASE),
        "rope.freq_base_swa": sliding.number("rope_theta", SLIDING_BASE),
    }
    return settings, {"rope_freqs.weight": divisors}


def _experts(count: int, hidden: int, width: int) -> list[TensorRule]:
    norms = {"pre_ffw_norm_2": "pre", "post_ffw_norm_1": "post", "post_ffw_norm_2": "post"}
    return [
        *linear("ffn_gate_inp", "router.proj", (count, width), transform=mapping.to_f32),
        TensorRule("ffn_gate_inp.scale", "router.scale", (width,)),
        TensorRule("ffn_down_exps.scale", "router.per_expert_scale", (count,)),
        TensorRule("ffn_gate_up_exps.weight", "experts.gate_up_proj", (count, 2 * hidden, width)),
        TensorRule("ffn_down_exps.weight", "experts.down_proj", (count, width, hidden)),
        *(TensorRule(f"{x}.weight", f"{y}_feedforward_layernorm_{x[-1]}.weight", (width,)) for x, y in norms.items()),
    ]
