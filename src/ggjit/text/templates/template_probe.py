"""Finds out what a chat template supports, and adapts OpenAI's messages to it.

Templates differ in what they can render and in the form they want it. None says so, so each is probed with small chats.
"""

import hashlib
import re
from collections.abc import Mapping, Sequence
from dataclasses import replace
from datetime import date
from functools import cached_property, partial
from itertools import count
from typing import Any

from ggjit.errors import ArgumentError, Error
from ggjit.system import process
from ggjit.text.replies import harmony
from ggjit.text.replies.family import END, SLOTS, Family
from ggjit.text.replies.known import complete
from ggjit.text.replies.parser import ReplyFormat
from ggjit.text.replies.tools import function_of, to_json
from ggjit.text.templates import repairs
from ggjit.text.templates.budget import Steps, is_exhausted
from ggjit.text.templates.masking import ControlTokens, Mask, hide_mentions
from ggjit.text.templates.reasoning import ReasoningSwitches, continued_field
from ggjit.text.templates.reply_probe import ReplyProbe
from ggjit.text.templates.template import ChatTemplate, Message, plain_data, text_of
from ggjit.text.templates.tool_schemas import arguments_object, has_references, simplified, with_defaults
from ggjit.text.tokenizers.special_tokens import SpecialTokens
from ggjit.text.tokenizers.vocabulary import Vocabulary

_USER = {"role": "user", "content": "Hello"}
_SCHEMA = {"type": "object", "properties": {"key": {"type": "string", "description": "A key"}}, "required": ["key"]}
_TOOL = {"type": "function", "function": {"name": "probe_tool", "description": "A tool", "parameters": _SCHEMA}}
_ARGUMENTS = {"probe_key": "probe_value"}
_REASONING_NAMES = ("reasoning_content", "reasoning", "reasoning_text", "thought", "thoughts", "tool_plan", "content")
_SHOWN_REASONING = re.compile("""(?<!'thinking': ')(?<!"thinking": ")probe_thought""")  # not printed as a dict
_PREFILL_TAG = "CONTINUE_FINAL_MESSAGE_TAG "  # its space shows whether the template trims the text


