"""Generated tokenizer.json files give the ids and the text that the `tokenizers` package does."""

import base64
import json
import random
import struct
from itertools import pairwise

import pytest
import tokenizers

import ggjit as gg
from ggjit.text import Tokenizer, tokenizer_metadata
from ggjit.text.tokenizers.pretokenizers import PRE_TOKENIZERS

FRAGMENTS = [
    *["the", "The", "cat", "cats", "CAT", "payNow", "don't", "I'LL", "a", "b", "_", "x_y", "do not", "##", "-", "--"],
    *[" "] * 12,
    *["  ", "   ", "\n", "\n\n", "\r\n", "\t", "\xa0", "\u3000", "\x1c", "\x85", "\x00", "\x04", "\u200b", "\u200d"],
    *["1", "12", "2024", "1234567", "\xb2", "\xbd", "\u0663", ".", ",", "!?", "...", "$", "`", "/", "<", ">", "\u2026"],
    *["\xe9", "e\u0301", "\xc9cole", "\u0130", "\xdf", "\u039f\u03a3", "\ufb01", "\uff21", "\u043c\u0438\u0440"],
    *["\u4f60\u597d", "\u3042", "\ud55c", "\u0928\u092e\u0947", "\U0001f600", "\u2581", "\ufffd", "\u017f"],
]
ADDED = [
    "<s>",
    "</s>",
    "<|end|>",
    "<|plain|>",
    "[MASK]",
    "<mask>",
    "end",
    "cat",
    "The",
    "\n\n",
    "  ",
    "\u2581\u2581",
    "<s>x",
]
EXPRESSIONS = [
    *[r"\s+", r"\d{1,2}", r"\p{N}{1,2}+", r"[a-z]+|[[:upper:]]", r"(?i)cat|\h{2}", r"^\p{Lu}|\.$", r"(a|b)+?", r"\s*"],
    *[
        r"(?=(\d{3})+(?!\d))",
        r"[\p{L}&&[^a-m]]+",
        r"[!--~~]|\x{4f60}",
        r"(?<=\s)\S",
        r"\A.|.\z",
        r"(?m:a.)",
        r"t{,2}e",
        r"\b\w",
        r"[^\w]\B|[[:punct:][:digit:]]+",
    ],
]
BEHAVIORS = ["Isolated", "Removed", "Contiguous", "MergedWithPrevious", "MergedWithNext"]
MARK = "\u2581"


def flip(rng, chance=0.5):
    return rng.random() < chance


def any_text(rng, extra=()):
    return "".join(rng.choice(extra if extra and flip(rng, 0.25) else FRAGMENTS) for _ in range(rng.randrange(12)))


def any_pattern(rng):
    return {"Regex": rng.choice(EXPRESSIONS)} if flip(rng, 0.7) else {"String": rng.choice([" ", "-", "..", "a"])}


def charsmap(rules):
    """SentencePiece's double-array trie, with a block of 256 units for the children of each node."""
    units, values, places = [0] * 256, b"", {b"": 0}
    keys = {key.encode(): value.encode() for key, value in rules.items()}
    for start in sorted({key[:end] for key in keys for end in range(len(key) + 1)}):
        place, block = places[start], len(units)
        units += [0] * 256
        units[place] |= (place ^ block) << 10 | (start in keys) << 8 | (start[-1] if start else 0)
        if start in keys:
            units[block] = 1 << 31 | len(values)
            values += keys[start] + b"\0"
        places |= {start + bytes([byte]): block ^ byte for byte in range(1, 256)}
    return struct.pack(f"<I{len(units)}I", 4 * len(units), *units) + values


CHARSMAP = charsmap({"\ufb01": "fi", "\xa0": " ", "\x04": "", "e\u0301": "\xe9", "\r": " ", "\u0928": "n"})


def any_normalizer(rng):
    bert = {name: flip(rng) for name in ("clean_text", "handle_chinese_chars", "lowercase")}
    return rng.choice([
        *({"type": name} for name in ("NFC", "NFD", "NFKC", "NFKD", "Lowercase", "StripAccents", "Nmt")),
        {"type": "Strip", "strip_left": flip(rng), "strip_right": flip(rng)},
        {"type": "Prepend", "prepend": MARK},
        {"type": "Precompiled", "precompiled_charsmap": base64.b64encode(CHARSMAP).decode()},
        {"type": "Replace", "pattern": {"String": " "}, "content": MARK},
        {"type": "Replace", "pattern": {"Regex": rng.choice([" {2,}", r"\d", r"\s+"])}, "content": rng.choice(" #")},
        {"type": "BertNormalizer", "strip_accents": rng.choice([None, True, False]), **bert},
    ])  # fmt: skip


