"""Attention in a layer that has only queries, and reads the keys and values of an earlier layer."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace

from ggjit.nn.attention import Attention, AttentionShape, PagedAttention, rows_like
from ggjit.nn.decoder import Mixer
from ggjit.nn.linear import Linear, Linears, Norm
from ggjit.nn.rotary import Rotary
from ggjit.ops import Tensor
from ggjit.runtime.model_loader import Weights
from ggjit.runtime.network import Batch
from ggjit.weights.mapping import Settings


@dataclass(frozen=True)
class SharedAttention:
    """It writes no cache of its own, so it may be given only the rows whose results are wanted.

    Where the layers are split, the first such layer of each later device or stage keeps a copy of the cache.
    """

    shape: AttentionShape
    query: Linears
    norm: Norm
    rotary: Rotary | None
    attend: PagedAttention
    output: Linear
    writes_copy: bool

    @staticmethod
    def load(weights: Weights, layer: str, source: Attention | SharedAttention) -> SharedAttention:
        """`source` is the last layer that uses the same cache. The first must be `Attention.shared`."""
        shape, attend, width = source.shape, source.attend, weights.width
        queries, keys = shape.heads * shape.size, shape.kv_heads * shape.size
        if elsewhere := weights.declared[attend.state] is not weights.split.layers[weights.index]:
            attend = replace(attend, state=weights.declare(replace(attend.state, layer=layer)))
        # Published files and adapters have matrices for keys and values here, which nothing uses.
        unused = {f"{layer}.attn_k": keys, f"{layer}.attn_v": keys}
        if f"{layer}.attn_qkv.weight" in weights:
            query = Linears.load_fused(weights, f"{layer}.attn_qkv", {f"{layer}.attn_q": queries, **unused}, width)
        else:
            query = Linears.load(weights, {f"{layer}.attn_q": queries}, width)
            weights.loras.take_stacked(unused, width)
        weights.pass_over(*(f"{layer}.attn_{each}." for each in ("k", "v", "k_norm")))
        norm = Norm.load(weights, f"{layer}.attn_q_norm", shape.size, weights.rms_eps)
        output = Linear.load(weights, f"{layer}.attn_output", width, queries)
        return SharedAttention(shape, query, norm, source.rotary, attend, output, elsewhere)

    def __call__(self, x: Tensor, batch: Batch) -> Tensor:
        if self.writes_copy:
            self.attend.write_carried(batch)
        q = self.norm(self.query(x)[0].reshape(x.shape[0], -1, self.shape.size))  # (tokens or rows, heads, size)
        if self.rotary:
            q = self.rotary(q, rows_like(q, batch.positions, batch))
        return self.output(self.attend.read(q, batch))


@dataclass(frozen=True)
class SharedCaches:
    """Each layer after `last_writer` reads the cache of the last layer that writes one of its kind, sliding or full."""

    windows: Sequence[int]  # of each layer, or 0
    last_writer: int
    _latest: dict[int, Attention | SharedAttention] = field(default_factory=dict)  # by window

    @staticmethod
    def read(settings: Settings, windows: Sequence[int]) -> SharedCaches:
        key = "attention.shared_kv_layers"
        writing = len(windows) - settings.count(key, 0, least=0, most=len(windows) - 1)
        if set(windows[:writing]) != set(windows):
            raise settings.invalid(key, settings.get(key), "small enough to leave each kind of layer a cache")
        return SharedCaches(windows, writing - 1)

    def load(self, weights: Weights, layer: str, load_own: Callable[[Weights, str, int], Attention]) -> Mixer:
        """Call it for each layer in turn. `load_own` loads one that writes, given its window."""
        index, window, first_reader = weights.index, self.windows[weights.index], self.last_writer + 1
        if index >= first_reader:
            self._latest[window] = SharedAttention.load(weights, layer, self._latest[window])
        else:
            own = load_own(weights, layer, window)
            is_read = window in self.windows[first_reader:] and window not in self.windows[index + 1 : first_reader]
            self._latest[window] = own.shared() if is_read else own
        return self._latest[window]
