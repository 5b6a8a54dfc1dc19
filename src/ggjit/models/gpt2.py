"""GPT-2: LayerNorm, learned positions, and a bias on every linear layer."""

from dataclasses import replace

from ggjit import ops
from ggjit.nn.attention import Attention, AttentionShape
from ggjit.nn.decoder import DecoderLayer, decoder
from ggjit.nn.gpt2_block import LayerNorm, Mlp, load_positions
from ggjit.runtime.model_loader import Weights
from ggjit.runtime.network import Network
from ggjit.weights.mapping import (
    MAX_LAYERS,
    Architecture,
    CheckpointMapping,
    Settings,
    TensorRule,
    in_every_layer,
    to_f32,
)


def load(weights: Weights) -> Network:
    shape, positions = AttentionShape.read(weights.settings, weights.width), load_positions(weights)
    weights.settings.choice("hidden_activation", "gelu_new", "gelu_pytorch_tanh")

    def layer(weights: Weights, name: str) -> DecoderLayer:
        return DecoderLayer(
            LayerNorm.load(weights, f"{name}.attn_norm"),
            Attention.load(weights, name, weights.width, shape, None),
            LayerNorm.load(weights, f"{name}.ffn_norm"),
            Mlp.load(weights, name, ops.gelu),
        )

    network = decoder(weights.requiring(".bias", ".attn_qkv.weight"), layer, LayerNorm.load)
    return replace(network, embed=lambda batch: network.embed(batch) + positions(batch.positions))  # (tokens, width)


# transformers takes the names that other models have in place of GPT-2's own.
_SYNONYMS = {
    "hidden_size": "n_embd",
    "max_position_embeddings": "n_positions",
    "num_attention_heads": "n_head",
    "num_hidden_layers": "n_layer",
}


def map_checkpoint(config: Settings) -> CheckpointMapping:
    renamed = {own: config.get(usual) for usual, own in _SYNONYMS.items() if config.get(usual) is not None}
    config = replace(config, values={**config.values, **renamed})
    vocab, width, heads = config.count("vocab_size", 50257), config.count("n_embd", 768), config.count("n_head", 12)
    depth, hidden = config.count("n_layer", 12, most=MAX_LAYERS), config.count("n_inner", 4 * width)
    context = config.count("n_positions", 1024)
    if width % heads:
        raise config.invalid("n_head", heads, f"a divisor of the width, {width}")
    config.choice("activation_function", "gelu_new", "gelu_pytorch_tanh", "gelu_fast")  # one formula, spelt three ways
    config.choice("scale_attn_weights", True)
    config.choice("scale_attn_by_inverse_layer_idx", False)
    config.choice("add_cross_attention", False)
    settings = {
        "vocab_size": vocab,
        "context_length": context,
        "embedding_length": width,
        "feed_forward_length": hidden,
        "block_count": depth,
        "attention.head_count": heads,
        "attention.layer_norm_epsilon": config.number("layer_norm_epsilon", 1e-5),
    }

    def norm(name: str, source: str) -> list[TensorRule]:
        return [TensorRule(f"{name}.{part}", f"{source}.{part}", (width,)) for part in ("weight", "bias")]

    def conv1d(name: str, source: str, inputs: int, outputs: int) -> list[TensorRule]:
        """A linear layer that is stored as (inputs, outputs)."""
        return [
            TensorRule(f"{name}.weight", f"{source}.weight", (inputs, outputs), lambda x: ops.cont(x.T)),
            TensorRule(f"{name}.bias", f"{source}.bias", (outputs,)),
        ]

    weights = [
        TensorRule("token_embd.weight", "wte.weight", (vocab, width)),
        TensorRule("position_embd.weight", "wpe.weight", (context, width), to_f32),
        *norm("output_norm", "ln_f"),
        TensorRule(
            "output.weight", "lm_head.weight", (vocab, width), optional=config.flag("tie_word_embeddings", True)
        ),
    ]
    layer = [
        *norm("attn_norm", "ln_1"),
        *conv1d("attn_qkv", "attn.c_attn", width, 3 * width),
        *conv1d("attn_output", "attn.c_proj", width, width),
        *norm("ffn_norm", "ln_2"),
        *conv1d("ffn_up", "mlp.c_fc", width, hidden),
        *conv1d("ffn_down", "mlp.c_proj", hidden, width),
    ]
    masks = ["h.*.attn.bias", "h.*.attn.masked_bias"]
    return CheckpointMapping(settings, weights + in_every_layer(depth, layer, "h"), ignored=masks)


ARCHITECTURE = Architecture("gpt2", {"GPT2LMHeadModel": "gpt2"}, map_checkpoint)
