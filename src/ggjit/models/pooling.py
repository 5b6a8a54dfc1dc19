"""How the states of a text's tokens become one vector, in sentence-transformers' terms and in GGUF's."""

from __future__ import annotations

import os
import re
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ggjit.errors import ArgumentError, FormatError, UnsupportedError
from ggjit.gguf.files import quoted
from ggjit.models.mapping import Config
from ggjit.text.json_files import read_json

MODULES = "modules.json"
POOLING_FILE = re.compile(r"[0-9]{1,4}_Pooling/config\.json")
NONE, MEAN, FIRST, LAST = range(4)  # GGUF's pooling_type
_MODES = {"mean": MEAN, "mean_tokens": MEAN, "cls": FIRST, "cls_token": FIRST, "lasttoken": LAST}
_CHOICES = {"mean": MEAN, "last": LAST, "cls": FIRST}


class NoPoolingError(UnsupportedError):
    """Its own class, since the remedy differs in a server."""


@dataclass(frozen=True)
class Pooling:
    kind: int
    normalize: bool

    @staticmethod
    def read(metadata: Mapping[str, Any], encoder: bool, chosen: str | None, normalize: bool | None) -> Pooling:
        """The model's own, but for what is chosen. An encoder with none takes the mean, as in sentence-transformers.

        Only ggjit's files record normalization. Others' vectors get unit length, as from llama.cpp's tools.
        """
        settings, name = Config(metadata, "the model's metadata"), metadata["general.architecture"]
        chosen = chosen.lower() if isinstance(chosen, str) else chosen
        if chosen is not None and (not isinstance(chosen, str) or chosen not in _CHOICES):
            raise ArgumentError(f'pooling must be "mean", "last", "cls" or None, not {chosen!r:.40}')
        kind = _CHOICES[chosen] if chosen else settings.choice(f"{name}.pooling_type", NONE, MEAN, FIRST, LAST)
        if kind == NONE and not encoder:
            raise NoPoolingError(
                "this model generates text and declares no pooling, so it gives no embeddings of its own; "
                'load an embedding model, or give Model.embed pooling="mean" or pooling="last"'
            )
        unit = settings.flag(f"{name}.pooling_normalize", True) if normalize is None else bool(normalize)
        return Pooling(kind or MEAN, unit)

    def rows(self, tokens: int) -> int:
        """How many of a text's last states it needs."""
        return 1 if self.kind == LAST else tokens

    def __call__(self, states: NDArray[np.float32]) -> NDArray[np.float32]:
        """(rows, width) to (width,)."""
        vector = (states if self.kind == MEAN else states[:1]).mean(0, dtype=np.float64)
        return np.asarray(vector / max(np.linalg.norm(vector), 1e-12) if self.normalize else vector, np.float32)


def pooling_settings(folder: Path) -> dict[str, Any]:
    """The metadata, less the architecture's prefix, for the modules that a folder declares after its transformer."""
    if not os.path.lexists(folder / MODULES):
        return {}
    modules = read_json(folder / MODULES, kind=list)
    if not all(isinstance(each, dict) and isinstance(each.get("type"), str) for each in modules):
        raise FormatError(f"{quoted(folder / MODULES)} lists a module that has no type")
    kinds = [each["type"].rpartition(".")[2] for each in modules]
    if kinds not in (["Transformer", "Pooling"], ["Transformer", "Pooling", "Normalize"]):
        raise UnsupportedError(
            f"{quoted(folder / MODULES)} lists {kinds!r:.200}; ggjit has a Transformer, its Pooling, and Normalize"
        )
    if not POOLING_FILE.fullmatch(name := f"{modules[1].get('path')}/config.json"):
        raise FormatError(f"{quoted(folder / MODULES)} has its pooling in {name!r:.80}, not in a folder like 1_Pooling")
    config, old = read_json(folder / name), "pooling_mode_"
    modes = config.get("pooling_mode") or [
        key.removeprefix(old) for key in config if key.startswith(old) and config[key]
    ]
    match modes:
        case str(mode) | [str(mode)] if mode in _MODES:
            return {"pooling_type": _MODES[mode], "pooling_normalize": "Normalize" in kinds}
    raise UnsupportedError(f"{quoted(folder / name)} pools by {modes!r:.80}; ggjit has one of mean, cls and lasttoken")
