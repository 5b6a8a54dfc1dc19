"""MPNet: BERT with no token types, and a learned bias on each attention score by the key's distance from its query."""

import math
from dataclasses import dataclass

import numpy as np

from ggjit import lang
from ggjit.kernels.core.operands import narrowed
from ggjit.lang import F32, Value
from ggjit.nn.attention import Attention, AttentionShape
from ggjit.nn.encoder import ACTIVATIONS, activation, encoder, learned_positions
from ggjit.nn.gpt2_block import Mlp
from ggjit.runtime.model_loader import Weights
from ggjit.runtime.network import Network
from ggjit.weights.encoder_mapper import EncoderMapper
from ggjit.weights.mapping import Architecture, CheckpointMapping, Settings, TensorRule, in_every_layer, to_f32

_BIAS = "blk.0.attn_rel_b.weight"  # (buckets, heads), for all layers; the name is T5's
_BUCKETS = 32  # half for keys up to the query, and half for those after it
_REACH = 91  # the least distance in the last bucket


def _bucket(offset: int) -> int:
    """Distances below 8 have a bucket each. From there, each bucket begins sqrt(2) times further."""
    distance = abs(offset)
    return _BUCKETS // 2 * (offset > 0) + (distance if distance < 8 else int(math.log2(distance * distance)) + 2)


@dataclass(frozen=True)
class RelativeBias:
    table: bytes  # f32 (heads, 2 * _REACH + 1), by the key's position less the query's

    def __call__(self, score: Value, head: Value, query: Value, key: Value) -> Value:
        offset = lang.clamp(narrowed(key - query), -_REACH, _REACH)
        return score + lang.table(self.table)[offset + narrowed(head * (2 * _REACH + 1) + _REACH)].bitcast(F32)


def load(weights: Weights) -> Network:
    settings, width = weights.settings, weights.width
    settings.choice("attention.causal", False)
    shape, (function, _) = AttentionShape.read(settings, width), ACTIVATIONS[activation(settings)]
    by_bucket = weights.find(_BIAS, _BUCKETS, shape.heads).astype("f32").numpy()
    by_offset = by_bucket[[_bucket(offset) for offset in range(-_REACH, _REACH + 1)]]
    bias = RelativeBias(np.ascontiguousarray(by_offset.T, "<f4").tobytes())

    def blocks(weights: Weights, name: str) -> tuple[Attention, Mlp]:
        attention = Attention.load(weights, name, width, shape, None, causal=False, score_mods=[bias])
        return attention, Mlp.load(weights, name, function)

    return encoder(weights.requiring(".bias"), blocks, learned_positions(weights))


def map_checkpoint(config: Settings, classifier: bool = False) -> CheckpointMapping:
    model = EncoderMapper.read(config, first_position=2, vocab_size=30527)
    # transformers uses 32 buckets, however many rows the table has.
    shape = config.count("relative_attention_num_buckets", _BUCKETS, least=_BUCKETS), model.heads
    positions = model.context + 2, model.width
    layer = model.layer("attention.attn.q attention.attn.k attention.attn.v attention.attn.o attention.LayerNorm")
    weights = [
        *model.embeddings(),
        TensorRule("position_embd.padding", "embeddings.position_embeddings.weight", positions, lambda table: table[1]),
        *in_every_layer(model.depth, layer, "encoder.layer"),
        TensorRule(_BIAS, "encoder.relative_attention_bias.weight", shape, lambda table: to_f32(table[:_BUCKETS])),
        *model.classifier("classifier.dense", "classifier.out_proj") * classifier,
    ]
    settings = model.settings(config.number("layer_norm_eps", 1e-12), activation(config, key="hidden_act"))
    settings |= {"classifier.activation": "tanh"} if classifier else {}
    return CheckpointMapping(settings, weights, ignored=["embeddings.position_ids", "pooler.*", "lm_head.*"])


_CLASSES = dict.fromkeys(("MPNetForMaskedLM", "MPNetForSequenceClassification"), "mpnet")
ARCHITECTURE = Architecture("mpnet", _CLASSES, map_checkpoint)
