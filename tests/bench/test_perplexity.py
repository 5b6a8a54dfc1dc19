import tracemalloc

import numpy as np
import pytest
from support import numpy_llama, scripted, tiny

import ggjit as gg
from ggjit.bench.perplexity import perplexity
from ggjit.weights.convert import open_model

TEXT = "".join(np.random.RandomState(0).choice(list("0123456789+-*"), 230))  # a token a character


def numpy_log_softmax(folder, ids):
    file = open_model(folder)
    logits = numpy_llama.logits(file.metadata, {name: x.numpy() for name, x in file.tensors.items()}, ids)
    return np.log(np.exp(logits) / np.exp(logits).sum(1, keepdims=True))


def numpy_log_probs(folder, ids):
    return numpy_log_softmax(folder, ids)[np.arange(len(ids) - 1), ids[1:]]


@pytest.mark.parametrize("start", [1, 50, 79])
def test_log_probs(model, folder, start):
    expected = numpy_log_probs(folder, tiny.IDS)[start - 1 :]
    np.testing.assert_allclose(model.log_probs(tiny.IDS, start), expected, rtol=2e-3)


@pytest.mark.parametrize(
    ("bos", "window", "most", "windows"), [(False, 100, None, 2), (True, 51, 3, 3), (False, 250, None, 1)]
)
def test_the_second_half_of_each_window_is_scored(tmp_path, bos, window, most, windows):
    tiny.build(tmp_path)
    if bos:
        tiny.add_bos(tmp_path)
    ids = [1] * bos + scripted.byte_ids(TEXT)
    size = min(window, len(ids))
    rows = np.array(ids[: windows * size]).reshape(windows, size)
    if bos:
        rows[:, 0] = 1
    losses = -np.concatenate([numpy_log_probs(tmp_path, row)[size // 2 :] for row in rows])

    result = perplexity(gg.load(tmp_path, device="cpu"), TEXT, window, most)
    assert (result.windows, result.scored_tokens, result.total_tokens) == (windows, len(losses), len(ids))
    assert result.perplexity == pytest.approx(np.exp(losses.mean()), rel=1e-3)
    assert result.standard_error == pytest.approx(
        np.exp(losses.mean()) * losses.std(ddof=1) / np.sqrt(len(losses)), rel=1e-3
    )


def test_too_short_a_text(model):
    with pytest.raises(gg.ArgumentError, match="the text has 2"):
        perplexity(model, "12", 512)


@pytest.mark.parametrize(("window", "windows", "runs"), [(22, 10, 10), (98, 2, 8)])
def test_divergence_from_a_reference(tmp_path, window, windows, runs):
    folders = [tiny.build(tmp_path / str(eps), config={"rms_norm_eps": eps}) for eps in (1e-3, 0.3)]
    rows = np.array(scripted.byte_ids(TEXT)[: windows * window]).reshape(windows, window)
    ours, theirs = (np.concatenate([numpy_log_softmax(f, row)[window // 2 : -1] for row in rows]) for f in folders)
    kl, same = (np.exp(theirs) * (theirs - ours)).sum(1), ours.argmax(1) == theirs.argmax(1)
    assert 0 < same.mean() < 1

    model, reference = (gg.load(folder, device="cpu") for folder in folders)
    result = perplexity(model, TEXT, window, reference=reference)
    found = result.divergence
    assert result.perplexity == pytest.approx(perplexity(model, TEXT, window).perplexity, rel=1e-6)
    assert found.reference_perplexity == pytest.approx(perplexity(reference, TEXT, window).perplexity, rel=1e-6)
    errors = [each.reshape(runs, -1).mean(1).std(ddof=1) / np.sqrt(runs) for each in (kl, same)]
    np.testing.assert_allclose(
        [found.kl_divergence, found.kl_divergence_p99, found.top_token_agreement],
        [kl.mean(), np.quantile(kl, 0.99), same.mean()],
        rtol=1e-3,
    )
    np.testing.assert_allclose([found.kl_divergence_error, found.top_token_agreement_error], errors, rtol=1e-3)


@pytest.mark.parametrize("text", [TEXT, "1234"], ids=["long", "one scored token"])
def test_a_model_does_not_diverge_from_itself(model, text):
    found = perplexity(model, text, 100, reference=model).divergence
    assert (found.kl_divergence, found.kl_divergence_error, found.top_token_agreement) == (0, 0, 1)


def test_a_long_windows_logits_are_never_all_in_memory(model):
    window, text = 8192, TEXT * 36
    perplexity(model, text, 1024, 1, model)  # compiles
    tracemalloc.start()
    try:
        perplexity(model, text, window, 1, model)
        assert tracemalloc.get_traced_memory()[1] < window // 2 * tiny.VOCAB * 4
    finally:
        tracemalloc.stop()


def test_another_vocabulary_is_refused(model, folder, tmp_path):
    tokens = list(model.metadata["tokenizer.ggml.tokens"])
    tokens[300] = "other"
    file = open_model(folder)
    gg.save_gguf(tmp_path / "other.gguf", file.tensors, {**file.metadata, "tokenizer.ggml.tokens": tokens})
    with pytest.raises(gg.ArgumentError, match=r"same vocabulary.*token 300 is .* and 'other' in the reference"):
        perplexity(model, TEXT, 100, reference=gg.load(tmp_path / "other.gguf", device="cpu"))
