import json
import struct

import pytest

from ggjit.errors import FormatError, NotFoundError, UnsupportedError
from ggjit.text import Tokenizer, tokenizer_metadata

SPACES = r"\s*[\r\n]+|\s+(?!\S)|\s+"
QWEN35 = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?[\p{L}\p{M}]+|\p{N}| ?[^\s\p{L}\p{M}\p{N}]+[\r\n]*|" + SPACES
TEKKEN = (
    r"[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]*[\p{Ll}\p{Lm}\p{Lo}\p{M}]+|"
    r"[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]+[\p{Ll}\p{Lm}\p{Lo}\p{M}]*|"
    r"\p{N}| ?[^\s\p{L}\p{N}]+[\r\n/]*|" + SPACES
)
GPT4O = (
    r"[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]*[\p{Ll}\p{Lm}\p{Lo}\p{M}]+(?i:'s|'t|'re|'ve|'m|'ll|'d)?|"
    r"[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]+[\p{Ll}\p{Lm}\p{Lo}\p{M}]*(?i:'s|'t|'re|'ve|'m|'ll|'d)?|"
    r"\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n/]*|" + SPACES
)
# DeepSeek's files have the line breaks themselves, not their escapes.
DEEPSEEK_CODER = ("[\r\n]", r"\s?\p{L}+", r"\s?\p{P}+", "[\u4e00-\u9fa5\u0800-\u4e00\uac00-\ud7ff]+")
DEEPSEEK_V3 = (
    r"\p{N}{1,3}",
    "[\u4e00-\u9fa5\u3040-\u309f\u30a0-\u30ff]+",
    "[!\"#$%&'()*+,\\-./:;<=>?@\\[\\\\\\]^_`{|}~][A-Za-z]+|[^\r\n\\p{L}\\p{P}\\p{S}]?[\\p{L}\\p{M}]+|"
    " ?[\\p{P}\\p{S}]+[\r\n]*|\\s*[\r\n]+|\\s+(?!\\S)|\\s+",
)
BYTE_LEVEL = {"type": "ByteLevel", "add_prefix_space": False, "use_regex": True}
BYTES_ONLY = BYTE_LEVEL | {"use_regex": False}
LLAMA3 = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+"
    r"|\s+(?!\S)|\s+"
)


def sequence(*steps):
    return {"type": "Sequence", "pretokenizers": list(steps)}


def split(expression, behavior="Isolated", invert=False):
    return {"type": "Split", "pattern": {"Regex": expression}, "behavior": behavior, "invert": invert}


def spec(pre_tokenizer=BYTE_LEVEL, post_processor=None, normalizer=None, **model):
    added = [("<s>", True), ("<end>", True), ("<|turn|>", False), ("<think>", False)]
    return {
        "added_tokens": [{"id": 3 + at, "content": text, "special": flag} for at, (text, flag) in enumerate(added)],
        "normalizer": normalizer,
        "pre_tokenizer": pre_tokenizer,
        "post_processor": post_processor,
        "model": {"type": "BPE", "vocab": {"a": 0, "b": 1, "ab": 2}, "merges": [["a", "b"]]} | model,
    }


def convert(folder, size=8, **files):
    for name, value in files.items():
        (folder / f"{name}.json").write_text(json.dumps(value))
    return tokenizer_metadata(folder, size)


def for_llama_cpp(metadata):
    return {key: value for key, value in metadata.items() if key != "tokenizer.ggml.pipeline"}


def test_byte_level_folder(tmp_path):
    metadata = convert(
        tmp_path,
        tokenizer=spec(),
        tokenizer_config={"eos_token": {"content": "<end>"}, "chat_template": "T"},
        special_tokens_map={"bos_token": "<s>"},
        config={"eos_token_id": 0, "pad_token_id": 7, "unk_token_id": -1},
        generation_config={"eos_token_id": [4, 5]},
    )
    assert Tokenizer(metadata).stop_tokens == {0, 4, 5}
    assert for_llama_cpp(metadata) == {
        "tokenizer.ggml.model": "gpt2",
        "tokenizer.ggml.pre": "gpt-2",
        "tokenizer.ggml.tokens": ["a", "b", "ab", "<s>", "<end>", "<|turn|>", "<think>", "[PAD7]"],
        "tokenizer.ggml.token_type": [1, 1, 1, 3, 3, 4, 4, 5],
        "tokenizer.ggml.merges": ["a b"],
        "tokenizer.ggml.bos_token_id": 3,
        "tokenizer.ggml.eos_token_id": 4,
        "tokenizer.ggml.eot_token_id": 0,
        "tokenizer.ggml.eom_token_id": 5,
        "tokenizer.ggml.padding_token_id": 7,
        "tokenizer.ggml.add_bos_token": False,
        "tokenizer.ggml.add_eos_token": False,
        "tokenizer.chat_template": "T",
    }
    assert set(map(type, metadata["tokenizer.ggml.token_type"])) == {int}
    assert Tokenizer(metadata).encode("aba<think>") == [2, 0, 6]


