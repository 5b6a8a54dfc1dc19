"""The file from which an interrupted run goes on. It records what the run depends on, so that no other resumes it."""

from __future__ import annotations

import hashlib
import json
import os
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from ggjit.errors import FileError, FormatError, quoted
from ggjit.gguf import GGUF, save_gguf
from ggjit.training.adam import State
from ggjit.training.examples import Example
from ggjit.weights.checkpoint import ModelFile, own_files

SUFFIX = ".checkpoint"
_KEY, _ROWS = "training.checkpoint", ("parameters", "means", "squares")


def model_digest(file: ModelFile) -> str:
    """Of its files' content, so that a model may be moved or downloaded again."""
    digest = hashlib.sha256()
    for path in file.paths:
        weights = [each for each in own_files(path) if each.suffix == ".safetensors" or each.name == "config.json"]
        for each in sorted(weights) if path.is_dir() else [path]:
            with each.open("rb") as stream:
                digest.update(hashlib.file_digest(stream, "sha256").digest())
    return digest.hexdigest()


def data_digest(examples: Iterable[Example]) -> str:
    """Of the tokens, so that it follows the tokenizer and the template, and not how the file was saved."""
    digest = hashlib.sha256()
    for example in examples:
        for sample in example:
            digest.update(
                f"{len(example)} {len(sample.ids)}".encode() + sample.ids.tobytes() + sample.labelled.tobytes()
            )
    return digest.hexdigest()


@dataclass(frozen=True)
class Checkpoint:
    path: Path
    run: Mapping[str, Any]  # what the result depends on, by the name that a message gives it

    def read(self, overwrite: bool) -> tuple[State, dict[str, Any]] | None:
        """The state and the losses so far. Another run's is an error, unless it may be overwritten."""
        if not os.path.lexists(self.path):
            return None
        try:
            file = GGUF(self.path)
            saved = json.loads(file.metadata[_KEY])
            if not (changed := [name for name, value in self.run.items() if saved["run"].get(name) != value]):
                return State(saved["step"], np.stack([file.tensors[name].numpy() for name in _ROWS])), saved["losses"]
            reason = f"is from a run that differs in its {' and '.join(changed)}"
        except (FormatError, KeyError, ValueError):
            reason = "is not a checkpoint, or is damaged"
        if overwrite:
            return None
        raise FileError(f"{quoted(self.path)} {reason}; delete it, choose another output, or pass --overwrite")

    def write(self, state: State, losses: Mapping[str, Any]) -> None:
        saved = json.dumps({"run": self.run, "step": state.step, "losses": losses})
        save_gguf(self.path, dict(zip(_ROWS, state.values, strict=True)), {_KEY: saved})
