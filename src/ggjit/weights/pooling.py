"""Turns the hidden states of a text into a vector, as sentence-transformers' modules do, or into a reranker's score."""

from __future__ import annotations

import math
from collections.abc import Callable, Container
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ggjit.errors import ArgumentError, UnsupportedError
from ggjit.ops import Tensor
from ggjit.weights.mapping import Settings

Array = NDArray[np.floating[Any]]
Find = Callable[..., Tensor]  # a tensor by its name and its sizes, of which any may be None

MAX_MODULES = 32
POOLING_TYPES = (None, "mean", "cls", "lasttoken")  # by GGUF's pooling_type
RANK = 4  # the pooling_type of a reranker
SCORE = "cls.output.weight"  # the last layer of its head
ANSWER_KEYS = ("classifier.true_token_id", "classifier.false_token_id")  # of a reranker that scores by its logits
CLASSIFIER_ACTIVATIONS = {"gelu": "GELU", "tanh": "Tanh", "silu": "SiLU", "relu": "ReLU"}
POOLING_CHOICES = {"mean": "mean", "last": "lasttoken", "cls": "cls"}
_LAYER_NORM_EPS = 1e-5  # torch's default, which the module does not let anyone change

# Each takes the (tokens, width) states that count, and their (tokens,) places in the text, from 1.
MODES: dict[str, Callable[[Array, Array], Array]] = {
    "cls": lambda states, _: states[0],
    "max": lambda states, _: states.max(0),
    "mean": lambda states, _: states.mean(0, dtype=np.float64),
    "mean_sqrt_len_tokens": lambda states, _: states.sum(0, dtype=np.float64) / math.sqrt(len(states)),
    "weightedmean": lambda states, places: np.einsum("t,tw->w", places / places.sum(), states),
    "lasttoken": lambda states, _: states[-1],
}
ACTIVATIONS: dict[str, Callable[[Array], Array]] = {
    "Identity": lambda x: x,
    "Tanh": np.tanh,
    "ReLU": lambda x: np.maximum(x, 0),
    "GELU": lambda x: x * (1 + np.vectorize(math.erf)(x / math.sqrt(2))) / 2,
    "Sigmoid": lambda x: (1 + np.tanh(x / 2)) / 2,
    "SiLU": lambda x: x * (1 + np.tanh(x / 2)) / 2,
}


class NoPoolingError(UnsupportedError):
    """The model declares no pooling. The server catches this to give its own advice."""


@dataclass(frozen=True)
class Pooling:
    modes: tuple[str, ...]  # their results are concatenated; empty if the model declares no pooling
    modules: tuple[Callable[[Array], Array], ...]
    normalize: bool
    truncate_dim: int | None
    width: int  # of a vector, before `truncate_dim`
    unit_at_end: bool = False  # after `truncate_dim`, which otherwise leaves a vector shorter
    ranks: bool = False  # the model is a reranker: its vector is one score, or with no `modes` it scores by its logits

    @staticmethod
    def load(settings: Settings, tensors: Container[str], find: Find) -> Pooling:
        """Where a file does not say whether to normalize, vectors get unit length, as from llama.cpp's tools."""

        def array(name: str, *shape: int | None) -> Array:
            return np.array(find(name, *shape).astype("f32").numpy())

        kind = int(settings.choice("pooling_type", *range(RANK + 1)))
        normalize, kept = settings.flag("pooling_normalize", True), settings.count("embed.truncate_dim", 0, least=0)
        if SCORE in tensors:
            return _classifier(settings, tensors, array)
        declared = None if kind == RANK else POOLING_TYPES[kind]
        modes = settings.texts("embed.pooling_modes", MAX_MODULES) or ([declared] if declared else [])
        if not MODES.keys() >= set(modes):
            raise settings.invalid("embed.pooling_modes", modes, f"among {', '.join(MODES)}")
        # llama.cpp has two Dense modules at most, with no activation.
        present = {number: "dense Identity" for number in (2, 3) if f"dense_{number}.weight" in tensors}
        steps = dict(enumerate(settings.texts("embed.modules", MAX_MODULES), 2)) or present
        width, modules = settings.count("embedding_length") * max(len(modes), 1), list[Callable[[Array], Array]]()
        for number, step in steps.items():
            match step.split():
                case ["normalize"]:
                    modules.append(_unit)
                case ["layer_norm"]:
                    gain, shift = (array(f"layer_norm_{number}.{part}", width) for part in ("weight", "bias"))
                    modules.append(partial(_layer_norm, gain, shift))
                case ["dense" | "residual" as form, activation] if activation in ACTIVATIONS:
                    name, residual = f"dense_{number}", form == "residual"
                    matrix = array(f"{name}.weight", None, width)
                    bias = array(f"{name}.bias", len(matrix)) if f"{name}.bias" in tensors else 0.0
                    resizes = residual and len(matrix) != width
                    shortcut = array(f"{name}_residual.weight", *matrix.shape) if resizes else None
                    modules.append(_Dense(matrix, bias, activation, residual, shortcut))
                    width = len(matrix)
                case _:
                    raise UnsupportedError(f"embed.modules in {settings.origin} has {step!r:.80}, which ggjit lacks")
        if kind == RANK and (width != 1 or not modes):
            raise UnsupportedError(f"{settings.origin} sets pooling_type to {RANK}, rank, but the model lacks {SCORE}")
        if kind == RANK or settings.get(ANSWER_KEYS[0]) is not None:
            return Pooling(tuple(modes), tuple(modules), False, None, 1, ranks=True)
        return Pooling(tuple(modes), tuple(modules), normalize, kept or None, width)

    def chosen(self, encoder: bool, pooling: str | None, normalize: bool | None) -> Pooling:
        """Applies a caller's options. As in sentence-transformers, an encoder's default is the mean."""
        if self.ranks:
            raise UnsupportedError("this model is a reranker: it gives scores (Model.rerank), not embeddings")
        modes, width = self.modes, self.width
        if pooling is not None:
            if not isinstance(pooling, str) or pooling.lower() not in POOLING_CHOICES:
                raise ArgumentError(f'pooling must be "mean", "last", "cls" or None, not {pooling!r:.40}')
            if len(modes) > 1 and self.modules:
                raise ArgumentError(f"this model's last modules take {' and '.join(modes)} joined; leave pooling out")
            modes, width = (POOLING_CHOICES[pooling.lower()],), width // max(len(modes), 1)
        if not modes and not encoder:
            raise NoPoolingError(
                "this model generates text and declares no pooling, so it gives no embeddings of its own; "
                'load an embedding model, or give Model.embed pooling="mean" or pooling="last"'
            )
        own = self.normalize and normalize is None
        return replace(self, modes=modes or ("mean",), width=width, normalize=own, unit_at_end=bool(normalize))

    @property
    def size(self) -> int:
        return min(self.width, self.truncate_dim or self.width)

    def rows(self, tokens: int) -> int:
        """How many of a text's last states it needs."""
        return 1 if self.modes == ("lasttoken",) else tokens

    def __call__(self, states: Array, skipped: int = 0) -> Array:
        """(rows, width) to (size,). The first `skipped` tokens of the text are its prompt's, and do not count."""
        skipped = min(skipped, len(states) - 1)
        places = np.arange(skipped, len(states)) + 1.0
        vector: Array = np.concatenate([MODES[mode](states[skipped:], places) for mode in self.modes], dtype=np.float64)
        for module in self.modules:
            vector = module(vector)
        vector = (_unit(vector) if self.normalize else vector)[: self.size]
        return _unit(vector) if self.unit_at_end else vector


