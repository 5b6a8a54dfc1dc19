"""nomic-bert: BERT with RoPE in place of learned positions, a gated MLP and no biases."""

from collections.abc import Callable
from dataclasses import replace

from ggjit.errors import UnsupportedError
from ggjit.nn.attention import Attention, AttentionShape
from ggjit.nn.decoder import Map
from ggjit.nn.encoder import ACTIVATIONS, activation, encoder
from ggjit.nn.linear import GatedMlp
from ggjit.nn.rotary import Rotary
from ggjit.runtime.model_loader import Weights
from ggjit.runtime.network import Network
from ggjit.weights import mapping
from ggjit.weights.encoder_mapper import EncoderMapper
from ggjit.weights.mapping import Architecture, CheckpointMapping, Settings, in_every_layer, linear

BASE = 1000.0
# Nomic's own code has GPT-2's keys. Newer configs have transformers' too, which then count.
_KEYS = {
    "n_embd": "hidden_size",
    "n_layer": "num_hidden_layers",
    "n_head": "num_attention_heads",
    "n_inner": "intermediate_size",
    "layer_norm_epsilon": "layer_norm_eps",
    "rotary_emb_base": "rope_theta",
    "max_trained_positions": "max_position_embeddings",
}
_SWITCHED_OFF = (
    "prenorm causal parallel_block use_rms_norm rotary_emb_interleaved qkv_proj_bias mlp_fc1_bias mlp_fc2_bias"
)


def _gated_mlp(weights: Weights, name: str) -> Map:
    return GatedMlp.load(weights, name, ACTIVATIONS[activation(weights.settings, "silu")][1])


def load(weights: Weights, mlp: Callable[[Weights, str], Map] = _gated_mlp) -> Network:
    settings, width = weights.settings, weights.width
    settings.choice("attention.causal", False)
    shape = AttentionShape.read(settings, width)
    rotary = Rotary.load(weights, shape.size, "neox", BASE)

    def blocks(weights: Weights, name: str) -> tuple[Attention, Map]:
        return Attention.load(weights, name, width, shape, rotary, causal=False), mlp(weights, name)

    return encoder(weights, blocks)


def _with_usual_keys(config: Settings) -> Settings:
    """Both codes may scale RoPE beyond the trained length. The context ends there, so that scaling is dropped."""
    values = {usual: config.get(own) for own, usual in _KEYS.items() if config.get(own) is not None}
    values.setdefault("max_position_embeddings", min(config.count("n_positions", 2048), 2048))
    rope = config.section("rope_parameters")
    unscaled = {"rope_parameters": {"rope_theta": rope.get("rope_theta")}} if rope.get("rope_type") == "dynamic" else {}
    return replace(config, values={**values, **config.values, **unscaled})


def map_checkpoint(config: Settings, classifier: bool = False) -> CheckpointMapping:
    if config.get("moe_every_n_layers"):
        raise UnsupportedError(f"{config.origin} sets moe_every_n_layers; ggjit runs that model from its GGUF file")
    for key in _SWITCHED_OFF.split():
        config.choice(key, False)
    config.choice("rotary_emb_fraction", 1)
    config.choice("rotary_emb_scale_base", None)
    config.choice("activation_function", "swiglu")
    model = EncoderMapper.read(config := _with_usual_keys(config), vocab_size=30528)
    width, hidden = model.width, model.hidden
    head = config.count("head_dim", width // model.heads, most=mapping.MAX_HEAD_SIZE)
    rope, computed = mapping.rope(config, head, BASE)
    settings = model.settings(config.number("layer_norm_eps", 1e-12), activation(config, "silu", "hidden_act"))
    settings |= {**rope, "attention.key_length": head, "attention.value_length": head}
    inner = model.heads * head
    layer = [
        *linear("attn_qkv", "attn.Wqkv", (3 * inner, width)),
        *linear("attn_output", "attn.out_proj", (width, inner)),
        *model.norm("attn_output_norm", "norm1"),
        *linear("ffn_up", "mlp.fc11", (hidden, width)),
        *linear("ffn_gate", "mlp.fc12", (hidden, width)),
        *linear("ffn_down", "mlp.fc2", (width, hidden)),
        *model.norm("layer_output_norm", "norm2"),
    ]
    weights = [
        model.table(),
        model.types(),
        *model.norm("token_embd_norm", "emb_ln"),
        *in_every_layer(model.depth, layer, "encoder.layers"),
        *model.classifier("pooler.dense", "classifier") * classifier,
    ]
    return CheckpointMapping(settings, weights, computed, ignored=["pooler.*", "cls.*"])


_CLASSES = dict.fromkeys((f"NomicBertFor{each}" for each in ("MaskedLM", "SequenceClassification")), "nomic_bert")
ARCHITECTURE = Architecture("nomic-bert", _CLASSES, map_checkpoint)
