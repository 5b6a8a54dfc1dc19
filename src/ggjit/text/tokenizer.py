"""`Tokenizer`, which encodes text and chats and decodes ids, as a model's GGUF metadata describes."""

import os
import re
from collections.abc import Iterable, Mapping
from functools import cached_property
from typing import Any, Self, SupportsIndex

from ggjit.errors import ArgumentError, DTypeError, FormatError, UnsupportedError
from ggjit.gguf import GGUF
from ggjit.text.templates.renderer import ChatRenderer
from ggjit.text.templates.template import Messages
from ggjit.text.tokenizers.added_tokens import AddedTokens
from ggjit.text.tokenizers.bpe import BPE
from ggjit.text.tokenizers.decoders import Decoder, Pieces, StreamDecoder, clean_up
from ggjit.text.tokenizers.llama_cpp import always_wants_bos, implied_pipeline
from ggjit.text.tokenizers.oniguruma import time_limit
from ggjit.text.tokenizers.pipeline import KEY, Pipeline, usual_pair
from ggjit.text.tokenizers.special_tokens import SpecialTokens
from ggjit.text.tokenizers.splitter import Splitter
from ggjit.text.tokenizers.steps import malformed, unsupported
from ggjit.text.tokenizers.unigram import Unigram
from ggjit.text.tokenizers.vocabulary import PREFIX, WHITE_SPACE, Vocabulary, read_list, read_value, read_vocabulary
from ggjit.text.tokenizers.wordpiece import WordPiece

_KINDS = ("bert", "gemma4", "gpt2", "llama", "t5", "whitespace")
_ASCII_SPACE = " \t\n\v\f\r"  # all that llama.cpp strips beside a token


