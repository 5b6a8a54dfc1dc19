"""Reads `tokenizer.model`, SentencePiece's protocol buffer."""

import struct
from collections.abc import Iterator
from dataclasses import dataclass

from ggjit.errors import FormatError, UnsupportedError
from ggjit.text.tokenizers.vocabulary import TokenType

_ALGORITHMS: dict[int | bytes, str] = {1: "Unigram", 2: "BPE", 3: "word", 4: "character"}
_ROLES = {"unk_token": (40, 0), "bos_token": (41, 1), "eos_token": (42, 2), "pad_token": (43, -1)}  # field, default
_FIXED_SIZES = {1: 8, 5: 4}  # bytes, by wire type
_SPARE_FIELDS = 16  # a piece has three, and a model four beside its pieces
_MAX_SETTINGS = 1 << 17  # fields, one for each symbol that the trainer was given


@dataclass(frozen=True)
class SentencePieceModel:
    pieces: list[tuple[str, float, int]]  # text, score and type, which is numbered as in GGUF
    algorithm: str
    roles: dict[str, str]  # the pieces that serve as "unk_token", "bos_token", "eos_token" and "pad_token"
    byte_fallback: bool
    add_dummy_prefix: bool
    remove_extra_whitespaces: bool
    escape_whitespaces: bool
    precompiled_charsmap: bytes


def read_sentencepiece(data: bytes, name: str, vocab_size: int) -> SentencePieceModel:
    """The model in `data`, which may have `vocab_size` pieces. `name` is the file's, for errors."""
    pieces: list[tuple[str, float, int]] = []
    sections: dict[int, int | bytes] = {}
    try:
        for count, (number, value) in enumerate(_fields(data, len(data))):
            if number == 1:
                pieces.append(_piece(value))
            else:
                sections[number] = value
            if len(pieces) > vocab_size:
                raise FormatError(f"{name} has more tokens than the model's vocab_size, which is {vocab_size}")
            if count - len(pieces) >= _SPARE_FIELDS:
                raise ValueError("it has too many sections")
        trainer, normalizer, denormalizer = (dict(_fields(sections.get(at, b""), _MAX_SETTINGS)) for at in (2, 3, 5))
        if not pieces or not trainer:
            raise ValueError("it ends before its settings")
    except FormatError:
        raise
    except (ValueError, IndexError, struct.error) as error:
        raise FormatError(f"{name} is cut short or is not a SentencePiece model ({error}); download it again") from None
    algorithm = _ALGORITHMS.get(trainer.get(3, 1), "unknown")
    if algorithm not in ("BPE", "Unigram"):
        raise UnsupportedError(f"{name} is a SentencePiece model of the {algorithm} kind, which is not supported")
    for setting, given in {
        "treat_whitespace_as_suffix": trainer.get(24),
        "a denormalizer": denormalizer.get(2),
    }.items():
        if given:
            raise UnsupportedError(f"{name} has {setting}, which is not supported")
    ids = {role: trainer.get(number, default) for role, (number, default) in _ROLES.items()}
    return SentencePieceModel(
        pieces,
        algorithm,
        roles={role: pieces[at][0] for role, at in ids.items() if isinstance(at, int) and 0 <= at < len(pieces)},
        byte_fallback=any(kind == TokenType.BYTE for _, _, kind in pieces),
        add_dummy_prefix=bool(normalizer.get(3, True)),
        remove_extra_whitespaces=bool(normalizer.get(4, True)),
        escape_whitespaces=bool(normalizer.get(5, True)),
        precompiled_charsmap=charsmap if isinstance(charsmap := normalizer.get(2), bytes) else b"",
    )


def _piece(message: int | bytes) -> tuple[str, float, int]:
    fields = dict(_fields(message, _SPARE_FIELDS))
    text, score, kind = fields.get(1), fields.get(2, bytes(4)), fields.get(3, int(TokenType.NORMAL))
    if not (isinstance(text, bytes) and isinstance(score, bytes) and isinstance(kind, int) and 1 <= kind <= 6):
        raise ValueError("a piece is malformed")
    return text.decode("utf-8", "surrogateescape"), struct.unpack("<f", score)[0], kind


def _fields(message: int | bytes, most: int) -> Iterator[tuple[int, int | bytes]]:
    """The number and the value of each field."""
    if not isinstance(message, bytes):
        raise ValueError("a number stands where a message should")
    at = 0
    while at < len(message):
        if (most := most - 1) < 0:
            raise ValueError("a message has too many fields")
        key, at = _varint(message, at)
        number, wire_type = key >> 3, key & 7
        if wire_type == 0:
            value, at = _varint(message, at)
            yield number, value
            continue
        if wire_type == 2:
            size, at = _varint(message, at)
        elif wire_type in _FIXED_SIZES:
            size = _FIXED_SIZES[wire_type]
        else:
            raise ValueError(f"a field has wire type {wire_type}")
        if at + size > len(message):
            raise ValueError("a field runs past the end")
        yield number, message[at : at + size]
        at += size


def _varint(data: bytes, at: int) -> tuple[int, int]:
    value = 0
    for shift in range(0, 70, 7):
        byte = data[at]
        at += 1
        value |= (byte & 0x7F) << shift
        if byte < 0x80:
            return value, at
    raise ValueError("a number is longer than ten bytes")
