"""Reads training data, and finds which of its tokens the loss is taken on."""

from __future__ import annotations

import itertools
import json
import os
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ggjit.engine.chat import PROMPT_END
from ggjit.engine.prefix_cache import common_prefix_length
from ggjit.errors import ArgumentError, ContextError, Error, FormatError, quoted
from ggjit.text import Tokenizer
from ggjit.text.replies.tools import check_tools
from ggjit.text.templates.template import REASONING_KEYS, Message, check_messages
from ggjit.text.text_files import read_lines

Data = str | os.PathLike[str] | Iterable[Mapping[str, Any]]
ROLES = ("system", "developer", "user", "assistant", "tool", "function", "ipython")
MAX_TOKEN_CHARACTERS = 64  # on average, in any real text: a longer example is refused without being tokenized
_PROBE = "\N{SECTION SIGN}"


@dataclass(frozen=True)
class Sample:
    """One sequence. A chat becomes several where its template rewrites earlier turns."""

    ids: NDArray[np.int32]
    labelled: NDArray[np.bool_]  # the tokens that the model learns to predict


Example = list[Sample]


def read_records(data: Data) -> list[tuple[str, Any]]:
    """Each example as JSON's types, after its place for an error's message."""
    if isinstance(data, str | os.PathLike):
        lines = [(f"line {n} of {quoted(data)}", line) for n, line in enumerate(read_lines(os.fspath(data)), 1)]
        records = [(place, _parsed(place, line)) for place, line in lines if line.strip()]
    elif isinstance(data, Iterable) and not isinstance(data, Mapping | bytes):
        records = [(f"example {number}", each) for number, each in enumerate(data, 1)]
    else:
        raise ArgumentError(f"the data must be a file's path or a list of dicts, not {type(data).__name__}")
    if not records:
        raise FormatError(f"{quoted(data) if isinstance(data, str | os.PathLike) else 'the data'} has no examples")
    for place, record in records:
        if not isinstance(record, Mapping) or (record.get("messages") is None and record.get("text") is None):
            raise FormatError(f'{place} must be {{"messages": [...]}} or {{"text": "..."}}, not {record!r:.80}')
    return records


def _parsed(place: str, line: str) -> Any:
    try:
        return json.loads(line.removeprefix("\ufeff"))  # files that were joined keep their byte-order marks
    except (ValueError, RecursionError) as error:
        reason = (
            f"column {error.pos + 1}: {error.msg.removesuffix(' at')}"
            if isinstance(error, json.JSONDecodeError)
            else error
        )
        raise FormatError(f"{place} is not JSON ({reason!s:.100}); each line must hold one whole example") from None


def tokenize(records: Iterable[tuple[str, Any]], tokenizer: Tokenizer, context: int) -> Iterator[Example]:
    for place, record in records:
        try:
            content = record["text"] if record.get("messages") is None else record["messages"]
            if (characters := len(str(content))) > MAX_TOKEN_CHARACTERS * context + 4096:
                raise ContextError(f"it has {characters:,} characters, too many for {context:,} tokens; split it")
            example = [_text(content, tokenizer)] if record.get("messages") is None else _chat(record, tokenizer)
            if (longest := max(len(each.ids) for each in example)) > context:
                raise ContextError(f"it has {longest:,} tokens, and the limit is {context:,}; split it")
        except Error as error:
            kind = ContextError if isinstance(error, ContextError) else FormatError
            raise kind(f"{place}: {error}") from None
        yield example


def _text(text: object, tokenizer: Tokenizer) -> Sample:
    if not isinstance(text, str) or not text.strip():
        raise FormatError(f"its text must be a string with something in it, not {text!r:.40}")
    ids = tokenizer.encode(text)
    ids += [] if tokenizer.eos is None or tokenizer.eos in ids[-1:] else [tokenizer.eos]
    if len(ids) < 2:
        raise FormatError("its text is one token, which leaves nothing to predict")
    return Sample(np.array(ids, np.int32), np.arange(len(ids)) > 0)


