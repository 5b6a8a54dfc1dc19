"""A tokenizer's settings and steps, without its vocabulary, in the terms of `tokenizer.json`.

llama.cpp's keys cannot express most of this, so a checkpoint's pipeline is stored in GGUF as JSON, under ggjit's key.
"""

import json
from dataclasses import dataclass, field
from typing import Any, Self

from ggjit.errors import FormatError
from ggjit.text.tokenizers.steps import MAX_STEPS, Json

KEY = "tokenizer.ggml.pipeline"
MAX_CHARACTERS = 1 << 23
FIRST, SECOND = -1, -2  # the places of the two texts in `Pipeline.pair`


@dataclass(frozen=True)
class Pipeline:
    model: dict[str, Any]  # its fields other than the vocabulary and the merges
    normalizer: list[Json] = field(default_factory=list)
    pre_tokenizer: list[Json] = field(default_factory=list)
    decoder: list[Json] = field(default_factory=list)
    before: list[int] = field(default_factory=list)  # what the post-processor puts around a text
    after: list[int] = field(default_factory=list)
    pair: list[tuple[int, int]] = field(default_factory=list)  # its ids around two texts, each with its token type
    end_tokens: list[int] = field(default_factory=list)
    named: dict[str, str] = field(default_factory=dict)  # the variables of a chat template, such as bos_token
    # The added tokens that have each flag.
    lstrip: list[int] = field(default_factory=list)
    rstrip: list[int] = field(default_factory=list)
    single_word: list[int] = field(default_factory=list)
    normalized: list[int] = field(default_factory=list)
    symbols: list[int] = field(default_factory=list)  # SentencePiece's own, found as they are in normalized text
    outside_model: list[int] = field(default_factory=list)  # added tokens that the model's vocabulary lacks
    spellings: list[tuple[int, str]] = field(default_factory=list)  # tokens that GGUF must spell otherwise
    split_special_tokens: bool = False
    clean_up_tokenization_spaces: bool = False

    def __post_init__(self) -> None:
        if (count := max(map(len, (self.normalizer, self.pre_tokenizer, self.decoder)))) > MAX_STEPS:
            raise FormatError(f"the tokenizer has a sequence of {count:,} steps, and the limit is {MAX_STEPS}")

    def to_json(self) -> str:
        return _check_length(json.dumps({name: value for name, value in vars(self).items() if value}))

    @classmethod
    def from_json(cls, text: str, size: int) -> Self:
        """For a vocabulary of `size` tokens. The steps are checked as they are built."""
        it = cls(**json.loads(_check_length(text)))
        lists = [it.before, it.after, it.end_tokens, it.lstrip, it.rstrip, it.single_word, it.normalized, it.symbols]
        lists += [it.outside_model, [token for token, _ in it.spellings]]
        lists += [[token for token, _ in it.pair if token not in (FIRST, SECOND)], [kind for _, kind in it.pair]]
        if not all(type(ids) is list and all(type(at) is int and 0 <= at < size for at in ids) for ids in lists):
            raise FormatError(f"{KEY} names a token that is out of range for a vocabulary of {size} tokens")
        if not all(isinstance(text, str) for text in [*it.named.values(), *dict(it.spellings).values()]):
            raise FormatError(f"{KEY} has a token whose text is not a string")
        return it


def usual_pair(before: list[int], after: list[int], roberta: bool) -> list[tuple[int, int]]:
    """`Pipeline.pair` in BERT's form, or in RoBERTa's, which has the separator twice and one token type."""
    second = [*after * roberta, SECOND, *after]
    return [(token, 0) for token in (*before, FIRST, *after)] + [(token, int(not roberta)) for token in second]


def _check_length(text: str) -> str:
    if len(text) > MAX_CHARACTERS:
        raise FormatError(
            f"the tokenizer's settings take {len(text):,} characters, and the limit is {MAX_CHARACTERS:,}"
        )
    return text
