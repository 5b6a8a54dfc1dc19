"""The normalizers of the `tokenizers` package, which rewrite text before it is split into words."""

import base64
import re
import unicodedata
from collections.abc import Callable, Sequence
from functools import partial
from typing import Literal

from ggjit.errors import FormatError
from ggjit.text.tokenizers.charsmap import Charsmap
from ggjit.text.tokenizers.steps import Json, pattern_of, setting, unsupported
from ggjit.text.tokenizers.vocabulary import WHITE_SPACE, spell_bytes

MAX_GROWTH = 64  # NFKC makes 18 characters of U+FDFA

_LONG_RUN = 200
_NMT = {
    **dict.fromkeys([*range(1, 9), 0x0B, *range(0x0E, 0x20), 0x7F, 0x8F, 0x9F], ""),
    **dict.fromkeys(map(ord, "\t\n\f\r\u1680\u200b\u200c\u200d\u200e\u200f\u2028\u2029\u2581\ufeff\ufffd"), " "),
}
# Extension E starts at U+2B820, but BERT's tokenizers say U+2B920.
_IDEOGRAPHS = (
    (0x3400, 0x4DBF), (0x4E00, 0x9FFF), (0xF900, 0xFAFF), (0x20000, 0x2A6DF), (0x2A700, 0x2B81F), (0x2B920, 0x2CEAF),
    (0x2F800, 0x2FA1F),
)  # fmt: skip


class Normalizer:
    def __init__(self, steps: Sequence[Json]) -> None:
        self._steps = [normalizer_step(step) for step in steps]
        self._specs = steps

    def __call__(self, text: str) -> str:
        most = MAX_GROWTH * (len(text) + 16)
        for step in self._steps:
            if len(text := step(text) if text else "") > most:
                raise FormatError(f"the tokenizer's normalizer makes text more than {MAX_GROWTH} times as long")
        return text

    def lead(self, text: str) -> int:
        """How many normalized characters `tokenizers` aligns to offset 0, where Metaspace's "first" adds a space."""
        text, lead = text[:_LONG_RUN], 1
        for spec, step in zip(self._specs, self._steps, strict=True):
            before, match, *_ = [*pattern_of(spec).split(text), ""] if spec["type"] == "Replace" else ("", "")
            if not lead or (not before and len(match) > lead):
                return 0  # a replacement is at the place of the last character that it replaces
            lead = max(len(step(text[:lead] + "a")) - 1, spec["type"] == "Precompiled")
            text = step(text)[:_LONG_RUN]
        return lead


def normalizer_step(step: Json) -> Callable[[str], str]:
    match step["type"]:
        case "NFC" | "NFD" | "NFKC" | "NFKD" as form:
            return partial(normalize, form)
        case "Lowercase":
            return _lowercase
        case "StripAccents":
            return partial(_each, lambda char: "" if unicodedata.category(char)[0] == "M" else char)
        case "Strip":
            left, right = (WHITE_SPACE * setting(step, side, True) for side in ("strip_left", "strip_right"))
            return lambda text: text.lstrip(left).rstrip(right)
        case "Prepend":
            return setting(step, "prepend", "").__add__
        case "Replace":
            content = setting(step, "content", "")
            if old := setting(step["pattern"], "String", ""):
                return lambda text: text.replace(old, content)
            pattern = pattern_of(step)
            return lambda text: content.join(pattern.split(text)[::2])
        case "Nmt":
            return lambda text: text.translate(_NMT)
        case "ByteLevel":
            return spell_bytes
        case "Precompiled":
            data = base64.b64decode(step["precompiled_charsmap"] or "")
            return Charsmap(data, setting(step, "by_grapheme", True)) if data else str
        case "BertNormalizer":
            return _bert(step)
    raise unsupported("normalizer", step)


def normalize(form: Literal["NFC", "NFD", "NFKC", "NFKD"], text: str) -> str:
    """Python orders a run of combining marks by insertion, in quadratic time, so long runs are put in order first."""

    def in_order(run: re.Match[str]) -> str:
        if len(run[0]) <= _LONG_RUN:
            return run[0]
        return "".join(sorted("".join(map(marks.__getitem__, run[0])), key=unicodedata.combining))

    if len(text) > _LONG_RUN and not text.isascii():
        parts = {char: unicodedata.normalize("NFKD" if "K" in form else "NFD", char) for char in set(text)}
        if marks := {char: part for char, part in parts.items() if unicodedata.combining(part[0])}:
            text = re.sub(f"[{''.join(sorted(marks))}]++", in_order, text)
    return unicodedata.normalize(form, text)


def _each(change: Callable[[str], str], text: str) -> str:
    return text.translate({ord(char): change(char) for char in set(text)})


def _lowercase(text: str) -> str:
    """Character by character, so a sigma that ends a word gets no final form."""
    return text.replace("\u03a3", "\u03c3").lower()


def _bert(step: Json) -> Callable[[str], str]:
    clean, chinese, lower = (setting(step, name, True) for name in ("clean_text", "handle_chinese_chars", "lowercase"))
    strip_accents = setting(step, "strip_accents", lower)

    def tidy(char: str) -> str:
        control = unicodedata.category(char) in ("Cc", "Cf", "Co", "Cs") and char not in "\t\n\r"
        if clean and (control or char == "\ufffd"):
            return ""
        if clean and char in WHITE_SPACE:
            return " "
        return f" {char} " if chinese and any(low <= ord(char) <= high for low, high in _IDEOGRAPHS) else char

    def run(text: str) -> str:
        text = _each(tidy, text)
        if strip_accents and not text.isascii():
            text = _each(lambda char: "" if unicodedata.category(char) == "Mn" else char, normalize("NFD", text))
        return _lowercase(text) if lower else text

    return run
