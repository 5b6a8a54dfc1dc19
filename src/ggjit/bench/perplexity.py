"""Perplexity and KL divergence, measured as llama.cpp's tool measures them, so that the figures can be compared."""

import itertools
import math
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from ggjit.errors import ArgumentError, FormatError
from ggjit.model import Model
from ggjit.system.progress import track

SHORTEST = 4  # tokens: fewer leave nothing to score
FEWEST_RUNS = 8  # whose means give a standard error


@dataclass(frozen=True)
class Divergence:
    """How a model's predictions differ from a reference's. Each `_error` is a standard error."""

    kl_divergence: float  # KL(reference || model), in nats for each token
    kl_divergence_error: float
    kl_divergence_p99: float
    top_token_agreement: float  # the share of positions at which both find the same token likeliest
    top_token_agreement_error: float
    reference_perplexity: float


@dataclass(frozen=True)
class Perplexity:
    perplexity: float
    standard_error: float
    windows: int
    window_tokens: int
    scored_tokens: int
    total_tokens: int  # what is left after the last whole window is not scored
    divergence: Divergence | None = None


def cut_windows(model: Model, ids: list[int], size: int, most: int | None = None) -> list[list[int]]:
    """The whole windows of `size` tokens. Each begins with the start-of-text token, if the model's texts do."""
    start_of_text = [token for token in model.tokenizer.encode("") if token == model.tokenizer.bos]
    starts = range(0, len(ids) - size + 1, size)[:most]
    return [start_of_text + ids[start + len(start_of_text) : start + size] for start in starts]


def perplexity(
    model: Model, text: str, window: int, most_windows: int | None = None, reference: Model | None = None
) -> Perplexity:
    """Cuts the text into windows, and scores the second half of each. A shorter text is one window."""
    if reference:
        _check_same_vocabulary(model, reference)
    ids = model.tokenizer.encode(text)
    size = min(window, len(ids))
    if size < SHORTEST:
        raise ArgumentError(f"perplexity needs {SHORTEST} tokens, but the text has {len(ids)} and a window {window}")
    windows, start, divergence = cut_windows(model, ids, size, most_windows), size // 2 + 1, None
    if reference:
        scores = [np.array(list(_compare(model, reference, each, start))) for each in track(windows, "Comparing")]
        losses, reference_losses, kl, same = np.concatenate(scores).T
        divergence = Divergence(
            *_mean_and_error(kl, len(windows)),
            float(np.quantile(kl, 0.99)),
            *_mean_and_error(same, len(windows)),
            float(np.exp(reference_losses.mean())),
        )
    else:
        losses = -np.concatenate([model.log_probs(tokens, start) for tokens in track(windows, "Scoring")])
    if not np.isfinite(losses).all():
        raise FormatError("the model's logits are not finite; its weights may be damaged")
    value = float(np.exp(losses.mean()))
    error = value * float(losses.std()) / math.sqrt(max(len(losses) - 1, 1))
    return Perplexity(value, error, len(windows), size, len(losses), len(ids), divergence)


def _check_same_vocabulary(model: Model, reference: Model) -> None:
    ours, theirs = (each.metadata.get("tokenizer.ggml.tokens", ()) for each in (model, reference))
    if model.vocab_size != reference.vocab_size:
        difference = f"the model has {model.vocab_size:,} tokens and the reference {reference.vocab_size:,}"
    else:
        pairs = enumerate(itertools.zip_longest(ours, theirs))
        found = (
            f"token {at} is {a!r:.40} in the model and {b!r:.40} in the reference" for at, (a, b) in pairs if a != b
        )
        difference = next(found, "")
    if difference:
        raise ArgumentError(f"only models with the same vocabulary can be compared, but {difference}")


def _compare(model: Model, reference: Model, tokens: list[int], start: int) -> Iterator[tuple[float, ...]]:
    """For each of `tokens[start:]`: the two models' losses, the KL divergence, and whether their top tokens agree."""
    rows = (_log_softmax_rows(each, tokens, start) for each in (model, reference))
    for token, ours, theirs in zip(tokens[start:], *rows, strict=True):
        kl = float((np.exp(theirs) * (theirs - ours)).sum())
        yield -ours[token], -theirs[token], max(kl, 0.0), float(ours.argmax() == theirs.argmax())


def _log_softmax_rows(model: Model, tokens: list[int], start: int) -> Iterator[NDArray[np.float64]]:
    """Only one batch of logits is held at a time, however long the window is."""
    model._require_decoder()
    tokens, scales = model._inputs.check_ids(tokens, "a window"), model.adapters.scales(None, None)
    for logits in model._prefiller.chunks(tokens[:-1], len(tokens) - start, len(tokens), scales):
        for row in logits:
            shifted = np.subtract(row, row.max(), dtype=np.float64)
            yield shifted - math.log(np.exp(shifted).sum())


def _mean_and_error(values: NDArray[np.float64], windows: int) -> tuple[float, float]:
    """A window's tokens are correlated, so the error comes from the scatter of whole windows' means."""
    means = [run.mean() for run in np.array_split(values, min(max(windows, FEWEST_RUNS), len(values)))]
    return float(values.mean()), float(np.std(means)) / math.sqrt(max(len(means) - 1, 1))
