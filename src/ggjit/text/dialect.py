"""Fitting OpenAI's messages to one chat template.

Templates differ in what they can show and in the form they want it. None says so, so each is tried on small chats.
"""

import hashlib
import json
import re
from collections.abc import Iterator, Mapping, Sequence
from functools import cached_property
from itertools import groupby, takewhile
from typing import Any

from ggjit.backends import process
from ggjit.errors import ArgumentError, Error, FormatError
from ggjit.text.budget import Steps
from ggjit.text.chat import ChatTemplate, join_text_parts, plain_data
from ggjit.text.masking import ControlTokens
from ggjit.text.replies.detection import detect_family
from ggjit.text.replies.family import THOUGHTS
from ggjit.text.replies.parser import Format
from ggjit.text.replies.tools import function_of, to_json
from ggjit.text.specials import SpecialTokens
from ggjit.text.vocabulary import Vocabulary

Message = dict[str, Any]

_USER = {"role": "user", "content": "Hello"}
_SCHEMA = {"type": "object", "properties": {"key": {"type": "string", "description": "A key"}}, "required": ["key"]}
_TOOL = {"type": "function", "function": {"name": "probe_tool", "description": "A tool", "parameters": _SCHEMA}}
_ARGUMENTS = {"probe_key": "probe_value"}
_ID_LENGTH = 9  # Mistral's templates refuse any other