class TemplateProbe:
    """A template, and its capabilities, each probed on first use. `variables` are those that every rendering gets."""

    def __init__(self, template: ChatTemplate, vocabulary: Vocabulary, variables: Mapping[str, Any]) -> None:
        self.template, self._vocabulary = template, vocabulary
        self._variables = {"bos_token": "", "eos_token": "", **variables}  # a probe must not fail for want of them
        self._specials = vocabulary.user_defined | vocabulary.controls
        self._mentions_tools = bool(re.search(r"\b(tools|functions)\b", template.source))
        self._probes: dict[str, str] = {}
        self._steps, self._lock = Steps(), process.lock()  # all the probes together get one rendering's steps
        self._tool_form = b"", 0  # the digest of the latest tools, and which form of them the template shows

    @cached_property
    def family(self) -> Family:
        """How the model writes its replies."""
        source, steps = self.template.source, Steps()  # a template that spends these on calls can still chat

        def render(messages: list[Message], add_prompt: bool, tools: list[Message]) -> str:
            given = self._variables | _with_tool_variables({"tools": tools})
            messages = list(map(self._with_required, messages))
            try:
                return self.template.render_checked(messages, add_prompt, given, steps) if steps.left > 0 else ""
            except Error:
                return ""

        stops = [self._vocabulary.tokens[token] for token in self._vocabulary.stops]
        return complete(ReplyProbe(source, render, self._specials, stops).family(), source, self._specials)

    @cached_property
    def _family_tokens(self) -> dict[str, int]:
        """The special tokens that replies are made of."""
        family = self.family
        texts = [*family.thought, *family.openings, *family.closings, family.call_text]
        whole = END.join([*texts, *(harmony.MARKERS if family.channels else ())])
        return {text: token for text, token in self._specials.items() if text in whole and text.strip()}

    @property
    def _markers(self) -> tuple[str, str]:
        return self.family.thought[0].removesuffix("thought"), self.family.thought[1]

    @cached_property
    def _switches(self) -> ReasoningSwitches:
        return ReasoningSwitches(self.template.source, self.family, partial(self._probe, [_USER], None))

    def reply_format(self, prompt_end: str, last: Message | None = None, field: str | None = None) -> ReplyFormat:
        """How the model answers a prompt whose last characters, control tokens among them, are `prompt_end`.

        `field` is that of the `last` message which the answer continues, if any.
        """
        family, tokens = self.family, self._family_tokens
        opening, closing = family.thought
        hidden = {token: text for text, token in tokens.items() if text in self._vocabulary.controls}
        tokens = {text: token for text, token in tokens.items() if token in hidden or text.startswith("<")}
        end = prompt_end.rstrip()
        reasons = (family.reasons or closing in tokens) and not end.endswith(closing)
        opened, gap = end.endswith(opening), "\n\n" if prompt_end.endswith("\n") else ""
        start = re.split(f"[{''.join(SLOTS)}]", family.calls[0].before + family.calls[0].head)[0].strip()
        interruptions = (start,) if len(start) > 3 and start[0] not in "{`" else ()  # less may be ordinary text
        form = ReplyFormat(family, tokens, hidden, family.thought, reasons, opened, interruptions, gap)
        if last is None or field is None:
            return form
        text = text_of(last) if field == "content" else last[field]
        # Some templates put the words within reasoning that they open.
        within = field != "content" or end.removesuffix(text.strip()).rstrip().endswith(opening)
        if (within or text.lstrip().startswith(opening)) and closing not in text:
            return replace(form, opened=True, prefill=text.removeprefix(opening), gap="\n\n")
        text = text.partition(closing)[2].lstrip() if within or text.lstrip().startswith(opening) else text
        return replace(form, reasons=False, opened=False, prefill=text.rstrip() if end == prompt_end else text)

    @property
    def knows_tools(self) -> bool:
        return self._shows_tools or bool(self._argument_types)

    @cached_property
    def guarded(self) -> tuple[ControlTokens, ControlTokens, SpecialTokens]:
        """The tokens masked in any message, those masked in an assistant's content, and those never masked.

        A user-defined token gives a prompt its structure, as a control token does, if the template writes it. An
        assistant's words keep the markers that the model itself wrote there, which templates look for.
        """
        controls, defined = self._vocabulary.controls, self._vocabulary.user_defined
        written = (self.template.source + self.family.call_text + "<tool_call>").replace("/", "")
        bare = {text: text.replace("/", "") for text in defined if re.fullmatch(r"[<\[\uff5c].+[>\]\uff5c]", text)}
        used = SpecialTokens(dict.fromkeys(bare.values(), 0)).occurring(written)
        tags = {text: defined[text] for text in bare if bare[text] in used}
        tags |= {text: token for text, token in defined.items() if token in self._vocabulary.stops}
        own = (*self.family.thought, *self._family_tokens) if not self.family.channels else ()
        return (
            ControlTokens(controls | tags),
            ControlTokens(controls | {text: token for text, token in tags.items() if text not in own}),
            SpecialTokens({text: token for text, token in defined.items() if text not in tags}),
        )

    def normalize(self, messages: list[Message]) -> list[Message]:
        """Checked messages with roles and calls in the template's form. It decodes JSON, so it precedes masking."""
        if any(message["role"] == "developer" for message in messages) and not self._knows_developer:
            renamed = [m | {"role": "system"} if m["role"] == "developer" else m for m in messages]
            messages = repairs.merge_system_messages(renamed)
        made: dict[str, Message] = {}  # the calls so far, under the ids that they were given with
        shaped, numbers = [], count()
        for index, original in enumerate(messages):
            message = dict(original)
            if calls := message.pop("tool_calls", None):
                if not isinstance(calls, list) or not all(map(function_of, calls)):
                    raise ArgumentError(f"the tool_calls of messages[{index}] should be a list of calls with names")
                message["tool_calls"] = [self._normalize_call(call, next(numbers)) for call in calls]
                made |= {str(call.get("id")): own for call, own in zip(calls, message["tool_calls"], strict=True)}
            if "id" in (call := made.get(str(message.get("tool_call_id", "")), {})):
                message = {"name": call["function"]["name"]} | message | {"tool_call_id": call["id"]}
            shaped.append(message)
        return repairs.results_in_order(shaped)

    def render(self, messages: list[Message], add_generation_prompt: bool, variables: Mapping[str, Any]) -> str:
        """The prompt for normalized messages. What the template cannot show is written into their content."""
        variables = plain_data(variables)
        field = continued_field(messages[-1], variables.pop("continue_final_message", None))
        variables, off = self._switches.apply(variables)
        if off and (command := self._switches.command):
            messages = _add_to_system(messages, command)
        tools = variables.get("tools")
        if isinstance(tools, list) and tools and all(map(function_of, tools)):
            variables["tools"] = self._shown_tools(tools)
            if not variables["tools"]:
                messages = _add_to_system(messages, self._describe_tools(tools))
        write = self.family.write if tools else None
        called = any("tool_calls" in message for message in messages)
        if (
            called or (any(m["role"] == "tool" for m in messages) and not self._knows_results)
        ) and not self._argument_types:
            messages = repairs.results_as_text(repairs.calls_as_text(messages, write))
        if field:
            return self._render_prefill(messages, field, variables, write)
        prompt = self._render_repaired(messages, add_generation_prompt, variables, write)
        return self._switches.close_reasoning(prompt) if off and add_generation_prompt else prompt

    def _render_repaired(
        self, messages: list[Message], add_prompt: bool, variables: Message, write: repairs.CallWriter
    ) -> str:
        """The prompt for `messages`, repaired if the template would fail on them or leave out any of their words."""
        listed = variables.get("tools") and "functions" not in variables and self._shows_tools
        tool = "probe_tool" if listed else ""
        traced = variables | {"tools": [_TOOL]} if tool else variables

        def shows(candidate: list[Message]) -> bool:
            skeleton, marks = repairs.skeleton(candidate)
            prompt = self._render_or_none(skeleton, add_prompt, traced)
            return prompt is not None and tool in prompt and repairs.marks_in(prompt) == marks

        def renders(candidate: list[Message]) -> bool:
            return shows(candidate) and self._render_or_none(candidate, add_prompt, variables) is not None

        prompt = self._render_or_none(repairs.repaired(messages, shows, write), add_prompt, variables)
        if prompt is None:  # the words themselves, and not the shape of the chat, make it fail
            return self._render(repairs.repaired(messages, renders, write), add_prompt, variables)
        return prompt

    def _render_prefill(
        self, messages: list[Message], field: str, variables: Message, write: repairs.CallWriter
    ) -> str:
        """A prompt that ends inside the last message. As in transformers, it is cut at a tag appended to that."""
        *earlier, last = messages
        text = last.get(field, "")
        if isinstance(text, list) and isinstance(text[-1], dict) and isinstance(text[-1].get("text"), str):
            tagged = last | {field: [*text[:-1], text[-1] | {"text": text[-1]["text"] + _PREFILL_TAG}]}
        elif field == "content":
            tagged = last | {field: text_of(last) + _PREFILL_TAG}
        else:
            tagged = last | dict.fromkeys(("reasoning_content", "thinking", "reasoning"), text + _PREFILL_TAG)
        prompt = self._render_repaired([*earlier, tagged], False, variables, write)
        if prompt.count(_PREFILL_TAG.strip()) > to_json([messages, variables]).count(_PREFILL_TAG.strip()):
            prompt, _, after = prompt.rpartition(_PREFILL_TAG.strip())
            return prompt if after.startswith(" ") else prompt.rstrip()
        # The template leaves out reasoning, so it is written after the beginning of a new turn.
        opening = harmony.ANALYSIS if self.family.channels else self.family.thought[0]
        prompt = self._render_repaired(earlier or [_USER | {"content": ""}], True, variables, write)
        prompt = re.sub(rf"({re.escape(opening)}\s*)?({re.escape(self.family.thought[1])}\s*)?\Z", "", prompt)
        return prompt + (text_of(last) if field == "content" else f"{opening}\n{text}")

    def _render(self, messages: list[Message], add_prompt: bool, variables: Mapping[str, Any]) -> str:
        def finished(message: Message) -> Message:
            message = self._with_required(message) | {
                "content": message.get("content") or (self._empty_content if "tool_calls" in message else "")
            }
            return _with_reasoning(message, self._reasoning_name) if message.get("reasoning_content") else message

        mask = Mask(ControlTokens(dict.fromkeys(self._markers, 0)), [self.template.source, messages, dict(variables)])
        shown = [finished(hide_mentions(message, *self._markers, mask)) for message in messages]
        return mask.reveal(self.template.render_checked(shown, add_prompt, self._add_tool_variables(variables)))

    def _render_or_none(self, messages: list[Message], add_prompt: bool, variables: Mapping[str, Any]) -> str | None:
        try:
            return self._render(messages, add_prompt, variables)
        except Error as error:
            if is_exhausted(error):
                raise
            return None

    def _probe(self, messages: list[Message], tools: list[Any] | None = None, **variables: Any) -> str:
        """The prompt for a probe, or "" if the template fails on it."""
        return self._probe_as_given(messages, self._add_tool_variables(variables | {"tools": tools}))

    def _add_tool_variables(self, variables: Mapping[str, Any]) -> Message:
        return _with_tool_variables(variables) if self._needs_tool_variables else dict(variables)

    def _probe_as_given(self, messages: list[Message], variables: Message) -> str:
        with self._lock:
            if (key := repr((messages, variables))) not in self._probes:
                variables = self._variables | variables
                try:
                    self._probes[key] = self.template.render_checked(messages, True, variables, self._steps)
                except Error:
                    if self._steps.left < 0:
                        raise
                    self._probes[key] = ""
            return self._probes[key]

    def _probe_calls(self, form: type, length: int = repairs.ID_LENGTH, **fields: Any) -> str:
        arguments = _ARGUMENTS if form is dict else to_json(_ARGUMENTS)
        call = {"id": "0" * length, "type": "function", "function": {"name": "probe_0", "arguments": arguments}}
        result = {"role": "tool", "tool_call_id": call["id"], "name": "probe_tool", "content": "probe_result"}
        chat = [_USER, self._with_required({"role": "assistant", "tool_calls": [call], **fields}), result]
        prompt = self._probe(chat, [_TOOL] if self._shows_tools else None)
        garbled = '\\"probe_key' in prompt or str(_ARGUMENTS) in prompt  # encoded twice, or as Python prints it
        return prompt if "probe_value" in prompt and not garbled else ""

    def _with_required(self, message: Message) -> Message:
        needed = message["role"] == "assistant" and self._needs_reasoning
        return {"reasoning_content": ""} | message if needed else message

    @cached_property
    def _needs_reasoning(self) -> bool:
        """Whether the template refuses an answer that has no key for reasoning."""
        answer = {"role": "assistant", "content": "Hi"}
        if "reasoning_content" not in self.template.source or self._probe([_USER, answer]):
            return False
        return bool(self._probe([_USER, answer | {"reasoning_content": ""}]))

    @cached_property
    def _argument_types(self) -> list[type]:
        """The types of `arguments` that the template shows rightly: none if it shows no calls."""
        prompts = {
            form: "".join(prompt.split())
            for form in (dict, str)
            if (prompt := self._probe_calls(form, content="") or self._probe_calls(form, content=None))
        }
        # A template that has its own syntax for a dict's items would put JSON text within that syntax.
        return list(prompts) if len(set(prompts.values())) < 2 else [dict]

    @cached_property
    def _empty_content(self) -> str | None:
        """The content of a message that has only calls. The wrong one hides them, or adds an empty turn or "None"."""
        prompts = {
            empty: self._probe_calls(form, content=empty) for form in self._argument_types[:1] for empty in ("", None)
        }
        return min((empty for empty in prompts if prompts[empty]), key=lambda empty: len(prompts[empty]), default="")

    @cached_property
    def _names_by_id(self) -> bool:
        """Whether the template writes a call's id and not its name, as Kimi's does."""
        prompts = [self._probe_calls(form, content=self._empty_content) for form in self._argument_types[:1]]
        return any("0" * repairs.ID_LENGTH in prompt and "probe_0" not in prompt for prompt in prompts)

    @cached_property
    def _shows_tools(self) -> bool:
        if not self._mentions_tools:
            return False
        prompt = self._probe([_USER], [_TOOL])
        return "probe_tool" in prompt or not (prompt or self._probe([_USER]))

    @cached_property
    def _loses_references(self) -> bool:
        """Whether the template writes schemas in its own notation, which loses what a `$ref` or an `anyOf` says."""
        schema = _SCHEMA | {"properties": {"key": {"anyOf": [{"const": "probe_text"}], "description": "A key"}}}
        function = {"name": "probe_tool", "description": "A tool", "parameters": schema}
        prompt = self._probe([_USER], [{"type": "function", "function": function}])
        return bool(prompt) and "probe_text" not in prompt

    @cached_property
    def _needs_tool_variables(self) -> bool:
        """Whether the template fails without tool variables, as those written only for use with tools do."""
        if not self._mentions_tools or self._probe_as_given([_USER], {"tools": None}):
            return False
        return bool(self._probe_as_given([_USER], _with_tool_variables({})))

    @cached_property
    def _knows_results(self) -> bool:
        """Whether the model knows the role "tool". Other templates print any role, though the model never saw it."""
        return self._shows_tools or bool(re.search(r"""["']tool["']""", self.template.source))

    @cached_property
    def _knows_developer(self) -> bool:
        chat = [{"role": "developer", "content": "probe_text"}, _USER]
        return "developer" in self.template.source and "probe_text" in self._probe(chat)

    @cached_property
    def _reasoning_name(self) -> str:
        """The key of a message under which the template reads reasoning."""
        source = self.template.source
        for name in (_REASONING_NAMES[0], *(name for name in _REASONING_NAMES[1:] if name in source)):
            fields = {"reasoning_content": "probe_thought", "thinking": "probe_thought"}
            prompts = [self._probe([_USER, _with_reasoning({"role": "assistant", "content": "Hi", **fields}, name)])]
            prompts += [
                self._probe_calls(it, **_with_reasoning({"content": "", **fields}, name)) for it in self._argument_types
            ]
            if any(map(_SHOWN_REASONING.search, prompts)):
                return name
        return _REASONING_NAMES[0]

    def _shown_tools(self, tools: list[Message]) -> list[Message] | None:
        """`tools` in the form nearest to theirs in which the template shows them all, if there is one."""
        if not self._shows_tools:
            return None
        tools = [simplified(tool) if has_references(tool) and self._loses_references else tool for tool in tools]
        digest = hashlib.sha256(ascii(tools).encode()).digest()
        known, first = self._tool_form  # an agent sends the same tools with every request
        forms = (dict, with_defaults, simplified)
        for index in range(first if digest == known else 0, len(forms)):
            shaped: list[Message] = list(map(forms[index], tools))
            if digest == known or self._renders_names(shaped):
                self._tool_form = digest, index
                return shaped
        self._tool_form = digest, len(forms)
        return None if self._probe([_USER], [_TOOL]) else tools

    def _renders_names(self, tools: list[Message]) -> bool:
        prompt = self._render_or_none([_USER], True, {**self._variables, "tools": tools})
        words = set(re.findall(r"\w+", prompt or "", re.ASCII))
        names = (function_of(tool)["name"] for tool in tools)
        plain = (name for name in names if re.fullmatch(r"[-.\w]+", name, re.ASCII))  # others may be escaped
        return prompt is not None and all(name in words or name in prompt for name in plain)

    def _call_id(self, given: Any) -> Any:
        if not self._argument_types or len(str(given)) == repairs.ID_LENGTH:
            return str(given)
        if self._probe_calls(self._argument_types[0], length=repairs.ID_LENGTH + 1, content=self._empty_content):
            return str(given)
        return hashlib.sha256(ascii(str(given)).encode()).hexdigest()[: repairs.ID_LENGTH]

    def _normalize_call(self, call: Message, number: int) -> Message:
        function = function_of(call)
        arguments = function.get("arguments")
        if not (isinstance(arguments, str) and arguments.strip() and str in self._argument_types):
            arguments = arguments_object(arguments)
            arguments = to_json(arguments) if self._argument_types == [str] else arguments
        function = function | {"arguments": arguments}
        given = {key: value for key, value in call.items() if value is not None}
        shaped = {"type": "function"} | (given if "function" in call else given | function) | {"function": function}
        if self._names_by_id and not str(call.get("id")).startswith(start := repairs.named_id(function["name"])):
            return shaped | {"id": f"{start}{number}"}
        return shaped | ({"id": self._call_id(call["id"])} if "id" in given else {})

    def _describe_tools(self, tools: Sequence[Message]) -> str:
        listed = "\n".join(to_json(function_of(tool)) for tool in tools)
        example = self.family.write([("tool_name", {"argument_name": "value"})])
        return (
            f"You can use these tools. Each has a JSON Schema of its arguments.\n{listed}\n\n"
            f"To use a tool, answer in this form, and its result will be sent to you:\n{example}\n\n"
            "If no tool is needed, answer in words."
        )


def knows_reasoning(source: str) -> bool:
    """Whether a model reasons, as far as its template tells without its vocabulary."""
    family = TemplateProbe(ChatTemplate(source), Vocabulary([], [], {}, frozenset(), {}, {}, {}), {}).family
    return family.reasons or family.channels


def _add_to_system(messages: list[Message], text: str) -> list[Message]:
    if messages[0]["role"] in repairs.SYSTEM_ROLES:
        return [messages[0] | {"content": f"{text_of(messages[0])}\n\n{text}"}, *messages[1:]]
    return [{"role": "system", "content": text}, *messages]


def _with_tool_variables(variables: Mapping[str, Any]) -> Message:
    """FireFunction's template takes the tools as JSON text, and the date."""
    tools = variables.get("tools") or []
    return {"functions": to_json(tools), "datetime": f"{date.today():%b %d %Y}", **variables, "tools": tools}


def _with_reasoning(message: Message, name: str) -> Message:
    reasoning, content = message["reasoning_content"], message["content"] or []
    if name != "content":
        return message | {name: reasoning}
    parts = content if isinstance(content, list) else [{"type": "text", "text": content}]
    return message | {"content": [{"type": "thinking", "thinking": reasoning}, *parts]}
