"""One request, as the engine and the request's reader share it."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable, Sequence

from ggjit.engine.outputs import Delta, FinishReason, Writer
from ggjit.errors import Error
from ggjit.runtime.kv_cache import SequenceState
from ggjit.sampling.sampler import Choice, Sampler
from ggjit.system import process

BACKLOG = 32  # tokens by which an answer may run ahead of its reader; then it waits, and takes no place in a pass


class Request:
    def __init__(
        self, prompt: list[int], room: int, sampler: Sampler, writer: Writer, marks: Sequence[int] = ()
    ) -> None:
        self.tokens, self.prompt_tokens, self.cached_tokens = prompt, len(prompt), 0  # `tokens` grows by the answer
        self.room, self.sampler, self._writer = room, sampler, writer
        self.marks = set(marks)  # lengths of the prompt at which a later request may part from it
        self.history: SequenceState | None = None  # from its first pass on
        over: FinishReason | None = "stop" if sampler.done else None if room else "length"
        self.outbox: deque[Delta] = deque([Delta(finish_reason=over)] if over else [])
        self.losses = 0  # of passes that failed under it
        self.error: BaseException | None = None
        self.done = bool(over)  # any thread may set this, and the engine then lets go of the job
        self.whole = False  # its reader wants nothing until it is done
        self.listener: Callable[[], object] | None = None  # of a reader that does not run passes itself

    @property
    def ready(self) -> bool:
        return self.done or (bool(self.outbox) and not self.whole)

    @property
    def runnable(self) -> bool:
        return not self.done and (self.whole or len(self.outbox) < BACKLOG)

    def append(self, choice: Choice) -> None:
        self.room -= 1
        last: FinishReason | None = "stop" if self.sampler.done else None if self.room else "length"
        delta = self._writer.write(choice, last)
        self.tokens += delta.tokens
        self.outbox.append(delta)
        if delta.finish_reason:
            self.done = True

    def end(self, error: BaseException | None = None) -> None:
        if not self.done:
            if isinstance(error, MemoryError) and not isinstance(error, Error):
                error = process.no_memory("run the model")
            self.error, self.done = error, True
            self.tell()

    def tell(self) -> None:
        if listener := self.listener:
            try:
                listener()
            except RuntimeError:  # its event loop has been closed
                self.done = True
