"""BERT, for embeddings: every token sees its whole text, and each norm follows its residual."""

from dataclasses import dataclass

from ggjit import ops
from ggjit.nn.attention import Attention, AttentionShape
from ggjit.nn.gpt2_block import LayerNorm, Mlp, load_positions
from ggjit.nn.linear import Embedding
from ggjit.ops import Tensor
from ggjit.runtime.model_loader import Weights
from ggjit.runtime.network import Batch, Network
from ggjit.weights.mapping import (
    MAX_LAYERS,
    Architecture,
    CheckpointMapping,
    Settings,
    TensorRule,
    in_every_layer,
    linear,
    to_f32,
)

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
    settings, width = weights.settings, weights.width
    shape, causal = AttentionShape.read(settings, width), settings.flag("attention.causal")
    settings.choice("hidden_activation", "gelu")
    settings.count("context_length", most=MAX_CONTEXT)
    positions = load_positions(weights)
    table = Embedding.of(weights, weights.place(weights.find("token_embd.weight", None, width)))
    # A single text is all of the first type.
    typed = "token_types.weight" in weights
    first_type = weights.copy(weights.find("token_types.weight", None, width)[0].astype("f32")) if typed else None
    norm = LayerNorm.load(weights, "token_embd_norm")

    def embed(batch: Batch) -> Tensor:
        x = table(batch.tokens) + positions(batch.positions)  # (tokens, width)
        return norm(x if first_type is None else x + first_type)

    def layer(weights: Weights, name: str) -> EncoderLayer:
        return EncoderLayer(
            Attention.load(weights, name, width, shape, None, causal=causal),
            LayerNorm.load(weights, f"{name}.attn_output_norm"),
            Mlp.load(weights, name, ops.gelu_erf),
            LayerNorm.load(weights, f"{name}.layer_output_norm"),
        )

    layers = [layer(view, name) for view, name in weights.requiring(".bias").layers()]
    return Network(table.vocab, embed, layers, lambda x: x, encoder_context=weights.context)


def map_checkpoint(config: Settings) -> CheckpointMapping:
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

    def norm(name: str, source: str) -> list[TensorRule]:
        """The first checkpoints have TensorFlow's names."""
        names = [("weight", "weight"), ("weight", "gamma"), ("bias", "bias"), ("bias", "beta")]
        return [TensorRule(f"{name}.{ours}", f"{source}.LayerNorm.{theirs}", (width,)) for ours, theirs in names]

    types = config.count("type_vocab_size", 2)
    weights = [
        TensorRule("token_embd.weight", "embeddings.word_embeddings.weight", (vocab, width)),
        TensorRule("position_embd.weight", "embeddings.position_embeddings.weight", (context, width), to_f32),
        TensorRule("token_types.weight", "embeddings.token_type_embeddings.weight", (types, width), to_f32),
        *norm("token_embd_norm", "embeddings"),
    ]
    layer = [
        *linear("attn_q", "attention.self.query", (width, width), True),
        *linear("attn_k", "attention.self.key", (width, width), True),
        *linear("attn_v", "attention.self.value", (width, width), True),
        *linear("attn_output", "attention.output.dense", (width, width), True),
        *norm("attn_output_norm", "attention.output"),
        *linear("ffn_up", "intermediate.dense", (hidden, width), True),
        *linear("ffn_down", "output.dense", (width, hidden), True),
        *norm("layer_output_norm", "output"),
    ]
    ignored = ["embeddings.position_ids", "embeddings.token_type_ids", "pooler.*", "cls.*"]  # pretraining's heads too
    return CheckpointMapping(settings, weights + in_every_layer(depth, layer, "encoder.layer"), ignored=ignored)


ARCHITECTURE = Architecture("bert", dict.fromkeys(["BertForMaskedLM", "BertForPreTraining"], "bert"), map_checkpoint)
