"""`Family`, the syntax in which one family of models writes tool calls."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from ggjit.text.replies.reader import Step
from ggjit.text.replies.reply import CallReader, Reply
from ggjit.text.replies.tools import to_json

# How reasoning opens and closes. The first is read from any model, the others where the template has them.
REASONING_TAGS = (
    ("<think>", "</think>"),
    ("[THINK]", "[/THINK]"),
    ("<seed:think>", "</seed:think>"),
    ("<|channel>thought", "<channel|>"),
    ("<|START_THINKING|>", "<|END_THINKING|>"),
    ("<|inner_prefix|>", "<|inner_suffix|>"),
    ("Here are my reasoning steps:", "[BEGIN FINAL RESPONSE]"),
)


@dataclass(frozen=True)
class ArgumentTags:
    """An XML-style argument is written: `key`, its name, then `text` and a bare string or `value` and JSON, `end`."""

    key: str
    text: str
    value: str
    end: str
    unclosed: tuple[str, ...] = ()  # ends of a call which, on a new line, also end a value that lacks its `end`


@dataclass(frozen=True)
class Family:
    """One call is written: `head`, the name, `middle`, the arguments, `tail`.

    Calls are separated by `between`, and all of them stand between `before` and `after`.
    """

    markers: tuple[str, ...]  # what a vocabulary may have as single tokens
    head: str
    middle: str
    tail: str
    before: str = ""
    between: str | None = "\n"  # None where a reply holds one call
    after: str = ""
    tags: ArgumentTags | None = None  # None where the arguments are a JSON object
    openers: Mapping[str, CallReader] = field(default_factory=dict)  # what begins a call, and what reads the rest
    interruptions: tuple[str, ...] = ()  # beginnings of calls that end reasoning which the model has not closed
    channels: Callable[[Reply, str | None], Step[None]] | None = None  # reads a reply that is a series of messages

    def escape(self, name: str) -> str:
        return to_json(name)[1:-1] if self.head.endswith('": "') else name

    def write(self, calls: Sequence[tuple[str, Any]]) -> str:
        """The text of calls, each a name and arguments as a dict or as JSON text."""
        texts = (self.head + self.escape(name) + self.middle + self._arguments(it) + self.tail for name, it in calls)
        return self.before + ("\n" if self.between is None else self.between).join(texts) + self.after

    def _arguments(self, arguments: Any) -> str:
        if not (tags := self.tags) or not isinstance(arguments, dict):
            return arguments if isinstance(arguments, str) else to_json(arguments)
        return "".join(
            f"{tags.key}{key}{tags.text + value if isinstance(value, str) else tags.value + to_json(value)}{tags.end}"
            for key, value in arguments.items()
        )
