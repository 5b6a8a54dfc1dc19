"""Prepares a prompt that asks a code model to fill in the middle (FIM), in llama.cpp's format."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from ggjit.errors import ArgumentError, UnsupportedError
from ggjit.text import Tokenizer
from ggjit.text.tokenizers.vocabulary import FILE_BREAKS, PREFIX, read_value

Files = Mapping[str, str] | Iterable[tuple[str, str]]

_BAR = "\uff5c"
# The tokens that mark the prefix, the suffix and the middle, where the metadata does not name them.
_MARKERS = (
    ("<|fim_prefix|>", "<|fim_suffix|>", "<|fim_middle|>"),  # Qwen, CodeGemma, Granite 4
    ("<fim_prefix>", "<fim_suffix>", "<fim_middle>"),  # StarCoder, Granite Code
    ("<fim-prefix>", "<fim-suffix>", "<fim-middle>"),  # SantaCoder
    tuple(f"<{_BAR}fim\u2581{word}{_BAR}>" for word in ("begin", "hole", "end")),  # DeepSeek
    ("\u2581<PRE>", "\u2581<SUF>", "\u2581<MID>"),  # Code Llama
    ("<PRE>", "<SUF>", "<MID>"),
    ("<|code_prefix|>", "<|code_suffix|>", "<|code_middle|>"),  # GLM
    ("<|prefix|>", "<|suffix|>", "<|middle|>"),  # Falcon
    ("<|plamo:fim_prefix|>", "<|plamo:fim_suffix|>", "<|plamo:fim_middle|>"),
    ("[PREFIX]", "[SUFFIX]", "[MIDDLE]"),  # Codestral
)
_KEYS = (("fim_pre", "prefix"), ("fim_suf", "suffix"), ("fim_mid", "middle"))  # each with its older name
# A checkpoint's own end tokens are often only those of its chats.
_ENDS = (
    *("<|endoftext|>", "<|end_of_text|>", "\u2581<EOT>", "<EOT>", f"<{_BAR}end\u2581of\u2581sentence{_BAR}>"),
    *("<file_sep>", "<|file_separator|>", *(text for texts in FILE_BREAKS.values() for text in texts)),
)
_SNIPPET = "\n\n--- snippet ---\n\n"  # before each extra file, if the model has no token for that
CHARACTERS_PER_TOKEN = 16  # text that will be cut anyway is not tokenized; code has about 3


@dataclass(frozen=True)
class Infill:
    ids: list[int]
    ends: frozenset[int]  # the tokens that finish the middle
    truncated: bool


def prepare_infill(
    tokenizer: Tokenizer,
    metadata: Mapping[str, Any],
    prefix: str,
    suffix: str,
    extra: Files = (),
    line: str = "",
    room: int | None = None,
) -> Infill:
    """`line` continues the prefix, and is tokenized apart from it.

    To fit in `room` tokens, the first extra files are left out, and then the text that is furthest from the middle.
    """
    files = _checked(extra, prefix, suffix, line)
    form = _Format(tokenizer, metadata)
    most = None if room is None else CHARACTERS_PER_TOKEN * room
    before, after = form.encode(prefix[-most:] if most else prefix), form.encode(suffix[:most], start=False)
    before += form.encode(line[-most:] if most else line, start=False)
    head, name = form.repository(), form.file("filename", "") if form.separator is not None else []
    cut = most is not None and max(len(prefix), len(suffix), len(line)) > most
    free = float("inf") if room is None else room - len(head + name + form.around(before, after))
    if free < 0:  # llama.cpp gives the prefix three parts in four
        size = max(len(before) + len(after) + int(free), 0)
        after = after[: max(size // 4, size - len(before))]
        before, cut, free = before[len(before) + len(after) - size :], True, 0
    kept: list[list[int]] = []
    for filename, text in reversed(files):
        ids = form.file(filename, text) if len(filename) + len(text) <= CHARACTERS_PER_TOKEN * free else None
        if ids is None or (free := free - len(ids)) < 0:
            break
        kept.append(ids)
    context = [token for ids in reversed(kept) for token in ids]
    return Infill(head + context + name + form.around(before, after), form.ends, cut or len(kept) < len(files))


def _checked(extra: Any, *texts: object) -> list[Sequence[str]]:
    for text in texts:
        if not isinstance(text, str):
            raise ArgumentError(f"the prefix and the suffix must be strings, not {text!r:.60}")
    pairs = extra.items() if isinstance(extra, Mapping) else extra if isinstance(extra, Iterable) else [extra]
    for each in (files := list(pairs)):
        if not isinstance(each, tuple | list) or len(each) != 2 or not all(isinstance(part, str) for part in each):
            raise ArgumentError(f"extra must be {{filename: text}} or a list of (filename, text), not {extra!r:.60}")
    return files


class _Format:
    """One model's FIM tokens."""

    def __init__(self, tokenizer: Tokenizer, metadata: Mapping[str, Any]) -> None:
        vocabulary, self._tokenizer = tokenizer._vocabulary, tokenizer

        def find(keys: Sequence[str], texts: Iterable[str]) -> int | None:
            named = (read_value(metadata, f"{PREFIX}{key}_token_id", int, -1) for key in keys)
            tables = vocabulary.controls, vocabulary.user_defined, vocabulary.ordinary
            spelt = (table[text] for text in texts for table in tables if text in table)
            return next((token for token in (*named, *spelt) if 0 <= token < len(tokenizer)), None)

        found = map(find, _KEYS, zip(*_MARKERS, strict=True))
        self._markers = [token for token in found if token is not None]
        if len(self._markers) < len(_KEYS):
            raise UnsupportedError(
                "this model cannot fill in the middle: it has no tokens such as <|fim_prefix|> to mark the prefix, the "
                "suffix and the middle. Use a code model, such as Qwen2.5-Coder"
            )
        self._repository, self.separator = (find([role], FILE_BREAKS[role]) for role in ("fim_rep", "fim_sep"))
        ends = [find([], [text]) for text in _ENDS]
        self.ends = tokenizer.stop_tokens.union(self._markers, (token for token in ends if token is not None))
        self._suffix_first = vocabulary.tokens[self._markers[0]] == "[PREFIX]"

    def encode(self, text: str, start: bool = True) -> list[int]:
        """SentencePiece puts a space before a text, which would change code that is not at the `start` of one."""
        encode = self._tokenizer.encode_plain
        if text and not start and self._tokenizer.drops_first_space:
            lead, ids = encode("\n", self.ends), encode("\n" + text, self.ends)
            if ids[: len(lead)] == lead:
                return ids[len(lead) :]
        return encode(text, self.ends) if text else []

    def repository(self) -> list[int]:
        """How the prompt begins."""
        bos = [token for token in self._tokenizer.encode("")[:1] if token == self._tokenizer.bos]
        return bos if self._repository is None else [*bos, self._repository, *self.encode("myproject\n")]

    def file(self, name: str, text: str) -> list[int]:
        header = self.encode(_SNIPPET) if self.separator is None else [self.separator, *self.encode(name + "\n")]
        return header + self.encode(text)

    def around(self, before: list[int], after: list[int]) -> list[int]:
        prefix, suffix, middle = self._markers
        return [suffix, *after, prefix, *before] if self._suffix_first else [prefix, *before, suffix, *after, middle]
