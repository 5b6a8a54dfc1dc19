"""What an architecture builds: `embed`, `layers` and `head`, over a ragged batch."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace

from ggjit.backends import Device
from ggjit.ops import Tensor, concat, get_rows
from ggjit.ops.paged_attention import Paging
from ggjit.ops.ragged import Spans
from ggjit.runtime.kv_cache import Pool, State
from ggjit.runtime.layer_split import Split

STREAM = "stream"  # among what a stage hands on: the last layer's result, or at the end the head's


@dataclass
class Batch:
    """Tokens of any number of sequences, side by side, as one device has them."""

    tokens: Tensor  # (T,)
    positions: Tensor  # (T,) within their sequences
    rows: Tensor  # (R,): the tokens whose results are wanted
    spans: Spans
    tables: Mapping[Pool, Tensor]  # of pages
    states: dict[State, Tensor]  # a layer replaces its own with what it has written
    short: Tensor | None = None  # (T,) with `Network.short_context`: 1 where the sequence is within it, else 0
    carried: dict[str, Tensor] = field(default_factory=dict)  # what a layer hands to the next, beside its result
    derived: dict[str, Tensor] = field(default_factory=dict)  # from the batch alone, by the first layer to need it

    def paging(self, state: State) -> Paging:
        return Paging(self.positions, self.spans.sequences, self.tables[state.pool])

    def wanted(self, x: Tensor, last: bool) -> Tensor:
        """Once the last layer has mixed the tokens, the rest of them need no more work."""
        return get_rows(x, self.rows) if last else x


# (T, width) to (T, width); for the last layer, to (R, width).
Layer = Callable[[Tensor, Batch, bool], Tensor]


@dataclass(frozen=True)
class Network:
    vocab: int
    embed: Callable[[Batch], Tensor]
    layers: Sequence[Layer]
    head: Callable[[Tensor], Tensor]
    norm: Callable[[Tensor], Tensor] | None = None  # the part of `head` that gives the states that embeddings pool
    whole: int = 0  # of an encoder, which reads a sequence in one pass: the most tokens that it may have
    every_layer: bool = False  # whether a row of results starts with each layer's input
    # `load_network` fills in the rest.
    split: Split = field(default=Split(()))
    declared: Mapping[State, Device | None] = field(default_factory=dict)  # None where another process has the layer
    short_context: int = 0  # with LongRoPE: a longer sequence takes the long factors, for all of its tokens

    @property
    def states(self) -> dict[State, Device]:
        """The cache tensors that this process holds."""
        return {state: device for state, device in self.declared.items() if device}

    def __call__(self, batches: Mapping[Device, Batch], given: Mapping[str, Tensor]) -> dict[str, Tensor]:
        """From what the stage before hands on to what this one does. The first is given nothing.

        The last gives only STREAM: (R, vocab) logits, or an encoder's (R, width) states.
        """
        carried = dict(given)
        x = carried.pop(STREAM) if given else self.embed(batches[self.split.devices[0]])
        for number, (layer, device) in enumerate(zip(self.layers, self.split.layers, strict=True)):
            if device:
                batch, x = batches[device], x.to(device)
                batch.carried = carried = {name: each.to(device) for name, each in carried.items()}
                if self.every_layer:
                    carried[f"input {number}"] = batch.wanted(x, True)
                x = layer(x, batch, number == len(self.layers) - 1)
        if not self.split.layers[-1]:
            return {**carried, STREAM: x}
        inputs = [carried[f"input {number}"] for number in range(len(self.layers)) if self.every_layer]
        return {STREAM: concat([*inputs, self.head(x)], 1) if inputs else self.head(x)}

    def of_states(self, every_layer: bool) -> "Network":
        """The same weights, giving (R, width) final states, or those of every layer as (R, (layers + 1) * width)."""
        return replace(self, head=self.norm or self.head, every_layer=every_layer)
