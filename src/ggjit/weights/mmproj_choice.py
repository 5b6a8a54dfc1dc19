"""Finds a model's image encoder: in its checkpoint, or in the `mmproj` file beside it or in its hub repository.

A folder may hold several models. A fine-tune's encoder has the shapes of its base's, so names must agree too.
"""

import os
import posixpath
import re
from collections.abc import Callable, Collection
from pathlib import Path

from ggjit.errors import FormatError, UnsupportedError, quoted
from ggjit.weights.checkpoint import ModelFile
from ggjit.weights.file_choice import gguf_models, listed
from ggjit.weights.hub import repository_of
from ggjit.weights.mmproj import PROCESSOR_FILES, misfit, read_mmproj, read_tower, tower_of

# The words of a file's name that do not tell one model from another.
_PLAIN_WORD = re.compile(r"mmproj|model|ggml|gguf|ud|i1|b?fp?(16|32)|[it]?q\d(_\w+)?|mxfp4(_moe)?|\d{5}|of")
_PREFERRED = ("bf16", "f16", "f32", "q8_0")
REMEDY = "give it with --mmproj or mmproj="


class TextOnlyError(UnsupportedError):
    """The model has no image encoder that can be found."""


def find_tower(model: ModelFile) -> ModelFile:
    path = model.paths[0]
    on_hub = repository_of(path)
    if path.is_dir():
        if not (path / "config.json").exists() or not (tower := tower_of(path)):
            raise TextOnlyError("this model takes only text: it has no image encoder")
        if on_hub:
            for name in set(PROCESSOR_FILES).intersection(on_hub[1]):
                on_hub[2](name)
        return read_tower(path, tower)
    if on_hub:
        return _choose(model, *on_hub, alone=True)
    names = os.listdir(path.parent) if os.access(path.parent, os.R_OK) else []
    alone = all(_words(each) == _words(path.name) for each in gguf_models(names))
    return _choose(model, path.name, names, path.parent.joinpath, alone)


def mmproj_path(model: Path) -> Path:
    """Where `convert` writes the encoder of a model, as llama.cpp's converter does."""
    return model.with_name(f"mmproj-{model.name}")


def _choose(model: ModelFile, own: str, names: Collection[str], fetch: Callable[[str], Path], alone: bool) -> ModelFile:
    """A file that is named after no model serves if the model is `alone`, or if the two record the same name."""

    def preference(name: str) -> tuple[object, ...]:
        words = re.split(r"[-./]", name.lower())
        kind = next((at for at, each in enumerate(_PREFERRED) if each in words), len(_PREFERRED))
        beside = posixpath.dirname(name) == posixpath.dirname(own)
        return not beside, posixpath.basename(name) != mmproj_path(Path(own)).name, not _words(name), kind, name

    found = [each for each in names if re.search(r"(?i)(^|/)(?!\._)[^/]*mmproj[^/]*\.gguf$", each)]
    for name in sorted(found, key=preference):
        named = bool(_words(name)) and _words(name) == _words(own)
        try:
            tower = read_mmproj(fetch(name))
            if misfit(model.metadata, tower.metadata):
                continue
        except (FormatError, UnsupportedError):
            if named or (alone and len(found) == 1):
                raise
            continue
        ours, theirs = (_words(str(each.metadata.get("general.name", ""))) for each in (model, tower))
        written_for_it = posixpath.basename(name) == mmproj_path(Path(own)).name
        if named or written_for_it or (not _words(name) and alone and not (ours and theirs and ours != theirs)):
            return tower
        if ours and ours == theirs and (alone or not any(_words(name) == _words(each) for each in gguf_models(names))):
            return tower
    if found:
        raise TextOnlyError(
            f"this model takes only text, as none of {listed(sorted(found))} is surely its own; {REMEDY}"
        )
    raise TextOnlyError(
        f"this model takes only text: {quoted(own)} has no mmproj file beside it; if there is one, {REMEDY}"
    )


def _words(name: str) -> list[str]:
    words = re.split(r"[-. ]|(?<![a-z\d])_|_(?=mmproj|b?f16|f32|q\d)|(?<=mmproj)_", posixpath.basename(name).lower())
    return [each for word in words if not _PLAIN_WORD.fullmatch(word) for each in word.split("_") if each]
