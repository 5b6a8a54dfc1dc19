"""What holds for any text, with every kind of tokenizer."""

import re
import string
import unicodedata
from functools import cache

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support.work import within_lines

from ggjit.errors import ArgumentError
from ggjit.text import Tokenizer
from ggjit.text.tokenizers.normalizers import normalize
from ggjit.text.tokenizers.pretokenizers import PRE_TOKENIZERS
from ggjit.text.tokenizers.special_tokens import PrefixMatcher, SpecialTokens
from ggjit.text.tokenizers.splitter import Splitter

seeded = settings(derandomize=True, database=None, deadline=None)
ROWS = sorted({row: name for name, row in reversed(PRE_TOKENIZERS.items()) if row.byte_level}.values())
KINDS = [*ROWS, "llama", "llama without a prefix", "gemma4"]
FRAGMENTS = [
    "hello",
    " ",
    "  ",
    "\n",
    "\r\n",
    "\0",
    "'s",
    "123",
    "abc",
    "c a",
    "<|im_",
    "<|im_end|>",
    "<think>",
    "</s>",
]
# SentencePiece writes a space as U+2581, so that character itself comes back as a space.
TEXTS = st.lists(st.sampled_from(FRAGMENTS) | st.characters(codec="utf-8", exclude_characters="▁")).map("".join)
RUNS = ["a", "A", " ", "1", "\n", " \n", "!", "'", "\u0301", "你", "Aʰ", "\u3000", "<|im_", " a", "\t!"]


@pytest.fixture(scope="module")
def of_kind(bpe, spm):
    letters = [*string.ascii_lowercase, "ab", "abc"]
    words = ["[UNK]", "[CLS]", "[SEP]", *letters, *("▁" + text for text in [*letters, "!"])]
    others = {
        "llama": spm(),
        "llama without a prefix": spm(add_space_prefix=False),
        "gemma4": spm(model="gemma4", merges=["a b", "b c", "▁ a", "▁ ▁"], bos_token_id=1),
        "bert": spm(model="bert", tokens=words, token_type=[3] * 3 + [1] * (len(words) - 3), unknown_token_id=0),
    }
    return cache(lambda kind: Tokenizer(others.get(kind) or bpe(pre=kind)))


@seeded
@given(TEXTS)
def test_text_comes_back(of_kind, text):
    for tokenizer in map(of_kind, KINDS):
        assert tokenizer.decode(tokenizer.encode(text)) == text


@seeded
@given(TEXTS)
def test_control_tokens_come_back_when_asked_for(of_kind, text):
    for tokenizer in map(of_kind, ["gpt-2", "llama without a prefix", "gemma4"]):
        assert tokenizer.decode(tokenizer.encode(text, add_special=False, parse_special=True), special=True) == text


@seeded
@given(st.binary())
def test_bytes_that_are_not_utf8_come_back(of_kind, data):
    for tokenizer in map(of_kind, [*ROWS, "gemma4"]):
        ids = tokenizer.encode(data.decode("utf-8", "surrogateescape"), add_special=False)
        assert b"".join(map(tokenizer.piece, ids)) == data


@seeded
@given(TEXTS, st.characters(categories=["Cs"]).filter(lambda char: not "\udc80" <= char <= "\udcff"), TEXTS)
def test_any_other_half_of_a_pair_is_named(of_kind, before, half, after):
    for tokenizer in map(of_kind, ["gpt-2", "tekken", "llama", "gemma4"]):
        with pytest.raises(ArgumentError, match=f"U\\+{ord(half):04X}"):
            tokenizer.encode(before + half + after)


@seeded
@given(st.text("abcABCéÉ! \t\n\0\ud800"))
def test_wordpiece_keeps_the_words(of_kind, text):
    tokenizer = of_kind("bert")
    words = re.findall("[a-z]+|!", re.sub("[\0\ud800]", "", text).lower().replace("é", "e"))
    assert tokenizer.decode(tokenizer.encode(text)) == " ".join(words).replace(" !", "!")


