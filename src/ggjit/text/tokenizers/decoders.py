"""Turns token ids back into text, all at once or as a stream."""

import operator
import re
from codecs import getincrementaldecoder
from collections.abc import Callable, Sequence
from functools import partial
from typing import SupportsIndex

from ggjit.errors import DTypeError, FormatError, RangeError
from ggjit.text.tokenizers.normalizers import Normalizer
from ggjit.text.tokenizers.steps import Json, prepend_scheme, setting, unsupported
from ggjit.text.tokenizers.vocabulary import MAX_TOKEN_LENGTH, SPACE_MARK, SPELT_BYTES, TokenType, Vocabulary

_BYTE = re.compile("<0x[0-9A-Fa-f]{2}>")
_SPACED_SUFFIXES = (" .", " ?", " !", " ,", " ' ", " n't", " 'm", " 's", " 've", " 're")


def clean_up(text: str) -> str:
    """Remove the spaces that WordPiece puts before punctuation and contractions."""
    for spaced in _SPACED_SUFFIXES:
        text = text.replace(spaced, spaced.strip())
    return text


class Decoder:
    """The decoders of the `tokenizers` package, reduced to a change to each token and to a text's two ends."""

    def __init__(self, steps: Sequence[Json]) -> None:
        self.drops_first_space = self.drops_last_space = False
        self._changes: list[Callable[[str], str]] = []
        self._byte_level = self._byte_fallback = fused = False
        for step in steps:
            match step["type"]:
                case "Fuse":
                    fused = True
                case "ByteFallback":
                    self._byte_fallback = True
                case "ByteLevel" if not fused:
                    self._byte_level = fused = True
                case "Strip" if fused and step["content"] == " " and {step["start"], step["stop"]} <= {0, 1}:
                    self.drops_first_space, self.drops_last_space = bool(step["start"]), bool(step["stop"])
                case "Replace" if len(setting(step["pattern"], "String", "")) == 1 and not self._byte_level:
                    self._changes.append(Normalizer([step]))
                case _ if fused:
                    raise unsupported("decoder of whole texts", step)
                case _:
                    self._changes.append(self._token_step(step))

    def _token_step(self, step: Json) -> Callable[[str], str]:
        match step["type"]:
            case "Replace" if setting(step["pattern"], "String", ""):
                return Normalizer([step])
            case "Metaspace":
                mark, self.drops_first_space = setting(step, "replacement", SPACE_MARK), prepend_scheme(step) != "never"
                return lambda token: token.replace(mark, " ")
            case "WordPiece":
                prefix, self.drops_first_space = setting(step, "prefix", "##"), True
                tidy: Callable[[str], str] = clean_up if setting(step, "cleanup", True) else str
                return lambda token: tidy(token[len(prefix) :] if token.startswith(prefix) else " " + token)
            case "BPEDecoder":
                suffix, self.drops_last_space = setting(step, "suffix", "</w>"), True
                return lambda token: token.replace(suffix, " ")
            case "Strip":
                char, start, stop = setting(step, "content", " "), setting(step, "start", 0), setting(step, "stop", 0)
                return partial(_strip, char, start, stop)
        raise unsupported("decoder", step)

    def to_bytes(self, token: str, added: bool) -> bytes:
        """In a byte-level model, an `added` token is plain text and any other is in GPT-2's byte alphabet."""
        for change in self._changes:
            if len(token := change(token)) > MAX_TOKEN_LENGTH + 1:
                raise FormatError(f"the tokenizer's decoder makes a token longer than {MAX_TOKEN_LENGTH:,}")
        if self._byte_fallback and _BYTE.fullmatch(token):
            return bytes.fromhex(token[3:5])
        if self._byte_level and not added:
            return b"".join([SPELT_BYTES.get(char) or char.encode("utf-8", "surrogateescape") for char in token])
        return token.encode("utf-8", "surrogateescape")


def _strip(char: str, start: int, stop: int, token: str) -> str:
    token = token[:start].lstrip(char) + token[start:]
    kept = max(0, len(token) - stop)
    return token[:kept] + token[kept:].rstrip(char)


class Pieces(dict[int, bytes]):
    """The bytes of each token, computed on first use, since a reply needs few of them.

    Unless `decodes_added`, control and user-defined tokens stand for their own text, as in llama.cpp.
    """

    def __init__(self, vocabulary: Vocabulary, decoder: Decoder, decodes_added: bool, special: bool) -> None:
        self._vocabulary = vocabulary
        self._decoder = decoder
        self._decodes_added = decodes_added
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
            piece = self._decoder.to_bytes(text, added=False)
        elif kind == TokenType.BYTE:
            if not _BYTE.fullmatch(text):
                raise FormatError(f"token {token} is marked as a byte, but reads {text[:40]!r}")
            piece = bytes.fromhex(text[3:5])
        elif kind == TokenType.USER_DEFINED or (self._special and kind in (TokenType.CONTROL, TokenType.UNKNOWN)):
            piece = text.encode("utf-8", "surrogateescape")
            if self._decodes_added:
                piece = self._decoder.to_bytes(text, added=text not in self._vocabulary.ordinary)
        else:
            piece = b""
        self[token] = piece
        return piece


class StreamDecoder:
    """Turns ids into text one at a time, holding back the bytes of a character until it is whole.

    Bytes that can never make a character come out as U+FFFD.
    """

    def __init__(self, pieces: Pieces, drop_space: bool) -> None:
        self._pieces = pieces
        self._drop_space = drop_space
        self._utf8 = getincrementaldecoder("utf-8")("replace")

    def push(self, token: SupportsIndex) -> str:
        """The text that `token` completes, which may be empty."""
        data = self._pieces.of(token)
        if self._drop_space and data:
            self._drop_space = False
            data = data.removeprefix(b" ")
        return self._utf8.decode(data)

    def flush(self) -> str:
        """What is held back when the stream ends: nothing, or U+FFFD for a character that was cut short."""
        return self._utf8.decode(b"", final=True)