def any_metaspace(rng):
    scheme = rng.choice(["always", "first", "never"])
    return {"type": "Metaspace", "replacement": MARK, "prepend_scheme": scheme, "split": flip(rng)}


def byte_level(rng):
    return {"type": "ByteLevel", "add_prefix_space": flip(rng, 0.3), "trim_offsets": True, "use_regex": flip(rng)}


def any_pre_tokenizer(rng):
    published = {"Regex": rng.choice(rng.choice(list(PRE_TOKENIZERS.values())).expressions)}
    return rng.choice([
        *({"type": name} for name in ("BertPreTokenizer", "Whitespace", "WhitespaceSplit")),
        {"type": "Digits", "individual_digits": flip(rng)},
        {"type": "Punctuation", "behavior": rng.choice(BEHAVIORS)},
        {"type": "CharDelimiterSplit", "delimiter": rng.choice(" -")},
        {"type": "FixedLength", "length": rng.randrange(1, 6)},
        *[{"type": "Split", "pattern": any_pattern(rng), "behavior": rng.choice(BEHAVIORS), "invert": flip(rng)}] * 4,
        *[{"type": "Split", "pattern": published, "behavior": "Isolated", "invert": False}] * 3,
    ])  # fmt: skip


def any_bpe(rng, words, tokens):
    """Merges of neighbours in `words`, picked at random."""
    prefix, suffix = "##" * flip(rng, 0.15), "</w>" * flip(rng, 0.15)
    words = [
        [prefix * bool(at) + char + suffix * (at == len(word) - 1) for at, char in enumerate(word)] for word in words
    ]
    tokens += [symbol for symbol in sorted({it for word in words for it in word}) if flip(rng, 0.95)]
    known, merges = set(tokens), []
    for word in rng.choices(words, k=150):
        at = rng.randrange(len(word))
        if len(pair := word[at : at + 2]) == 2 and known.issuperset(pair):
            word[at : at + 2] = [pair[0] + pair[1][len(prefix) :]]
            if word[at] not in ADDED:
                merges.append(pair)
                known.add(word[at])
                tokens.append(word[at])
    model = {"type": "BPE", "merges": merges, "unk_token": "<unk>" if flip(rng) and not prefix else None}
    model |= {"continuing_subword_prefix": prefix, "end_of_word_suffix": suffix}
    return model | {"fuse_unk": flip(rng), "ignore_merges": flip(rng, 0.3)}


def any_wordpiece(rng, words, tokens):
    prefix = rng.choice(["##", "##", "@@", ""])
    for word in words:
        cuts = sorted({0, len(word), *rng.choices(range(len(word)), k=2)})
        tokens += [prefix * bool(start) + word[start:end] for start, end in pairwise(cuts)]
    model = {"type": "WordPiece", "unk_token": "<unk>", "continuing_subword_prefix": prefix}
    return model | {"max_input_chars_per_word": rng.choice([4, 100])}


def any_unigram(rng, words, tokens):
    any_wordpiece(rng, words, pieces := [])
    tokens += [piece.lstrip("#@") for piece in pieces] + [char for word in words for char in word if flip(rng, 0.2)]
    return {"type": "Unigram", "unk_id": 0}


