"""What the files beside tokenizer.json say, and what no file may do."""

import json

import pytest

import ggjit as gg
from ggjit.text import Tokenizer, tokenizer_metadata
from ggjit.text.tokenizers import oniguruma

BYTE_LEVEL = {"type": "ByteLevel", "add_prefix_space": False}
ADDED = ["<s>", "</s>", "<|im_end|>", "<|endoftext|>", "<|file_sep|>", "<x>"]  # from 256 on
ECHO = "{{ messages[0].content }}"


@pytest.fixture
def load(tmp_path, alphabet):
    """The tokenizer of a converted checkpoint whose files are the arguments. `flags` are each added token's."""

    def build(flags=None, spec=None, **files):
        entries = [{"id": 256 + at, "content": text, "special": False} | (flags or {}) for at, text in enumerate(ADDED)]
        model = {"type": "BPE", "vocab": dict(zip(alphabet, range(256), strict=True)), "merges": []}
        files["tokenizer"] = {"added_tokens": entries, "pre_tokenizer": BYTE_LEVEL, "model": model} | (spec or {})
        for name, value in files.items():
            (tmp_path / f"{name}.json").write_text(json.dumps(value))
        gg.save_gguf(tmp_path / "model.gguf", {}, tokenizer_metadata(tmp_path, 264) | {"general.name": "phi-3"})
        return Tokenizer.from_gguf(tmp_path / "model.gguf")

    return build


def user(text):
    return [{"role": "user", "content": text}]


def test_the_end_tokens_are_all_those_named_and_no_other(load):
    tokenizer = load(
        tokenizer_config={"eos_token": "<x>"},
        config={"eos_token_id": 10, "text_config": {"eos_token_id": [11]}},
        generation_config={"eos_token_id": [256, 12, 13, 263]},
    )
    assert (tokenizer.eos, tokenizer.stop_tokens) == (261, {261, 10, 11, 256, 12, 13, 263})


def test_nothing_is_guessed_from_a_spelling_or_a_name(load):
    tokenizer = load()
    assert (tokenizer.bos, tokenizer.eos, tokenizer.stop_tokens) == (None, None, set())
    assert tokenizer.encode("<|im_end|> </s>") == [258, 32, 257]
    assert tokenizer.decode(range(256, 262)) == "".join(ADDED)


def test_a_named_token_is_special(load):
    config = {"pad_token": "<x>", "extra_special_tokens": {"image_token": "<new>"}}
    tokenizer = load(tokenizer_config=config | {"chat_template": "{{ pad_token }}{{ image_token }}" + ECHO})
    assert tokenizer.encode_chat(user("<x><new>")) == [261, 262, *b"<x><new>"]


def test_a_byte_that_serves_as_padding_is_not_lost(load):
    assert load(tokenizer_config={"pad_token": "!"}).encode("a!") == [*b"a!"]


def test_added_tokens_decoder_overrides_flags_and_the_older_files(load):
    entry = {"content": "<x>", "lstrip": True, "special": True}
    config = {"added_tokens_decoder": {"261": entry}, "eos_token": "</s>"}
    tokenizer = load(tokenizer_config=config, special_tokens_map={"eos_token": "<s>"}, added_tokens={"<y>": 262})
    assert tokenizer.encode("a <x><y>", parse_special=True) == [97, 261, *b"<y>"]
    assert tokenizer.eos == 257
    tokenizer = load(tokenizer_config={"eos_token": "</s>"})
    assert (tokenizer.eos, tokenizer.encode("<y>")) == (256, [262])


def test_a_template_has_bos_token_only_if_the_tokenizer_names_it(load):
    config = {"chat_template": "{{ bos_token }}" + ECHO, "bos_token": None, "add_bos_token": True}
    assert load(tokenizer_config=config, config={"bos_token_id": 256}).encode_chat(user("a")) == [97]
    assert load(tokenizer_config=config | {"bos_token": "<s>"}).encode_chat(user("a")) == [256, 97]


def test_split_special_tokens(load):
    tokenizer = load({"special": True}, tokenizer_config={"split_special_tokens": True, "chat_template": "<x>" + ECHO})
    assert tokenizer.encode("<x>a", parse_special=True) == tokenizer.encode_chat(user("a")) == [*b"<x>a"]


@pytest.mark.parametrize(("name", "expected"), [("GPT2Tokenizer", b" a"), ("PreTrainedTokenizerFast", b"a")])
def test_add_prefix_space_counts_for_the_classes_that_read_it(load, name, expected):
    assert load(tokenizer_config={"add_prefix_space": True, "tokenizer_class": name}).encode("a") == [*expected]


def test_truncation_and_padding_are_not_applied(load):
    spec = {"truncation": {"max_length": 2}, "padding": {"strategy": {"Fixed": 8}, "pad_id": 0}}
    assert load(spec=spec).encode("abc") == [*b"abc"]


@pytest.mark.parametrize("special", [True, False])
@pytest.mark.parametrize("text", ["<x>", "<X>", "\uff1cx\uff1e"])
def test_normalizing_makes_no_control_token_of_a_message(load, special, text):
    spec = {"normalizer": {"type": "Sequence", "normalizers": [{"type": "NFKC"}, {"type": "Lowercase"}]}}
    tokenizer = load({"special": special, "normalized": True}, spec, tokenizer_config={"chat_template": "<x>" + ECHO})
    assert tokenizer.encode_chat(user(text)) == [261, *b"<x>"]


def test_an_expression_that_backtracks_for_ever_is_stopped(load, monkeypatch):
    monkeypatch.setattr(oniguruma, "SECONDS", 0.05)
    split = {"type": "Split", "pattern": {"Regex": "(a|aa)+(?<!.)"}, "behavior": "Isolated"}
    tokenizer = load(spec={"pre_tokenizer": {"type": "Sequence", "pretokenizers": [split, BYTE_LEVEL]}})
    for text in ("a" * 100, ("a" * 22 + "<x>") * 2000):
        with pytest.raises(gg.FormatError, match="takes too long"):
            tokenizer.encode(text)
    assert tokenizer.encode("aa") == [*b"aa"]


def test_a_normalizer_cannot_grow_text_without_bound(load):
    step = {"type": "Replace", "pattern": {"String": "a"}, "content": "a" * 8}
    tokenizer = load(spec={"normalizer": {"type": "Sequence", "normalizers": [step] * 40}})
    with pytest.raises(gg.FormatError, match="64 times"):
        tokenizer.encode("a")


@pytest.mark.parametrize(
    "pipeline",
    [
        "{",
        "[]",
        {"model": {}},
        {"novel": 1},
        {"before": [999]},
        {"named": {"bos_token": 1}},
        {"spellings": [[0]]},
        {"normalizer": [{"type": "Prepend", "prepend": 1}]},
        {"normalizer": [{"type": "Precompiled", "precompiled_charsmap": "AAAA"}]},
        {"decoder": [{"type": "Fuse"}] * 65},
    ],
)
def test_a_malformed_pipeline_is_a_format_error(bpe, pipeline):
    text = pipeline if isinstance(pipeline, str) else json.dumps({"model": {"type": "BPE"}} | pipeline)
    with pytest.raises(gg.FormatError):
        Tokenizer(bpe(pipeline=text))
