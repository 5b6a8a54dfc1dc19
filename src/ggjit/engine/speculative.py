"""Speculative decoding: a drafter proposes the next tokens, and the model checks them all in one batch.

The model still samples every token itself, with the request's own random numbers. A draft token that matches only lets
sampling go on to the next row of logits, so drafts change the speed and never the answer.
"""

from __future__ import annotations

import math
import os
import time
import warnings
from collections import defaultdict, deque
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace

from ggjit.engine.draft_policy import Acceptance, Backoff, Offer, PassCosts, draft_lengths, median
from ggjit.engine.drafters import SURE, Draft, DraftModel, Lookup, ModelDrafter, NextN
from ggjit.engine.prefix_cache import common_prefix_length
from ggjit.engine.request import Request
from ggjit.errors import ArgumentError, Error, OutOfMemoryError, UnsupportedError
from ggjit.runtime.executor import BatchEntry, Executor, LocalExecutor, Rows, load_network
from ggjit.weights.checkpoint import ModelFile
from ggjit.weights.convert import open_model

MAX_RENAMED = 256  # tokens: models of one family name their spare control tokens differently

DraftSource = str | os.PathLike[str] | None

clock = time.perf_counter  # tests replace it


@dataclass(frozen=True)
class ScheduledRequest:
    request: Request
    entry: BatchEntry
    draft: Sequence[int] = ()  # speculative tokens, at the end of the entry
    decoding: bool = False  # as opposed to reading its prompt
    start: int = 0  # the position of the entry's first token


@dataclass
class _Drafting:
    """One request's state."""

    lookup: Lookup = field(default_factory=Lookup)
    acceptance: Acceptance = field(default_factory=Acceptance)
    draft: Draft = field(default_factory=list)  # the latest, including the part that was not worth checking
    start: int = 0  # its position
    model_cost: float | None = None  # this request's share of making it, if a model did


class Speculator:
    """Chooses the drafts of each pass, and learns from its outcome.

    If the model `recurs`, a rejection costs more. It is `automatic` if the caller did not ask for drafts.
    """

    def __init__(self, lookup: bool, model: ModelDrafter | None, recurs: bool, automatic: bool = False) -> None:
        self._lookup, self._model, self._recurs, self.automatic = lookup, model, recurs, automatic
        self._costs, self._backoff, self._steps = PassCosts(), Backoff(), deque[float]([0.0], maxlen=5)
        self._requests: dict[Request, _Drafting] = defaultdict(_Drafting)

    def propose(self, most: Mapping[Request, int], room: int) -> dict[Request, list[int]]:
        """Up to `most[request]` draft tokens for each decoding request of a pass, and `room` in all."""
        if not (plain := self._costs.plain_seconds(len(most))):
            return {}
        states = [self._requests[request] for request in most]
        for (request, count), state in zip(most.items(), states, strict=True):
            state.start, state.model_cost = len(request.tokens), None
            state.draft = state.lookup.propose(request.tokens, count) if self._lookup else []
        if self._model and not self._backoff.resting:
            self._ask_model(self._model, most, room, plain)
        least = self._costs.least_chance(len(most))
        if not any(state.draft and state.acceptance.chance(state.draft[0][1]) > least for state in states):
            return {}  # the usual case in new text, which must take little time
        lengths = self._lengths({each: [prior for _, prior in self._requests[each].draft] for each in most}, room)
        return {
            request: [token for token, _ in state.draft[:length]]
            for request, state, length in zip(most, states, lengths, strict=True)
        }

    def observe(self, scheduled: Sequence[ScheduledRequest], rows: Rows, seconds: float) -> None:
        """Learns from a pass whose tokens have been sampled."""
        sequences, gains = len(scheduled), []
        extra = sum(len(each.entry.tokens) for each in scheduled) - sequences
        if all(each.decoding for each in scheduled):
            self._costs.observe(sequences, extra, seconds)
        else:
            self._costs.retime()
        end = 0
        for item in scheduled:
            start, end = end, end + len(item.entry.tokens)
            if self._model and rows.hidden is not None and not (self._backoff.resting or item.request.done):
                self._model.read(item.request, item.start, rows.hidden[start:end])
            if not (state := self._requests.get(item.request)):
                continue
            draft, state.draft = state.draft, []
            sampled = item.request.tokens[state.start : state.start + len(draft)]
            right = common_prefix_length([token for token, _ in draft], sampled)
            # Tokens that were left out of the pass are scored too, as far as the answer has come.
            for at in range(min(right + 1, len(sampled))):
                state.acceptance.observe(draft[at][1], at < right)
            if state.model_cost is not None:
                accepted, slope = min(right, len(item.draft)), self._costs.slope(sequences)
                checking = (self._costs.of(sequences, extra, slope) - 1) * (len(item.entry.tokens) - 1) / max(extra, 1)
                gains.append(accepted / sequences - checking - state.model_cost)
                state.model_cost = None
        self._backoff.tick()
        if gains:
            self._backoff.record(sum(gains))

    def forget(self, request: Request) -> None:
        self._requests.pop(request, None)
        if self._model:
            self._model.forget(request)
            self._backoff.settle()

    def _lengths(self, priors: Mapping[Request, Sequence[float]], room: int, step: float = 0.0) -> list[int]:
        offers = [
            Offer(list(map(self._requests[request].acceptance.chance, each)), request.uncached_tokens - 1)
            for request, each in priors.items()
        ]
        return draft_lengths(offers, self._costs, room, self._recurs, step)

    def _ask_model(self, model: ModelDrafter, most: Mapping[Request, int], room: int, plain: float) -> None:
        """Replaces each lookup that is less likely than a model's draft."""
        lengths = self._lengths({request: [SURE] * count for request, count in most.items()}, room, median(self._steps))
        wanted = {}
        for request, length in zip(most, lengths, strict=True):
            draft, chance = self._requests[request].draft, self._requests[request].acceptance.chance
            if most[request] and not (draft and chance(draft[0][1]) >= chance(SURE)):
                wanted[request] = max(length, 1)  # whether it runs at all is for the back-off to say
        if not wanted:
            return
        began = clock()
        try:
            drafts = model.propose(wanted)
        except OutOfMemoryError:
            self._backoff.record(-math.inf)
            self._backoff.settle()
            return
        cost = (clock() - began) / plain
        self._steps.append(cost / max(1, *map(len, drafts.values())))
        for request, draft in drafts.items():
            self._requests[request].draft, self._requests[request].model_cost = draft, cost / len(drafts)