def any_spec(rng):
    family = rng.choice(["bytes", "bytes", "marks", "marks", "plain"])
    words = [any_pre_tokenizer(rng) for _ in range(rng.randrange(3))]
    if family != "plain":
        step = byte_level(rng) if family == "bytes" else any_metaspace(rng)
        words.insert(len(words) if flip(rng, 0.8) else 0, step)
    spec = {
        "version": "1.0",
        "normalizer": {"type": "Sequence", "normalizers": [any_normalizer(rng) for _ in range(rng.randrange(3))]},
        "pre_tokenizer": {"type": "Sequence", "pretokenizers": words},
        "model": {"type": "BPE", "vocab": {}, "merges": []},
    }
    bare = tokenizers.Tokenizer.from_str(json.dumps(spec))
    texts = [bare.normalizer.normalize_str(text) for text in [*FRAGMENTS, *(any_text(rng) for _ in range(30))]]
    seen = [word for text in texts for word, _ in bare.pre_tokenizer.pre_tokenize_str(text) if word] or ["a"]
    tokens = ["<unk>", "<cls>", "<sep>"]
    model = rng.choice([any_bpe] * 4 + [any_wordpiece, any_unigram])(rng, seen, tokens)
    if family == "marks" and model["type"] != "WordPiece" and not model.get("continuing_subword_prefix") and flip(rng):
        model["byte_fallback"] = True
        tokens += [f"<0x{byte:02X}>" for byte in range(256)]
    ids = {text: token for token, text in enumerate(dict.fromkeys(filter(None, tokens)))}
    scored = [[text, -rng.randrange(1, 1 << 16) / 4096] for text in ids]
    spec["model"] = model | {"vocab": scored if model["type"] == "Unigram" else dict(ids)}

    spec["added_tokens"] = []
    for text in rng.sample(ADDED, rng.randrange(7)):
        flags = {name: flip(rng, 0.3) for name in ("single_word", "lstrip", "rstrip", "normalized")}
        # A token of the model's own that is special comes only from its name in ggjit, and also from merges there.
        flags["special"] = flip(rng) and text not in ids and text[0] in "<["
        if text.isspace() or text[0] == MARK:  # `tokenizers` panics if two such tokens strip each other
            flags |= {"lstrip": False, "rstrip": False, "normalized": False}
        spec["added_tokens"].append({"id": ids.setdefault(text, len(ids)), "content": text, **flags})

    around = [[{"SpecialToken": {"id": name, "type_id": 0}}] * rng.randrange(3) for name in "xy"]
    single = [*around[0], {"Sequence": {"id": "A", "type_id": 0}}, *around[1]]
    named = {
        "x": {"id": "x", "ids": [1], "tokens": ["<cls>"]},
        "y": {"id": "y", "ids": [2, 1], "tokens": ["<sep>", "<cls>"]},
    }
    template = {"type": "TemplateProcessing", "single": single, "pair": single, "special_tokens": named}
    ends = {"cls": ["<cls>", 1], "sep": ["<sep>", 2]}
    spec["post_processor"] = rng.choice([
        None, template, byte_level(rng), {"type": "Sequence", "processors": [byte_level(rng), template]},
        {"type": "BertProcessing", **ends},
        {"type": "RobertaProcessing", **ends, "trim_offsets": True, "add_prefix_space": False},
    ])  # fmt: skip
    unmark = [
        {"type": "Replace", "pattern": {"String": MARK}, "content": " "},
        {"type": "ByteFallback"},
        {"type": "Fuse"},
    ]
    strip = {"type": "Strip", "content": " ", "start": rng.randrange(2), "stop": 0}
    spec["decoder"] = byte_level(rng) if family == "bytes" else {"type": "Sequence", "decoders": [*unmark, strip]}
    return spec, len(ids)


def both_ways(folder, spec, size):
    """The tokenizer of a checkpoint, and of the GGUF file that it is converted to."""
    (folder / "tokenizer.json").write_text(json.dumps(spec))
    metadata = tokenizer_metadata(folder, size + 3)
    assert len(set(metadata["tokenizer.ggml.tokens"])) == size + 3  # or llama.cpp would not open it
    gg.save_gguf(folder / "model.gguf", {}, metadata)
    return Tokenizer(metadata), Tokenizer.from_gguf(folder / "model.gguf")


