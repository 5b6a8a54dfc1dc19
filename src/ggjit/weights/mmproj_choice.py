"""Finds a model's image encoder: in its checkpoint, or in the `mmproj` file beside it or in its hub repository.

A folder may hold several models. A fine-tune's encoder has the shapes of its base's, so names must agree too.
"""

import contextlib
import os
import posixpath
import re
from collections.abc import Callable, Collection, Iterable, Mapping
from pathlib import Path
from typing import Any

from ggjit.errors import FormatError, UnsupportedError, quoted
from ggjit.weights.checkpoint import CONFIG, ModelFile
from ggjit.weights.file_choice import gguf_models, listed
from ggjit.weights.hub import repository_of
from ggjit.weights.mmproj import PROCESSOR_FILES, misfit, read_mmproj, read_tower, tower_of, towers

# The words of a file's name that do not tell one model from another.
_PLAIN_WORD = re.compile(r"mmproj|model|ggml|gguf|ud|i1|b?fp?(16|32)|[it]?q\d(_\w+)?|mxfp4(_moe)?|\d{5}|of")
_PREFERRED = ("bf16", "f16", "f32", "q8_0")
_MMPROJ = re.compile(r"(?i)(?!\._).*mmproj.*\.gguf")
REMEDY = "if it has one, give it with --mmproj or mmproj="


class TextOnlyError(UnsupportedError):
    """The model has no image encoder that can be found."""


def stamps(paths: Iterable[Path], strict: bool = False) -> list[tuple[int, ...]]:
    """What changes when the weights at these paths are written again; if `strict`, even with the old dates."""
    found = list[tuple[int, ...]]()
    for path in paths:
        with contextlib.suppress(OSError):
            for status in map(os.stat, sorted(path.glob("*.safetensors")) if path.is_dir() else [path]):
                found.append((status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns * strict))
    return found


def find_tower(model: Mapping[str, Any], path: Path) -> ModelFile:
    """`model` is the metadata of the model at `path`."""
    on_hub = repository_of(path)
    if path.is_dir():
        if not (path / CONFIG).exists() or not (tower := tower_of(path)):
            raise TextOnlyError("this model takes only text: it has no image encoder")
        if on_hub:
            for name in set(PROCESSOR_FILES).intersection(on_hub[1]):
                on_hub[2](name)
        return read_tower(path, tower)
    if not any(model["general.architecture"] in each.decoders for each in towers()):
        raise TextOnlyError(f"ggjit takes only text with a model of the architecture {model['general.architecture']!r}")
    names = os.listdir(path.parent) if os.access(path.parent, os.R_OK) else []
    return _choose(model, *(on_hub or (path.name, names, path.parent.joinpath)), on_hub=bool(on_hub))


def mmproj_path(model: Path) -> Path:
    """Where `convert` writes the encoder of a model, as llama.cpp's converter does."""
    return model.with_name(f"mmproj-{model.name}")


def _choose(
    model: Mapping[str, Any], own: str, names: Collection[str], fetch: Callable[[str], Path], on_hub: bool
) -> ModelFile:
    """In a repository of one model, any file that fits is its own. Elsewhere the names must show it."""
    others = [words for each in gguf_models(names) if (words := _words(each)) != _words(own)]
    written = mmproj_path(Path(own)).name

    def preference(name: str) -> tuple[object, ...]:
        kind = next(
            (at for at, each in enumerate(_PREFERRED) if each in re.split("[-./]", name.lower())), len(_PREFERRED)
        )
        elsewhere = posixpath.dirname(name) != posixpath.dirname(own)
        return _words(name) != _words(own), elsewhere, on_hub or posixpath.basename(name) != written, kind, name

    found = sorted((each for each in names if _MMPROJ.fullmatch(posixpath.basename(each))), key=preference)
    for name in (each for each in found if not (_words(each) and _words(each) in others)):
        named = name == written or _words(name) == _words(own) != []
        try:
            tower = read_mmproj(fetch(name))
            if misfit(model, tower.metadata):
                continue
        except (FormatError, UnsupportedError):
            if named or (not others and len(found) == 1):
                raise
            continue
        ours, theirs = (_words(str(each.get("general.name", ""))) for each in (model, tower.metadata))
        agree = ours == theirs if ours and theirs else named or not (others or _words(name))
        if agree or (on_hub and (named or not others)):
            return tower
    if found:
        raise TextOnlyError(f"this model takes only text: none of {listed(found)} is surely its own; {REMEDY}")
    raise TextOnlyError(f"this model takes only text: {quoted(own)} has no mmproj file beside it; {REMEDY}")


def _words(name: str) -> list[str]:
    words = re.split(r"[-. ]|(?<![a-z\d])_|_(?=mmproj|b?f16|f32|q\d)|(?<=mmproj)_", posixpath.basename(name).lower())
    return [each for word in words if not _PLAIN_WORD.fullmatch(word) for each in word.split("_") if each]
