import json
import struct

import numpy as np
import pytest
from support import scripted, tiny

import ggjit as gg
from ggjit import convert

HELLO = [{"role": "user", "content": "Hello"}]


def test_an_answer_ends_at_the_end_token(saying):
    model = saying("Paris.")
    answer = model.chat(HELLO)
    assert (answer.text, answer.tokens, answer.finish_reason) == ("Paris.", scripted.byte_ids("Paris."), "stop")
    assert list(model.chat(HELLO, stream=True)) == list(model.stream("\n")) == list("Paris.")
    assert model.generate("\n", 7, ignore_eos=True).tokens == [*scripted.byte_ids("Paris."), scripted.END]


@pytest.mark.parametrize("most", [0, 1, 6])
def test_max_tokens(saying, most):
    answer = saying("Paris.").generate("\n", max_tokens=most)
    assert (answer.text, answer.finish_reason) == ("Paris."[:most], "length")


def test_an_answer_that_fills_the_context_says_so(saying):
    model = saying("Paris.", context=4)
    answer = model.generate("a\n", max_tokens=None)
    assert (answer.text, answer.finish_reason) == ("Par", "length")  # the last new token needs no place
    assert model.generate("xyz\n").text == "P"


@pytest.mark.parametrize(
    ("stop", "pieces", "generated"),
    [
        ("cde", ["a", "b"], 5),
        (["f", "cd"], ["a", "b"], 4),
        (["a"], [], 1),
        (["bcX"], ["a", "bcd", "e", "f"], 6),  # held back only while it might be the stop
        (["efX"], ["a", "b", "c", "d", "ef"], 6),  # and let go at the end
        (None, list("abcdef"), 6),
    ],
)
def test_stop_strings_span_tokens_and_never_show(saying, stop, pieces, generated):
    stream = saying("abcdef").stream("\n", stop=stop)
    assert list(stream) == pieces
    assert (stream.completion.text, len(stream.completion.tokens)) == ("".join(pieces), generated)


def test_streaming_never_splits_a_character(saying):
    model = saying("é漢😀!")
    assert list(model.stream("\n")) == ["é", "漢", "😀", "!"]
    assert list(model.stream("\n", max_tokens=4)) == ["é", "\ufffd"]
    assert model.generate("\n", stop="😀").text == "é漢"


@pytest.mark.parametrize("wants_bos", [False, True])
@pytest.mark.parametrize("template", ["{{ messages[0].content }}", "{{ bos_token }}{{ messages[0].content }}"])
def test_a_text_gets_bos_from_the_tokenizer_and_a_chat_from_its_template(tmp_path, wants_bos, template):
    settings = tiny.build(tmp_path) / "tokenizer_config.json"
    tiny.write_json(settings, json.loads(settings.read_text()) | {"chat_template": template})
    if wants_bos:
        tiny.add_bos(tmp_path)
    model, plain = gg.load(tmp_path, device="cpu"), scripted.byte_ids("xyz")
    for answer, ids in (
        (model.generate("xyz", 8, 0), [1] * wants_bos + plain),
        (model.chat([{"role": "user", "content": "xyz"}], 8, 0), [1] * ("bos" in template) + plain),
    ):
        given = model.generate(ids, 8, 0)
        assert answer.prompt_tokens == given.prompt_tokens == len(ids)
        assert answer.tokens == given.tokens
    assert model.generate(plain, 1).prompt_tokens == 3


def test_a_seed_repeats_an_answer(model):
    first, again, other = (model.generate("Hello", 20, seed=seed, ignore_eos=True).tokens for seed in (1, 1, 2))
    assert first == again != other


def test_a_model_with_no_tokenizer_continues_ids(tmp_path):
    (tiny.build(tmp_path) / "tokenizer.json").unlink()
    model = gg.load(tmp_path, device="cpu")
    assert model.generate(np.array(tiny.IDS[:8]), 16, 0).tokens == tiny.reference("untied")["greedy"].tolist()
    with pytest.raises(gg.UnsupportedError, match="no tokenizer"):
        model.generate("Hello")


