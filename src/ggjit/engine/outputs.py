"""The outputs of generation (`Completion`, `Delta`), and turning sampled tokens into them."""

from __future__ import annotations

import json
import os
from dataclasses import dataclass, field, replace
from typing import Any, Literal

from ggjit.engine.stop_strings import Span, StopFilter, StopGate
from ggjit.errors import FormatError
from ggjit.sampling.sampler import SampledToken, TokenLogprob
from ggjit.text import Tokenizer
from ggjit.text.replies.parser import ReplyParser
from ggjit.text.replies.reply import ReplyEvent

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
    end_logprob: TokenLogprob | None = None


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
    end_logprob: TokenLogprob | None = None  # that of the token which ended the answer

    def __post_init__(self) -> None:  # these are no fields, so `asdict` and == leave them out
        self._schema: Any = None  # the request's json_schema
        self._prefill = ""  # the start of the content, where the caller wrote that

    def __str__(self) -> str:
        return self.text

    def __repr__(self) -> str:
        shown = {"content": self.content, "reasoning": self.reasoning, "tool_calls": self.tool_calls}
        parts = [f"{name}={value!r}" for name, value in shown.items() if value or name == "content"]
        counts = f"{self.prompt_tokens} prompt tokens, {len(self.tokens)} new"
        return f"<Completion {', '.join(parts)}, finish_reason={self.finish_reason!r}, {counts}>"

    @property
    def parsed(self) -> Any:
        """The answer to a `json_schema`: an instance of its pydantic class, or else what `json.loads` gives.

        It is None with no schema, or for a tool call. An answer that is cut short or invalid raises FormatError.
        """
        if self._schema is None or self.finish_reason == "tool_calls":
            return None
        if self.finish_reason != "stop":  # even if it parses, as a number that lacks its last digits does
            why = "was cut short by max_tokens or a full context" if self.finish_reason else "is not finished"
            raise FormatError(f"the answer {why}, so it cannot be parsed")
        try:
            return getattr(self._schema, "model_validate_json", json.loads)(self._prefill + self.content)
        except ValueError as error:  # a stop string has cut it, or it fails a validator of the class's own
            raise FormatError(f"the answer does not fit its schema: {error}") from error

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


def add_delta(completion: Completion, delta: Delta) -> None:
    """Adds a delta to a completion."""
    completion.text += delta.text
    completion.content += delta.content
    completion.reasoning += delta.reasoning
    completion.tokens += delta.tokens
    completion.logprobs += delta.logprobs
    completion.reasoning_tokens += delta.reasoning_tokens
    completion.finish_reason, completion.end_logprob = delta.finish_reason, delta.end_logprob
    calls = completion.tool_calls
    if delta.withdrawn:
        calls.pop()
    for piece in delta.tool_calls:
        if piece.id is not None:
            calls.append(ToolCall(piece.id, piece.name or "", ""))
        calls[-1] = replace(calls[-1], arguments=calls[-1].arguments + piece.arguments)


