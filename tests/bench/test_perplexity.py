import numpy as np
import pytest
from support import numpy_llama, scripted, tiny

import ggjit as gg
from ggjit.bench.perplexity import perplexity
from ggjit.weights.convert import open_model

TEXT = "".join(np.random.RandomState(0).choice(list("0123456789+-*"), 230))  # a token a character


def numpy_log_probs(folder, ids):
    file = open_model(folder)
    logits = numpy_llama.logits(file.metadata, {name: x.numpy() for name, x in file.tensors.items()}, ids)
    return np.log(np.exp(logits) / np.exp(logits).sum(1, keepdims=True))[np.arange(len(ids) - 1), ids[1:]]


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
