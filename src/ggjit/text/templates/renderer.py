"""Chooses among a model's chat templates, and renders messages with control tokens in their text masked."""

import json
import re
import warnings
from collections.abc import Mapping
from functools import cached_property
from typing import Any

from ggjit.errors import FormatError, UnsupportedError
from ggjit.text.templates.masking import Mask
from ggjit.text.templates.template import CHATML, ChatTemplate, Message, Messages, check_messages, plain_data
from ggjit.text.templates.template_probe import TemplateProbe
from ggjit.text.tokenizers.special_tokens import SpecialTokens
from ggjit.text.tokenizers.vocabulary import Vocabulary, read_value

_SWITCHES = ("add_generation_prompt", "continue_final_message", "enable_thinking", "thinking", "reasoning_effort")


class ChatRenderer:
    """`named` holds the texts of the tokens that templates know by name, such as `bos_token`."""

    def __init__(
        self, metadata: Mapping[str, Any], vocabulary: Vocabulary, specials: SpecialTokens, named: dict[str, Any]
    ) -> None:
        self._vocabulary, self.specials, self._named = vocabulary, specials, named
        self._probes: dict[ChatTemplate, TemplateProbe] = {}
        self._template, self._tool_template = (
            ChatTemplate(source) if (source := read_value(metadata, key, str, "")) else None
            for key in ("tokenizer.chat_template", "tokenizer.chat_template.tool_use")
        )
        self.has_template = self._template is not None
        self._elsewhere = read_value(metadata, "tokenizer.missing_chat_template", str, "")
        try:
            opening = json.loads(read_value(metadata, "tokenizer.chat_messages", str, "[]"))
            self._opening = check_messages(opening) if opening else []
        except (ValueError, RecursionError) as error:
            raise FormatError(f"tokenizer.chat_messages is not a list of messages in JSON: {error}") from None

    def _opened(self, messages: Messages) -> list[Message]:
        """With the model's own opening messages, as an Ollama Modelfile gives them. A caller's system prompt wins."""
        given, opening = check_messages(messages), plain_data(self._opening)
        if given[0]["role"] not in ("system", "developer"):
            return [*opening, *given]
        return [given[0], *(each for each in opening if each["role"] != "system"), *given[1:]]

    def reads(self, variable: str) -> bool:
        """Whether a chat template mentions `variable`, or it is a switch that callers pass to any model."""
        sources = [template.source for template in (self._template, self._tool_template) if template]
        return variable in _SWITCHES or any(variable in re.findall(r"\w+", source) for source in sources)

    def render(self, messages: Messages, add_generation_prompt: bool, variables: Mapping[str, Any]) -> str:
        probe = self.probe(variables)
        messages = probe.normalize(self._opened(messages))
        return probe.render(messages, add_generation_prompt, self._named | dict(variables))

    def parts(self, messages: Messages, add_generation_prompt: bool, variables: Mapping[str, Any]) -> list[str | int]:
        """The prompt as text, with the ids of the special tokens that the template wrote in between."""
        probe = self.probe(variables)
        messages, variables = probe.normalize(self._opened(messages)), plain_data(variables)
        controls, in_answers, unguarded = probe.guarded
        mask = Mask(controls, [probe.template.source, messages, variables])
        guarded = {
            name: value if name in self._named else mask.hide_all(value)
            for name, value in (self._named | dict(variables)).items()
        }
        masked = mask.hide_all(messages)
        for message, original in zip(masked, messages, strict=True):
            if message["role"] == "assistant" and "content" in message:
                message["content"] = mask.hide_all(original["content"], in_answers)
        prompt = probe.render(masked, add_generation_prompt, guarded)
        parts: list[str | int] = []
        for part in self.specials.split(prompt):
            if isinstance(part, int):
                parts.append(part)
            else:
                # A placeholder may have masked a user-defined token that merely begins as a control token does.
                parts += unguarded.split(mask.reveal(part))
        return parts

    def probe(self, variables: Mapping[str, Any]) -> TemplateProbe:
        """The probe of the template that these variables select."""
        template = self._tool_template if variables.get("tools") is not None else None
        template = template or self._template or self._fallback_template
        if template not in self._probes:
            self._probes[template] = TemplateProbe(template, self._vocabulary, self._named)
        return self._probes[template]

    @cached_property
    def _fallback_template(self) -> ChatTemplate:
        if self._elsewhere:
            raise UnsupportedError(
                f"this model's file has no chat template: {self._elsewhere!s:.200}. Get chat_template.jinja from the "
                "model's page on Hugging Face, and give it with --chat-template-file or chat_template="
            )
        warnings.warn("the model has no chat template, so ChatML is used; it may not be a chat model", stacklevel=6)
        return ChatTemplate(CHATML)
