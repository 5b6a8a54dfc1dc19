"""What an architecture builds: `embed`, `layers` and `head`, over a ragged batch."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace

from ggjit.models.cache import Pool, State
from ggjit.ops import Tensor, concat, get_rows
from ggjit.ops.paged import Paging
from ggjit.ops.ragged import Spans


@dataclass
class Batch:
    """Tokens of any number of sequences, side by side."""

    tokens: Tensor  # (T,)
    positions: Tensor  # (T,) within their sequences
    rows: Tensor  # (R,): the tokens whose results are wanted
    spans: Spans
    tables: Mapping[Pool, Tensor]  # of pages
    states: dict[State, Tensor]  # a layer replaces its own with what it has written
    carried: dict[str, Tensor] = field(default_factory=dict)  # what a layer hands to the next, beside its result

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
    states: Sequence[State]
    norm: Callable[[Tensor], Tensor] | None = None  # the part of `head` that gives the states that embeddings pool
    whole: int = 0  # of an encoder, which reads a sequence in one pass: the most tokens that it may have
    every_layer: bool = False  # whether each layer's input comes before the head's result, in the same row

    def __call__(self, batch: Batch) -> Tensor:
        """(R, vocab) logits, or an encoder's (R, width) states."""
        x, inputs = self.embed(batch), []
        for number, layer in enumerate(self.layers, 1):
            if self.every_layer:
                inputs.append(batch.wanted(x, True))
            x = layer(x, batch, number == len(self.layers))
        return concat([*inputs, self.head(x)], 1) if inputs else self.head(x)

    def of_states(self, every_layer: bool) -> "Network":
        """The same weights, giving (R, width) final states, or those of every layer as (R, (layers + 1) * width)."""
        return replace(self, head=self.norm or self.head, every_layer=every_layer)