def check(folder, seed):
    rng = random.Random(seed)
    spec, size = any_spec(rng)
    reference = tokenizers.Tokenizer.from_str(json.dumps(spec))
    ours = both_ways(folder, spec, size)
    # `tokenizers` decodes a normalized token as its normalized text, and an added one's letters as if they were bytes.
    odd = {it["id"] for it in spec["added_tokens"] if it["normalized"] or not it["content"].isascii()}
    for number in range(24):
        text, tokenizer = any_text(rng, [it["content"] for it in spec["added_tokens"]]), ours[number % 2]
        for parse_special in (True, False):
            reference.encode_special_tokens = not parse_special
            wanted = reference.encode(text, add_special_tokens=False).ids
            assert tokenizer.encode(text, False, parse_special) == wanted, (text, parse_special)
        framed = reference.encode(text).ids
        assert tokenizer.encode(text) == framed, text
        for special in (True, False):
            if odd.isdisjoint(framed) and "\ufffd" not in (wanted := reference.decode(framed, not special)):
                assert tokenizer.decode(framed, special) == wanted, text


@pytest.mark.parametrize("batch", range(4))
def test_generated_tokenizers(tmp_path, batch):
    for seed in range(40 * batch, 40 * (batch + 1)):
        (folder := tmp_path / str(seed)).mkdir()
        check(folder, seed)


def test_generated_chats(tmp_path):
    """A template may write any added token, and gets the ids of its text."""
    for seed in range(1000, 1060):
        rng = random.Random(seed)
        spec, size = any_spec(rng)
        # A prompt is searched for all tokens at once, so of two that overlap the longer always wins.
        spec["added_tokens"] = added = [
            it
            | {
                "normalized": it["normalized"]
                and it["content"] in ("<|end|>", "<|plain|>", "[MASK]", "<mask>", "The", "cat")
            }
            for it in spec["added_tokens"]
        ]
        texts = [any_text(rng, [it["content"] for it in added]).replace("\r", "") + "." for _ in range(6)]
        (tmp_path / "tokenizer.json").write_text(json.dumps(spec))
        metadata, reference = tokenizer_metadata(tmp_path, size), tokenizers.Tokenizer.from_str(json.dumps(spec))
        for text in texts:
            tokenizer = Tokenizer(metadata | {"tokenizer.chat_template": text + "{{ messages[0].content }}"})
            wanted = reference.encode(text + "12", add_special_tokens=False).ids
            assert tokenizer.encode_chat([{"role": "user", "content": "12"}]) == wanted, (seed, text)


@pytest.mark.parametrize(
    "decoder",
    [
        {"type": "Metaspace", "replacement": MARK, "prepend_scheme": "always", "split": True},
        {"type": "Metaspace", "replacement": MARK, "prepend_scheme": "never", "split": True},
        {"type": "WordPiece", "prefix": "##", "cleanup": True},
        {"type": "WordPiece", "prefix": MARK, "cleanup": False},
        {"type": "BPEDecoder", "suffix": "</w>"},
        {"type": "Strip", "content": "#", "start": 1, "stop": 1},
        {"type": "Replace", "pattern": {"String": "</w>"}, "content": "-"},
    ],
)
def test_decoders(tmp_path, decoder):
    tokens = [MARK + "a", "##b#", ",", "'s", MARK + "c", "d</w>"]
    model = {"type": "BPE", "vocab": {text: token for token, text in enumerate(tokens)}, "merges": []}
    spec = {"version": "1.0", "model": model, "decoder": decoder}
    ids = [5, 1, 2, 3, 4, 5] if decoder["type"] == "WordPiece" else [0, 5, 1, 2, 3, 4, 5]
    for tokenizer in both_ways(tmp_path, spec, len(tokens)):
        assert tokenizer.decode(ids) == tokenizers.Tokenizer.from_str(json.dumps(spec)).decode(ids)


def test_llama_cpps_unigram(spm):
    """SentencePiece's own rules replace the longest key, and not a whole grapheme."""
    tokens = ["<unk>", "<s>", "</s>", MARK, "f", "i", "fi", MARK + "f", "\xe9"]
    keys = {"tokens": tokens, "token_type": [2, 3, 3] + [1] * 6, "scores": [0, 0, 0, -1, -9, -3, -1, -2, -1]}
    keys |= {"unknown_token_id": 0, "eos_token_id": 2, "add_space_prefix": True, "remove_extra_whitespaces": True}
    tokenizer = Tokenizer(spm(model="t5", precompiled_charsmap=list(CHARSMAP), **keys))
    found = [tokens[token] for token in tokenizer.encode(" \ufb01\xa0 e\u0301\u0301?f ")]
    assert found == [MARK, "fi", MARK, "\xe9", "<unk>", "f", "</s>"]
