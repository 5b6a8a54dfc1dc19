"""The step and memory budget for rendering a chat template, which stops one that loops for ever or fills memory.

Work is counted and not timed, so a template that passes on one machine passes on all. A step is about a quarter of a
microsecond.
"""

from contextvars import ContextVar
from sys import getrefcount, getsizeof
from typing import Any, NoReturn

from ggjit.errors import FormatError

# The allowance for any input, and then for each of its values and characters.
STEPS, STEPS_PER_VALUE, STEPS_PER_CHARACTER = 1_000_000, 2_000, 8
LENGTH, LENGTH_PER_VALUE, LENGTH_PER_CHARACTER = 1_000_000, 200, 8
MEMORY, MEMORY_PER_LENGTH = 32 << 20, 8
STEPS_PER_PAIR = 50  # of messages and tools: many templates search the whole chat at each message
MAX_DEPTH = 150  # of syntax, calls and values
INTEGER_BITS = 256
SCANNED, COMPARED, COPIED = 16, 128, 512  # characters in a step

REMEDY = "the template is faulty, so use another file of this model, or give another with --chat-template-file"

_ENTRY = 100  # bytes that it takes to track a value


def refuse(what: str) -> NoReturn:
    raise FormatError(f"the chat template {what}; {REMEDY}")


def is_exhausted(error: Exception) -> bool:
    """Whether a template used up its steps or memory, so that trying it on other messages would be as slow."""
    return str(error).startswith(tuple(f"the chat template {verb} " for verb in ("takes", "needs", "makes")))


class Steps:
    def __init__(self, allowed: int = STEPS) -> None:
        self.allowed = self.left = allowed

    def spend(self, steps: int) -> None:
        self.left -= steps
        if self.left < 0:
            refuse(f"takes more than {self.allowed:,} steps")


class Budget:
    """The limits for rendering `context`. If `shared` is given, steps are drawn from it instead."""

    def __init__(self, context: dict[str, Any], shared: Steps | None = None) -> None:
        characters, pending = 0, list[Any]([context])
        for value in pending:
            characters += len(value) if isinstance(value, str) else 0
            characters += sum(len(str(key)) for key in value) if isinstance(value, dict) else 0
            pending += value.values() if isinstance(value, dict) else value if isinstance(value, list) else ()
        values, turns = len(pending), sum(len(value) for value in context.values() if isinstance(value, list))
        more = LENGTH_PER_VALUE * values + LENGTH_PER_CHARACTER * characters
        self.length, self.memory = LENGTH + more, MEMORY + MEMORY_PER_LENGTH * more
        steps = STEPS + STEPS_PER_VALUE * values + STEPS_PER_CHARACTER * characters
        steps += turns * (STEPS_PER_PAIR * turns + 16 * characters // COPIED)  # the prompt may be copied at each turn
        self.spend = (shared or Steps(steps)).spend
        self.depth = 0  # of calls
        self.created: dict[int, object] = {}  # the values that the template has made, by id
        self._room = self.memory  # bytes until the next collection

    def check_length(self, length: int) -> None:
        if length > self.length:
            refuse(f"makes a text or a list longer than {self.length:,}")

    def track(self, value: Any) -> Any:
        """Charges for making `value`, and counts its memory for as long as anything refers to it."""
        self.spend(4)
        if isinstance(value, int):
            if value.bit_length() > INTEGER_BITS:
                refuse(f"makes an integer of more than {INTEGER_BITS} bits")
        elif id(value) not in self.created:
            self.check_length(len(value) if isinstance(value, str | list | tuple) else 0)
            self.spend((size := getsizeof(value)) // COPIED)
            self.created[id(value)] = value
            self._room -= size + _ENTRY
            if self._room < 0:
                self._collect()
        return value

    def _collect(self) -> None:
        """Forgets the values that only the budget refers to, and checks the size of the rest."""
        created, used = self.created, 0
        self.spend(len(created))
        created[0] = object()
        alone = getrefcount(created[0])
        for key in reversed(list(created)):  # the newest first, so that a list goes before its items
            if getrefcount(created[key]) <= alone:
                del created[key]
            else:
                used += getsizeof(created[key]) + _ENTRY
        if used > self.memory:
            refuse(f"needs more than {self.memory >> 20} MB")
        self._room = max(self.memory - used, self.memory // 4)


current: ContextVar[Budget] = ContextVar("budget")  # Jinja gives its hooks nothing that belongs to one rendering
