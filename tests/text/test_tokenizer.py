import subprocess
import sys

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support.work import within_lines

from ggjit.errors import ArgumentError, DTypeError, FormatError, RangeError, UnsupportedError
from ggjit.text import Tokenizer

seeded = settings(derandomize=True, database=None, deadline=None)


def test_bpe_merges_by_rank_and_from_the_left(bpe):
    tokenizer = Tokenizer(bpe())
    assert tokenizer.encode("hello hello hell") == [259, 260, 32, 258]
    assert tokenizer.encode("aaa") == [261, 97]
    assert (len(tokenizer), tokenizer.bos, tokenizer.eos) == (268, 265, 264)


def test_sentencepiece_merges_by_score(spm):
    tokenizer = Tokenizer(spm())
    assert tokenizer.encode("abc") == [1, 265, 264]  # bc outscores ab
    assert tokenizer.encode("c a") == [1, 259, 268]  # a token that spans a space
    assert tokenizer.encode("é") == [1, 259, 3 + 0xC3, 3 + 0xA9]
    assert tokenizer.encode("") == [1]
    assert tokenizer.encode("a</s>a", parse_special=True) == [1, 265, 2, 265]
    assert Tokenizer(spm(add_space_prefix=False)).encode("a") == [1, 260]


def test_sentencepiece_without_bytes_gives_unknown(spm):
    tokenizer = Tokenizer(spm(tokens=["<unk>", "<s>", "</s>", "▁", "a"], token_type=[2, 3, 3, 1, 1]))
    assert tokenizer.encode("aé") == [1, 3, 4, 0]


def test_gemma4_merges_by_list_and_takes_line_breaks_whole(spm):
    tokens = ["<unk>", "<s>", "</s>", "▁", "a", "b", "c", "ab", "bc", "\n", "\n\n\n"]
    keys = {"tokens": tokens, "token_type": [2, 3, 3] + [1] * 8, "merges": ["a b", "b c"], "bos_token_id": 1}
    assert Tokenizer(spm(model="gemma4", **keys)).encode("abc a\n\n\nb\n\n") == [1, 7, 6, 3, 4, 10, 5, 9, 9]


def test_wordpiece():
    tokens = ["[UNK]", "[CLS]", "[SEP]", "▁un", "do", "done", "▁cafe", "▁!", "▁你"]
    keys = {"model": "bert", "tokens": tokens, "token_type": [3] * 3 + [1] * 6}
    keys |= {"unknown_token_id": 0, "bos_token_id": 1, "seperator_token_id": 2}
    metadata = {f"tokenizer.ggml.{key}": value for key, value in keys.items()}
    tokenizer = Tokenizer(metadata)
    assert tokenizer.encode("UnDone\tCAF\x01É!你好 undox") == [1, 3, 5, 6, 7, 8, 0, 0, 2]
    assert tokenizer.decode([1, 3, 5, 6, 2]) == "undone cafe"
    assert Tokenizer(metadata | {"tokenizer.ggml.normalizer.lowercase": False}).encode("Un un") == [1, 0, 3, 2]


def test_control_tokens_need_parse_special_and_user_defined_ones_do_not(bpe):
    tokenizer = Tokenizer(bpe())
    assert tokenizer.encode("<|im_end|><think>") == [*b"<|im_end|>", 266]
    assert tokenizer.encode("<<|im_end|><think>", parse_special=True) == [60, 264, 266]


def test_merges_cannot_build_a_control_token(bpe):
    assert Tokenizer(bpe(controls=["zz"], merges=["z z"])).encode("zz") == [*b"zz"]


def test_the_longest_special_token_wins(bpe):
    assert Tokenizer(bpe(controls=["<a>", "<a>>"])).encode("<a>><a>", parse_special=True) == [269, 268]


def test_phi3_tokens_take_the_space_after_them(spm):
    assert Tokenizer(spm() | {"general.name": "Phi3"}).encode("</s>\n a", parse_special=True) == [1, 2, 265]


def test_nfc_applies_where_the_file_asks(bpe):
    assert Tokenizer(bpe()).encode("e\u0301") == [*"e\u0301".encode()]
    assert Tokenizer(bpe(**{"normalizer.nfc": True})).encode("e\u0301") == [0xC3, 0xA9]


@pytest.mark.parametrize(
    ("keys", "expected"),
    [
        ({}, [120]),
        ({"add_bos_token": True}, [265, 120]),
        ({"pre": "llama-bpe"}, [265, 120]),
        ({"pre": "tekken"}, [265, 120]),
        ({"pre": "llama-bpe", "add_bos_token": False}, [120]),
        ({"add_eos_token": True}, [120, 264]),
    ],
)
def test_bos_and_eos_where_wanted(bpe, keys, expected):
    assert Tokenizer(bpe(**keys)).encode("x") == expected
    assert Tokenizer(bpe(**keys)).encode("x", add_special=False) == [120]


def test_bos_and_eos_are_not_doubled(bpe):
    tokenizer = Tokenizer(bpe(add_bos_token=True, add_eos_token=True))
    assert tokenizer.encode("<|bos|>x<|im_end|>", parse_special=True) == [265, 120, 264]


