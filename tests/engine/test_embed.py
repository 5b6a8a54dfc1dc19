import numpy as np
import pytest
from support import tiny, variants
from support.variants import IDS, TOLERANCE

import ggjit as gg
from ggjit import convert
from ggjit.weights.checkpoint import ModelFile
from ggjit.weights.convert import open_model

pytestmark = pytest.mark.xdist_group("models")


def declare(folder, pooling, *more):
    """Makes it a folder of sentence-transformers."""
    kinds = enumerate(["Transformer", "Pooling", *more])
    modules = [
        {"path": f"{at}_{kind}" if at else "", "type": f"sentence_transformers.models.{kind}"} for at, kind in kinds
    ]
    tiny.write_json(folder / "modules.json", modules)
    (folder / "1_Pooling").mkdir()
    tiny.write_json(folder / "1_Pooling" / "config.json", pooling)
    return folder


def unit(vector):
    return vector / np.linalg.norm(vector)


@pytest.fixture(scope="module")
def bert(tmp_path_factory):
    with gg.load(variants.build(tmp_path_factory.mktemp("bert"), "bert"), device="cpu") as model:
        yield model


@pytest.mark.parametrize(
    ("pooling", "rows"),
    [
        ({"pooling_mode_cls_token": False, "pooling_mode_mean_tokens": True}, slice(None)),
        ({"pooling_mode_cls_token": True, "pooling_mode_mean_tokens": False}, slice(1)),
        ({"pooling_mode": "lasttoken"}, slice(-1, None)),
    ],
)
def test_the_folders_pooling(tmp_path, pooling, rows):
    with gg.load(declare(variants.build(tmp_path, "bert"), pooling), device="cpu") as model:
        vectors = model.embed([IDS[:9], IDS])
    assert variants.error(variants.sample(vectors)[1], variants.reference("bert")["logits"][rows].mean(0)) < TOLERANCE


def test_normalization(bert, tmp_path):
    (plain,) = bert.embed([IDS])
    assert np.linalg.norm(plain) > 2
    np.testing.assert_allclose(bert.embed([IDS], normalize=True)[0], unit(plain), atol=1e-6)
    folder = declare(variants.build(tmp_path / "model", "bert"), {"pooling_mode": "mean"}, "Normalize")
    file = open_model(folder)
    silent = ModelFile({key: value for key, value in file.metadata.items() if "normalize" not in key}, file.tensors)
    gg.save_gguf(tmp_path / "theirs.gguf", silent.tensors, silent.metadata)
    for source in (folder, convert(folder, tmp_path / "ours.gguf"), tmp_path / "theirs.gguf"):
        with gg.load(source, device="cpu") as model:
            np.testing.assert_allclose(model.embed([IDS])[0], unit(plain), atol=1e-6)
            np.testing.assert_array_equal(model.embed([IDS], normalize=False)[0], plain)


def test_a_batch_gives_the_bits_of_each_text_alone(bert):
    texts = [IDS[:1], "Hello world", IDS * 8, IDS * 4, IDS[::-1] * 3, IDS[3:40]]
    vectors = bert.embed(texts)
    assert (vectors.shape, vectors.dtype, bert.embed([]).shape) == ((6, 64), np.float32, (0, 64))
    np.testing.assert_array_equal(vectors, [bert.embed([text])[0] for text in texts])
    np.testing.assert_array_equal(vectors[1], bert.embed("Hello world"))


def test_the_first_token_sees_the_last_of_a_long_text(tmp_path):
    with gg.load(declare(variants.build(tmp_path, "bert"), {"pooling_mode": "cls"}), device="cpu") as model:
        one, other = model.embed([IDS * 8, [*(IDS * 8)[:-1], 7]])
    assert not np.array_equal(one, other)


def test_bad_texts(bert):
    with pytest.raises(gg.ContextError, match=r"text 1 has 641 tokens.* 640"):
        bert.embed([IDS, [5] * 641])
    for texts in ([[]], IDS, None, b"text", [None]):
        with pytest.raises(gg.ArgumentError):
            bert.embed(texts)


def test_an_encoder_does_not_generate(bert):
    chat = [{"role": "user", "content": "Hello"}]
    for method, argument in ((bert.generate, "Hello"), (bert.chat, chat), (bert.logits, IDS), (bert.log_probs, IDS)):
        with pytest.raises(gg.UnsupportedError, match="encoder"):
            method(argument)


def test_a_decoder_embeds_only_if_it_declares_pooling(tmp_path):
    folder = variants.build(tmp_path, "gpt2")
    with gg.load(folder, device="cpu") as model, pytest.raises(gg.UnsupportedError, match="no pooling"):
        model.embed("Hello")
    with gg.load(declare(folder, {"pooling_mode": "lasttoken"}), device="cpu") as model:
        vectors = np.concatenate([model.embed([IDS[:9], IDS[:50]]), model.embed([IDS])])
    logits = vectors @ open_model(folder).tensors["token_embd.weight"].numpy().T
    assert variants.error(variants.sample(logits), variants.reference("gpt2")["logits"][[8, 49, -1]]) < TOLERANCE


@pytest.mark.parametrize(("name", "positions"), [("gpt2", 256), ("bert", 640)])
def test_a_context_beyond_the_learned_positions(tmp_path, name, positions):
    with pytest.raises(gg.ContextError, match=rf"1000 .* {positions} positions"):
        gg.load(variants.build(tmp_path, name), device="cpu", context=1000)


def test_an_encoders_text_that_names_its_first_token_still_gets_one_before_it(tmp_path):
    tiny.add_bos(variants.build(tmp_path, "bert"))
    with gg.load(tmp_path, device="cpu", threads=1) as model:
        named, given = model.embed(["<|im_start|>a", [1, *model.tokenizer.encode("a")]])
    np.testing.assert_array_equal(named, given)


def test_a_text_may_end_with_the_end_tokens_name(tmp_path):
    with gg.load(tiny.build(tmp_path), device="cpu", threads=1) as model:
        end = model.tokenizer.piece(model.tokenizer.eos).decode()
        ids = [*model.tokenizer.encode(f"a{end}b"), model.tokenizer.eos]
        named, given = model.embed([f"a{end}b{end}", ids], pooling="last")
    np.testing.assert_array_equal(named, given)
