"""The record of how each tensor was made, which `gg.grad` walks back through.

Nothing marks a tensor as trainable beforehand, so every op leaves a record, which holds its operands. A loop that reads
and updates a tensor would then keep its whole past, so each read forgets what lies many reads back.
"""

from __future__ import annotations

import itertools
import weakref
from collections.abc import Callable, Iterable
from typing import Any

READS = 16  # how many reads back are remembered, along any chain of ops
SWEEP = 8  # small reads look that far back only once in so many, since it costs more than their kernels
BYTES = 256 << 20  # the most that is remembered of results from before the last two reads
LARGE = 1 << 20  # a read that computes this many bytes counts against BYTES even if no later read builds on it
NEVER = -1  # as an origin's `read`: it belongs to a compiled function's trace, which lives as long as the function

# From the gradient of an op's result to that of one operand, both in the shapes of the tensors themselves.
Rule = Callable[[Any], Any]

_clock = itertools.count(1)


class Origin:
    """A tensor's identity, and its operands' origins. An operand with no rule cannot be differentiated by."""

    __slots__ = ("__weakref__", "born", "forgotten", "is_real", "name", "nbytes", "parents", "read", "unswept")

    def __init__(
        self,
        name: str = "",
        parents: Iterable[tuple[Origin, Rule | None]] = (),
        is_real: bool = True,
        nbytes: int = 0,
    ) -> None:
        self.name, self.parents, self.nbytes = name, tuple(parents), nbytes
        self.is_real = is_real  # no gradient passes through integers
        self.born, self.forgotten = next(_clock), False
        self.read = 0  # when it was first computed
        self.unswept = 0  # reads behind it since history was last forgotten

    def forget(self) -> None:
        self.parents, self.forgotten = (), True


# Large results that were read, oldest first, each with the bytes that were computed for it.
_large: list[tuple[weakref.ref[Origin], int]] = []


def note_read(result: Origin) -> None:
    """Stamps the tensors that this read computes for the first time, and forgets the history that is too far back."""
    if result.read or not result.parents:
        return
    result.read = now = next(_clock)
    stamped, fresh, unswept = [result], 0, 0
    for origin in stamped:
        fresh += origin.nbytes
        for parent, _ in origin.parents:
            if parent.parents and not parent.read:
                parent.read = now
                stamped.append(parent)
            elif parent.unswept > unswept:
                unswept = parent.unswept
    if unswept >= SWEEP or fresh > BYTES >> 10:
        _forget_old(result)
        unswept = 0
    for origin in stamped:
        origin.unswept = unswept + 1
        if not origin.is_real:  # so that a kept prediction does not hold the activations behind it
            origin.parents = ()
    if fresh >= LARGE:  # results that are merely collected must not each hold their activations
        _large[:] = [*(each for each in _large if each[0]()), (weakref.ref(result), fresh)]
        while sum(size for _, size in _large[:-2]) > BYTES:
            if oldest := _large.pop(0)[0]():
                oldest.forget()


def _forget_old(result: Origin) -> None:
    nbytes, seen, earlier = 0, set(), [result]
    for reads in itertools.count():
        pending, earlier = earlier, []
        if not pending:
            break
        while pending:
            origin = pending.pop()
            if origin in seen or origin.read == NEVER:
                continue
            seen.add(origin)
            origin.unswept = 0
            nbytes += origin.nbytes if reads > 1 else 0
            if reads > READS or nbytes > BYTES:
                origin.forget()
            for parent, _ in origin.parents:
                if parent.parents:
                    (pending if parent.read == origin.read else earlier).append(parent)