@pytest.mark.parametrize(
    ("pre_tokenizer", "ignore_merges", "name"),
    [
        (sequence({"type": "Digits", "individual_digits": True}, BYTE_LEVEL), False, "smollm"),
        (sequence(split(LLAMA3), BYTES_ONLY), True, "llama-bpe"),
        (sequence(split(LLAMA3, "Removed", invert=True), BYTES_ONLY), False, "dbrx"),
        (sequence(split(LLAMA3.replace("{1,3}", "")), BYTES_ONLY), False, "qwen2"),
        (sequence(split(QWEN35), BYTES_ONLY), False, "qwen35"),
        (sequence(split(TEKKEN), BYTES_ONLY), True, "tekken"),
        (sequence(split(GPT4O), BYTES_ONLY), True, "gpt-4o"),
        (sequence(*map(split, DEEPSEEK_V3), BYTES_ONLY), False, "deepseek-v3"),
        (
            sequence(*map(split, DEEPSEEK_CODER), {"type": "Digits", "individual_digits": True}, BYTES_ONLY),
            False,
            "deepseek-coder",
        ),
        (
            sequence(
                {"type": "Punctuation", "behavior": "Contiguous"},
                BYTE_LEVEL,
                {"type": "Digits", "individual_digits": False},
                split("[0-9][0-9][0-9]"),
            ),
            False,
            "falcon",
        ),
    ],
)
def test_pre_tokenizers_are_known_by_structure(tmp_path, pre_tokenizer, ignore_merges, name):
    assert convert(tmp_path, tokenizer=spec(pre_tokenizer, ignore_merges=ignore_merges))["tokenizer.ggml.pre"] == name


@pytest.mark.parametrize(
    ("tokenizer", "words"),
    [
        (spec(sequence(split(r"(x)\1"), BYTES_ONLY)), r"\\1 is not supported"),
        (spec(sequence(split("(?~x)"), BYTES_ONLY)), "unknown kind of group"),
        (spec(sequence(split("((x{99}){99}){99}"), BYTES_ONLY)), "limit of 20,000"),
        (spec(sequence(split("(" * 40 + ")" * 40), BYTES_ONLY)), "limit of 32"),
        (spec(sequence(split("x", "Swapped"), BYTES_ONLY)), "Swapped"),
        (spec({"type": "UnicodeScripts"}), "UnicodeScripts"),
        (spec(normalizer={"type": "Novel"}), "Novel"),
        (spec(post_processor={"type": "Novel"}), "Novel"),
        (spec() | {"decoder": {"type": "CTC"}}, "CTC"),
        (spec(None, type="WordLevel"), "WordLevel"),
        (spec(dropout=0.1), "dropout"),
    ],
)
def test_unknown_steps_are_named(tmp_path, tokenizer, words):
    with pytest.raises(UnsupportedError, match=words):
        convert(tmp_path, tokenizer=tokenizer)


def test_the_post_processor_decides_on_bos(tmp_path):
    template = {"type": "TemplateProcessing", "single": [{"SpecialToken": {"id": "<s>"}}, {"Sequence": {"id": "A"}}]}
    template["special_tokens"] = {"<s>": {"id": "<s>", "ids": [3]}}
    processors = {"type": "Sequence", "processors": [{"type": "ByteLevel"}, template]}
    metadata = convert(tmp_path, tokenizer=spec(post_processor=processors), tokenizer_config={"add_bos_token": False})
    assert Tokenizer(metadata).encode("a") == [3, 0]


def test_byte_order_marks_and_crlf(tmp_path):
    text = json.dumps(spec(), indent=1).replace("\n", "\r\n")
    (tmp_path / "tokenizer.json").write_bytes(text.encode("utf-8-sig"))
    (tmp_path / "chat_template.jinja").write_bytes("a\r\nb".encode("utf-8-sig"))
    assert convert(tmp_path, tokenizer_config={"chat_template": "older"})["tokenizer.chat_template"] == "a\nb"


def test_named_templates(tmp_path):
    templates = [{"name": "default", "template": "D"}, {"name": "tool_use", "template": "T"}]
    metadata = convert(tmp_path, tokenizer=spec(), chat_template={"chat_template": templates})
    found = [metadata[f"tokenizer.chat_template{suffix}"] for suffix in ("", ".tool_use", "s")]
    assert found == ["D", "T", ["tool_use"]]


