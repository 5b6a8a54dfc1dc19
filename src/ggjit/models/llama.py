"""Llama, and the models that share its name in GGUF: SmolLM, TinyLlama, Mistral, Mixtral."""

from collections.abc import Callable
from dataclasses import replace

from ggjit.nn.attention import Attention, AttentionShape
from ggjit.nn.decoder import DecoderLayer, Map, decoder
from ggjit.nn.experts import Mixture
from ggjit.nn.linear import GatedMlp
from ggjit.nn.rotary import Rotary
from ggjit.nn.sliding_window import PATTERN, SIZE, layer_windows, sliding_layers
from ggjit.runtime.model_loader import Weights
from ggjit.runtime.network import Network
from ggjit.weights.decoder_mapper import MAX_EXPERTS, DecoderMapper
from ggjit.weights.mapping import Architecture, CheckpointMapping, Settings, in_every_layer

# transformers' own, which the text_config of a model with images may leave out.
_TEXT_DEFAULTS = {"vocab_size": 32000, "hidden_size": 4096, "intermediate_size": 11008, "num_hidden_layers": 32}
_TEXT_DEFAULTS |= {"num_attention_heads": 32}
_MISTRALS = ("mistral", "ministral")  # only these follow layer_types


def load_mlp(weights: Weights, name: str) -> Map:
    return Mixture.load(weights, name) if weights.settings.get("expert_count") else GatedMlp.load(weights, name)


def load(weights: Weights, mlp: Callable[[Weights, str], Map] = load_mlp) -> Network:
    shape = AttentionShape.read(weights.settings, weights.width)
    rotary, windows = Rotary.load(weights, shape.size, "normal"), layer_windows(weights, 0, 0)

    def layer(weights: Weights, name: str) -> DecoderLayer:  # (tokens, width) -> (tokens, width)
        attention = Attention.load(weights, name, weights.width, shape, rotary, window=windows[name])
        return DecoderLayer.load(weights, name, attention, mlp(weights, name))

    return decoder(weights, layer)  # (tokens,) ids -> (rows, vocab) logits


def map_checkpoint(config: Settings) -> CheckpointMapping:
    if config.get("model_type") in ("idefics3", "smolvlm"):
        text = DecoderMapper.of_text(config, {**_TEXT_DEFAULTS, "model_type": "llama"}).config
        text.choice("model_type", "llama")
        return replace(map_checkpoint(text), ignored=["*vision_model.*", "*connector.*"])
    if (kind := config.get("model_type")) != "llama":
        config = config.with_defaults({"num_key_value_heads": 8, "max_position_embeddings": 131_072})
    model, hidden = DecoderMapper.read(config), config.count("intermediate_size")
    config.choice("hidden_act", "silu", "swish")
    rope, computed = model.full_rope(1e6 if kind == "mixtral" else 1e4)
    settings = {**model.settings(eps=1e-5 if kind == "mixtral" else 1e-6), "feed_forward_length": hidden, **rope}
    # Mistral has a window of 4096 unless its config gives another, or an explicit null.
    usual = 4096 * (kind in _MISTRALS and "sliding_window" not in config.values)
    window = config.count("sliding_window", usual, least=0)
    if kind != "llama" and 0 < window < settings["context_length"]:
        settings[SIZE] = window
        if kind in _MISTRALS and not all(slides := sliding_layers(config, [True] * model.depth)):
            settings[PATTERN] = slides

    bias = config.flag("attention_bias")
    layer = model.norms() + model.attention(bias, bias, paired=True)
    if kind == "mixtral":
        experts = config.count("num_local_experts", 8, most=MAX_EXPERTS)
        settings |= {"expert_count": experts, "expert_used_count": config.count("num_experts_per_tok", 2, most=experts)}
        for source in ("block_sparse_moe", "mlp"):  # the older name, and the newer
            layer += model.experts(experts, hidden, source, "w1 w3 w2")
    else:
        layer += model.mlp(hidden, bias=config.flag("mlp_bias"))
    return CheckpointMapping(settings, model.outer_weights() + in_every_layer(model.depth, layer), computed)


_CLASSES = {
    "LlamaForCausalLM": "llama",
    "LLaMAForCausalLM": "llama",
    "MistralForCausalLM": "mistral",
    "MinistralForCausalLM": "ministral",
    "MixtralForCausalLM": "mixtral",
    "Idefics3ForConditionalGeneration": "idefics3",
    "SmolVLMForConditionalGeneration": "smolvlm",
}
ARCHITECTURE = Architecture("llama", _CLASSES, map_checkpoint)