class Dialect:
    """A template with what has been learnt of it. `variables` are those that every rendering gets."""

    def __init__(self, template: ChatTemplate, vocabulary: Vocabulary, variables: Mapping[str, Any]) -> None:
        self.template, self._vocabulary, self._variables = template, vocabulary, variables
        self._specials = vocabulary.user_defined | vocabulary.controls
        self.family = detect_family(template.source, self._specials)
        self._thought = next((pair for pair in THOUGHTS if pair[1] in template.source), THOUGHTS[0])
        self._trials: dict[str, str] = {}
        self._steps, self._trying = Steps(), process.lock()  # all the trials together get one rendering's steps

    def reply_format(self, prompt_end: str) -> Format:
        """How the model answers a prompt whose last characters, control tokens among them, are `prompt_end`."""
        opening, closing = self._thought
        markers = (*self.family.markers, opening.removesuffix("thought"), closing)
        tokens = {text: self._specials[text] for text in markers if text in self._specials}
        hidden = {token: text for text, token in tokens.items() if text in self._vocabulary.controls}
        tokens = {text: token for text, token in tokens.items() if token in hidden or text.startswith("<")}
        end = prompt_end.rstrip()
        reasons = (closing in self.template.source or closing in tokens) and not end.endswith(closing)
        opened, gap = end.endswith(opening), "\n\n" if prompt_end.endswith("\n") else ""
        return Format(self.family, tokens, hidden, self._thought, reasons, opened, self.family.interruptions, gap)

    @property
    def knows_tools(self) -> bool:
        return self._shows_tools or bool(self._forms)

    @cached_property
    def guarded(self) -> tuple[ControlTokens, ControlTokens, SpecialTokens]:
        """The tokens that a message cannot produce, those that an assistant's words cannot, and those that any can.

        A user-defined token gives a prompt its structure, as a control token does, if the template writes it. An
        assistant's words keep the markers that the model itself wrote there, which templates look for.
        """
        controls, defined = self._vocabulary.controls, self._vocabulary.user_defined
        written = (self.template.source + "".join(self.family.markers)).replace("/", "")
        bare = {text: text.replace("/", "") for text in defined if re.fullmatch(r"[<\[\uff5c].+[>\]\uff5c]", text)}
        used = SpecialTokens(dict.fromkeys(bare.values(), 0)).occurring(written)
        tags = {text: defined[text] for text in bare if bare[text] in used}
        own = (*self._thought, *self.family.markers) if not self.family.channels else ()
        return (
            ControlTokens(controls | tags),
            ControlTokens(controls | {text: token for text, token in tags.items() if text not in own}),
            SpecialTokens({text: token for text, token in defined.items() if text not in tags}),
        )

    def reshape(self, messages: list[Message]) -> list[Message]:
        """Checked messages with roles and calls in the template's form. It decodes JSON, so it precedes masking."""
        if any(message["role"] == "developer" for message in messages):
            messages = self._place_developer(messages)
        names: dict[str, str] = {}
        shaped = []
        for index, original in enumerate(messages):
            message = dict(join_text_parts(original) if _has_text_parts(original) and self._hides_parts else original)
            if calls := message.pop("tool_calls", None):
                if not isinstance(calls, list) or not all(map(function_of, calls)):
                    raise ArgumentError(f"the tool_calls of messages[{index}] should be a list of calls with names")
                names |= {str(call.get("id")): function_of(call)["name"] for call in calls}
                message["tool_calls"] = [self._reshape_call(call) for call in calls]
            if (answered := str(message.get("tool_call_id", ""))) in names:
                message = {"name": names[answered]} | message | {"tool_call_id": self._id(answered)}
            shaped.append(message)
        return list(_one_call_each(shaped)) if names and self._forms and not self._shows_two_calls else shaped

    def render(self, messages: list[Message], add_generation_prompt: bool, variables: Mapping[str, Any]) -> str:
        """The prompt for reshaped messages. What the template cannot show is written into their content."""
        tools = variables.get("tools")
        if isinstance(tools, list | tuple) and tools and all(map(function_of, tools := plain_data(tools))):
            if not self._shows_tools:
                messages = self._with_instructions(messages, self._describe(tools))
            elif not self._try([_USER], [{"type": "function", "function": {"name": "probe_tool"}}]):
                variables = {**variables, "tools": [_completed(tool) for tool in tools]}
        if any("tool_calls" in message for message in messages):
            messages = [self._show_calls(m, bool(tools)) if "tool_calls" in m else m for m in messages]
        if any(message["role"] == "tool" for message in messages) and not self._shows_results:
            messages = list(_results_as_user(messages))
        empty = self._empty if any("content" not in message for message in messages) else ""
        try:
            return self.template.fill(
                [m | {"content": m.get("content", empty if "tool_calls" in m else "")} for m in messages],
                add_generation_prompt,
                variables,
            )
        except FormatError:
            for call in (function_of(call) for message in messages for call in message.get("tool_calls", ())):
                if not isinstance(call["arguments"], dict) and str not in self._forms:
                    name = call["name"]
                    raise ArgumentError(f"the arguments of an earlier call to {name!r} are not a JSON object") from None
            raise

    def _try(self, messages: list[Message], tools: list[Any] | None = None) -> str:
        """The prompt for a trial, or "" if the template fails on it."""
        with self._trying:
            if (key := repr((messages, tools))) not in self._trials:
                try:
                    variables = {**self._variables, "tools": tools}
                    self._trials[key] = self.template.fill(messages, True, variables, self._steps)
                except Error:
                    if self._steps.left < 0:
                        raise
                    self._trials[key] = ""
            return self._trials[key]

    def _try_calls(self, form: type, count: int = 1, length: int = _ID_LENGTH, **fields: Any) -> str:
        arguments = _ARGUMENTS if form is dict else to_json(_ARGUMENTS)
        calls: list[Message] = [
            {"id": str(n) * length, "type": "function", "function": {"name": f"probe_{n}", "arguments": arguments}}
            for n in range(count)
        ]
        results = [
            {"role": "tool", "tool_call_id": call["id"], "name": "probe_tool", "content": "probe_result"}
            for call in calls
        ]
        prompt = self._try([_USER, {"role": "assistant", "tool_calls": calls, **fields}, *results], [_TOOL])
        garbled = '\\"probe_key' in prompt or str(_ARGUMENTS) in prompt  # encoded twice, or as Python prints it
        return prompt if prompt.count("probe_value") >= count and not garbled else ""

    @cached_property
    def _forms(self) -> list[type]:
        """The types of `arguments` that the template shows rightly: none if it shows no calls."""
        return [form for form in (dict, str) if any(self._try_calls(form, content=empty) for empty in ("", None))]

    @cached_property
    def _empty(self) -> str | None:
        """The content of a message that has only calls. The wrong one hides them, or adds an empty turn or "None"."""
        prompts = {empty: self._try_calls(form, content=empty) for form in self._forms[:1] for empty in ("", None)}
        return min((empty for empty in prompts if prompts[empty]), key=lambda empty: len(prompts[empty]), default="")

    @cached_property
    def _shows_two_calls(self) -> bool:
        return bool(self._try_calls(self._forms[0], 2, content=self._empty))

    @cached_property
    def _shows_results(self) -> bool:
        return bool(self._forms) and "probe_result" in self._try_calls(self._forms[0], content=self._empty)

    @cached_property
    def _shows_tools(self) -> bool:
        if not re.search(r"\btools\b", self.template.source):
            return False
        prompt = self._try([_USER], [_TOOL])
        return not prompt or "probe_tool" in prompt

    @cached_property
    def _hides_parts(self) -> bool:
        prompt = self._try([_USER | {"content": [{"type": "text", "text": "probe_text"}]}])
        return bool(self._try([_USER])) and ("probe_text" not in prompt or "'probe_text'" in prompt)

    def _shows_role(self, role: str, late: bool = False) -> bool:
        message = {"role": role, "content": "probe_text"}
        chat = [_USER, {"role": "assistant", "content": "Hi"}, message, _USER] if late else [message, _USER]
        return (role == "system" or role in self.template.source) and "probe_text" in self._try(chat)

    def _id(self, given: Any) -> Any:
        if not self._forms or len(str(given)) == _ID_LENGTH:
            return given
        if self._try_calls(self._forms[0], length=_ID_LENGTH + 1, content=self._empty):
            return given
        return hashlib.sha256(ascii(given).encode()).hexdigest()[:_ID_LENGTH]

    def _reshape_call(self, call: Message) -> Message:
        function = function_of(call)
        given = arguments = function.get("arguments") or {}
        if isinstance(given, str) and str not in self._forms:
            try:
                arguments = json.loads(given)
            except (ValueError, RecursionError):
                arguments = given  # a call that was cut short, which some templates can still show
        elif not isinstance(given, str) and self._forms == [str]:
            arguments = to_json(given)
        function = function | {"arguments": plain_data(arguments)}
        shaped = {"type": "function"} | (call if "function" in call else call | function) | {"function": function}
        return shaped | ({"id": self._id(call["id"])} if "id" in call else {})

    def _place_developer(self, messages: list[Message]) -> list[Message]:
        leading = list(takewhile(lambda message: message["role"] in ("system", "developer"), messages))
        late = next((role for role in ("developer", "system") if self._shows_role(role, late=True)), "user")
        rest = [m | {"role": late} if m["role"] == "developer" else m for m in messages[len(leading) :]]
        if not leading or (self._shows_role("developer") and (len(leading) == 1 or late == "developer")):
            return leading + rest
        return self._with_instructions(rest, "\n\n".join(map(_text, leading)))

    def _with_instructions(self, messages: list[Message], text: str) -> list[Message]:
        first = messages[0]["role"] if messages else None
        if first in ("system", "developer"):
            return [messages[0] | {"content": f"{_text(messages[0])}\n\n{text}"}, *messages[1:]]
        if first == "user" and not self._shows_role("system"):
            return [messages[0] | {"content": f"{text}\n\n{_text(messages[0])}"}, *messages[1:]]
        return [{"role": "system", "content": text}, *messages]

    def _describe(self, tools: Sequence[Message]) -> str:
        listed = "\n".join(to_json(function_of(tool)) for tool in tools)
        example = self.family.write([("tool_name", {"argument_name": "value"})])
        return (
            f"You can use these tools. Each has a JSON Schema of its arguments.\n{listed}\n\n"
            f"To use a tool, answer in this form, and its result will be sent to you:\n{example}\n\n"
            "If no tool is needed, answer in words."
        )

    def _show_calls(self, message: Message, may_call: bool) -> Message:
        if self._forms and not message.get("content"):
            return {key: value for key, value in message.items() if key != "content"}
        if self._forms and self._try_calls(self._forms[0], content="Words"):
            if "thinking" not in message or self._try_calls(self._forms[0], content="Words", thinking="Thoughts"):
                return message
            thinking = f"{message['thinking']}\n{_text(message)}"  # gpt-oss has one place for both
            return message | {"content": "", "thinking": thinking, "reasoning_content": thinking}
        calls = [(function["name"], function["arguments"]) for function in map(function_of, message["tool_calls"])]
        # A model imitates its earlier turns, so one that may not call sees no call's syntax in them.
        words = (f"I asked {name} about {it if isinstance(it, str) else to_json(it)}." for name, it in calls)
        content = "\n".join(filter(None, [_text(message), *([self.family.write(calls)] if may_call else words)]))
        return {key: value for key, value in message.items() if key != "tool_calls"} | {"content": content}


