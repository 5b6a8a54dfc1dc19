"""What a model answers, and how its tokens become that."""

from __future__ import annotations

import os
from collections import deque
from dataclasses import dataclass, field, replace
from typing import Any, Literal

from ggjit.llm.sampler import Choice, TokenLogprob
from ggjit.llm.stops import StopFilter
from ggjit.text import Tokenizer
from ggjit.text.replies.parser import ReplyParser
from ggjit.text.replies.reply import Piece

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
    withdrawn: bool = False  # the call that earlier deltas began has turned out malformed; its text is now content
    reasoning_tokens: int = 0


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
    reasoning_tokens: int = 0  # of `tokens`, those of the reasoning and its markers

    def __str__(self) -> str:
        return self.text

    @property
    def message(self) -> dict[str, Any]:
        """The assistant's message in OpenAI's form, to append to the chat for its next turn."""
        message: dict[str, Any] = {"role": "assistant", "content": self.content}
        if self.reasoning:
            message["reasoning_content"] = self.reasoning
        if self.tool_calls:
            message["tool_calls"] = [
                {"id": call.id, "type": "function", "function": {"name": call.name, "arguments": call.arguments}}
                for call in self.tool_calls
            ]
        return message


def extend(completion: Completion, delta: Delta) -> None:
    completion.text += delta.text
    completion.content += delta.content
    completion.reasoning += delta.reasoning
    completion.tokens += delta.tokens
    completion.logprobs += delta.logprobs
    completion.reasoning_tokens += delta.reasoning_tokens
    completion.finish_reason = delta.finish_reason
    calls = completion.tool_calls
    if delta.withdrawn:
        calls.pop()
    for piece in delta.tool_calls:
        if piece.id is not None:
            calls.append(ToolCall(piece.id, piece.name or "", ""))
        calls[-1] = replace(calls[-1], arguments=calls[-1].arguments + piece.arguments)


class _Divider:
    """Divides the text of a chat's deltas into content, reasoning and calls."""

    def __init__(self, parser: ReplyParser) -> None:
        self._parser = parser
        self._markers: deque[tuple[int, str]] = deque()  # control tokens, each with how much text came before it
        self._read = 0  # characters
        self._begun = self._kept = 0  # calls

    def divide(self, delta: Delta, held: int) -> None:
        """`held` is how many characters after the delta's are waiting to be told from a stop string."""
        text, parser = delta.text, self._parser
        if delta.tokens and (marker := parser.markers.get(delta.tokens[0])):
            self._markers.append((self._read + len(text) + held, marker))
        start, self._read, pieces = self._read, self._read + len(text), list[Piece]()
        while self._markers and self._markers[0][0] <= self._read:
            at, marker = self._markers.popleft()
            pieces += parser.feed(text[: at - start] + marker)
            text, start = text[at - start :], at
        pieces += parser.feed(text)
        if parser.done:
            delta.finish_reason = "stop"
        if delta.finish_reason:
            pieces += parser.finish(cut=delta.finish_reason == "length")
        for piece in pieces:
            self._add(delta, piece)
        delta.reasoning_tokens = len(delta.tokens) if delta.reasoning else 0
        if delta.finish_reason == "stop" and self._kept:
            delta.finish_reason = "tool_calls"

    def _add(self, delta: Delta, piece: Piece) -> None:
        calls = delta.tool_calls
        match piece.kind:
            case "content":
                delta.content += piece.text
            case "reasoning":
                delta.reasoning += piece.text
            case "call":
                calls.append(ToolCallDelta(self._begun, f"call_{os.urandom(12).hex()}", piece.text))
                self._begun, self._kept = self._begun + 1, self._kept + 1
            case "arguments":
                call = calls.pop() if calls else ToolCallDelta(self._begun - 1)
                calls.append(replace(call, arguments=call.arguments + piece.text))
            case "withdrawn":
                self._kept -= 1
                if calls and calls.pop().id:  # nobody has seen it
                    self._begun -= 1
                else:
                    delta.withdrawn = True


class Writer:
    """Turns one answer's tokens into deltas, and says when it is over. With no tokenizer they have no text."""

    def __init__(
        self,
        tokenizer: Tokenizer | None,
        ends: frozenset[int],
        stops: StopFilter,
        continuation: bool,
        parser: ReplyParser | None = None,
    ) -> None:
        self._divider = _Divider(parser) if parser else None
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
        if self._divider:
            self._divider.divide(delta, 0 if delta.finish_reason else len(self._stops.held))
        else:
            delta.content = delta.text
        return delta
