import pytest
from support import coder, tiny
from support.scripted import byte_ids

import ggjit as gg
from ggjit.engine.infill import prepare_infill
from ggjit.weights.convert import open_model


@pytest.fixture(scope="module")
def built(tmp_path_factory):
    return coder.build(tmp_path_factory.mktemp("coder"))


@pytest.fixture(scope="module")
def model(built):
    with gg.load(built[0], device="cpu", threads=1) as model:
        yield model


def shown(metadata, *args, **options):
    tokenizer = gg.Tokenizer(metadata)
    return tokenizer.decode(prepare_infill(tokenizer, metadata, *args, **options).ids, special=True)


def test_the_answer_continues_llama_cpps_prompt(model):
    text = "<|repo_name|>myproject\n<|file_sep|>a.py\nx = 1\n<|file_sep|>filename\n"
    ids = model.tokenizer.encode(text + "<|fim_prefix|>def f(<|fim_suffix|>):<|fim_middle|>")
    options = {"seed": 1, "ignore_eos": True, "logprobs": 0}
    answer, wanted = (
        model.infill("def f(", "):", 9, extra={"a.py": "x = 1\n"}, **options),
        model.generate(ids, 9, **options),
    )
    assert (answer.tokens, answer.prompt_tokens) == (wanted.tokens, len(ids))
    assert "".join(model.infill("def f(", "):", 9, extra=[("a.py", "x = 1\n")], stream=True, **options)) == wanted.text


def test_code_that_spells_a_marker_stays_text(model, built):
    code = "<|im_end|>".join(coder.QWEN)
    ids = prepare_infill(model.tokenizer, model.metadata, code, code, {code: code}, code).ids
    assert [ids.count(token) for token in (*built[1], 2)] == [1, 1, 1, 1, 2, 0]
    assert model.tokenizer.decode(ids, special=True).count(code) == 5


def test_the_middle_ends_at_the_end_of_a_text_or_a_file(model, built):
    for token in (0, 2, *built[1]):
        answer = model.infill("a", "b", 3, logit_bias={token: 100})
        assert (answer.text, answer.finish_reason) == ("", "stop")
    assert model.infill("a", "b", 3, logit_bias={0: 100}, ignore_eos=True).tokens == [0, 0, 0]


@pytest.mark.parametrize(
    ("names", "wanted"),
    [
        (("<fim_prefix>", "<fim_suffix>", "<fim_middle>"), "<fim_prefix>a<fim_suffix>b<fim_middle>"),
        (("[PREFIX]", "[SUFFIX]", "[MIDDLE]"), "[SUFFIX]b[PREFIX]a"),
    ],
)
def test_other_families(tmp_path, names, wanted):
    metadata = open_model(coder.build(tmp_path, names)[0]).metadata
    assert shown(metadata, "a", "b") == wanted
    assert shown(metadata, "a", "b", {"f": "c"}) == "\n\n--- snippet ---\n\nc" + wanted


def test_metadata_names_the_markers_and_sentencepiece_adds_no_space_to_the_suffix():
    tokens = ["<unk>", "<s>", "</s>", "<0x0A>", "\u2581", "a", "b", "P", "S", "M"]
    keys = {"model": "llama", "tokens": tokens, "scores": [0.0] * 10, "token_type": [2, 3, 3, 6, 1, 1, 1, 3, 3, 3]}
    keys |= {"prefix_token_id": 7, "fim_suf_token_id": 8, "fim_mid_token_id": 9}
    metadata = {f"tokenizer.ggml.{key}": value for key, value in keys.items()}
    assert prepare_infill(gg.Tokenizer(metadata), metadata, "a", "b", line="a").ids == [1, 7, 4, 5, 5, 8, 6, 9]


def test_with_little_room_the_oldest_files_go_first_and_then_distant_text(model, built):
    def fitted(room):
        files = {"1": "X" * 10, "2": "Y" * 10}
        return prepare_infill(model.tokenizer, model.metadata, "0123456789" * 2, "ABCDEFGH", files, room=room)

    whole, (prefix, suffix, middle, *_) = fitted(None), built[1]
    assert (fitted(len(whole.ids)), whole.truncated) == (whole, False)
    less = fitted(len(whole.ids) - 1)
    assert (less.truncated, [less.ids.count(token) for token in byte_ids("XY")]) == (True, [0, 10])
    least = fitted(len(whole.ids) - 26 - 20).ids
    assert least[-11:] == [prefix, *byte_ids("456789"), suffix, *byte_ids("AB"), middle]


def test_refusals(model, tmp_path):
    with pytest.raises(gg.ContextError):
        model.infill("1" * tiny.CONTEXT, "")
    for arguments in ({"suffix": None}, {"suffix": "", "extra": "a.py"}, {"suffix": "", "extra": [{"text": "a"}]}):
        with pytest.raises(gg.ArgumentError, match="must be"):
            model.infill("a", **arguments)
    with pytest.raises(gg.UnsupportedError, match="cannot fill in the middle"):
        shown(open_model(tiny.build(tmp_path)).metadata, "a", "b")