def test_no_ids_give_no_rows(model):
    assert model.logits([]).shape == (0, tiny.VOCAB)
    assert model.log_probs([]).shape == model.log_probs([4]).shape == model.log_probs([4, 5], 9).shape == (0,)


@pytest.mark.parametrize("method", ["logits", "log_probs", "generate", "stream"])
@pytest.mark.parametrize(
    ("ids", "kind", "message"),
    [
        ([1, tiny.VOCAB], gg.RangeError, "token id 320 is out of range for a vocabulary of 320"),
        ([-1], gg.RangeError, "token id -1"),
        ([1 << 64], gg.RangeError, "out of range"),
        ([1] * 11, gg.ContextError, "11 tokens, but the context holds 10"),
        ([1.0], gg.ArgumentError, "integers"),
        ([[1, 2]], gg.ArgumentError, "flat list"),
        (None, gg.ArgumentError, "None"),
        (b"Hello", gg.ArgumentError, "not bytes"),
    ],
)
def test_bad_ids_are_refused_at_the_call(short_model, method, ids, kind, message):
    with pytest.raises(kind, match=message):
        getattr(short_model, method)(ids)


@pytest.fixture(scope="module")
def short_model(folder):
    return gg.load(folder, device="cpu", context=10)


def test_bad_prompts_and_options(short_model):
    with pytest.raises(gg.ContextError, match="context holds 10"):
        short_model.chat([{"role": "user", "content": "x" * 10}], stream=True)
    with pytest.raises(gg.ArgumentError, match="prompt is empty"):
        short_model.stream("")
    for name, value in (("max_tokens", -1), ("max_tokens", 2.5), ("stop", [""]), ("stop", 3)):
        with pytest.raises(gg.ArgumentError, match=name):
            short_model.stream("a", **{name: value})


@pytest.mark.parametrize(
    ("name", "value", "kind"),
    [
        ("threads", 0, gg.ArgumentError),
        ("threads", 10**6, gg.ArgumentError),
        ("context", 0, gg.ArgumentError),
        ("context", "long", gg.ArgumentError),
        ("device", "abacus", gg.DeviceError),
        ("quant", "q9_9", gg.DTypeError),
    ],
)
def test_bad_arguments_of_load(folder, name, value, kind):
    with pytest.raises(kind, match=str(value)):
        gg.load(folder, **{"device": "cpu", name: value})


def test_bad_files_are_named(folder, tmp_path):
    path = convert(folder, tmp_path / "model.gguf")
    whole = path.read_bytes()
    entry = b"output_norm.weight" + struct.pack("<IQ", 1, 64)
    for content, kind, message in (
        (whole[:-1000], gg.FormatError, "cut off at tensor 'blk.1.ffn_down.weight': 1,000 bytes are missing"),
        (whole[:500], gg.FormatError, "cut off"),
        (whole.replace(b"llama", b"vicun", 1), gg.UnsupportedError, "architecture 'vicun'"),
        (whole.replace(entry + bytes(4), entry + struct.pack("<I", 99)), gg.DTypeError, "output_norm.weight.*TYPE 99"),
    ):
        path.write_bytes(content)
        with pytest.raises(kind, match=message):
            gg.load(path, device="cpu")
    with pytest.raises(gg.NotFoundError, match=r"absent\.gguf' does not exist"):
        gg.load(tmp_path / "absent.gguf", device="cpu")


def test_chat_hands_variables_to_the_template(tmp_path):
    template = "{{ messages[0].content }}{% if enable_thinking is false %}!{% endif %}{{ suffix }}"
    (tiny.build(tmp_path) / "chat_template.jinja").write_text(template)
    messages = [{"role": "user", "content": "x"}]
    with gg.load(tmp_path, device="cpu") as model:
        options = [{}, {"enable_thinking": False}, {"enable_thinking": True, "suffix": "??"}]
        assert [model.chat(messages, 0, **each).prompt_tokens for each in options] == [1, 2, 3]
        with pytest.raises(gg.ArgumentError, match="temprature"):
            model.chat(messages, temprature=0)