@seeded
@given(st.lists(st.integers(0, 267)), st.booleans())
def test_streaming_gives_what_decoding_at_once_does(of_kind, bpe, spm, ids, special):
    broken = ["\udcc3", "\udca9", "a\udcff", "\udcf0\udc9f", "\udc98\udc80", "▁", "\0", "▁é"]
    spelt = [Tokenizer(make(tokens=broken, token_type=[1, 4, 1, 3, 1, 1, 1, 1])) for make in (bpe, spm)]
    for tokenizer in [*map(of_kind, ["gpt-2", "llama", "gemma4", "bert"]), *spelt]:
        own, decoder = [token % len(tokenizer) for token in ids], tokenizer.stream_decoder(special=special)
        text = "".join(map(decoder.push, own)) + decoder.flush()
        assert text.encode() == tokenizer.decode(own, special).encode()


@seeded
@given(st.sets(st.text("ab", min_size=1, max_size=5)), st.text("ab", max_size=8), st.sampled_from([1, 40, 300]))
def test_a_lexicon_finds_the_longest_word(words, text, stretch):
    text, *words = ("".join(char * stretch for char in it) for it in [text, *words])
    for start in range(0, len(text) + 1, stretch):
        expected = max((word for word in words if text.startswith(word, start)), key=len, default="")
        assert PrefixMatcher(words).longest(text, start) == expected
    assert SpecialTokens(dict.fromkeys(words, 0)).occurring(text) == {word for word in words if word in text}


@seeded
@given(st.lists(st.text("aé한\u0301\u0316\u0344\u0f73\u0327\U0001d165", max_size=4), max_size=4))
def test_normalizing_is_pythons(parts):
    text = "".join(part * 120 for part in parts)
    for form in ("NFC", "NFD", "NFKC", "NFKD"):
        assert normalize(form, text) == unicodedata.normalize(form, text)


@pytest.mark.slow
@pytest.mark.exhaustive
@pytest.mark.parametrize("name", ROWS)
def test_pre_tokenizers_keep_all_of_a_long_run(name):
    """benchmarks/limits.py times these, since the work is in native code."""
    split = Splitter([{"type": "Split", "pattern": {"Regex": it}} for it in PRE_TOKENIZERS[name].expressions])
    for run in RUNS:
        text = run * (40_000 // len(run)) + "\x01"
        assert "".join(split(text)) == text


@pytest.mark.slow
@pytest.mark.exhaustive
@pytest.mark.parametrize(("kind", "run"), [("gpt-2", "a"), ("llama", " "), ("bert", "a")])
def test_a_megabyte_of_one_thing(of_kind, kind, run):
    text = run * (1_000_000 // len(run))
    assert of_kind(kind).decode(within_lines(100 * len(text), of_kind(kind).encode, text, parse_special=True)) == text


def test_long_runs_of_combining_marks(bpe, of_kind):
    text, tokenizer = "b" + "\u0301\u0316" * 50_000, Tokenizer(bpe(**{"normalizer.nfc": True}))
    assert (
        tokenizer.decode(within_lines(100 * len(text), tokenizer.encode, text))
        == "b" + "\u0316" * 50_000 + "\u0301" * 50_000
    )
    assert of_kind("bert").decode(within_lines(100 * len(text), of_kind("bert").encode, text)) == "b"


@pytest.mark.parametrize(
    "controls",
    [
        ["<" * length + ">" for length in range(1, 2000)],
        ["<" * 4000 + ">"],
        [f"{chr(0x20000 + index)}>" for index in range(30_000)] + ["<>"],
    ],
    ids=["lengths", "long", "beginnings"],
)
def test_many_or_long_special_tokens(bpe, controls):
    tokenizer, text = Tokenizer(bpe("{{ messages[0].content }}", controls)), "<" * 8_000 + "x"
    assert within_lines(200 * len(text), tokenizer.encode, text + controls[-1], parse_special=True) == [
        *text.encode(),
        len(tokenizer) - 1,
    ]
    text += controls[-1]
    assert within_lines(200 * len(text), tokenizer.encode_chat, [{"role": "user", "content": text}]) == [*text.encode()]
