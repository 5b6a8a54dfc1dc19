"""Gemma 3n: Gemma 4's shared caches and per-layer inputs, with four residual streams and sparse first layers."""

import math
from functools import partial

from ggjit import ops
from ggjit.models.gemma3n.checkpoint import FULL_BASE, PERIOD, SLIDING_BASE, SPARSITY, map_checkpoint
from ggjit.nn.altup import MAX_STREAMS, AltUp, StreamProjections
from ggjit.nn.attention import Attention, AttentionShape
from ggjit.nn.decoder import DecoderLayer, Map, decoder, rms_norm
from ggjit.nn.linear import Gate, GatedMlp, Linear
from ggjit.nn.per_layer_inputs import PerLayerBlock, PerLayerInputs
from ggjit.nn.rotary import Rotary
from ggjit.nn.shared_cache import SharedCaches
from ggjit.nn.sliding_window import layer_windows
from ggjit.ops import Tensor
from ggjit.runtime.model_loader import Weights
from ggjit.runtime.network import Batch, Layer, Network
from ggjit.weights.mapping import Architecture

_STREAMS = "residual streams"  # which layers carry, as (tokens or rows, streams, width)


def load(weights: Weights) -> Network:
    settings, width, eps = weights.settings, weights.width, weights.rms_eps
    shape, windows = AttentionShape.read(settings, width), list(layer_windows(weights, PERIOD).values())
    caches, count = SharedCaches.read(settings, windows), settings.count("altup.num_inputs", least=2, most=MAX_STREAMS)
    settings.choice("altup.active_idx", 0)
    full = Rotary.load(weights, shape.size, "neox", FULL_BASE)
    sliding = Rotary.sliding(settings, shape.size, SLIDING_BASE)
    inputs = PerLayerInputs.load(weights, settings.count("embedding_length_per_layer_input"), caches.last_writer)
    enter = StreamProjections.load(weights, "altup_proj", count)
    leave = StreamProjections.load(weights.at_output(), "altup_unembd_proj", count)

    def load_attention(weights: Weights, name: str, window: int) -> Attention:
        rotary = sliding if window else full
        return Attention.load(
            weights, name, width, shape, rotary, norm_eps=eps, value_norm=True, window=window, scale=1.0
        )

    def load_layer(weights: Weights, name: str) -> Layer:
        index, attention = weights.index, caches.load(weights, name, load_attention)
        block = DecoderLayer.load(
            weights, name, attention, GatedMlp.load(weights, name, _gate(weights)), post_norms=True
        )
        altup, laurel = AltUp.load(weights, name, count), _load_laurel(weights, name)
        extra, gains = (
            PerLayerBlock.load(weights, name, inputs),
            weights.vector(f"{name}.altup_correct_scale.weight", width),
        )

        def layer(x: Tensor, batch: Batch, last: bool) -> Tensor:
            if not index:
                inputs.carry(x, batch)
                batch.carried[_STREAMS] = ops.concat([each[:, None] for each in enter(x, [x] * (count - 1))], 1)
            predicted, keep = (
                altup.predict(batch.carried[_STREAMS]),
                partial(batch.wanted, last=index == caches.last_writer),
            )
            normed = block.attention_norm(predicted[:, 0])
            x = keep((predicted[:, 0] + block.attention(normed, batch) + normed + laurel(normed)) * 0.5**0.5)
            predicted = keep(predicted.reshape(-1, count * width)).reshape(-1, count, width)
            streams = altup.correct(predicted, x + block.mlp(block.mlp_norm(x)))
            x, others = streams[:, 0], streams[:, 1:] + extra(streams[:, 0] * gains, batch)[:, None]
            if index < len(windows) - 1:
                batch.carried[_STREAMS] = ops.concat([streams[:, :1], others], 1)
                return x
            return sum(leave(x, [others[:, n] for n in range(count - 1)])[1:], x) * (1 / count)

        return layer

    cap = settings.number("final_logit_softcapping", 30.0)
    return decoder(weights, load_layer, embedding_scale=width**0.5, soft_cap=cap)


def _gate(weights: Weights) -> Gate:
    """In a sparse layer, only what is some deviations above the row's mean passes. The others have minus infinity."""
    deviations = weights.settings.of_layer(SPARSITY)
    if not isinstance(deviations, int | float) or not deviations < math.inf:
        raise weights.settings.invalid(SPARSITY, deviations, "a number for each layer")

    def sparse(gate: Tensor, up: Tensor) -> Tensor:
        centered = gate - ops.mean(gate, -1, keepdims=True)
        return ops.geglu(
            ops.relu(centered - ops.sqrt(ops.mean(centered * centered, -1, keepdims=True)) * deviations), up
        )

    return ops.geglu if deviations == -math.inf else sparse


def _load_laurel(weights: Weights, name: str) -> Map:
    """A low-rank path beside attention."""
    width = weights.width
    rank = weights.find(f"{name}.laurel_l.weight", None, width).shape[0]
    down, up = (
        Linear.load(weights, f"{name}.laurel_l", rank, width),
        Linear.load(weights, f"{name}.laurel_r", width, rank),
    )
    norm = rms_norm(weights, f"{name}.laurel_post_norm")
    return lambda x: norm(up(down(x)))


_CLASSES = {"Gemma3nForCausalLM": "gemma3n_text", "Gemma3nForConditionalGeneration": "gemma3n"}
ARCHITECTURE = Architecture("gemma3n", _CLASSES, map_checkpoint)
