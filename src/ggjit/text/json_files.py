"""Reading a checkpoint's JSON files, whose size and structure are measured before anything is built from them."""

import codecs
import json
import mmap
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from ggjit.errors import FormatError, quoted
from ggjit.gguf.files import map_file

MAX_NESTING = 64
MAX_BACKSLASHES = 1 << 23  # each slows the measuring; a vocabulary that was saved as ASCII may have 2 million
_CHUNK = 1 << 18  # bytes
_UNMARKED = bytes(sorted(set(range(256)) - set(b'"[]{},')))
_STEPS = np.array([(byte in b"[{") - (byte in b"]}") for byte in range(256)], np.int8)  # in depth


@dataclass(frozen=True)
class Limits:
    size: int  # bytes
    values: int  # each takes Python up to 200 bytes, and a file as little as two


SETTINGS = Limits(1 << 25, 1 << 20)  # the index of the largest published models has about 200,000 entries
TOKENIZER = Limits(96 << 20, 1 << 22)  # Gemma's takes 33 MB, for 1.9 million values


def read_json(path: Path, limits: Limits = SETTINGS, kind: type = dict) -> Any:
    """The object in a file, or the array if `kind` is list. It may have a byte-order mark."""
    with map_file(path) as data:
        return parse_json(data, 0, len(data), path, limits, kind)


def parse_json(data: mmap.mmap, start: int, size: int, path: Path, limits: Limits = SETTINGS, kind: type = dict) -> Any:
    if size > limits.size:
        raise FormatError(f"{quoted(path)} has {size:,} bytes of JSON, and the limit is {limits.size:,}")
    try:
        _check_structure(data, start, start + size, path, limits.values)
        value = json.loads(data[start : start + size])  # given bytes, it honours a byte-order mark
    except FormatError:
        raise
    except (ValueError, RecursionError) as error:
        raise FormatError(f"{quoted(path)} is not valid JSON: {error}; correct it, or download it again") from None
    if not isinstance(value, kind):
        raise FormatError(f"{quoted(path)} does not hold a JSON {'array' if kind is list else 'object'}")
    return value


def _without_escapes(chunk: bytes) -> tuple[bytes, bytes]:
    """`chunk` with each escaped byte blanked, and a backslash if its last one escapes a byte that is yet to come."""
    raw = np.frombuffer(chunk + b" ", np.uint8).copy()
    places = np.flatnonzero(raw == ord("\\"))
    runs = np.maximum.accumulate(np.where(np.diff(places, prepend=-2) > 1, places, 0))  # where each one's run starts
    raw[places[(places - runs) & 1 == 0] + 1] = 0
    return raw.tobytes(), b"" if raw[-1] else b"\\"


def _check_structure(data: mmap.mmap, start: int, stop: int, path: Path, most: int) -> None:
    """Counts the brackets and commas that are outside strings, a chunk at a time."""
    chunks: Iterable[bytes] = (data[at : min(at + _CHUNK, stop)] for at in range(start, stop, _CHUNK))
    if not (encoding := json.detect_encoding(data[start : start + 4])).startswith("utf-8"):
        chunks = map(str.encode, codecs.iterdecode(chunks, encoding))
    values, backslashes, depth, in_string, escape = 0, 0, 0, False, b""
    for chunk in chunks:
        backslashes += int(np.count_nonzero(np.frombuffer(chunk, np.uint8) == ord("\\")))
        if backslashes > MAX_BACKSLASHES:
            raise FormatError(f"{quoted(path)} has more backslashes than the limit of {MAX_BACKSLASHES:,}")
        plain, escape = _without_escapes(escape + chunk)
        marks = np.frombuffer(plain.translate(None, _UNMARKED), np.uint8)
        if not marks.size:
            continue
        quotes = marks == ord('"')
        inside = np.logical_xor.accumulate(quotes) ^ in_string
        steps = _STEPS.take(marks.compress(~(inside | quotes)))
        values += int(np.count_nonzero(steps >= 0))
        if depth + steps.cumsum().max(initial=0) > MAX_NESTING:
            raise FormatError(f"{quoted(path)} nests its JSON past the limit of {MAX_NESTING} levels")
        if values > most:
            raise FormatError(f"{quoted(path)} has more JSON values than the limit of {most:,}")
        depth, in_string = depth + int(steps.sum()), bool(inside[-1])
        if depth < 0:
            return  # it cannot be JSON, and the parser will stop here or sooner
