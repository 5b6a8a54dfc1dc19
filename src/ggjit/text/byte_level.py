"""Byte-level BPE: the `gpt2` kind of tokenizer."""

import warnings
from collections.abc import Mapping
from typing import Any

from ggjit.text.merging import encode_words, merge
from ggjit.text.pretokenizers import find_pre_tokenizer
from ggjit.text.splitting import Splitter
from ggjit.text.vocabulary import PREFIX, Vocabulary, read_list, read_value

# Tokens spell a visible Latin-1 byte as itself, and the other bytes, in order, as the characters from U+0100 on.
_INVISIBLE = [*range(0x21), *range(0x7F, 0xA1), 0xAD]
_SPELLING = {byte: 0x100 + index for index, byte in enumerate(_INVISIBLE)}
_BYTES = {chr(_SPELLING.get(byte, byte)): bytes([byte]) for byte in range(256)}


class ByteLevel:
    space_prefix = False
    drops_first_space = False

    def __init__(self, metadata: Mapping[str, Any], vocabulary: Vocabulary) -> None:
        name = read_value(metadata, PREFIX + "pre", str, "")
        if not name:
            warnings.warn(
                f"the model has no {PREFIX}pre, so its text is split by the default rules, which may not be those it "
                "was trained with; convert it again to fix that",
                stacklevel=3,
            )
        pre_tokenizer = find_pre_tokenizer(name or "default")
        merges = read_list(metadata, PREFIX + "merges", str)
        self.add_bos = pre_tokenizer.add_bos
        self._whole_words = pre_tokenizer.whole_words
        self._split = Splitter(pre_tokenizer.expressions)
        # "left right" -> rank; built backwards so that the first of two equal merges counts
        self._ranks = dict(zip(reversed(merges), range(len(merges), 0, -1), strict=True))
        self._ids = vocabulary.ordinary
        self._cache: dict[str, list[int]] = {}

    def encode(self, text: str) -> list[int]:
        return encode_words(self._split(text), self._encode_word, self._cache)

    def _encode_word(self, word: str) -> list[int]:
        ids = self._ids
        spelt = word.encode("utf-8", "surrogateescape").decode("latin-1").translate(_SPELLING)
        if self._whole_words and spelt in ids:
            return [ids[spelt]]
        found = []
        for symbol in merge(spelt, self._ranks.get, " "):
            if symbol in ids:
                found.append(ids[symbol])
            else:
                # Some vocabularies (SmolLM2's) lack a few control bytes, and were trained with those left out.
                found += [ids[char] for char in symbol if char in ids]
        return found

    def to_bytes(self, token: str) -> bytes:
        return b"".join([_BYTES.get(char) or char.encode("utf-8", "surrogateescape") for char in token])
