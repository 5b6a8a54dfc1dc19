"""Perplexity, measured as llama.cpp's tool measures it, so that the figures can be compared."""

import math
from dataclasses import dataclass

import numpy as np

from ggjit.errors import ArgumentError, FormatError
from ggjit.model import Model
from ggjit.system.progress import track

SHORTEST = 4  # tokens: fewer leave nothing to score


@dataclass(frozen=True)
class Perplexity:
    perplexity: float
    standard_error: float
    windows: int
    window_tokens: int
    scored_tokens: int
    total_tokens: int  # what is left after the last whole window is not scored


def perplexity(model: Model, text: str, window: int, most_windows: int | None = None) -> Perplexity:
    """Cuts the text into windows, and scores the second half of each. A shorter text is one window."""
    ids = model.tokenizer.encode(text)
    size = min(window, len(ids))
    if size < SHORTEST:
        raise ArgumentError(f"perplexity needs {SHORTEST} tokens, but the text has {len(ids)} and a window {window}")
    start_of_text = [token for token in model.tokenizer.encode("") if token == model.tokenizer.bos]
    starts = range(0, len(ids) - size + 1, size)[:most_windows]
    windows = [start_of_text + ids[start + len(start_of_text) : start + size] for start in starts]
    losses = -np.concatenate([model.log_probs(tokens, size // 2 + 1) for tokens in track(windows, "Scoring")])
    if not np.isfinite(losses).all():
        raise FormatError("the model's logits are not finite; its weights may be damaged")
    value = float(np.exp(losses.mean()))
    error = value * float(losses.std()) / math.sqrt(max(len(losses) - 1, 1))
    return Perplexity(value, error, len(windows), size, len(losses), len(ids))