def test_stop_tokens(bpe):
    assert Tokenizer(bpe(controls=["<|eot_id|>", "<x>", "<reponame>"])).stop_tokens == {264, 268, 270}
    assert Tokenizer(bpe(controls=["<x>", "<y>"], eot_token_id=268, eom_token_id=269)).stop_tokens == {264, 268, 269}
    assert Tokenizer(bpe(controls=["<|user|>"], pre="flint")).stop_tokens == {264, 268}
    assert Tokenizer(bpe(controls=["<|observation|>"], pre="glm4")).stop_tokens == {264, 268}
    assert Tokenizer(bpe(controls=["<|end|>"])).stop_tokens == {264, 268}
    assert Tokenizer(bpe(controls=["<|end|>", "<|return|>", "<|call|>"])).stop_tokens == {264, 269, 270}


def test_decode(bpe):
    tokenizer = Tokenizer(bpe())
    ids = [263, 260, 266, 267, 264]
    assert tokenizer.decode(ids) == tokenizer.decode(np.array(ids, np.uint16)) == " hello<think>"
    assert tokenizer.decode(ids, special=True) == "<|im_start|> hello<think><|im_end|>"
    assert [tokenizer.piece(token) for token in (0xC3, 260, 264)] == [b"\xc3", b" hello", b"<|im_end|>"]


def test_bytes_that_are_not_utf8_pass_through(bpe, spm):
    assert Tokenizer(bpe()).encode("a\udcff") == [97, 255]
    assert Tokenizer(spm(tokens=["\udcff"], token_type=[1])).piece(0) == b"\xff"


@seeded
@given(st.text(st.characters(codec="utf-8", exclude_characters="▁") | st.sampled_from("abc  \n")))
def test_round_trip(bpe, spm, text):
    for metadata in (bpe(), bpe(pre="tekken"), bpe(pre="deepseek-v3"), spm()):
        tokenizer = Tokenizer(metadata)
        assert tokenizer.decode(tokenizer.encode(text)) == text


def test_streaming_holds_back_half_a_character(bpe):
    decoder = Tokenizer(bpe()).stream_decoder()
    assert [decoder.push(byte) for byte in "a😀".encode()] == ["a", "", "", "", "😀"]
    assert (decoder.push(0xC3), decoder.flush(), decoder.flush()) == ("", "\ufffd", "")


@seeded
@given(st.binary())
def test_streamed_pieces_join_to_the_text(bpe, data):
    decoder = Tokenizer(bpe()).stream_decoder()
    assert "".join(map(decoder.push, data)) + decoder.flush() == data.decode("utf-8", "replace")


@pytest.mark.parametrize(("continuation", "expected"), [(False, "a a"), (True, " a a")])
def test_streaming_keeps_the_first_space_only_after_a_prompt(spm, continuation, expected):
    decoder = Tokenizer(spm()).stream_decoder(continuation=continuation)
    assert "".join(map(decoder.push, [1, 265, 265])) == expected


@pytest.mark.parametrize("token", [-1, 268, 2**70])
def test_an_id_out_of_range_is_named(bpe, token):
    tokenizer = Tokenizer(bpe())
    for use in (tokenizer.piece, tokenizer.stream_decoder().push, lambda token: tokenizer.decode([token])):
        with pytest.raises(RangeError, match=f"{token} .* 268 tokens"):
            use(token)


def test_arguments_of_the_wrong_type(bpe):
    tokenizer = Tokenizer(bpe())
    for ids in (5, [1.0], "abc", np.zeros((2, 2), int)):
        with pytest.raises(DTypeError):
            tokenizer.decode(ids)
    with pytest.raises(DTypeError, match="bytes"):
        tokenizer.encode(b"abc")
    with pytest.raises(ArgumentError, match="D83D"):
        tokenizer.encode("\ud83d")


@pytest.mark.parametrize(
    ("keys", "error", "words"),
    [
        ({"model": "none"}, UnsupportedError, "no tokenizer"),
        ({"model": None}, UnsupportedError, "no tokenizer"),
        ({"model": "rwkv"}, UnsupportedError, "'rwkv'"),
        ({"pre": "novel"}, UnsupportedError, "'novel'"),
        ({"tokens": None}, FormatError, "ggml.tokens"),
        ({"tokens": []}, FormatError, "empty"),
        ({"tokens": [1, 2]}, FormatError, "array of str"),
        ({"merges": None}, FormatError, "ggml.merges"),
        ({"token_type": [1]}, FormatError, "1 entries.*268 tokens"),
        ({"eos_token_id": "2"}, FormatError, "eos_token_id"),
        ({"add_bos_token": True, "bos_token_id": 999}, FormatError, "bos_token_id"),
    ],
)
def test_bad_metadata_is_named(bpe, keys, error, words):
    with pytest.raises(error, match=words):
        Tokenizer(bpe(**keys))


def test_a_missing_pre_tokenizer_warns(bpe):
    with pytest.warns(UserWarning, match="tokenizer.ggml.pre"):
        assert Tokenizer(bpe(pre=None)).encode("hello") == [259]


@pytest.mark.parametrize("run", ["a", " ", "<|"])
def test_long_runs_take_no_quadratic_time(bpe, spm, run):
    text = run * 10_000 + "x"
    for metadata in (bpe(pre="deepseek-llm"), bpe(pre="tekken"), spm()):
        tokenizer = Tokenizer(metadata)
        ids = within_lines(100 * len(text), tokenizer.encode, text, parse_special=True)
        assert tokenizer.decode(ids) == text


def test_importing_loads_no_jinja():
    code = "import sys, ggjit.text; sys.exit('jinja2' in sys.modules)"
    subprocess.run([sys.executable, "-c", code], check=True)
