"""The tokenizer of a model: special tokens, BOS and chats, over one of the kinds of vocabulary."""

import os
from collections.abc import Callable, Iterable, Mapping
from typing import Any, Protocol, Self, SupportsIndex

from ggjit.errors import ArgumentError, DTypeError, FormatError, UnsupportedError
from ggjit.gguf import GGUF
from ggjit.text.byte_level import ByteLevel
from ggjit.text.chat import Messages
from ggjit.text.decoding import Pieces, StreamDecoder
from ggjit.text.prompts import Prompts
from ggjit.text.sentencepiece import Gemma4, SentencePiece
from ggjit.text.specials import SpecialTokens
from ggjit.text.splitting import normalize
from ggjit.text.vocabulary import PREFIX, Vocabulary, read_value, read_vocabulary
from ggjit.text.wordpiece import WordPiece


class Kind(Protocol):
    """What differs between the values of `tokenizer.ggml.model`."""

    add_bos: bool  # where the file does not say
    space_prefix: bool  # text is to be given a space in front before it is encoded
    drops_first_space: bool  # the space that starts a decoded text was not in the original

    def encode(self, text: str) -> list[int]:
        """The ids of text that holds no special token."""

    def to_bytes(self, token: str) -> bytes:
        """What a normal token stands for."""


_KINDS: dict[str, Callable[[Mapping[str, Any], Vocabulary], Kind]] = {
    "bert": WordPiece,
    "gemma4": Gemma4,
    "gpt2": ByteLevel,
    "llama": SentencePiece,
}
_TEMPLATE_TOKENS = {"bos_token": "bos", "eos_token": "eos", "unk_token": "unknown", "pad_token": "padding"}


class Tokenizer:
    """Turns text into token ids and back, as a model's GGUF metadata describes. Threads may share one.

    `bos` and `eos` are ids, or None. `stop_tokens` holds every id that ends a generation.
    """

    def __init__(self, metadata: Mapping[str, Any]) -> None:
        if not isinstance(metadata, Mapping):
            raise ArgumentError(f"expected GGUF metadata, not {type(metadata).__name__}; from_gguf takes a path")
        name = read_value(metadata, PREFIX + "model", str, "none")
        if name in ("none", "no_vocab"):
            raise UnsupportedError("the model has no tokenizer, so it takes token ids but not text")
        if name not in _KINDS:
            raise UnsupportedError(f"unknown tokenizer {name!r:.80} in {PREFIX}model; known are {', '.join(_KINDS)}")
        self._vocabulary = vocabulary = read_vocabulary(metadata, name)
        self._kind = kind = _KINDS[name](metadata, vocabulary)
        self.bos: int | None = vocabulary.roles.get("bos")
        self.eos: int | None = vocabulary.roles.get("eos")
        self.stop_tokens: frozenset[int] = vocabulary.stops

        self._first, self._last = _framing(metadata, name, vocabulary, kind.add_bos)
        self._nfc = read_value(metadata, PREFIX + "normalizer.nfc", bool, False)
        self._prepend_scheme = read_value(metadata, PREFIX + "metaspace.prepend_scheme", str, "")
        self._swallowing = _swallowing_tokens(metadata, vocabulary)
        self._user_defined = SpecialTokens(vocabulary.user_defined)
        self._specials = SpecialTokens(vocabulary.user_defined | vocabulary.controls)
        self._pieces = {special: Pieces(vocabulary, kind.to_bytes, special) for special in (False, True)}
        roles = vocabulary.roles
        named = {name: vocabulary.tokens[roles[role]] for name, role in _TEMPLATE_TOKENS.items() if role in roles}
        self.prompts = Prompts(metadata, vocabulary, self._specials, named)

    @classmethod
    def from_gguf(cls, path: str | os.PathLike[str]) -> Self:
        """The tokenizer of a GGUF file."""
        return cls(GGUF(path).metadata)

    def __len__(self) -> int:
        return len(self._vocabulary.tokens)

    def encode(self, text: str, add_special: bool = True, parse_special: bool = False) -> list[int]:
        """The ids of `text`.

        `add_special` adds the BOS and EOS that the model wants, unless the text has them already. `parse_special`
        reads the text of a control token as that token; leave it off for text from users.
        """
        if not isinstance(text, str):
            raise DTypeError(f"text to encode should be a str, not {type(text).__name__}")
        ids = self._encode_parts((self._specials if parse_special else self._user_defined).split(text))
        if add_special:
            closed = ids[-1:] == [self._last]
            self._add_bos(ids)
            if self._last is not None and not closed:
                ids.append(self._last)
        return ids

    def decode(self, ids: Iterable[SupportsIndex], special: bool = False) -> str:
        """The text of `ids`, with control tokens only if `special`. Bytes that are not UTF-8 become U+FFFD."""
        try:
            tokens = iter(ids)
        except TypeError:
            raise DTypeError(f"ids should be a sequence of integers, not {type(ids).__name__}") from None
        data = b"".join(map(self._pieces[bool(special)].of, tokens))
        return (data.removeprefix(b" ") if self._kind.drops_first_space else data).decode("utf-8", "replace")

    def piece(self, token: SupportsIndex, special: bool = True) -> bytes:
        """The bytes of one token, which need not be whole characters. A control token has none unless `special`."""
        return self._pieces[bool(special)].of(token)

    def stream_decoder(self, *, continuation: bool = False, special: bool = False) -> StreamDecoder:
        """A decoder for tokens as they are generated.

        With `continuation` they follow a raw prompt, and a space in front of the first word is kept. Without it they
        start a text or a chat reply, and the pieces join to `decode(ids, special)`.
        """
        return StreamDecoder(self._pieces[bool(special)], self._kind.drops_first_space and not continuation)

    @property
    def has_chat_template(self) -> bool:
        return self.prompts.has_template

    def render_chat(self, messages: Messages, add_generation_prompt: bool = True, **variables: Any) -> str:
        """The prompt for `messages` as text. Encoding it is no substitute for `encode_chat`, which guards content."""
        return self.prompts.render(messages, add_generation_prompt, variables)

    def encode_chat(self, messages: Messages, add_generation_prompt: bool = True, **variables: Any) -> list[int]:
        """The ids of the prompt for `messages`. Control tokens come from the template only, never from its input."""
        ids = self._encode_parts(self.prompts.parts(messages, add_generation_prompt, variables), self._prepend_scheme)
        self._add_bos(ids)
        return ids

    def _encode_parts(self, parts: Iterable[str | int], prepend_scheme: str = "") -> list[int]:
        ids: list[int] = []
        for index, part in enumerate(parts):
            if isinstance(part, int):
                ids.append(part)
                continue
            text = part.lstrip(" \t\n\v\f\r") if ids and ids[-1] in self._swallowing else part
            if self._nfc:
                text = normalize("NFC", text)
            if text and self._kind.space_prefix and _takes_space(text, index, prepend_scheme):
                text = " " + text
            try:
                ids += self._kind.encode(text)
            except UnicodeEncodeError as error:
                code = ord(error.object[error.start])
                raise ArgumentError(f"the text holds U+{code:04X}, half of a surrogate pair") from None
        return ids

    def _add_bos(self, ids: list[int]) -> None:
        if self._first is not None and ids[:1] != [self._first]:
            ids.insert(0, self._first)


