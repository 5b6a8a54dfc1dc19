"""Reads the values in a GGUF header.

Strings and arrays are first only located, and become Python values once the whole header has been checked. Refusing a
damaged file therefore costs little memory.
"""

import contextlib
import itertools
import mmap
import struct
from collections import Counter
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ggjit.errors import FormatError, quoted
from ggjit.gguf import spec
from ggjit.gguf.values import NUMPY_TYPES, Kind, remember

Deferred = Callable[[], Any]

_WINDOW, _FEW = 1 << 16, 256  # bytes of strings that are read at once, and strings that are read singly in between
_KINDS = list(Kind)
_CODES = "BbHhIif?--Qqd"  # `struct`'s, for each kind of number


class Cursor:
    """Reads values in order, and tracks which key or tensor it is in for error messages.

    `totals` counts the things whose sum is limited. The shards of a model share it.
    """

    def __init__(self, data: mmap.mmap, path: Path, totals: Counter[str]) -> None:
        self.data, self.path, self.totals = data, path, totals
        self.at, self.order, self.subject = 0, "<", "the header"
        self.named: str | None = None  # the subject's name, once that is read
        self.end = min(len(data), spec.MAX_HEADER_BYTES)

    def damaged(self, problem: str) -> FormatError:
        return damaged(self.path, f"{self._where()} {problem}")

    def _where(self) -> str:
        return self.subject if self.named is None else f"{self.subject} {quoted(self.named)}"

    def limit(self, count: int, most: int, what: str) -> int:
        if count > most:
            raise self.damaged(f"claims {count:,} {what}, and the limit is {most:,}")
        return count

    def add_to_total(self, count: int, most: int, what: str) -> int:
        self.totals[what] = self.limit(self.totals[what] + count, most, what)
        return count

    def skip(self, size: int) -> int:
        """Skips `size` bytes, and returns where they begin."""
        start, self.at = self.at, self.at + size
        if self.at <= self.end:
            return start
        if self.at <= len(self.data):
            raise self.damaged(f"takes the header past the limit of {spec.MAX_HEADER_BYTES:,} bytes")
        raise FormatError(
            f"{quoted(self.path)} is cut off in {self._where()}, with at least {self.at - len(self.data):,} bytes "
            "missing; download it again"
        )

    def unpack(self, layout: str) -> tuple[Any, ...]:
        layout = self.order + layout
        return struct.unpack_from(layout, self.data, self.skip(struct.calcsize(layout)))

    def name(self, subject: str) -> str:
        """Reads the name of a key or a tensor. Deferred errors call it `subject` and that name."""
        size = self.limit(self.unpack("Q")[0], spec.MAX_NAME_BYTES, "bytes of text")
        name = self._text(self.skip(self.add_to_total(size, spec.MAX_NAMES_BYTES, "bytes of names")), size)
        self.subject, self.named = subject, name
        return name

    def value(self) -> Any:
        """A number, or a function that gives the text or the list."""
        kind = self._kind(*self.unpack("I"))
        if kind == Kind.STRING:
            return self._string()
        if kind == Kind.ARRAY:
            return self._array(1)
        return remember(self.unpack(_CODES[kind])[0], kind)

    def _kind(self, number: int) -> Kind:
        if number >= len(_KINDS):
            raise self.damaged(f"has the unknown value type {number}")
        return _KINDS[number]

    def _array(self, depth: int) -> Deferred:
        self.limit(depth, spec.MAX_NESTING, "levels of nested arrays")
        number, count = self.unpack("IQ")
        kind = self._kind(number)
        self.add_to_total(count, spec.MAX_ELEMENTS, "array elements")
        if kind == Kind.ARRAY:
            inner = [self._array(depth + 1) for _ in range(self.add_to_total(count, spec.MAX_NESTED, "nested arrays"))]
            return lambda: remember([each() for each in inner], kind)
        if kind == Kind.STRING:
            return partial(_joined, self._strings(count))
        start = self.skip(count * NUMPY_TYPES[kind].itemsize)
        return lambda: remember(self._numbers(kind, count, start), kind)

    def _numbers(self, kind: Kind, count: int, start: int) -> list[Any]:
        numpy_type = NUMPY_TYPES[kind].newbyteorder("<" if self.order == "<" else ">")
        numbers: list[Any] = np.frombuffer(self.data[start : start + count * numpy_type.itemsize], numpy_type).tolist()
        return numbers

    def _text(self, start: int, size: int) -> str:
        return self.data[start : start + size].decode("utf-8", "surrogateescape")

    def _string(self) -> Deferred:
        size = self.limit(self.unpack("Q")[0], spec.MAX_STRING_BYTES, "bytes of text")
        return partial(self._text, self.skip(size), size)

    def _strings(self, left: int) -> list[Deferred]:
        """Locates `left` strings, in runs. This takes nearly all the time of opening a model."""
        runs, singly = list[Deferred](), _FEW
        while left:
            if left > _FEW and self.order == "<":
                start, starts = self.at, self._skip_short_strings(left)
                runs.append(partial(self._short_strings, start, self.at, starts))
                left -= len(starts)
                singly = _FEW if len(starts) > 4 * _FEW else 2 * singly  # a try that gains little is made less often
            count = min(left, singly, _WINDOW)
            runs.append(partial(self._any_strings, self.at, count))
            self._skip_any_strings(count)
            left -= count
        return runs

    def _skip_short_strings(self, most: int) -> NDArray[np.uint16]:
        """Skips a run of strings of 1 to 255 nonzero bytes using NumPy, and returns where each begins."""
        raw = np.frombuffer(self.data[self.at : min(self.at + _WINDOW, self.end)], np.uint8)
        words = np.ndarray((max(raw.size - 7, 0),), "<u8", raw, strides=(1,)).copy()  # one starts at each byte
        starts = np.flatnonzero((words > 0) & (words < 256))[:most]
        stops = starts + 8 + raw[starts]
        follows = (starts == np.append(0, stops[:-1])) & (stops <= raw.size)
        count = int(np.argmin(np.append(follows, False)))
        size = int(stops[count - 1]) if count else 0
        if np.count_nonzero(raw[:size]) != size - 7 * count:
            count = size = 0
        self.at += size
        return starts[:count].astype(np.uint16)

    def _short_strings(self, start: int, stop: int, starts: NDArray[np.uint16]) -> list[str]:
        run = bytearray(self.data[start:stop])
        np.frombuffer(run, np.uint8)[starts] = 0
        return run.decode("utf-8", "surrogateescape").split("\0" * 8)[1:]

    def _skip_any_strings(self, count: int) -> None:
        data, at, size_at = self.data, self.at, struct.Struct(self.order + "Q").unpack_from
        with contextlib.suppress(struct.error, OverflowError):
            for _ in itertools.repeat(None, count):
                at += 8 + size_at(data, at)[0]
            if at <= min(self.end, self.at + spec.MAX_STRING_BYTES):
                self.at = at
                return
        for _ in range(count):  # one may be faulty, and the careful path words the error
            self._string()

    def _any_strings(self, at: int, count: int) -> list[str]:
        data, size_at, strings = self.data, struct.Struct(self.order + "Q").unpack_from, []
        for _ in range(count):
            start = at + 8
            at = start + size_at(data, at)[0]
            strings.append(data[start:at].decode("utf-8", "surrogateescape"))
        return strings


def _joined(runs: list[Deferred]) -> Any:
    strings: list[str] = []
    for run in runs:
        strings += run()
    return remember(strings, Kind.STRING)


def damaged(path: Path, problem: str) -> FormatError:
    return FormatError(f"{quoted(path)} is damaged: {problem}; download or convert it again")