@dataclass(frozen=True)
class _Dense:
    matrix: Array
    bias: Array | float
    activation: str
    residual: bool
    shortcut: Array | None  # that the residual goes through, if the size changes

    def __call__(self, x: Array) -> Array:
        y = ACTIVATIONS[self.activation](self.matrix @ (x := x.astype(np.float32)) + self.bias)
        return y + (x if self.shortcut is None else self.shortcut @ x) if self.residual else y


def _classifier(settings: Settings, tensors: Container[str], array: Callable[..., Array]) -> Pooling:
    """llama.cpp's `cls.*` tensors: a square layer and its norm, which decoders lack, and then the score.

    Files may not name the pooling and the activation, but only ModernBERT has the norm, and DistilBERT no token types.
    """
    width, modules = settings.count("embedding_length"), list[Callable[[Array], Array]]()
    square, normed = "cls.weight" in tensors, "cls.norm.weight" in tensors

    def bias(name: str, size: int) -> Array | float:
        return array(f"{name}.bias", size) if f"{name}.bias" in tensors else 0.0

    if square:
        usual = "gelu" if normed else "tanh" if "token_types.weight" in tensors else "relu"
        activation = CLASSIFIER_ACTIVATIONS[settings.choice("classifier.activation", usual, *CLASSIFIER_ACTIVATIONS)]
        modules.append(_Dense(array("cls.weight", width, width), bias("cls", width), activation, False, None))
    elif "token_embd_norm.weight" in tensors:
        raise UnsupportedError(
            f"this reranker has {SCORE} but not cls.weight, the pooler, which llama.cpp's converter drops from BERT; "
            "its scores would be wrong, so load its checkpoint, or convert that with ggjit"
        )
    if normed:
        eps = settings.number("attention.layer_norm_epsilon")
        modules.append(partial(_layer_norm, array("cls.norm.weight", width), bias("cls.norm", width), eps=eps))
    matrix, labels = array(SCORE, None, width), settings.get("classifier.output_labels")
    modules.append(_Dense(matrix, bias("cls.output", len(matrix)), "Identity", False, None))
    if len(matrix) == 2 and labels in (["yes", "no"], ["no", "yes"]):
        modules.append(lambda logits: logits[[labels.index("yes")]] - logits[labels.index("no")])
    elif len(matrix) != 1:
        raise UnsupportedError(f"this model is a classifier with {len(matrix)} labels, and a reranker has one")
    mode = POOLING_TYPES[int(settings.choice("classifier.pooling_type", 1 if normed else 2 if square else 3, 1, 2, 3))]
    return Pooling((str(mode),), tuple(modules), False, None, 1, ranks=True)


def _layer_norm(weight: Array, bias: Array | float, x: Array, eps: float = _LAYER_NORM_EPS) -> Array:
    return np.asarray((x - x.mean()) / math.sqrt(x.var() + eps) * weight + bias)


def _unit(x: Array) -> Array:
    return x / max(float(np.linalg.norm(x)), 1e-12)
