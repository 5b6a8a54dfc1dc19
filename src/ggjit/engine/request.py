"""One generation request: its tokens, its sampler, and the outputs that its stream has not read yet."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable, Sequence

from ggjit.engine.outputs import Delta, Detokenizer, FinishReason
from ggjit.errors import Error
from ggjit.runtime.image_spans import EncodedImage, PlacedSpan
from ggjit.runtime.kv_cache import SequenceState
from ggjit.sampling.sampler import SampledToken, Sampler
from ggjit.system import process

BACKLOG = 32  # unread tokens after which a request pauses, and gives up its place in the batch
RETRIES = 2  # of a request that finds no memory though it is alone, or whose cache was lost with a pipeline stage


class SamplingInterruptedError(Error):
    """A request's sampler and output were left half updated. Its KV cache is still right."""


class Request:
    def __init__(
        self,
        prompt: list[int],
        max_tokens: int,
        sampler: Sampler,
        writer: Detokenizer,
        snapshot_points: Sequence[int] = (),
        spans: Sequence[PlacedSpan] = (),
    ) -> None:
        self.tokens, self.prompt_tokens, self.cached_tokens = prompt, len(prompt), 0  # `tokens` gets the new ones too
        self.remaining_tokens, self.sampler, self._writer = max_tokens, sampler, writer
        self.snapshot_points = set(snapshot_points)  # positions where a later prompt may diverge from this one
        self.spans = spans  # of its images, whose embeddings it keeps for as long as it may be preempted
        self.adapters: tuple[float, ...] = ()  # as in `SequenceState`
        self.sequence: SequenceState | None = None  # its KV cache, while it is admitted
        self.admitted, self.last_pass = False, 0  # whether it ever has been, and the number of its latest pass
        self.undone = 0  # accepted tokens that its cache lost when a draft was rejected; only a recurrence loses any
        reason = self._finish_reason()
        self.outputs: deque[Delta] = deque([Delta(finish_reason=reason)] if reason else [])
        self.failures = 0  # batches that failed while it was in them
        self.shortages = 0  # steps in a row in which it found no memory, though it was alone
        self.error: BaseException | None = None
        self.done = bool(reason)  # any thread may set this, and the engine then drops the request
        self.final_only = False  # its reader waits for the whole completion
        self.bulk = False  # its reader waits for several, so that their total time matters and not the pace of each
        self.reader = 0  # the thread that last waited for it
        self.listener: Callable[[], object] | None = None  # wakes an asyncio reader

    @property
    def ready(self) -> bool:
        return self.done or (bool(self.outputs) and not self.final_only)

    @property
    def runnable(self) -> bool:
        """One that has lost its sequence stays paused until its reader has caught up, since resuming is costly."""
        return not self.done and (self.final_only or len(self.outputs) < (BACKLOG if self.sequence else 1))

    @property
    def decoding(self) -> bool:
        """As opposed to reading its prompt."""
        return self.sequence is not None and self.uncached_tokens <= 1 + self.undone

    @property
    def uncached_tokens(self) -> int:
        return len(self.tokens) - (len(self.sequence.tokens) if self.sequence else 0)

    @property
    def unencoded(self) -> EncodedImage | None:
        """The first image that it has yet to read, and that has no embeddings."""
        cached = min(len(self.tokens) - self.uncached_tokens, len(self.tokens) - 1)
        return next((each.image for each in self.spans if each.end > cached and each.image.embeddings is None), None)

    def unbroken_span(self, end: int) -> PlacedSpan | None:
        """The span that a pass may not cut at `end`, since its tokens see those that follow them."""
        return next(
            (each for each in self.spans if each.start < end < each.end and each.image.decoder.bidirectional), None
        )

    def append(self, choice: SampledToken) -> None:
        self.remaining_tokens -= 1
        delta = self._writer.write(choice, self._finish_reason())
        self.tokens += delta.tokens
        self.outputs.append(delta)
        if delta.finish_reason:
            self.done = True

    def abort(self, error: BaseException | None = None) -> None:
        if not self.done:
            if isinstance(error, MemoryError) and not isinstance(error, Error):
                error = process.no_memory("run the model")
            self.error, self.done = error, True
            self.notify()

    def notify(self) -> None:
        if listener := self.listener:
            try:
                listener()
            except RuntimeError:  # its event loop has been closed
                self.done = True

    def _finish_reason(self) -> FinishReason | None:
        return "stop" if self.sampler.done else None if self.remaining_tokens else "length"
