"""`ChatTemplate`, and the validation of the messages and variables that it is given."""

from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import TYPE_CHECKING, Any

from ggjit.errors import ArgumentError, Error, FormatError
from ggjit.text.templates.budget import REMEDY, Budget, Steps

if TYPE_CHECKING:
    from ggjit.text.templates.sandbox import Renderer

Message = dict[str, Any]
Messages = Sequence[Mapping[str, Any]]

CHATML = (
    "{% for message in messages %}"
    "{{ '<|im_start|>' + message.role + '\\n' + message.content | default('') + '<|im_end|>\\n' }}"
    "{% endfor %}"
    "{% if add_generation_prompt %}{{ '<|im_start|>assistant\\n' }}{% endif %}"
)

_MAX_DEPTH = 100  # far beyond any tool's schema, and well within Python's stack
REASONING_KEYS = (
    "reasoning_content",
    "thinking",
    "reasoning",
    "reasoning_text",
    "reasoning_details",
    "thinking_blocks",
)
_REASONING_PARTS = ("thinking", "reasoning", "reasoning_text", "redacted_thinking")


class ChatTemplate:
    """A Jinja template that turns messages into a prompt. It is compiled when first rendered."""

    def __init__(self, source: str) -> None:
        self.source = source

    @cached_property
    def _compiled(self) -> "Renderer | str":
        """The compiled template, or its error message, which is cached so that each probe need not compile again."""
        from ggjit.text.templates.sandbox import compile_template

        try:
            return compile_template(self.source)
        except Error as error:
            return str(error)
        except Exception as error:  # Python's own compiler and stack refuse some templates that Jinja parses
            line = f" at line {error.lineno}" if hasattr(error, "lineno") else ""
            return f"the chat template is not valid Jinja{line}: {_describe(error)}; {REMEDY}"

    @property
    def fault(self) -> str | None:
        """Why the template does not compile, if it does not."""
        return self._compiled.removesuffix(f"; {REMEDY}") if isinstance(self._compiled, str) else None

    def render(self, messages: Messages, add_generation_prompt: bool = True, **variables: Any) -> str:
        """The prompt for `messages`. `variables` are JSON-like values for the template, such as `tools`."""
        return self.render_checked(check_messages(messages), add_generation_prompt, variables)

    def render_checked(
        self,
        messages: list[dict[str, Any]],
        add_generation_prompt: bool,
        variables: Mapping[str, Any],
        shared: Steps | None = None,
    ) -> str:
        """`render`, for messages that have been checked. It may draw on steps that are `shared` with others."""
        context = {"tools": None, "documents": None} | plain_data(variables)
        shown = messages if _reads_parts(self.source) else map(join_text_parts, messages)
        # The template gets copies, which it may change.
        context.update(messages=list(map(plain_data, shown)), add_generation_prompt=add_generation_prompt)
        if isinstance(render := self._compiled, str):
            raise FormatError(render)
        try:
            return render(context, Budget(context, shared))
        except Error:
            raise
        except Exception as error:  # a template is a program, and can fail in any way that Python can
            raise FormatError(f"the chat template failed on these messages: {_describe(error)}") from error


def _describe(error: Exception) -> str:
    return f"{type(error).__name__}({str(error)[:300]!r})"  # quoted, since the words may come from the file


