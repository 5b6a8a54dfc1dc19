"""The post-norm encoder of BERT and its kin: every token sees its whole text, and each norm follows its residual."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from ggjit import dtypes, lang, ops
from ggjit.kernels.core.operands import Operand
from ggjit.lang import Value
from ggjit.nn.decoder import Map, Mixer
from ggjit.nn.gpt2_block import LayerNorm, load_positions
from ggjit.nn.linear import Embedding, Gate
from ggjit.ops import Tensor
from ggjit.ops.core.define import index_map
from ggjit.runtime.model_loader import Weights
from ggjit.runtime.network import Batch, Network
from ggjit.weights.encoder_mapper import PADDING
from ggjit.weights.mapping import Settings

MAX_CONTEXT = 1 << 17  # a text is read in one pass, whose memory is planned for the longest

# By transformers' name: the function, and its gated form.
ACTIVATIONS: dict[str, tuple[Map, Gate]] = {
    **dict.fromkeys(("gelu", "gelu_python"), (ops.gelu_erf, ops.geglu_erf)),
    **dict.fromkeys(("gelu_new", "gelu_fast", "gelu_pytorch_tanh"), (ops.gelu, ops.geglu)),
    **dict.fromkeys(("silu", "swish", "swiglu"), (ops.silu, ops.swiglu)),
    "relu": (ops.relu, ops.reglu),
}


def activation(settings: Settings, default: str = "gelu", key: str = "hidden_activation") -> str:
    return str(settings.choice(key, *dict.fromkeys([default, *ACTIVATIONS])))


@dataclass(frozen=True)
class EncoderLayer:
    attention: Mixer
    attention_norm: LayerNorm
    mlp: Map
    mlp_norm: LayerNorm

    def __call__(self, x: Tensor, batch: Batch, last: bool) -> Tensor:
        x = self.attention_norm(batch.wanted(x + self.attention(x, batch), last))  # (tokens or rows, width)
        return self.mlp_norm(x + self.mlp(x))


def learned_positions(weights: Weights) -> Callable[[Batch], Tensor]:
    """RoBERTa and MPNet do not count the padding token, which has a vector of its own. RoBERTa's is zero."""
    weights.settings.count("context_length", most=MAX_CONTEXT)  # before it is held to the table
    rows = load_positions(weights)
    if weights.settings.get(PADDING) is None:
        return lambda batch: rows(batch.positions)
    padding, name = weights.settings.count(PADDING, least=0), "position_embd.padding"
    own = weights.vector(name, weights.width) if name in weights else 0.0

    def counted(at: Sequence[Value], tokens: Operand, positions: Operand) -> Value:
        count = lang.Var(lang.const(0, lang.I32))
        with lang.loop(at[0] - lang.minimum(lang.index(positions[at[0]]), at[0]), at[0]) as earlier:
            count.value += lang.select(tokens[earlier].eq(padding), 0, lang.const(1, lang.I32))
        return count.value

    def choose(at: Sequence[Value], tokens: Operand, row: Operand, padded: Operand) -> Value:
        return lang.select(tokens[at[0]].eq(padding), padded[*at], row[*at])

    def embed(batch: Batch) -> Tensor:
        column = *batch.tokens.shape, 1  # so that no vector spans tokens, whose loops differ in length
        x = rows(index_map("counted", counted, column, dtypes.I32, batch.tokens, batch.positions)[:, 0])
        return index_map("padding", choose, x.shape, dtypes.F32, batch.tokens, x, x * 0.0 + own)

    return embed


def load_table(weights: Weights) -> Embedding:
    """An encoder's token table, which is no output matrix and so is not repacked."""
    weights.settings.count("context_length", most=MAX_CONTEXT)
    return Embedding.of(weights, weights.place(weights.find("token_embd.weight", None, weights.width)))


def encoder(
    weights: Weights,
    load_blocks: Callable[[Weights, str], tuple[Mixer, Map]],
    positions: Callable[[Batch], Tensor] | None = None,
) -> Network:
    """Loads a whole encoder. `load_blocks` gives a layer's attention and MLP."""
    table, norm = load_table(weights), LayerNorm.load(weights, "token_embd_norm")
    types = None
    if "token_types.weight" in weights:
        types = weights.copy(weights.find("token_types.weight", None, weights.width).astype("f32"))
    pairs = types is not None and types.shape[0] > 1

    def embed(batch: Batch) -> Tensor:
        x = table(batch.tokens)  # (tokens, width)
        x = x + positions(batch) if positions else x
        if types is not None:
            x = x + (types[0] if batch.token_types is None else ops.get_rows(types, batch.token_types))
        return norm(x)

    def layer(weights: Weights, name: str) -> EncoderLayer:
        attention, mlp = load_blocks(weights, name)
        first, second = (LayerNorm.load(weights, f"{name}.{each}_output_norm") for each in ("attn", "layer"))
        return EncoderLayer(attention, first, mlp, second)

    layers = [layer(view, name) for view, name in weights.layers()]
    return Network(table.vocab, embed, layers, lambda x: x, encoder_context=weights.context, token_types=pairs)
