"""Llama, and the models that share its name in GGUF: SmolLM, TinyLlama, Mistral, Mixtral."""

from ggjit.nn.attention import Attention, AttentionShape
from ggjit.nn.decoder import DecoderLayer, decoder
from ggjit.nn.decoder_config import DecoderConfig
from ggjit.nn.experts import MAX_EXPERTS, Mixture
from ggjit.nn.linear import GatedMlp, Norm
from ggjit.nn.rotary import Rotary
from ggjit.nn.sliding_window import PATTERN, SIZE, layer_windows, sliding_layers
from ggjit.runtime.model_loader import Weights
from ggjit.runtime.network import Network
from ggjit.weights import mapping
from ggjit.weights.mapping import Architecture, CheckpointMapping, Config, Weight


def load(weights: Weights) -> Network:
    settings = weights.settings
    width, hidden = settings.count("embedding_length"), settings.count("feed_forward_length")
    shape, eps = AttentionShape.read(settings, width), settings.number("attention.layer_norm_rms_epsilon")
    rotary, windows = Rotary.load(weights, shape.size, "normal"), layer_windows(weights, 0, 0)

    def layer(name: str) -> DecoderLayer:
        return DecoderLayer(
            Norm.load(weights, f"{name}.attn_norm", width, eps),
            Attention.load(weights, name, width, shape, rotary, window=windows[name]),
            Norm.load(weights, f"{name}.ffn_norm", width, eps),
            Mixture.load(weights, name, width)
            if settings.get("expert_count")
            else GatedMlp.load(weights, name, width, hidden),
        )

    return decoder(weights, width, eps, [layer(name) for name in weights.layer_names()])


def _translate(config: Config) -> CheckpointMapping:
    model, hidden = DecoderConfig.read(config), config.count("intermediate_size")
    config.choice("hidden_act", "silu", "swish")
    for place in (config, mapping.rope_section(config)):
        place.choice("partial_rotary_factor", 1)
    kind = config.get("model_type")
    rope_settings, computed = mapping.rope(config, model.head, 1e6 if kind == "mixtral" else 1e4)
    settings = {
        **model.settings(eps=1e-5 if kind == "mixtral" else 1e-6),
        "feed_forward_length": hidden,
        **rope_settings,
    }
    # Mistral has a window of 4096 unless its config gives another, or an explicit null.
    window = config.count(
        "sliding_window", 4096 * (kind in ("mistral", "ministral") and "sliding_window" not in config.values), least=0
    )
    if kind != "llama" and 0 < window < settings["context_length"]:
        settings[SIZE] = window
        if kind != "mixtral" and not all(slides := sliding_layers(config, [True] * model.depth)):  # as in Ministral
            settings[PATTERN] = slides
    if experts := config.count("num_local_experts", 8, most=MAX_EXPERTS) if kind == "mixtral" else 0:
        settings |= {"expert_count": experts, "expert_used_count": config.count("num_experts_per_tok", 2, most=experts)}

    weights, bias = model.ends(), config.flag("attention_bias")
    for block, layer in model.layers():
        weights += [*model.norms(block, layer), *model.attention(block, layer, bias, bias, paired=True)]
        if not experts:
            weights += model.mlp(block, f"{layer}.mlp", hidden, config.flag("mlp_bias"))
        for source in (f"{layer}.block_sparse_moe", f"{layer}.mlp") if experts else ():
            weights.append(Weight(f"{block}.ffn_gate_inp.weight", f"{source}.gate.weight", (experts, model.width)))
            weights += model.experts(block, f"{source}.experts", experts, hidden, "w1 w3 w2")
    return CheckpointMapping(settings, weights, computed, ignored=["*.rotary_emb.inv_freq"])


_CLASSES = {
    "LlamaForCausalLM": "llama",
    "LLaMAForCausalLM": "llama",
    "MistralForCausalLM": "mistral",
    "MinistralForCausalLM": "ministral",
    "MixtralForCausalLM": "mixtral",
}
CHECKPOINT = Architecture("llama", _CLASSES, _translate)
