"""What Qwen2, Qwen3 and Qwen3-MoE have in common: Llama's layers, with RoPE over the halves of a head."""

from collections.abc import Callable
from typing import Any

from ggjit.nn.attention import Attention, AttentionShape
from ggjit.nn.decoder import DecoderLayer, Map, decoder
from ggjit.nn.decoder_config import DecoderConfig
from ggjit.nn.linear import GatedMlp, Norm
from ggjit.nn.rotary import Rotary
from ggjit.nn.sliding_window import layer_windows, sliding_layers, window_settings
from ggjit.runtime.model_loader import Weights
from ggjit.runtime.network import Network
from ggjit.weights import mapping
from ggjit.weights.mapping import CheckpointMapping, Config, Weight

WINDOW = 4096  # where a config asks for one and gives no size


def gated_mlp(weights: Weights, layer: str, width: int) -> Map:
    return GatedMlp.load(weights, layer, width, weights.settings.count("feed_forward_length"))


def network(weights: Weights, head_norms: bool, mlp: Callable[[Weights, str, int], Map] = gated_mlp) -> Network:
    settings = weights.settings
    width, eps = settings.count("embedding_length"), settings.number("attention.layer_norm_rms_epsilon")
    shape, windows = AttentionShape.read(settings, width), layer_windows(weights)
    rotary, norm_eps = Rotary.load(weights, shape.size, "neox"), eps if head_norms else None
    # Some models under these names have no biases, but none has only some of these.
    biases = [f"attn_{each}.bias" for each in ("q", "k", "v", "qkv")]
    if any(f"{name}.{bias}" in weights for name in windows for bias in biases):
        weights.require(*biases)

    def layer(name: str) -> DecoderLayer:
        return DecoderLayer(
            Norm.load(weights, f"{name}.attn_norm", width, eps),
            Attention.load(weights, name, width, shape, rotary, norm_eps=norm_eps, window=windows[name]),
            Norm.load(weights, f"{name}.ffn_norm", width, eps),
            mlp(weights, name, width),
        )

    return decoder(weights, width, eps, [layer(name) for name in weights.layer_names()])


def has_window(config: Config) -> bool:
    return config.flag("use_sliding_window") and config.values.get("sliding_window", WINDOW) is not None


def translation(
    model: DecoderConfig, slides: list[bool], own: dict[str, Any], weights: list[Weight]
) -> CheckpointMapping:
    """With the settings and weights that all three have."""
    config = model.config
    config.choice("hidden_act", "silu", "swish")
    for place in (config, mapping.rope_section(config)):
        place.choice("partial_rotary_factor", 1)
    if any(slides) and not has_window(config):
        raise config.invalid("layer_types", config.get("layer_types"), "all full_attention, as it has no window")
    rope, computed = mapping.rope(config, model.head)
    settings = {**model.settings(32768), **rope, **window_settings(config, slides, WINDOW), **own}
    norms = [weight for names in model.layers() for weight in model.norms(*names)]
    return CheckpointMapping(settings, [*model.ends(), *norms, *weights], computed, ignored=["*.rotary_emb.inv_freq"])


def dense_translation(model: DecoderConfig, attention: Callable[[str, str], list[Weight]]) -> CheckpointMapping:
    config, weights = model.config, []
    hidden = config.count("intermediate_size")
    first = config.count("max_window_layers", 28, least=0) if has_window(config) else model.depth
    late = [number >= first for number in range(model.depth)]
    for block, layer in model.layers():
        weights += [*attention(block, layer), *model.mlp(block, f"{layer}.mlp", hidden)]
    slides = sliding_layers(config, late)
    return translation(model, slides, {"feed_forward_length": hidden}, weights)


def normed_attention(model: DecoderConfig, block: str, layer: str) -> list[Weight]:
    bias = model.config.flag("attention_bias")
    return model.attention(block, layer, bias, bias) + [
        Weight(f"{block}.attn_{each}_norm.weight", f"{layer}.self_attn.{each}_norm.weight", (model.head,))
        for each in "qk"
    ]
