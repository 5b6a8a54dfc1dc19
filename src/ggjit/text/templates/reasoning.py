"""Maps `reasoning_effort` to a template's own switches, and finds the field that a prefill continues."""

import re
from collections.abc import Callable
from functools import cached_property
from typing import Any

from ggjit.errors import ArgumentError
from ggjit.text.replies.family import Family
from ggjit.text.templates.template import REASONING_KEYS, Message

_LEVELS = ("none", "minimal", "low", "medium", "high", "xhigh", "max")
_HARMONY_LEVELS = ("low", "medium", "high")  # its template prints any word, but the model has learnt these
# The variables that templates switch reasoning with, each with its values for off and for on.
_SWITCHES: dict[str, tuple[Any, Any]] = {
    "enable_thinking": (False, True),
    "thinking": (False, True),
    "reasoning": (False, True),
    "enable_reasoning": (False, True),
    "disable_reasoning": (True, False),
    "thinking_mode": ("disabled", "enabled"),
    "thinking_budget": (0, -1),
    "reasoning_budget": (0, -1),
}


class ReasoningSwitches:
    """One template's ways to set the effort. `probe(**variables)` renders a test question, or gives "" on failure."""

    def __init__(self, source: str, family: Family, probe: Callable[..., str]) -> None:
        self._source, self._family, self._probe = source, family, probe

    def apply(self, variables: dict[str, Any]) -> tuple[dict[str, Any], bool]:
        """`variables` with `reasoning_effort` in the template's own terms, and whether reasoning is to be off."""
        effort = variables.get("reasoning_effort")
        others = {name: value for name, value in variables.items() if name != "reasoning_effort"}
        if effort is None:
            return others, False
        if effort not in _LEVELS:
            return variables, False
        if effort != "none":
            return others | self._nearest(effort), False
        if any(variables.get(name) not in (None, off) for name, (off, _) in _SWITCHES.items()):
            return others, False  # the caller's own switch is the more specific
        return others | self._off, True

    @cached_property
    def command(self) -> str:
        """What to add to the system message, where that is the template's only switch."""
        found = None if self._off else re.search(r"/no_?think\b", self._source)
        return found[0] if found else ""

    def close_reasoning(self, prompt: str) -> str:
        """`prompt` with its block of reasoning closed, or with an empty block if the template has no switch."""
        opening, closing = self._family.thought
        end = prompt.rstrip()
        if end.endswith(opening):
            return prompt + (f"\n{closing}\n\n" if prompt.endswith("\n") else closing)
        if self._off or self.command or not self._family.reasons or end.endswith(closing):
            return prompt
        return prompt + opening + closing

    @cached_property
    def _off(self) -> dict[str, Any]:
        words, found = set(re.findall(r"\w+", self._source)), {}
        for name, (off, on) in _SWITCHES.items():
            if name in words and self._probe(**{name: off}) not in ("", self._probe(**{name: on})):
                found[name] = off
        if found or "reasoning_effort" not in words:
            return found
        for level in ("none", "no_think", "minimal"):
            if re.search(rf"""["']{level}["']""", self._source) and self._probe(reasoning_effort=level):
                return {"reasoning_effort": level}
        return self._nearest("low")

    def _nearest(self, effort: str) -> dict[str, Any]:
        """The level nearest to `effort` that the template takes, the higher of two."""
        if "reasoning_effort" not in self._source:
            return {}
        place, levels = _LEVELS.index(effort), _HARMONY_LEVELS if self._family.channels else _LEVELS[1:]
        ranked = sorted(levels, key=lambda level: abs(_LEVELS.index(level) - place - 0.1))
        return next(({"reasoning_effort": level} for level in ranked if self._probe(reasoning_effort=level)), {})


def continued_field(last: Message, option: object) -> str | None:
    """The field of the last message that `continue_final_message` asks to go on with, or None."""
    if option is None or option is False:
        return None
    if option is not True and option not in ("content", *REASONING_KEYS):
        raise ArgumentError(
            f"continue_final_message is True, False, 'content' or 'reasoning_content', not {option!r:.60}"
        )
    if last.get("tool_calls"):
        raise ArgumentError("continue_final_message cannot continue a message that has tool calls")
    if option == "content" or (option is True and (last.get("content") or not last.get("reasoning_content"))):
        return "content"
    if "reasoning_content" not in last or last.get("content"):
        raise ArgumentError("to continue its reasoning, the last message needs reasoning_content and no content")
    return "reasoning_content"
