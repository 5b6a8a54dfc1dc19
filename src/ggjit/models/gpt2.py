"""GPT-2: LayerNorm, learned positions, and a bias on every product."""

from dataclasses import replace

from ggjit import ops
from ggjit.nn.attention import Attention, AttentionShape
from ggjit.nn.decoder import DecoderLayer
from ggjit.nn.gpt2_block import LayerNorm, Mlp, Positions
from ggjit.nn.linear import Embedding
from ggjit.ops import Tensor
from ggjit.runtime.model_loader import Weights
from ggjit.runtime.network import Network
from ggjit.weights.mapping import MAX_LAYERS, Architecture, CheckpointMapping, Config, Weight


def load(weights: Weights) -> Network:
    settings = weights.settings
    width, hidden = settings.count("embedding_length"), settings.count("feed_forward_length")
    shape, eps = AttentionShape.read(settings, width), settings.number("attention.layer_norm_epsilon")
    positions = Positions.load(weights, width)
    weights.require(".bias", ".attn_qkv.weight")

    def layer(name: str) -> DecoderLayer:
        return DecoderLayer(
            LayerNorm.load(weights, f"{name}.attn_norm", width, eps),
            Attention.load(weights, name, width, shape, None),
            LayerNorm.load(weights, f"{name}.ffn_norm", width, eps),
            Mlp.load(weights, name, width, hidden, ops.gelu),
        )

    layers = [layer(name) for name in weights.layer_names()]
    with weights.at_output():
        norm = LayerNorm.load(weights, "output_norm", width, eps)
    embedding = Embedding.load(weights, width)
    return Network(
        embedding.vocab,
        lambda batch: embedding.lookup(batch.tokens) + positions(batch.positions),
        layers,
        lambda x: embedding.output(norm(x)),
        weights.states,
        weights.split,
        norm=norm,
    )


def _transposed(matrix: Tensor) -> Tensor:
    return ops.cont(matrix.T)


# transformers takes the names that other models have in place of GPT-2's own.
_SYNONYMS = {
    "hidden_size": "n_embd",
    "max_position_embeddings": "n_positions",
    "num_attention_heads": "n_head",
    "num_hidden_layers": "n_layer",
}


def _translate(config: Config) -> CheckpointMapping:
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

    def norm(name: str, source: str) -> list[Weight]:
        return [Weight(f"{name}.{part}", f"{source}.{part}", (width,)) for part in ("weight", "bias")]

    def conv1d(name: str, source: str, inputs: int, outputs: int) -> list[Weight]:
        """A linear layer that is stored as (inputs, outputs)."""
        return [
            Weight(f"{name}.weight", f"{source}.weight", (inputs, outputs), _transposed),
            Weight(f"{name}.bias", f"{source}.bias", (outputs,)),
        ]

    weights = [
        Weight("token_embd.weight", "wte.weight", (vocab, width)),
        Weight("position_embd.weight", "wpe.weight", (context, width), lambda table: table.astype("f32")),
        *norm("output_norm", "ln_f"),
        Weight("output.weight", "lm_head.weight", (vocab, width), optional=config.flag("tie_word_embeddings", True)),
    ]
    for block, layer in ((f"blk.{index}", f"h.{index}") for index in range(depth)):
        weights += [
            *norm(f"{block}.attn_norm", f"{layer}.ln_1"),
            *conv1d(f"{block}.attn_qkv", f"{layer}.attn.c_attn", width, 3 * width),
            *conv1d(f"{block}.attn_output", f"{layer}.attn.c_proj", width, width),
            *norm(f"{block}.ffn_norm", f"{layer}.ln_2"),
            *conv1d(f"{block}.ffn_up", f"{layer}.mlp.c_fc", width, hidden),
            *conv1d(f"{block}.ffn_down", f"{layer}.mlp.c_proj", hidden, width),
        ]
    masks = ["h.*.attn.bias", "h.*.attn.masked_bias"]
    return CheckpointMapping(settings, weights, ignored=masks)


CHECKPOINT = Architecture("gpt2", {"GPT2LMHeadModel": "gpt2"}, _translate)
