"""BERT, for embeddings: every token sees its whole text, and each norm follows its residual."""

from dataclasses import dataclass

from ggjit import ops
from ggjit.nn.attention import Attention, AttentionShape
from ggjit.nn.gpt2_block import LayerNorm, Mlp, Positions
from ggjit.nn.linear import Table
from ggjit.ops import Tensor
from ggjit.runtime.model_loader import Weights
from ggjit.runtime.network import Batch, Network
from ggjit.weights.mapping import MAX_LAYERS, Architecture, CheckpointMapping, Config, Weight, linear

MAX_CONTEXT = 1 << 17  # a text is read in one pass, whose memory is planned for the longest


@dataclass(frozen=True)
class EncoderLayer:
    attention: Attention
    attention_norm: LayerNorm
    mlp: Mlp
    mlp_norm: LayerNorm

    def __call__(self, x: Tensor, batch: Batch, last: bool) -> Tensor:
        x = self.attention_norm(batch.wanted(x + self.attention(x, batch), last))  # (tokens or rows, width)
        return self.mlp_norm(x + self.mlp(x))


def load(weights: Weights) -> Network:
    settings = weights.settings
    width, hidden = settings.count("embedding_length"), settings.count("feed_forward_length")
    shape, eps = AttentionShape.read(settings, width), settings.number("attention.layer_norm_epsilon")
    causal = settings.flag("attention.causal")
    settings.count("context_length", most=MAX_CONTEXT)
    positions = Positions.load(weights, width)
    table = Table.of(weights, weights.place(weights.find("token_embd.weight", None, width)))
    # A single text is all of the first type.
    typed = "token_types.weight" in weights
    first_type = weights.copy(weights.find("token_types.weight", None, width)[0].astype("f32")) if typed else None
    norm = LayerNorm.load(weights, "token_embd_norm", width, eps)
    weights.require(".bias")

    def embed(batch: Batch) -> Tensor:
        x = table(batch.tokens) + positions(batch.positions)
        return norm(x if first_type is None else x + first_type)

    def layer(name: str) -> EncoderLayer:
        return EncoderLayer(
            Attention.load(weights, name, width, shape, None, causal=causal),
            LayerNorm.load(weights, f"{name}.attn_output_norm", width, eps),
            Mlp.load(weights, name, width, hidden, ops.gelu_erf),
            LayerNorm.load(weights, f"{name}.layer_output_norm", width, eps),
        )

    layers = [layer(name) for name in weights.layer_names()]
    return Network(
        table.rows.shape[0], embed, layers, lambda x: x, weights.states, weights.split, whole=weights.context
    )


def _translate(config: Config) -> CheckpointMapping:
    vocab, width = config.count("vocab_size", 30522), config.count("hidden_size", 768)
    depth, heads = config.count("num_hidden_layers", 12, most=MAX_LAYERS), config.count("num_attention_heads", 12)
    hidden, context = config.count("intermediate_size", 3072), config.count("max_position_embeddings", 512)
    if width % heads:
        raise config.invalid("num_attention_heads", heads, f"a divisor of the width, {width}")
    config.choice("hidden_act", "gelu")
    config.choice("position_embedding_type", "absolute")
    settings = {
        "vocab_size": vocab,
        "context_length": context,
        "embedding_length": width,
        "feed_forward_length": hidden,
        "block_count": depth,
        "attention.head_count": heads,
        "attention.layer_norm_epsilon": config.number("layer_norm_eps", 1e-12),
        "attention.causal": config.flag("is_decoder"),
        "pooling_normalize": False,  # unless the folder has modules of sentence-transformers that say so
    }

    def norm(name: str, source: str) -> list[Weight]:
        """The first checkpoints have TensorFlow's names."""
        names = [("weight", "weight"), ("weight", "gamma"), ("bias", "bias"), ("bias", "beta")]
        return [Weight(f"{name}.{ours}", f"{source}.LayerNorm.{theirs}", (width,)) for ours, theirs in names]

    def small_table(name: str, source: str, rows: int) -> Weight:
        return Weight(f"{name}.weight", f"embeddings.{source}.weight", (rows, width), lambda x: x.astype("f32"))

    weights = [
        Weight("token_embd.weight", "embeddings.word_embeddings.weight", (vocab, width)),
        small_table("position_embd", "position_embeddings", context),
        small_table("token_types", "token_type_embeddings", config.count("type_vocab_size", 2)),
        *norm("token_embd_norm", "embeddings"),
    ]
    for block, layer in ((f"blk.{index}", f"encoder.layer.{index}") for index in range(depth)):
        for part in ("query", "key", "value"):
            weights += linear(f"{block}.attn_{part[0]}", f"{layer}.attention.self.{part}", (width, width), True)
        weights += [
            *linear(f"{block}.attn_output", f"{layer}.attention.output.dense", (width, width), True),
            *norm(f"{block}.attn_output_norm", f"{layer}.attention.output"),
            *linear(f"{block}.ffn_up", f"{layer}.intermediate.dense", (hidden, width), True),
            *linear(f"{block}.ffn_down", f"{layer}.output.dense", (width, hidden), True),
            *norm(f"{block}.layer_output_norm", f"{layer}.output"),
        ]
    ignored = ["embeddings.position_ids", "embeddings.token_type_ids", "pooler.*", "cls.*"]  # pretraining's heads too
    return CheckpointMapping(settings, weights, ignored=ignored)


CHECKPOINT = Architecture("bert", dict.fromkeys(["BertForMaskedLM", "BertForPreTraining"], "bert"), _translate)
