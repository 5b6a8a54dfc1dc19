"""Reads JSON that may be hostile. Its structure is counted first, since parsing can take 100 times its size."""

import codecs
import json
import mmap
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from ggjit.errors import FormatError, quoted
from ggjit.gguf.files import map_file

MAX_NESTING = 64
MAX_BACKSLASHES = 1 << 23  # each slows the scan; a vocabulary that was saved as ASCII may have 2 million
_CHUNK = 1 << 18  # bytes
_NOT_SYNTAX = bytes(sorted(set(range(256)) - set(b'"[]{},')))
_DEPTH_CHANGE = np.array([(byte in b"[{") - (byte in b"]}") for byte in range(256)], np.int8)


class Limits(NamedTuple):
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


def chunked(data: bytes | mmap.mmap, start: int, stop: int) -> Iterator[bytes]:
    return (data[at : min(at + _CHUNK, stop)] for at in range(start, stop, _CHUNK))


def scan_json(chunks: Iterable[bytes]) -> Iterator[tuple[bytes, int, int]]:
    """For each chunk of UTF-8 JSON: its brackets and commas outside strings, and how many strings and backslashes."""
    in_string, escape = 0, b""
    for chunk in chunks:
        plain = (escape + chunk).replace(b"\\\\", b"__").replace(b'\\"', b"__")
        parts = plain.translate(None, _NOT_SYNTAX).split(b'"')
        yield b"".join(parts[in_string::2]), (len(parts) - in_string) // 2, chunk.count(b"\\")
        in_string, escape = (in_string + len(parts) - 1) % 2, b"\\" * plain.endswith(b"\\")


def _check_structure(data: mmap.mmap, start: int, stop: int, path: Path, max_values: int) -> None:
    chunks = chunked(data, start, stop)
    if not (encoding := json.detect_encoding(data[start : start + 4])).startswith("utf-8"):
        chunks = map(str.encode, codecs.iterdecode(chunks, encoding))
    values = strings = backslashes = depth = 0
    for syntax, new_strings, new_backslashes in scan_json(chunks):
        changes = _DEPTH_CHANGE.take(np.frombuffer(syntax, np.uint8))
        values, strings = values + int(np.count_nonzero(changes >= 0)), strings + new_strings
        if (backslashes := backslashes + new_backslashes) > MAX_BACKSLASHES:
            raise FormatError(f"{quoted(path)} has more backslashes than the limit of {MAX_BACKSLASHES:,}")
        if depth + changes.cumsum().max(initial=0) > MAX_NESTING:
            raise FormatError(f"{quoted(path)} nests its JSON past the limit of {MAX_NESTING} levels")
        if values > max_values:
            raise FormatError(f"{quoted(path)} has more JSON values than the limit of {max_values:,}")
        if (depth := depth + int(changes.sum())) < 0 or strings > 2 * values + 1:
            return  # it cannot be JSON, and the parser will stop here or sooner
