"""Qwen's n-gram embedding: rows of a huge table, found by hashing the last few tokens, are gated into the streams."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from ggjit import dtypes, lang, ops
from ggjit.errors import ShapeError
from ggjit.kernels.core.operands import Operand
from ggjit.lang import I64, Value
from ggjit.nn.gated_residual import stream_norm
from ggjit.nn.linear import Linears, Norm
from ggjit.nn.short_conv import CausalConv, conv_weights, tap_count
from ggjit.ops import Tensor
from ggjit.ops.core.define import index_map
from ggjit.ops.ragged_batch import recent_rows, save_recent_rows
from ggjit.runtime.kv_cache import CacheSpec
from ggjit.runtime.model_loader import Weights
from ggjit.runtime.network import Batch
from ggjit.weights.mapping import (
    MAX_TABLE_ROWS,
    PER_LAYER_TABLE,
    TABLE,
    CheckpointMapping,
    Settings,
    TensorRule,
    in_layer,
    linear,
    plus_one,
)

MAX_NGRAM, MAX_HEADS, MAX_SHARDS = 8, 16, 1 << 12  # heads are those of each length of n-gram
NORMS = "key", "query", "conv"


@dataclass(frozen=True)
class NgramTable:
    """Each length of n-gram from 2 up has several heads, and each head has its own range of rows."""

    rows: Tensor  # (rows, size). It is a large part of a model, so it stays in the mapped file.
    multipliers: Tensor  # (longest,) in i64, for the token itself and then for each one before it
    ranges: Tensor  # (heads, 2) in i64: the first row and the count of rows
    eos: int  # stands for all that lies before the sequence's start, or before its last end-of-text token
    recent: CacheSpec  # the last tokens' ids plus one

    @staticmethod
    def load(weights: Weights, layer: str) -> NgramTable:
        settings, cpu = weights.settings, weights.on_cpu()
        longest = settings.count("ple.ngram_size", least=2, most=MAX_NGRAM)
        heads = (longest - 1) * settings.count("ple.heads_per_ngram", most=MAX_HEADS)
        rows = weights.find(PER_LAYER_TABLE, None, settings.count("embedding_length_per_layer_input"))
        vocab = weights.find(TABLE, None, weights.width).shape[0]
        multipliers = _integers(settings, "ple.layer_multipliers", longest, 0, (1 << 63) // vocab)
        firsts = _integers(settings, "ple.head_offsets", heads, 0, MAX_TABLE_ROWS)
        counts = _integers(settings, "ple.head_vocab_sizes", heads, 1, MAX_TABLE_ROWS)
        if (needed := max(map(sum, zip(firsts, counts, strict=True)))) > rows.shape[0]:
            raise ShapeError(
                f"the tensor {PER_LAYER_TABLE!r} has {rows.shape[0]:,} rows, and its heads need {needed:,}"
            )
        settings.get("ple.image_token_id")  # stands for an image's tokens
        return NgramTable(
            cpu.place(rows),
            cpu.copy(ops.tensor(np.array(multipliers, np.int64))),
            cpu.copy(ops.tensor(np.array([firsts, counts], np.int64).T)),
            settings.count("ple.eos_token_id", least=0, most=vocab - 1),
            weights.declare(CacheSpec(layer, "slots", (longest - 1, 1), dtypes.F32)),
        )

    def __call__(self, batch: Batch) -> Tensor:
        """(tokens, heads * size)"""
        ids = batch.tokens.astype("f32")[:, None] + 1.0
        state = batch.states[self.recent] = save_recent_rows(ids, batch.states[self.recent], batch.spans)
        recent = recent_rows(ids, state, batch.spans).to(self.rows._ref.node.device)  # (tokens, longest, 1)
        longest, heads, eos = self.multipliers.shape[0], self.ranges.shape[0], self.eos

        def row(at: Sequence[Value], recent: Operand, multipliers: Operand, ranges: Operand) -> Value:
            token, head = at[:2]
            mixed = (recent[token, longest - 1, 0].cast(I64) - 1) * multipliers[0]
            ended = lang.const(False, lang.BOOL)
            for back in range(1, longest):
                earlier = recent[token, longest - 1 - back, 0].cast(I64) - 1
                ended |= (earlier < 0) | earlier.eq(eos)
                longer = mixed ^ lang.select(ended, eos, earlier) * multipliers[back]
                mixed = lang.select(head >= (back - 1) * (heads // (longest - 1)), longer, mixed)
            return ranges[head, 0] + mixed % ranges[head, 1]

        tokens = ids.shape[0]
        found = index_map("ngram_rows", row, (tokens, heads, 1), dtypes.I64, recent, self.multipliers, self.ranges)
        rows = ops.get_rows(self.rows, found.reshape(tokens * heads)).astype("f32")
        return rows.to(ids._ref.node.device).reshape(tokens, -1)


def _integers(settings: Settings, key: str, count: int, least: int, most: int) -> list[int]:
    value = settings.get(key)
    values = value if isinstance(value, list) else [value] * count
    if len(values) != count or not all(type(each) is int and least <= each <= most for each in values):
        raise settings.invalid(key, value, f"{count} integers from {least} to {most:,}")
    return values


@dataclass(frozen=True)
class NgramEmbedding:
    table: NgramTable
    key_value: Linears
    norms: tuple[Norm, ...]  # see NORMS
    conv: CausalConv

    @staticmethod
    def load(weights: Weights, layer: str, streams: int) -> NgramEmbedding:
        table, width = NgramTable.load(weights, layer), weights.width
        rows = {f"{layer}.ple_key": streams * width, f"{layer}.ple_value": width}
        taps, apart = tap_count(weights.settings, "ple.conv_kernel"), table.multipliers.shape[0]
        return NgramEmbedding(
            table,
            Linears.load(weights, rows, table.ranges.shape[0] * table.rows.shape[1]),
            tuple(stream_norm(weights, f"{layer}.ple_norm_{each}", streams) for each in NORMS),
            CausalConv.load(weights, layer, "ple_conv1d", streams * width, taps, dilation=apart),
        )

    def __call__(self, x: Tensor, batch: Batch) -> Tensor:
        """What is added to the (tokens, streams, width) `x`."""
        (key, value), (key_norm, query_norm, conv_norm) = self.key_value(self.table(batch)), self.norms
        match = ops.sum_rows(key_norm(key.reshape(x.shape)) * query_norm(x)) * x.shape[2] ** -0.5
        gated = ops.sigmoid(ops.sqrt(ops.clamp(ops.abs(match), 1e-6, math.inf)) * ops.sgn(match)) * value[:, None]
        return gated + ops.silu(self.conv(conv_norm(gated).reshape(x.shape[0], -1), batch)).reshape(x.shape)


def _primes(first: int) -> Iterator[int]:
    return (n for n in itertools.count(max(first, 2)) if all(n % d for d in range(2, math.isqrt(n) + 1)))


def map_ngrams(config: Settings, index: int, width: int, streams: int) -> CheckpointMapping:
    """The settings and rules for layer `index`. A checkpoint has the table in shards, and the hash in tensors."""
    longest = config.count("ngram_size", 3, least=2, most=MAX_NGRAM)
    each_heads, taps = config.count("heads_per_ngram", 8, most=MAX_HEADS), tap_count(config, "ple_conv_kernel_size", 4)
    heads, joined = (longest - 1) * each_heads, config.count("ple_embed_dim", width)
    if joined % heads:
        raise config.invalid("ple_embed_dim", joined, f"a multiple of the {heads} n-gram heads")
    size, eos = joined // heads, config.get("eos_token_id")
    settings = {
        "ple.layers": [index],
        "ple.ngram_size": longest,
        "ple.heads_per_ngram": each_heads,
        "ple.conv_kernel": taps,
        "ple.eos_token_id": eos[0] if isinstance(eos, list) and eos else config.count("eos_token_id", least=0),
        "embedding_length_per_layer_input": size,
    }
    least = config.count("ngram_vocab_size_base", 20000000, most=MAX_TABLE_ROWS // heads)
    counts = itertools.islice(_primes(least), heads)
    multiple = config.count("make_ngram_vocab_size_divisible_by", 128)
    rows = -(-sum(counts) // multiple) * multiple
    length = -(-rows // config.count("split_ngram_parts", 512, most=MAX_SHARDS))  # of all shards but the last
    source, starts = f"model.layers.{index}.ple.ple_embedding", range(0, rows, length)
    shards = tuple(f"{source}.ngram_embedding.shard_{n}.weight" for n in range(len(starts)))
    whole = TensorRule(PER_LAYER_TABLE, f"{source}.ngram_embedding.weight", (rows, size))
    layer = [
        *linear("ple_key", "ple.key_proj", (streams * width, joined)),
        *linear("ple_value", "ple.value_proj", (width, joined)),
        *(TensorRule(f"ple_norm_{x}.weight", f"ple.norm_{x}.weight", (streams * width,), plus_one) for x in NORMS),
        *conv_weights("ple_conv1d", "ple.conv1d", streams * width, taps),
    ]
    sharded = TensorRule(
        PER_LAYER_TABLE, shards, (length, size), lambda *x: ops.concat(x), last=(rows - starts[-1], size)
    )
    stored = {
        "ple.layer_multipliers": f"{source}.layer_multipliers",
        "ple.head_offsets": f"{source}.ngram_heads_offsets",
        "ple.head_vocab_sizes": f"{source}.ngram_heads_vocab_sizes",
    }
    return CheckpointMapping(settings, [*in_layer(index, layer), sharded, whole], stored_settings=stored)