def plain_data(value: Any, depth: int = 0) -> Any:
    """A copy of `value` in JSON's types.

    A template may call any public method of what it is given, so it is given no other objects.
    """
    if depth > _MAX_DEPTH:
        raise ArgumentError(f"the data for a chat template is nested more than {_MAX_DEPTH} deep")
    if isinstance(value, str):
        return str.__str__(value)
    if value is None or type(value) in (bool, int, float):
        return value
    if isinstance(value, int | float):
        return int(value) if isinstance(value, int) else float(value)
    if isinstance(value, Mapping):
        if not all(isinstance(key, str | int) for key in value):
            raise ArgumentError("the keys of a mapping given to a chat template should be strings")
        return {plain_data(key): plain_data(item, depth + 1) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [plain_data(item, depth + 1) for item in value]
    raise ArgumentError(f"a chat template takes strings, numbers, lists and dicts, not {type(value).__name__}")


def check_size(data: object, subject: str, max_values: int, max_characters: int) -> None:
    """Refuses data past either limit. A list that is used twice counts twice, as it does in a copy or in JSON."""
    pending, characters = [data], 0
    for value in pending:
        if isinstance(value, str):
            characters += len(value)
        elif isinstance(value, list | tuple):
            pending += value[:max_values]
        elif isinstance(value, Mapping):
            pending += [*value, *value.values()]
        if len(pending) > max_values or characters > max_characters:
            raise ArgumentError(
                f"{subject} is too large or nested in itself: "
                f"at most {max_values:,} keys and values with {max_characters:,} characters fit"
            )


def check_messages(messages: object) -> list[dict[str, Any]]:
    """`messages` as plain data, in the form that templates expect."""
    if not isinstance(messages, list | tuple):
        raise ArgumentError(f"messages should be a list of dicts with role and content, not {type(messages).__name__}")
    if not messages:
        raise ArgumentError("messages is empty; a chat needs at least one")
    return [_check_message(message, f"messages[{index}]") for index, message in enumerate(messages)]


def _check_message(message: object, name: str) -> dict[str, Any]:
    if not isinstance(message, Mapping):
        raise ArgumentError(f"{name} should be a dict with role and content, not {type(message).__name__}")
    # Templates test whether a key is there, and would print a None.
    checked = {key: value for key, value in plain_data(message).items() if value is not None}
    if not isinstance(checked.get("role"), str) or not checked["role"]:
        raise ArgumentError(f"{name} needs a role, such as 'user', as a string")
    content = checked.get("content")
    if not isinstance(content, str | list | None):
        raise ArgumentError(f"the content of {name} should be a string, not {type(content).__name__}")
    if content is None and checked["role"] not in ("assistant", "tool") and not checked.get("tool_calls"):
        raise ArgumentError(f"{name} has no content")
    if checked.get("refusal") and not content:
        checked["content"] = str(checked["refusal"])
    if "function_call" in checked and not checked.get("tool_calls"):  # OpenAI's older form
        checked["tool_calls"] = [{"function": checked.pop("function_call")}]
    reasonings = [checked[key] for key in REASONING_KEYS if key in checked]
    if isinstance(content, list):
        thinks = checked["role"] == "assistant"
        thoughts = [part for part in content if thinks and _type_of(part) in _REASONING_PARTS]
        reasonings += [thoughts] if thoughts else []
        parts = (part for part in content if not (thinks and _type_of(part) in _REASONING_PARTS))
        checked["content"] = [_text_part(part) for part in parts] or ""
    if reasonings:
        text = next(filter(None, map(_reasoning_text, reasonings)), "")
        checked |= {key: text for key in REASONING_KEYS[:3] if key in checked or key != "reasoning"}  # as transformers
    return checked


def _type_of(part: object) -> object:
    return part.get("type") if isinstance(part, dict) else None


def _text_part(part: Any) -> Any:
    text = part.get("refusal") if _type_of(part) == "refusal" else part
    return {"type": "text", "text": text} if isinstance(text, str) else part


def _reasoning_text(value: object) -> str:
    """The words in a text, or in blocks as OpenRouter, Anthropic or Mistral write them. Encrypted ones have none."""
    if isinstance(value, list):
        return "".join(map(_reasoning_text, value))
    if isinstance(value, dict):
        inner = (value.get(key) for key in ("text", "thinking", "reasoning", "content", "summary"))
        return next(filter(None, map(_reasoning_text, inner)), "")
    return value if isinstance(value, str) else ""


def _reads_parts(source: str) -> bool:
    """Whether a template can take content as a list of parts, which it must do through their `text`."""
    return any(access in source for access in (".text", "'text'", '"text"'))


def join_text_parts(message: dict[str, Any]) -> dict[str, Any]:
    parts = message.get("content")
    if not isinstance(parts, list):
        return message
    if not all(isinstance(part, dict) and isinstance(part.get("text"), str) for part in parts):
        raise ArgumentError("this chat template takes only text: each part of a message's content needs a 'text'")
    return message | {"content": "".join(part["text"] for part in parts)}


def text_of(message: Message) -> str:
    return str(join_text_parts(message).get("content", ""))