class Tokenizer:
    """Turns text into token ids and back, as a model's GGUF metadata describes. Threads may share one.

    `bos` and `eos` are ids, or None. `stop_tokens` holds every id that ends a generation. `drops_first_space` is
    whether decoding leaves out a space at the start of a text. `pair` is as in `Pipeline`.
    """

    def __init__(self, metadata: Mapping[str, Any]) -> None:
        if not isinstance(metadata, Mapping):
            raise ArgumentError(f"expected GGUF metadata, not {type(metadata).__name__}; from_gguf takes a path")
        kind = read_value(metadata, PREFIX + "model", str, "none")
        if kind in ("none", "no_vocab"):
            raise UnsupportedError("the model has no tokenizer, so it takes token ids but not text")
        if kind not in _KINDS:
            raise UnsupportedError(f"unknown tokenizer {kind!r:.80} in {PREFIX}model; known are {', '.join(_KINDS)}")
        with malformed(f"{KEY} is malformed"), time_limit(0):
            stored = None
            if text := read_value(metadata, KEY, str, ""):
                stored = Pipeline.from_json(text, len(read_list(metadata, PREFIX + "tokens", str)))
            self._vocabulary = vocabulary = read_vocabulary(metadata, kind, stored)
            self._pipeline = pipeline = stored or implied_pipeline(metadata, kind, vocabulary)
            self._added = AddedTokens(pipeline, vocabulary, WHITE_SPACE if stored else _ASCII_SPACE)
            self._split = Splitter(pipeline.pre_tokenizer)
            self._model = _model(pipeline, metadata, vocabulary, self._split.byte_level)
            self._decoder = decoder = Decoder(pipeline.decoder)
        self.bos: int | None = vocabulary.roles.get("bos")
        self.eos: int | None = vocabulary.roles.get("eos")
        self.stop_tokens: frozenset[int] = vocabulary.stops
        self.drops_first_space = decoder.drops_first_space

        self.before, self.after = pipeline.before, pipeline.after
        if kind != "bert":
            self.after = _added_ids(metadata, "eos", pipeline.after, vocabulary)
            if stored or not always_wants_bos(metadata):
                self.before = _added_ids(metadata, "bos", pipeline.before, vocabulary)
        roberta = [vocabulary.tokens[token] for token in self.after] == ["</s>"]
        self.pair = pipeline.pair or usual_pair(self.before, self.after, roberta)
        self._controls = frozenset(vocabulary.controls.values())
        self._pieces = {special: Pieces(vocabulary, decoder, bool(stored), special) for special in (False, True)}
        written = vocabulary.user_defined | ({} if pipeline.split_special_tokens else vocabulary.controls)
        self.prompts = ChatRenderer(metadata, vocabulary, SpecialTokens(written), pipeline.named)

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
        parse_special = parse_special and not self._pipeline.split_special_tokens
        with time_limit(len(text)):
            ids = self._encode_parts(self._added.split(text, () if parse_special else self._controls), text)
        if not add_special:
            return ids
        opened = parse_special and ids[: len(self.before)] == self.before
        closed = parse_special and ids[-len(self.after) :] == self.after
        return ([] if opened else self.before) + ids + ([] if closed else self.after)

    def encode_plain(self, text: str, as_text: frozenset[int]) -> list[int]:
        """The ids of a part of a prompt. The names of control tokens stay text, and so do those of `as_text`."""
        with time_limit(len(text)):
            return self._encode_parts(self._added.split(text, self._controls | as_text), text)

    @cached_property
    def _control_texts(self) -> SpecialTokens:
        return SpecialTokens(self._vocabulary.controls)

    def encode_template(self, template: str, texts: Mapping[str, str]) -> list[int]:
        """The ids of `template` with each {name} filled from `texts`. Control tokens come from the template alone."""
        ids: list[int] = []
        for part in self._control_texts.split(template):
            if isinstance(part, int):
                ids.append(part)
            else:
                ids += self.encode(re.sub(r"\{(\w+)}", lambda name: texts.get(name[1], name[0]), part), False)
        return ids

    def decode(self, ids: Iterable[SupportsIndex], special: bool = False) -> str:
        """The text of `ids`, with control tokens only if `special`. Bytes that are not UTF-8 become U+FFFD."""
        try:
            tokens = iter(ids)
        except TypeError:
            raise DTypeError(f"ids should be a sequence of integers, not {type(ids).__name__}") from None
        data = b"".join(map(self._pieces[bool(special)].of, tokens))
        data = data.removeprefix(b" " * self.drops_first_space).removesuffix(b" " * self._decoder.drops_last_space)
        text = data.decode("utf-8", "replace")
        return clean_up(text) if self._pipeline.clean_up_tokenization_spaces else text

    def piece(self, token: SupportsIndex, special: bool = True) -> bytes:
        """The bytes of one token, which need not be whole characters. A control token has none unless `special`."""
        return self._pieces[bool(special)].of(token)

    def stream_decoder(self, *, continuation: bool = False, special: bool = False) -> StreamDecoder:
        """A decoder for tokens as they are generated.

        With `continuation` they follow a raw prompt, and a space in front of the first word is kept. Without it they
        start a text or a chat reply, and the pieces join to `decode(ids, special)`.
        """
        return StreamDecoder(self._pieces[bool(special)], self.drops_first_space and not continuation)

    @property
    def has_chat_template(self) -> bool:
        return self.prompts.has_template

    def render_chat(self, messages: Messages, add_generation_prompt: bool = True, **variables: Any) -> str:
        """The prompt for `messages` as text. Encoding it is no substitute for `encode_chat`, which guards content."""
        return self.prompts.render(messages, add_generation_prompt, variables)

    def encode_chat(self, messages: Messages, add_generation_prompt: bool = True, **variables: Any) -> list[int]:
        """The ids of the prompt for `messages`. Control tokens, BOS among them, come from the template alone."""
        return self.encode_rendered(self.prompts.parts(messages, add_generation_prompt, variables), variables)

    def encode_rendered(
        self, rendered: Iterable[str | int], variables: Mapping[str, Any], first: bool = True
    ) -> list[int]:
        """The ids of what `prompts.parts` gave, or of a stretch of that. `first` says whether it begins the prompt."""
        parts = list(rendered)
        guarded = set(self.prompts.probe(variables).guarded[0].ids.values()) if self._pipeline.normalized else ()
        start = parts[0] if first and parts and isinstance(parts[0], str) else ""
        with time_limit(sum(len(part) if isinstance(part, str) else 1 for part in parts)):
            return self._encode_parts(self._added.split_prompt(parts, guarded), start)

    def _encode_parts(self, parts: Iterable[str | int], start: str) -> list[int]:
        """`start` is how the text began before it was normalized."""
        ids: list[int] = []
        try:
            lead = self._added.normalize.lead(start) if self._split.marks_first else 0
            for part in parts:
                ids += [part] if isinstance(part, int) else self._model.encode(self._split(part, lead))
                lead = 0
        except UnicodeEncodeError as error:
            code = ord(error.object[error.start])
            raise ArgumentError(f"the text holds U+{code:04X}, half of a surrogate pair") from None
        return ids


def _model(
    pipeline: Pipeline, metadata: Mapping[str, Any], vocabulary: Vocabulary, byte_level: bool
) -> BPE | Unigram | WordPiece:
    if pipeline.model["type"] == "BPE":
        return BPE(pipeline.model, metadata, vocabulary, byte_level)
    if pipeline.model["type"] == "WordPiece":
        return WordPiece(pipeline.model, vocabulary, byte_level)
    if pipeline.model["type"] == "Unigram":
        return Unigram(pipeline.model, metadata, vocabulary, byte_level)
    raise unsupported("model", pipeline.model)


def _added_ids(metadata: Mapping[str, Any], role: str, ids: list[int], vocabulary: Vocabulary) -> list[int]:
    """The `ids` that go on one side of a text, unless `add_bos_token` or `add_eos_token` says otherwise."""
    key = f"{PREFIX}add_{role}_token"
    if not read_value(metadata, key, bool, bool(ids)):
        return []
    if not ids and role not in vocabulary.roles:
        raise FormatError(f"{key} is set, but {PREFIX}{role}_token_id is missing or out of range")
    return ids or [vocabulary.roles[role]]