class _ReplySplitter:
    """Splits the text of a chat's deltas into content, reasoning and tool calls."""

    def __init__(self, parser: ReplyParser) -> None:
        self._parser = parser
        self._calls_begun = self._valid_calls = 0
        self._pending_tokens = 0  # tokens that the parser has not classified yet, such as a marker's
        self._reasoning = parser.form.opened  # whether the reply is inside its reasoning

    def split(self, delta: Delta, text: str, ahead: str) -> None:
        """`text` is the delta's, with its markers. `ahead` is text that is held back as a possible stop string."""
        parser = self._parser
        pieces = parser.feed(text, ahead)
        if parser.done:
            delta.finish_reason = "stop"
        if delta.finish_reason:
            pieces += parser.finish(cut=delta.finish_reason == "length")
        for piece in pieces:
            self._add(delta, piece)
        self._pending_tokens += len(delta.tokens)
        if pieces or delta.finish_reason:
            kinds = {piece.kind for piece in pieces}
            reasoned = "reasoning" in kinds and "call" not in kinds if pieces else self._reasoning
            delta.reasoning_tokens, self._pending_tokens = self._pending_tokens if reasoned else 0, 0
            self._reasoning = bool(pieces) and pieces[-1].kind == "reasoning" and bool(pieces[-1].text)
        if delta.finish_reason == "stop" and self._valid_calls:
            delta.finish_reason = "tool_calls"

    def _add(self, delta: Delta, piece: ReplyEvent) -> None:
        calls = delta.tool_calls
        match piece.kind:
            case "content":
                delta.content += piece.text
            case "reasoning":
                delta.reasoning += piece.text
            case "call":
                calls.append(ToolCallDelta(self._calls_begun, f"call_{os.urandom(12).hex()}", piece.text))
                self._calls_begun, self._valid_calls = self._calls_begun + 1, self._valid_calls + 1
            case "arguments":
                call = calls.pop() if calls else ToolCallDelta(self._calls_begun - 1)
                calls.append(replace(call, arguments=call.arguments + piece.text))
            case "withdrawn":
                self._valid_calls -= 1
                if calls and calls.pop().id:  # the call began in this delta, so no reader has seen it
                    self._calls_begun -= 1
                else:
                    delta.withdrawn = True


class Detokenizer:
    """Detokenizes one request's tokens into deltas, and ends it at an end token or a stop string.

    With no tokenizer, the deltas have tokens and no text.
    """

    def __init__(
        self,
        tokenizer: Tokenizer | None,
        ends: frozenset[int],
        stops: StopFilter,
        continuation: bool,
        parser: ReplyParser | None = None,
    ) -> None:
        self._splitter = _ReplySplitter(parser) if parser else None
        self._markers = parser.markers if parser else {}
        self._decoder = tokenizer.stream_decoder(continuation=continuation) if tokenizer else None
        self._tokenizer, self._named, self._ends, self._stops = tokenizer, len(tokenizer or ()), ends, stops
        self._gate = StopGate(stops, parser and ReplyParser(replace(parser.form, exact=False), {}))
        self._controls: dict[int, Span] = {}

    def write(self, choice: SampledToken, last: FinishReason | None) -> Delta:
        """`last` is the finish reason, if the caller already knows that no token follows this one."""
        delta, gate, token = Delta(), self._gate, choice.token
        ended, spans = token in self._ends, list[Span]()
        if ended:
            delta.end_logprob = choice.logprob
        else:
            delta.tokens.append(token)
            delta.logprobs += [choice.logprob] if choice.logprob else []
        if self._tokenizer and self._decoder and token < self._named:
            if ended or not self._tokenizer.piece(token, special=False):
                # A character that was cut short belongs before the marker, such as the end of reasoning.
                spans += gate.push(Span.of(self._decoder.flush())) if ended or token in self._markers else []
                spans += gate.push(self._control(token, self._tokenizer))
            else:
                spans += gate.push(Span.of(self._decoder.push(token)))
        if ended or last or gate.stopped:
            if self._decoder and not gate.stopped:
                spans += gate.push(Span.of(self._decoder.flush())) + gate.flush()
            delta.finish_reason = "stop" if ended or gate.stopped else last
        delta.text = "".join(span.shown for span in spans)
        if self._splitter:
            ahead = "" if delta.finish_reason else gate.waiting
            self._splitter.split(delta, "".join(span.parsed for span in spans), ahead)
        else:
            delta.content = delta.text
        return delta

    def _control(self, token: int, tokenizer: Tokenizer) -> Span:
        if token not in self._controls:
            text = tokenizer.piece(token).decode(errors="replace")
            marker = "" if token in self._ends else self._markers.get(token, "")
            self._controls[token] = Span("", marker, text if self._stops.names(text) else "")
        return self._controls[token]
