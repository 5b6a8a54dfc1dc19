"""What a model answers, and how its tokens become that."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Literal

from ggjit.llm.sampler import Choice, TokenLogprob
from ggjit.llm.stops import StopFilter
from ggjit.text import Tokenizer

FinishReason = Literal["stop", "length", "tool_calls"]  # "length" is max_tokens, or the end of the context


@dataclass(frozen=True)
class ToolCall:
    id: str
    name: str
    arguments: str  # JSON text


@dataclass(frozen=True)
class ToolCallDelta:
    """A call's first piece has its id and name. The pieces of `arguments` join to JSON text."""

    index: int
    id: str | None = None
    name: str | None = None
    arguments: str = ""


@dataclass
class Delta:
    """What one step adds to each field of a `Completion`. The last has the `finish_reason`."""

    text: str = ""
    content: str = ""
    reasoning: str = ""
    tool_calls: list[ToolCallDelta] = field(default_factory=list)
    tokens: list[int] = field(default_factory=list)
    logprobs: list[TokenLogprob] = field(default_factory=list)
    finish_reason: FinishReason | None = None


@dataclass
class Completion:
    text: str = ""
    tokens: list[int] = field(default_factory=list)  # the new ones, without the token that ended the answer
    finish_reason: FinishReason | None = None
    prompt_tokens: int = 0
    cached_tokens: int = 0  # of the prompt's, those that were already in the cache
    content: str = ""  # the text without its reasoning and tool calls
    reasoning: str = ""
    tool_calls: list[ToolCall] = field(default_factory=list)
    logprobs: list[TokenLogprob] = field(default_factory=list)  # one for each token, if they were asked for

    def __str__(self) -> str:
        return self.text


def extend(completion: Completion, delta: Delta) -> None:
    completion.text += delta.text
    completion.content += delta.content
    completion.reasoning += delta.reasoning
    completion.tokens += delta.tokens
    completion.logprobs += delta.logprobs
    completion.finish_reason = delta.finish_reason
    for piece in delta.tool_calls:
        if piece.index == len(completion.tool_calls):
            completion.tool_calls.append(ToolCall(piece.id or "", piece.name or "", ""))
        call = completion.tool_calls[piece.index]
        completion.tool_calls[piece.index] = ToolCall(call.id, call.name, call.arguments + piece.arguments)


class Writer:
    """Turns one answer's tokens into deltas, and says when it is over. With no tokenizer they have no text."""

    def __init__(
        self, tokenizer: Tokenizer | None, ends: frozenset[int], stops: StopFilter, continuation: bool
    ) -> None:
        self._decoder = tokenizer.stream_decoder(continuation=continuation) if tokenizer else None
        self._named, self._ends, self._stops = len(tokenizer or ()), ends, stops

    def write(self, choice: Choice, last: FinishReason | None) -> Delta:
        """`last` is the reason why no token can follow this one, if there is any."""
        delta, ended = Delta(), choice.token in self._ends
        if not ended:
            delta.tokens.append(choice.token)
            delta.logprobs += [choice.logprob] if choice.logprob else []
            if self._decoder and choice.token < self._named:
                delta.text = self._stops.push(self._decoder.push(choice.token))
        if ended or last or self._stops.stopped:
            if self._decoder and not self._stops.stopped:
                delta.text += self._stops.push(self._decoder.flush()) + self._stops.held
            delta.finish_reason = "stop" if ended or self._stops.stopped else last
        delta.content = delta.text
        return delta