def _text(message: Message) -> str:
    return str(join_text_parts(message).get("content", ""))


def _has_text_parts(message: Message) -> bool:
    parts = message.get("content")
    return isinstance(parts, list) and all(isinstance(part, dict) and "text" in part for part in parts)


def _completed(tool: Message) -> Message:
    """`tool` with the keys that OpenAI lets it leave out."""
    function = {key: value for key, value in function_of(tool).items() if value is not None}
    defaults = {"description": "", "parameters": {"type": "object", "properties": {}}}
    return {"type": "function", "function": function | {k: v for k, v in defaults.items() if k not in function}}


def _results_as_user(messages: list[Message]) -> Iterator[Message]:
    for is_result, group in groupby(messages, lambda message: message["role"] == "tool"):
        if is_result:
            # In words, since a model that was never taught tags for them answers by repeating the tags.
            results = (f"The tool {message.get('name', 'call')} returned:\n{_text(message)}" for message in group)
            yield {"role": "user", "content": "\n\n".join(results)}
        else:
            yield from group


def _one_call_each(messages: list[Message]) -> Iterator[Message]:
    """A turn for each call, followed by its result."""
    at = 0
    while at < len(messages):
        message, at = messages[at], at + 1
        if len(calls := message.get("tool_calls", ())) < 2:
            yield message
            continue
        results = list(takewhile(lambda following: following["role"] == "tool", messages[at:]))
        at += len(results)
        ids = [call.get("id") for call in calls]
        for index, call in enumerate(calls):
            yield (message if index == 0 else {"role": message["role"]}) | {"tool_calls": [call]}
            own = [result for result in results if result.get("tool_call_id") == call.get("id")]
            for result in (own or [result for result in results if result.get("tool_call_id") not in ids])[:1]:
                results.remove(result)
                yield result
        yield from results
