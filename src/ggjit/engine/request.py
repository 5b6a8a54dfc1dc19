"""One generation request: its tokens, its sampler, and the outputs that its stream has not read yet."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable, Sequence

from ggjit.engine.outputs import Delta, Detokenizer, FinishReason
from ggjit.errors import Error
from ggjit.runtime.kv_cache import SequenceState
from ggjit.sampling.sampler import SampledToken, Sampler
from ggjit.system import process

BACKLOG = 32  # unread tokens after which a request pauses, and gives up its place in the batch


class Request:
    def __init__(
        self,
        prompt: list[int],
        max_tokens: int,
        sampler: Sampler,
        writer: Detokenizer,
        snapshot_points: Sequence[int] = (),
        adapters: tuple[float, ...] = (),
    ) -> None:
        self.tokens, self.prompt_tokens, self.cached_tokens = prompt, len(prompt), 0  # `tokens` gets the new ones too
        self.remaining_tokens, self.sampler, self._writer = max_tokens, sampler, writer
        self.snapshot_points = set(snapshot_points)  # positions where a later prompt may diverge from this one
        self.adapters = adapters  # as in `SequenceState`
        self.sequence: SequenceState | None = None  # its KV cache, once the scheduler has admitted it
        self.undone = 0  # accepted tokens that its cache lost when a draft was rejected; only a recurrence loses any
        reason = self._finish_reason()
        self.outputs: deque[Delta] = deque([Delta(finish_reason=reason)] if reason else [])
        self.failures = 0  # batches that failed while it was in them
        self.error: BaseException | None = None
        self.done = bool(reason)  # any thread may set this, and the engine then drops the request
        self.final_only = False  # its reader waits for the whole completion
        self.listener: Callable[[], object] | None = None  # wakes an asyncio reader

    @property
    def ready(self) -> bool:
        return self.done or (bool(self.outputs) and not self.final_only)

    @property
    def runnable(self) -> bool:
        return not self.done and (self.final_only or len(self.outputs) < BACKLOG)

    @property
    def uncached_tokens(self) -> int:
        return len(self.tokens) - (len(self.sequence.tokens) if self.sequence else 0)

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