def with_nextn(file: ModelFile, source: DraftSource) -> ModelFile:
    """Has the main model give what its prediction layer reads, if `source` may draft with that."""
    return replace(file, nextn="always" if source == "mtp" else "on a CPU" if source == "auto" else "never")


def load_speculator(
    source: DraftSource, file: ModelFile, target: Executor, context: int | None, budget: int
) -> Speculator | None:
    """What `ggjit.load`'s `draft` asks for. `budget` is the bytes of the main model's prefix cache."""
    if source is None or (source == "auto" and not target.batch_invariant):
        return None
    if source in ("auto", "lookup", "mtp"):
        try:
            nextn = _load_nextn(file, target)
        except Error as error:
            if source == "mtp":
                raise
            warnings.warn(f"the model's prediction layer is not used for drafts: {error}", RuntimeWarning, stacklevel=5)
            nextn = None
        if source == "mtp" and not nextn:
            raise UnsupportedError(
                'draft "mtp" needs a Qwen 3.5 or DeepSeek model whose file has its multi-token prediction layer, '
                "with its first and last layers on one device of this process"
            )
        return Speculator(source != "mtp", nextn, target.cache.recurs, source == "auto")
    draft = open_model(source, None)
    ours, theirs = (each.metadata.get("tokenizer.ggml.tokens", []) for each in (file, draft))
    if (different := sum(a != b for a, b in zip(ours, theirs, strict=False))) > min(MAX_RENAMED, len(ours) // 10):
        raise ArgumentError(f"a draft model needs the main model's tokens, but {different:,} of them differ")
    network = load_network(draft, target.device, True, context)
    if network.encoder_context or network.audio:
        raise ArgumentError("a draft model must continue text, and this one is an encoder or a speech model")
    model = DraftModel(LocalExecutor(network, target.threads), target.vocab, budget // 4)
    return Speculator(False, model, target.cache.recurs)


def _load_nextn(file: ModelFile, target: Executor) -> NextN | None:
    if not target.load_nextn:
        return None
    tensors = [file.tensors[name] for name in file.tensors if name.startswith(f"blk.{target.layers}.")]
    nbytes, free = sum(each.dtype.nbytes(each.size) for each in tensors), target.device.free_bytes()
    if free is not None and nbytes > free // 2:  # the KV cache has yet to grow
        raise OutOfMemoryError(f"it takes {nbytes:,} bytes, over half of the memory that is free on {target.device}")
    return NextN(LocalExecutor(target.load_nextn(), target.threads), target.vocab)
