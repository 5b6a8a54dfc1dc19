"""What an architecture builds: `embed`, `layers` and `head`, over a ragged batch."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Protocol

from ggjit.ops import Tensor
from ggjit.ops.paged import Paging


@dataclass(frozen=True)
class Batch:
    """Tokens of any number of sequences, side by side."""

    tokens: Tensor  # (T,)
    paging: Paging
    rows: Tensor  # (R,): the tokens whose logits are wanted


class Layer(Protocol):
    @property
    def page_shape(self) -> tuple[int, ...]:
        """Of one page of its cache."""

    def __call__(self, x: Tensor, cache: Tensor, batch: Batch, last: bool) -> tuple[Tensor, Tensor]:
        """The new activations and cache. The last layer returns only `batch.rows`, and does less for the rest."""


@dataclass(frozen=True)
class Network:
    vocab: int
    embed: Callable[[Tensor], Tensor]
    layers: Sequence[Layer]
    head: Callable[[Tensor], Tensor]

    def __call__(self, batch: Batch, caches: Sequence[Tensor]) -> tuple[Tensor, list[Tensor]]:
        """(R, vocab) logits, and the caches with this batch's tokens in them."""
        x, written = self.embed(batch.tokens), list[Tensor]()
        for layer, cache in zip(self.layers, caches, strict=True):
            x, cache = layer(x, cache, batch, last=len(written) == len(caches) - 1)
            written.append(cache)
        return self.head(x), written
