"""From token ids back to text."""

import operator
import re
from codecs import utf_8_decode
from collections.abc import Callable
from typing import SupportsIndex

from ggjit.errors import DTypeError, FormatError, RangeError
from ggjit.text.vocabulary import TokenType, Vocabulary


class Pieces(dict[int, bytes]):
    """The bytes of each token, worked out when first asked for: a reply uses few of them."""

    def __init__(self, vocabulary: Vocabulary, to_bytes: Callable[[str], bytes], special: bool) -> None:
        self._vocabulary = vocabulary
        self._to_bytes = to_bytes
        self._special = special

    def of(self, token: SupportsIndex) -> bytes:
        try:
            index = operator.index(token)
        except TypeError:
            raise DTypeError(f"a token id is an integer, not {type(token).__name__}") from None
        return self[index]

    def __missing__(self, token: int) -> bytes:
        size = len(self._vocabulary.tokens)
        if not 0 <= token < size:
            raise RangeError(f"token id {token} is out of range for a vocabulary of {size} tokens")
        text, kind = self._vocabulary.tokens[token], self._vocabulary.types[token]
        if kind == TokenType.NORMAL:
            piece = self._to_bytes(text)
        elif kind == TokenType.BYTE:
            if not re.fullmatch("<0x[0-9A-Fa-f]{2}>", text):
                raise FormatError(f"token {token} is marked as a byte, but reads {text[:40]!r}")
            piece = bytes.fromhex(text[3:5])
        elif kind == TokenType.USER_DEFINED or (self._special and kind in (TokenType.CONTROL, TokenType.UNKNOWN)):
            piece = text.encode("utf-8", "surrogateescape")
        else:
            piece = b""
        self[token] = piece
        return piece


class StreamDecoder:
    """Turns ids into text one at a time, holding back the bytes of a character until it is whole.

    Bytes that can never make a character come out as U+FFFD.
    """

    __slots__ = ("_drop_space", "_pending", "_pieces")

    def __init__(self, pieces: Pieces, drop_space: bool) -> None:
        self._pieces = pieces
        self._drop_space = drop_space
        self._pending = b""

    def push(self, token: SupportsIndex) -> str:
        """The text that `token` completes, which may be empty."""
        data = self._pending + self._pieces.of(token)
        if self._drop_space and data:
            self._drop_space = False
            data = data.removeprefix(b" ")
        text, used = utf_8_decode(data, "replace", False)
        self._pending = data[used:]
        return text

    def flush(self) -> str:
        """What is held back when the stream ends: nothing, or U+FFFD for a character that was cut short."""
        data, self._pending = self._pending, b""
        return data.decode("utf-8", "replace")