def _framing(
    metadata: Mapping[str, Any], kind: str, vocabulary: Vocabulary, add_bos: bool
) -> tuple[int | None, int | None]:
    """The ids that go before and after a text."""
    roles = vocabulary.roles
    if kind == "bert":
        return roles.get("bos"), roles.get("seperator")
    found = []
    for role, default in (("bos", add_bos), ("eos", False)):
        key = f"{PREFIX}add_{role}_token"
        wanted = read_value(metadata, key, bool, default)
        if wanted and key in metadata and role not in roles:
            raise FormatError(f"{key} is set, but {PREFIX}{role}_token_id is missing or out of range")
        found.append(roles.get(role) if wanted else None)
    # Early Gemma 4 files say that they want no BOS, and answer badly without one.
    return roles.get("bos") if kind == "gemma4" else found[0], found[1]


def _takes_space(text: str, index: int, prepend_scheme: str) -> bool:
    """Whether SentencePiece puts a space before `text`, the `index`th part of a prompt.

    llama.cpp always does. Chat templates were tuned with transformers, which follows the scheme where there is one.
    """
    if not prepend_scheme:
        return True
    return not text.startswith(" ") and (prepend_scheme == "always" or (prepend_scheme == "first" and index == 0))


def _swallowing_tokens(metadata: Mapping[str, Any], vocabulary: Vocabulary) -> frozenset[int]:
    """The tokens that take the white space after them. GGUF has no key for it, so Phi-3 is known by its name."""
    name = str(metadata.get("general.name", "")).lower()
    if "phi-3" not in name and "phi3" not in name:
        return frozenset()
    specials = vocabulary.controls | vocabulary.user_defined
    return frozenset(token for text, token in specials.items() if text not in ("<unk>", "<s>", "<|endoftext|>"))
