"""SentencePiece's precompiled normalization rules: a double-array trie of UTF-8, and what replaces its keys."""

import struct
from functools import lru_cache

from ggjit.errors import FormatError
from ggjit.text.tokenizers.oniguruma import Pattern

_LONGEST_KEY = 64  # bytes; published maps have up to 12
_LONGEST_VALUE = 256


class Charsmap:
    """SentencePiece replaces the longest key at each place. With `by_grapheme` this follows `tokenizers` instead."""

    def __init__(self, data: bytes, by_grapheme: bool) -> None:
        size = int.from_bytes(data[:4], "little")
        if not 4 <= size <= len(data) - 4:
            raise FormatError("the tokenizer's precompiled_charsmap is cut short")
        self._units = struct.unpack_from(f"<{size // 4}I", data, 4)
        self._values = data[4 + size :]
        self._graphemes = Pattern(r"\X") if by_grapheme else None
        self._grapheme = lru_cache(1 << 14)(self._replace_grapheme)

    def __call__(self, text: str) -> str:
        if self._graphemes:
            return "".join(
                self._grapheme(it) if len(it) < 6 else "".join(map(self._grapheme, it))
                for it in self._graphemes.split(text)[1::2]
            )
        data, pieces, start = text.encode("utf-8", "surrogateescape"), [], 0
        while start < len(data):
            length, value = (self._matches(data[start : start + _LONGEST_KEY]) or [(1, data[start : start + 1])])[-1]
            pieces.append(value)
            start += length
        return b"".join(pieces).decode("utf-8", "surrogateescape")

    def _replace_grapheme(self, text: str) -> str:
        """The shortest key that begins a grapheme of under six bytes replaces all of it. Others go by character."""
        data = text.encode("utf-8", "surrogateescape")
        if len(data) < 6 and (found := self._matches(data)):
            return found[0][1].decode("utf-8", "surrogateescape")
        return text if len(text) == 1 else "".join(map(self._grapheme, text))

    def _matches(self, data: bytes) -> list[tuple[int, bytes]]:
        """The length and the replacement of each key that `data` begins with."""
        units, found = self._units, []
        node = _offset(units[0])
        for length, byte in enumerate(data, 1):
            node ^= byte
            if not byte or node >= len(units) or (unit := units[node]) & 0x800000FF != byte:
                break
            node ^= _offset(unit)
            if unit & 0x100 and node < len(units):  # a key ends here, and its child says where the value is
                at = units[node] & 0x7FFFFFFF
                found.append((length, self._values[at : at + _LONGEST_VALUE].partition(b"\0")[0]))
        return found


def _offset(unit: int) -> int:
    return unit >> 10 << (8 if unit & 0x200 else 0)