def test_byte_fallback_keeps_the_order_of_merges(tmp_path):
    tokens = ["<unk>", "<s>", "</s>", "<0x21>", "▁", "a", "b", "c", "ab", "bc"]
    vocab = {text: token for token, text in enumerate(tokens)}
    marks = [{"type": "Prepend", "prepend": "▁"}, {"type": "Replace", "pattern": {"String": " "}, "content": "▁"}]
    tokenizer = {
        "normalizer": {"type": "Sequence", "normalizers": marks},
        "model": {"type": "BPE", "byte_fallback": True, "vocab": vocab, "merges": ["b c", "a b"]},
    }
    metadata = convert(tmp_path, 10, tokenizer=tokenizer)
    assert Tokenizer(for_llama_cpp(metadata)).encode("abc!") == [4, 5, 9, 3]
    tokenizer = Tokenizer(metadata)
    assert tokenizer.encode("abc!") == [4, 5, 9, 3]
    assert tokenizer.decode([4, 5, 9, 3]) == "abc!"


def sentencepiece_model(algorithm=2):
    def field(number, data):
        return bytes([number << 3 | 2, len(data)]) + data

    pieces = [("<unk>", 0, 2), ("<s>", 0, 3), ("</s>", 0, 3), ("<0x21>", 0, 6), ("▁a", -1.5, 1)]
    body = b"".join(
        field(1, field(1, text.encode()) + b"\x15" + struct.pack("<f", score) + bytes([0x18, kind]))
        for text, score, kind in pieces
    )
    return body + field(2, bytes([0x18, algorithm]))


def test_sentencepiece_file(tmp_path):
    (tmp_path / "tokenizer.model").write_bytes(sentencepiece_model())
    metadata = convert(tmp_path, 7, added_tokens={"<x>": 5, "<pad>": 7})
    assert metadata["tokenizer.ggml.tokens"] == ["<unk>", "<s>", "</s>", "<0x21>", "▁a", "<x>", "[PAD6]"]
    assert metadata["tokenizer.ggml.token_type"] == [3, 3, 3, 6, 1, 4, 5]
    assert metadata["tokenizer.ggml.scores"] == [0, 0, 0, 0, -1.5, -1000, -10000]
    assert Tokenizer(metadata).encode("a!") == [1, 4, 3]


def test_a_sentencepiece_file_cut_anywhere_is_refused(tmp_path):
    data = sentencepiece_model()
    for size in range(len(data)):
        (tmp_path / "tokenizer.model").write_bytes(data[:size])
        with pytest.raises(FormatError, match="cut short" if size else "is empty"):
            convert(tmp_path)


@pytest.mark.parametrize(
    ("name", "data", "error", "words"),
    [
        ("tokenizer.json", b'{"model": ', FormatError, "not valid JSON"),
        ("tokenizer.json", b"[]", FormatError, "JSON object"),
        ("tokenizer.json", b"{}", FormatError, "'model'"),
        ("tokenizer.model", b"version https://git-lfs.github.com/spec/v1\n", FormatError, "git lfs pull"),
        ("tokenizer.model", sentencepiece_model(algorithm=3), UnsupportedError, "word kind"),
        ("vocab.json", b"{}", UnsupportedError, "vocab.json"),
    ],
)
def test_bad_files_are_named(tmp_path, name, data, error, words):
    (tmp_path / name).write_bytes(data)
    with pytest.raises(error, match=words):
        convert(tmp_path)


def test_more_tokens_than_the_model_has(tmp_path):
    with pytest.raises(FormatError, match=r"3 tokens.*vocab_size is 2"):
        convert(tmp_path, 2, tokenizer=spec())


def test_no_tokenizer(tmp_path):
    assert convert(tmp_path, config={}) == {"tokenizer.ggml.model": "none"}
    with pytest.raises(NotFoundError, match="absent"):
        convert(tmp_path / "absent")


@pytest.mark.parametrize(("lowercase", "ids"), [(True, [1, 3, 4, 5, 2]), (False, [1, 6, 4, 5, 2])])
def test_wordpiece(tmp_path, lowercase, ids):
    tokens = ["[UNK]", "[CLS]", "[SEP]", "a", "##b", "b", "Á"]
    wordpiece = {
        "added_tokens": [{"id": token, "content": tokens[token], "special": True} for token in range(3)],
        "normalizer": {
            "type": "BertNormalizer",
            "clean_text": True,
            "handle_chinese_chars": True,
            "lowercase": lowercase,
        },
        "pre_tokenizer": {"type": "BertPreTokenizer"},
        "post_processor": {"type": "BertProcessing", "cls": ["[CLS]", 1], "sep": ["[SEP]", 2]},
        "model": {"type": "WordPiece", "vocab": {text: token for token, text in enumerate(tokens)}},
    }
    metadata = convert(tmp_path, tokenizer=wordpiece, config={"unk_token_id": 0})
    assert Tokenizer(metadata).encode("Áb b") == Tokenizer(for_llama_cpp(metadata)).encode("Áb b") == ids
    config = {"tokenizer_class": "BertTokenizer", "do_lower_case": not lowercase}
    assert Tokenizer(convert(tmp_path, tokenizer_config=config)).encode("Á") == [1, 6 if lowercase else 3, 2]