def _chat(record: Mapping[str, Any], tokenizer: Tokenizer) -> Example:
    """Each answer is learnt after the very prompt that the model would be given for it."""
    messages, variables = check_messages(record["messages"]), record.get("chat_template_kwargs") or {}
    if not isinstance(variables, dict) or {"self", "messages", "add_generation_prompt"} & variables.keys():
        raise FormatError(f"chat_template_kwargs must be an object of the template's variables, not {variables!r:.60}")
    variables = {**variables, "tools": record["tools"]} if check_tools(record.get("tools")) else variables
    weights, example = [message.pop("weight", 1) for message in messages], Example()
    for number, (message, weight) in enumerate(zip(messages, weights, strict=True)):
        _check_message(f"messages[{number}]", message, weight)
    for number, (message, weight) in enumerate(zip(messages, weights, strict=True)):
        if message["role"] == "assistant" and number and weight:
            ids, start = _turn(tokenizer, messages, number, variables)
            labelled = np.arange(len(ids)) >= max(start, 1)
            if example and example[-1].ids.tolist() == ids[: len(example[-1].ids)]:
                earlier = example.pop().labelled
                labelled[: len(earlier)] |= earlier
            example.append(Sample(np.array(ids, np.int32), labelled))
    if not example:
        raise FormatError("it has no answer from the assistant to learn from")
    return example


def _check_message(name: str, message: Message, weight: object) -> None:
    if message["role"] not in ROLES:
        raise FormatError(f"{name} has the role {message['role']!r:.40}, not system, user, assistant or tool")
    if weight not in (0, 1):
        raise FormatError(f"the weight of {name} must be 0 or 1, not {weight!r:.40}")
    content = message.get("content")
    if isinstance(content, list) and not all(isinstance(each, dict) and "text" in each for each in content):
        raise FormatError(f"{name} has a part that is not text, and only text can be trained on")
    if message["role"] == "assistant" and weight and not content and not message.get("tool_calls"):
        raise FormatError(f"{name} is an answer with no content and no tool calls")


def _turn(
    tokenizer: Tokenizer, messages: list[Message], at: int, variables: Mapping[str, Any]
) -> tuple[list[int], int]:
    """The tokens up to the one that ends the answer `messages[at]`, and the number of the answer's first."""

    def encode(*more: Message, prompted: bool = False) -> list[int]:
        return tokenizer.encode_chat([*messages[:at], *more], prompted, **variables)

    prompt, whole, stops = encode(prompted=True), encode(messages[at]), tokenizer.stop_tokens
    if (start := common_prefix_length(prompt, whole)) < len(prompt):
        other = encode({"role": "assistant", "content": _PROBE})
        content = common_prefix_length(whole, other)
        if whole[: len(earlier := encode())] != earlier:
            # The template moves something, such as the system prompt. The answer follows the prompt's end in `whole`.
            ends = range(content, min(start, content) - 1, -1)
            end = max(ends, key=lambda end: common_prefix_length(prompt[::-1], whole[:end][::-1]))
            whole, start = prompt + whole[end:], len(prompt)
        elif start == content == common_prefix_length(prompt, other):
            # The prompt has an ending that no answer shows, such as an empty thought. One that is left open is dropped.
            ending = tokenizer.decode(prompt[-PROMPT_END:], special=True)
            if not tokenizer.prompts.probe(variables).reply_format(ending, messages[at - 1], None).opened:
                whole, start = prompt + whole[start:], len(prompt)
    if stops.isdisjoint(whole[start:]):  # as in GLM, where the next turn's role ends this one
        plain = {key: value for key, value in messages[at].items() if key not in REASONING_KEYS}
        following = [each for each in messages[at + 1 : at + 2] if each["role"] != "assistant"]
        longer = encode(plain, *following or [{"role": "user", "content": _PROBE}])
        whole += [token for token in longer[common_prefix_length(encode(plain), longer) :][:1] if token in stops]
    answer = list(itertools.takewhile(lambda token: token not in stops, whole[start:]))
    if not answer:
        raise FormatError(f"the model's chat template shows nothing of messages[{at}]")
    stop = whole[start + len(answer) :][:1] or [each for each in [tokenizer.eos] if each is not None]
    return whole[:start] + answer + stop, start
