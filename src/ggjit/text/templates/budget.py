"""What one rendering of a chat template may use.

Work is counted and not timed, so a template that passes on one machine passes on all. A step is about a quarter of a
microsecond.
"""

from collections.abc import ItemsView, KeysView, Mapping, ValuesView
from contextvars import ContextVar
from sys import getrefcount, getsizeof
from types import MethodType
from typing import Any, NamedTuple, NoReturn, TypeVar

from ggjit.errors import FormatError

T = TypeVar("T")

# For any input, and then for each of its values and characters.
STEPS, STEPS_PER_VALUE, STEPS_PER_CHARACTER = 1_000_000, 2_000, 8
LENGTH, LENGTH_PER_VALUE, LENGTH_PER_CHARACTER = 1_000_000, 200, 8
MEMORY, MEMORY_PER_LENGTH = 32 << 20, 8
STEPS_PER_PAIR = 50  # of messages and tools: many templates search the whole chat at each message
DEEPEST = 150  # of calls, and of values
INTEGER_BITS = 256
SCANNED, COPIED = 16, 512  # characters in a step

REMEDY = "the template is faulty, so use another file of this model, or give `generate` a prompt as plain text"

_ENTRY = 100  # bytes that it takes to keep track of a value
_COLLECTIONS = (list, tuple, dict, range, ItemsView, KeysView, ValuesView)


class Weight(NamedTuple):
    length: int  # of the value as text, apart from escapes
    values: int
    depth: int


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
    """The limits for rendering `context`. `shared` takes the place of the steps that its size would allow."""

    def __init__(self, context: Mapping[str, Any], shared: Steps | None = None) -> None:
        characters, values = _size(context)
        turns = sum(len(value) for value in context.values() if isinstance(value, list))
        more = LENGTH_PER_VALUE * values + LENGTH_PER_CHARACTER * characters
        self.length, self.memory = LENGTH + more, MEMORY + MEMORY_PER_LENGTH * more
        steps = STEPS + STEPS_PER_VALUE * values + STEPS_PER_CHARACTER * characters
        self.steps = shared or Steps(steps + turns * (STEPS_PER_PAIR * turns + 4 * characters // COPIED))
        self.spend = self.steps.spend
        self.depth = 0
        self._kept: dict[int, object] = {}
        self._room = self.memory  # until the next count

    def fit(self, length: int) -> None:
        """To be asked before making a text or a list of this length."""
        if length > self.length:
            refuse(f"makes a text or a list longer than {self.length:,}")

    def keep(self, value: T) -> T:
        """Counts the memory of a value that the template has made, for as long as anything refers to it."""
        self.spend(4)
        if isinstance(value, int):
            if value.bit_length() > INTEGER_BITS:
                refuse(f"makes an integer of more than {INTEGER_BITS} bits")
        elif id(value) not in self._kept:
            if isinstance(value, str):
                self.fit(len(value))
            self._kept[id(value)] = value
            self._room -= getsizeof(value) + _ENTRY
            if self._room < 0:
                self._count()
        return value

    def made(self, value: object) -> bool:
        return id(value) in self._kept

    def keep_all(self, values: T) -> T:
        """`keep`, for a list or a tuple whose items are new too."""
        if isinstance(values, list | tuple):
            for value in values:
                self.keep(value)
        return self.keep(values)

    def weigh(self, value: object) -> Weight:
        """Pays for going through `value`, as printing, comparing or hashing it does: a part counts at each use."""
        length = values = depth = 0
        level = [value]
        while level:
            values, depth, below = values + len(level), depth + 1, list[object]()
            if depth > DEEPEST:
                refuse(f"nests values more than {DEEPEST} deep")
            for part in level:
                if isinstance(part, str):
                    length += len(part)
                elif part is None or isinstance(part, int | float):
                    length += 2 + (part.bit_length() // 4 if isinstance(part, int) else 0)
                elif isinstance(part, _COLLECTIONS):
                    self.spend(4 + 6 * len(part))
                    below += part
                    below += part.values() if isinstance(part, dict) else ()
                else:
                    length += 50
                    below += [part.__self__] if isinstance(part, MethodType) else ()
            level = below
            self.fit(length + values)
        self.spend(8 + length // SCANNED)
        return Weight(length + values, values, depth)

    def release(self) -> None:
        """An error's traceback refers to the budget, and must not hold the template's values through it."""
        self._kept.clear()

    def _count(self) -> None:
        kept, used = self._kept, 0
        self.spend(len(kept))
        kept[0] = object()
        alone = getrefcount(kept[0])
        for key in reversed(list(kept)):  # the newest first, so that a list goes before its items
            if getrefcount(kept[key]) <= alone:
                del kept[key]
            else:
                used += getsizeof(kept[key]) + _ENTRY
        if used > self.memory:
            refuse(f"needs more than {self.memory >> 20} MB")
        self._room = max(self.memory - used, self.memory // 4)


def _size(data: object) -> tuple[int, int]:
    """The characters and the values in plain data."""
    characters, pending = 0, [data]
    for value in pending:
        if isinstance(value, str):
            characters += len(value)
        elif isinstance(value, list):
            pending += value
        elif isinstance(value, dict):
            characters += sum(len(str(key)) for key in value)
            pending += value.values()
    return characters, len(pending)


current: ContextVar[Budget] = ContextVar("budget")
