"""`Network` is what an architecture's `load` returns, and `Batch` is what its layers see of a pass."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace

from ggjit.backends import Device
from ggjit.errors import UnsupportedError
from ggjit.kernels.attention.paged_cache import PAGE
from ggjit.ops import Tensor, clamp, concat, get_rows
from ggjit.ops.paged_attention import Paging
from ggjit.ops.ragged_batch import Spans
from ggjit.runtime.adapter_scales import Offsets
from ggjit.runtime.image_spans import ImageInput
from ggjit.runtime.kv_cache import CacheSpec, Pool
from ggjit.runtime.layer_split import Split

STREAM = "stream"  # the key of a stage's main result: the residual stream, or at the last stage the head's output
HIDDEN = "hidden"  # the key of every token's final state, with `Network.gives_hidden`
IMAGES = "images"  # the key of an input with `Network.images`: a row of zeros, and then the pass's embeddings


@dataclass
class Batch:
    """The T tokens of a pass, from any number of sequences, as index tensors on one device."""

    tokens: Tensor  # (T,)
    positions: Tensor  # (T,) within their sequences
    rows: Tensor  # (R,): the tokens whose results are wanted
    spans: Spans
    tables: Mapping[Pool, Tensor]  # page tables, (sequences, table width)
    states: dict[CacheSpec, Tensor]  # cache tensors; a layer replaces its own with the written one
    short: Tensor | None = None  # (T,) with `Network.short_context`: 1 where the sequence is within it, else 0
    token_types: Tensor | None = None  # (T,) with `Network.token_types`: which text of a pair each token is in
    audio_pages: Tensor | None = None  # (sequences, pages) with `Network.audio`: where the encoder's keys are
    carried: dict[str, Tensor] = field(default_factory=dict)  # extra tensors that a layer passes to the next
    derived: dict[str, Tensor] = field(default_factory=dict)  # memoized tensors that depend only on the batch
    images: ImageInput | None = None  # as in `Network`. The three below come with it.
    image_rows: Tensor | None = None  # (T,) of IMAGES; 0 for text
    span_ends: Tensor | None = None  # (T,): the last position of each token's span; for text, its own
    grid_positions: Tensor | None = None  # (4, T), for M-RoPE
    cached: bool = True  # false in training, where sequences are whole, and attention reads the pass's own keys

    def paging(self, state: CacheSpec) -> Paging:
        return Paging(self.positions, self.spans.sequences, self.tables[state.pool])

    def wanted(self, x: Tensor, last: bool) -> Tensor:
        """In the last layer, keeps only the rows whose results are wanted. Call it after attention.

        Once every cache is written, an earlier layer may do so too. `x` then has only those rows already.
        """
        return get_rows(x, self.rows) if last and x.shape[0] != self.rows.shape[0] else x


# (T, width) to (T, width); for the last layer, to (R, width).
Layer = Callable[[Tensor, Batch, bool], Tensor]


@dataclass(frozen=True)
class AudioEncoder:
    """An encoder on the first layer's device, whose result the decoder reads through cross-attention."""

    features: tuple[int, ...]  # the shape of its input
    frames: int
    stages: Sequence[Callable[[Tensor], Tensor]]  # in turn, from the features to (frames, width)
    keys_and_values: Mapping[CacheSpec, Callable[[Tensor], list[Tensor]]]  # from that, for each layer's cache

    @property
    def pages(self) -> int:
        return -(-self.frames // PAGE)


@dataclass(frozen=True)
class Network:
    vocab: int
    embed: Callable[[Batch], Tensor]
    layers: Sequence[Layer]
    head: Callable[[Tensor], Tensor]
    norm: Callable[[Tensor], Tensor] | None = None  # the part of `head` that gives the states that embeddings pool
    encoder_context: int = 0  # for an encoder, which reads a sequence in one pass, its greatest length; 0 for a decoder
    every_layer: bool = False  # whether a row of results starts with each layer's input
    gives_hidden: bool = False  # whether its results include HIDDEN, which a multi-token prediction layer reads
    load_nextn: "Callable[[], Network] | None" = None  # loads that layer
    input_width: int = 0  # of the states that such a layer is given in place of `embed`'s
    token_types: bool = False  # whether `embed` reads `Batch.token_types`
    audio: AudioEncoder | None = None
    images: ImageInput | None = None  # the executor sets it at the first image
    # `load_network` fills in the rest.
    split: Split = field(default=Split(()))
    declared: Mapping[CacheSpec, Device | None] = field(
        default_factory=dict
    )  # None where another process has the layer
    short_context: int = 0  # with LongRoPE: a longer sequence takes the long factors, for all of its tokens
    adapters: tuple[float, ...] = ()  # the scale of each adapter and control vector, for a sequence that gives none
    control_vectors: Mapping[int, Offsets] = field(default_factory=dict)  # added to the output of these layers

    @property
    def states(self) -> dict[CacheSpec, Device]:
        """The cache tensors that this process holds."""
        return {state: device for state, device in self.declared.items() if device}

    def __call__(self, batches: Mapping[Device, Batch], given: Mapping[str, Tensor]) -> dict[str, Tensor]:
        """Runs the layers that this process holds. `given` is the previous stage's result, and empty for the first.

        The last stage returns STREAM: (R, vocab) logits, or an encoder's (R, width) states.
        """
        carried = dict(given)
        first = batches[self.split.devices[0]]
        x = carried.pop(STREAM) if STREAM in given else self.embed(first)
        deepstack: list[Tensor] = []
        if self.images and (rows := first.image_rows) is not None:
            table, width = carried.pop(IMAGES), self.images.width
            own, *deepstack = (get_rows(table[:, at : at + width], rows) for at in range(0, self.images.columns, width))
            x = x * clamp(1.0 - rows.astype("f32"), 0.0, 1.0)[:, None] + own
        for number, (layer, device) in enumerate(zip(self.layers, self.split.layers, strict=True)):
            if device:
                batch, x = batches[device], x.to(device)
                batch.carried = carried = {name: each.to(device) for name, each in carried.items()}
                if self.every_layer:
                    carried[f"input {number}"] = batch.wanted(x, True)
                x = layer(x, batch, number == len(self.layers) - 1 and not self.gives_hidden)
                if number < len(deepstack):
                    x = x + batch.wanted(deepstack[number].to(device), x.shape[0] != batch.tokens.shape[0])
                x = self.control_vectors[number].added(x, x) if number in self.control_vectors else x
        if not self.split.layers[-1]:
            return {**carried, STREAM: x}
        if self.gives_hidden and self.norm:
            return {HIDDEN: self.norm(x), STREAM: self.head(batch.wanted(x, True))}
        inputs = [carried[f"input {number}"] for number in range(len(self.layers)) if self.every_layer]
        if len({each.shape for each in inputs}) > 1:
            raise UnsupportedError("this model has several residual streams, so only its last layer has hidden states")
        return {STREAM: concat([*inputs, self.head(x)], 1) if inputs else self.head(x)}

    def of_states(self, every_layer: bool) -> "Network":
        """The same weights, giving (R, width) final states, or those of every layer as (R, (layers + 1) * width)."""
        return replace(self, head=self.norm or self.head, every_layer=every_layer, gives_hidden=False, load_nextn=None)
