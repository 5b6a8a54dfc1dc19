"""Gemma 3: sliding and full layers, each kind with its own RoPE, and a norm on both sides of every block."""

from dataclasses import replace
from typing import Any

from ggjit import ops
from ggjit.errors import UnsupportedError
from ggjit.nn.attention import Attention, AttentionShape
from ggjit.nn.decoder import DecoderLayer, decoder
from ggjit.nn.decoder_config import DecoderConfig
from ggjit.nn.linear import GatedMlp, Norm
from ggjit.nn.rotary import Rotary
from ggjit.nn.sliding_window import SIZE, layer_windows, periodic_settings
from ggjit.ops import Tensor
from ggjit.runtime.model_loader import Weights
from ggjit.runtime.network import Network
from ggjit.weights import mapping
from ggjit.weights.mapping import Architecture, CheckpointMapping, Config, Weight

_PERIOD = 6
_FULL_BASE, _SLIDING_BASE = 1e6, 1e4


def _score_divisor(depth: int, width: int, heads: int, head: int) -> int:
    """Attention's scores are divided by its root. No file has it: the 27B model is known by its depth."""
    return max(width // heads, 1) if depth == 62 else head


def load(weights: Weights) -> Network:
    settings = weights.settings
    width, hidden = settings.count("embedding_length"), settings.count("feed_forward_length")
    shape, eps = AttentionShape.read(settings, width), settings.number("attention.layer_norm_rms_epsilon")
    windows = layer_windows(weights, _PERIOD, 0)
    if not settings.flag("attention.causal", True):  # the file's window is then the sum of both sides
        windows = {name: size and max(size // 2, 1) for name, size in windows.items()}
    scale = _score_divisor(len(windows), width, shape.heads, shape.size) ** -0.5
    full = Rotary.load(weights, shape.size, "neox", _FULL_BASE)
    base = settings.number("rope.freq_base_swa", _SLIDING_BASE)
    sliding = Rotary({"n_dims": full.options["n_dims"], "mode": "neox", "freq_base": base})  # never scaled

    def layer(name: str, window: int) -> DecoderLayer:
        rotary = sliding if window else full
        attention = Attention.load(weights, name, width, shape, rotary, norm_eps=eps, window=window, scale=scale)
        mlp = GatedMlp.load(weights, name, width, hidden, ops.geglu)
        before_attention, after_attention, before_mlp, after_mlp = (
            Norm.load(weights, f"{name}.{each}_norm", width, eps)
            for each in ("attn", "post_attention", "ffn", "post_ffw")
        )
        return DecoderLayer(
            before_attention,
            lambda x, batch: after_attention(attention(x, batch)),
            before_mlp,
            lambda x: after_mlp(mlp(x)),
        )

    plain = decoder(weights, width, eps, list(map(layer, weights.layer_names(), windows.values())))
    network = replace(plain, embed=lambda batch: plain.embed(batch) * width**0.5)
    if not settings.get("final_logit_softcapping"):
        return network
    cap = settings.number("final_logit_softcapping")
    return replace(network, head=lambda x: ops.tanh(plain.head(x) * (1 / cap)) * cap)


# The text_config of a published multimodal checkpoint has only what differs from these.
_DEFAULTS = {
    "vocab_size": 262_208,
    "hidden_size": 2304,
    "intermediate_size": 9216,
    "num_hidden_layers": 26,
    "num_attention_heads": 8,
    "num_key_value_heads": 4,
    "head_dim": 256,
    "max_position_embeddings": 131_072,
    "query_pre_attn_scalar": 256,
    "sliding_window": 4096,
}
_IGNORED = ("*vision_tower.*", "*multi_modal_projector.*", "*.rotary_emb.inv_freq")


def _rope(config: Config, head: int) -> dict[str, Any]:
    """Newer configs have a section for each kind of layer. In older ones, the usual keys are for the full layers."""
    sections = config.section("rope_parameters")
    for key in sections.values.keys() - {"full_attention", "sliding_attention"}:
        if sections.get(key) is not None:
            raise UnsupportedError(f"{sections.origin} has {key!r:.80}, not full_attention or sliding_attention")
    sliding = sections.section("sliding_attention")
    sliding.choice("rope_type" if sliding.get("rope_type") else "type", "default")
    full = {**sections.section("full_attention").values, **config.section("rope_scaling").values}
    if config.section("rope_scaling").get("type"):
        full["rope_type"] = config.section("rope_scaling").get("rope_type", full["type"])
    Config(full, config.origin).choice("rope_type", "default", "linear", "yarn")
    for section in (sliding, Config(full, config.origin)):
        section.choice("partial_rotary_factor", 1)
    of_full = replace(config, values={**config.values, "rope_scaling": full, "rope_parameters": None})
    base = sliding.number("rope_theta", config.number("rope_local_base_freq", _SLIDING_BASE))
    return {**mapping.rope(of_full, head, _FULL_BASE)[0], "rope.freq_base_swa": base}


def _plus_one(weight: Tensor) -> Tensor:
    return weight.astype("f32") + 1.0


def _translate(whole: Config) -> CheckpointMapping:
    config = mapping.text_config(whole)
    tied = whole.flag("tie_word_embeddings", config.flag("tie_word_embeddings", True))
    config = replace(config, values={**_DEFAULTS, **config.values, "tie_word_embeddings": tied})
    model, hidden = DecoderConfig.read(config), config.count("intermediate_size")
    config.choice("hidden_activation", "gelu_pytorch_tanh", "gelu_new")
    config.choice("attn_logit_softcapping", None)
    settings = {
        **model.settings(),
        "feed_forward_length": hidden,
        **periodic_settings(config, model.depth, config.count("sliding_window_pattern", _PERIOD)),
        **_rope(config, model.head),
    }
    if config.flag("use_bidirectional_attention"):
        settings["attention.causal"] = False
    elif not (whole.flag("is_causal", True) and config.flag("is_causal", True)):
        settings[SIZE] *= 2  # the config's window is then each side's
    if config.get("final_logit_softcapping"):
        settings["final_logit_softcapping"] = config.number("final_logit_softcapping")
    # What a reader of the file cannot infer goes into the queries' norm. It is 1 in Google's models.
    inferred = _score_divisor(model.depth, model.width, model.heads, model.head)
    gain = (inferred / config.number("query_pre_attn_scalar")) ** 0.5
    norms = {
        "ffn_norm": ("pre_feedforward_layernorm", model.width, _plus_one),
        "post_ffw_norm": ("post_feedforward_layernorm", model.width, _plus_one),
        "attn_q_norm": ("self_attn.q_norm", model.head, lambda weight: _plus_one(weight) * gain),
        "attn_k_norm": ("self_attn.k_norm", model.head, _plus_one),
    }

    weights, bias = model.ends(norm=_plus_one), config.choice("attention_bias", False)
    for block, layer in model.layers():
        weights += model.norms(block, layer, "post_attention_norm", _plus_one)
        weights += [*model.attention(block, layer, bias, bias), *model.mlp(block, f"{layer}.mlp", hidden)]
        for name, (source, size, transform) in norms.items():
            weights.append(Weight(f"{block}.{name}.weight", f"{layer}.{source}.weight", (size,), transform))
    return CheckpointMapping(settings, weights, ignored=_IGNORED)


_CLASSES = {"Gemma3ForCausalLM": "gemma3_text", "Gemma3ForConditionalGeneration": "gemma3"}
CHECKPOINT = Architecture("gemma3", _CLASSES, _translate)
