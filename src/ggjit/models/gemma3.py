"""Gemma 3: sliding and full layers, each kind with its own RoPE, and a norm on both sides of every block."""

from ggjit import ops
from ggjit.nn.attention import Attention, AttentionShape
from ggjit.nn.decoder import DecoderLayer, decoder
from ggjit.nn.linear import GatedMlp
from ggjit.nn.rotary import Rotary
from ggjit.nn.sliding_window import SIZE, layer_windows, periodic_settings, rope_of_each_kind
from ggjit.runtime.model_loader import Weights
from ggjit.runtime.network import Network
from ggjit.weights.decoder_mapper import DecoderMapper
from ggjit.weights.mapping import Architecture, CheckpointMapping, Settings, TensorRule, in_every_layer, plus_one

_PERIOD = 6
_FULL_BASE, _SLIDING_BASE = 1e6, 1e4


def _score_divisor(depth: int, width: int, heads: int, head: int) -> int:
    """Attention's scores are divided by the root of this. No file has it, so the 27B model is known by its depth."""
    return max(width // heads, 1) if depth == 62 else head


def load(weights: Weights) -> Network:
    settings, width = weights.settings, weights.width
    shape, eps = AttentionShape.read(settings, width), weights.rms_eps
    windows = layer_windows(weights, _PERIOD, 0)
    if not settings.flag("attention.causal", True):  # the file's window is then the sum of both sides
        windows = {name: size and max(size // 2, 1) for name, size in windows.items()}
    scale = _score_divisor(len(windows), width, shape.heads, shape.size) ** -0.5
    settings.expect("attention.scale", scale)
    settings.expect("embedding_scale", width**0.5)
    settings.choice("hidden_activation", "gelu_pytorch_tanh")
    full = Rotary.load(weights, shape.size, "neox", _FULL_BASE)
    sliding = Rotary.sliding(settings, full.options["n_dims"], _SLIDING_BASE)

    def layer(weights: Weights, name: str) -> DecoderLayer:
        window, rotary = windows[name], sliding if windows[name] else full
        attention = Attention.load(weights, name, width, shape, rotary, norm_eps=eps, window=window, scale=scale)
        mlp = GatedMlp.load(weights, name, ops.geglu)
        return DecoderLayer.load(weights, name, attention, mlp, post_norms=True)

    cap = settings.optional_number("final_logit_softcapping")
    return decoder(weights, layer, embedding_scale=width**0.5, soft_cap=cap)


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


def map_checkpoint(whole: Settings) -> CheckpointMapping:
    model = DecoderMapper.of_text(whole, _DEFAULTS, tied=True)
    config, hidden = model.config, model.config.count("intermediate_size")
    config.choice("hidden_activation", "gelu_pytorch_tanh", "gelu_new")
    config.choice("attn_logit_softcapping", None)
    settings = {
        **model.settings(),
        "feed_forward_length": hidden,
        **periodic_settings(config, model.depth, config.count("sliding_window_pattern", _PERIOD)),
        **rope_of_each_kind(config, model.head, _FULL_BASE, config.number("rope_local_base_freq", _SLIDING_BASE)),
    }
    if config.flag("use_bidirectional_attention"):
        settings["attention.causal"] = False
    elif not (whole.flag("is_causal", True) and config.flag("is_causal", True)):
        settings[SIZE] *= 2  # the config's window is then each side's
    if cap := config.optional_number("final_logit_softcapping"):
        settings["final_logit_softcapping"] = cap
    # GGUF has no key for query_pre_attn_scalar, so any difference is folded into the queries' norm. Google's have none.
    inferred = _score_divisor(model.depth, model.width, model.heads, model.head)
    gain = (inferred / config.number("query_pre_attn_scalar")) ** 0.5
    bias = config.flag("attention_bias")
    layer = [
        *model.norms_on_both_sides(plus_one),
        *model.attention(bias, bias),
        *model.mlp(hidden),
        TensorRule("attn_q_norm.weight", "self_attn.q_norm.weight", (model.head,), lambda x: plus_one(x) * gain),
        TensorRule("attn_k_norm.weight", "self_attn.k_norm.weight", (model.head,), plus_one),
    ]
    weights = model.outer_weights(norm=plus_one) + in_every_layer(model.depth, layer)
    return CheckpointMapping(settings, weights, ignored=["*vision_tower.*", "*multi_modal_projector.*"])


_CLASSES = {"Gemma3ForCausalLM": "gemma3_text", "Gemma3ForConditionalGeneration": "gemma3"}
ARCHITECTURE = Architecture("gemma3", _CLASSES, map_checkpoint)
