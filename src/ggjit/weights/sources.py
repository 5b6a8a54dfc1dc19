"""Resolves a model's path, hub name, URL or Ollama name to a local file or folder, downloading it if need be."""

import errno
import os
import re
import stat
from dataclasses import replace
from pathlib import Path
from urllib.parse import parse_qs, unquote

from ggjit.errors import ArgumentError, Error, FileError, FormatError, NotFoundError, quoted
from ggjit.gguf import spec
from ggjit.gguf.files import as_path, map_file, unreadable
from ggjit.weights import checkpoint, safetensors
from ggjit.weights.file_choice import gguf_models, has_checkpoint, listed
from ggjit.weights.hub import HubModel, locate
from ggjit.weights.ollama_store import StoredModel, find_model, store_contents

_HOST = r"(?i:(?:https?://)?(?:www\.)?(?:hf|huggingface)\.co/|hf://)"
_REPO = r"(?P<repo>\w[\w.-]*/\w[\w.-]*)"
_REVISION = r"(?P<revision>\w[\w+-]*(?:[./]\w[\w+-]*)*)"
_TAG = r"(?P<tag>[^:@\x00-\x1f]+)"
_NAMES = (rf"{_HOST}?{_REPO}(?:@{_REVISION})?(?::{_TAG})?", rf"{_HOST}?{_REPO}:{_TAG}@{_REVISION}")
_PAGE = (
    rf"{_HOST}{_REPO}(?:/(?:blob|resolve|tree)/(?P<revision>refs/pr/\d+|[^/?#]+)(?:/(?P<file>[^?#]*))?|/)?"
    r"(?:\?(?P<query>[^#]*))?(?:#.*)?"
)


def resolve(source: str | os.PathLike[str], adapter: bool = False) -> Path:
    """The GGUF file or the checkpoint's folder that `find` gives."""
    found = find(source, adapter)
    return found.path if isinstance(found, StoredModel) else found


def find(source: str | os.PathLike[str], adapter: bool = False) -> Path | StoredModel:
    """A path that exists wins, then a name on the hub, then one in Ollama's store."""
    path = as_path(source)
    try:
        return _in_folder(path) if stat.S_ISDIR(path.stat().st_mode) else _lone_file(path)
    except Error:
        raise
    except OSError as error:
        # Windows gives EINVAL for a name with a colon or a question mark.
        absent = isinstance(error, FileNotFoundError | NotADirectoryError) or error.errno == errno.EINVAL
        is_hidden = not path.is_absolute() and not os.path.isdir(os.curdir)  # by a working folder that is shut to us
        if os.path.lexists(path) or not (absent or is_hidden):
            raise unreadable(path, error) from error
    if isinstance(source, str) and (model := hub_model(source.strip())):
        return locate(replace(model, adapter=True)) if adapter else _on_hub(model, source.strip())
    if isinstance(source, str) and not adapter and (stored := find_model(source.strip())):
        return stored
    raise NotFoundError(
        f"{quoted(source if isinstance(source, str) else path)} does not exist; a model is a .gguf file, "
        "a Hugging Face folder, a name like owner/name@revision:tag, or a model's address on huggingface.co"
        f"{store_contents() if isinstance(source, str) and not adapter else ''}"
    )


def _on_hub(model: HubModel, text: str) -> Path | StoredModel:
    """Ollama's copy of a hub model saves a download. Any other model of its store yields to the hub's of that name."""
    if re.match(_HOST, text):
        stored = find_model(text)
        path = locate(model, stored.path if stored else None)
        return stored if stored and path == stored.path else path
    try:
        return locate(model)
    except FileError as error:
        if stored := find_model(text):
            return stored
        if contents := store_contents():
            raise type(error)(f"{error}{contents}") from None
        raise


def hub_model(text: str) -> HubModel | None:
    if page := re.fullmatch(_PAGE, text, re.ASCII):
        revision = unquote(page["revision"] or "main")
        file = parse_qs(page["query"]).get("show_file_info", [unquote(page["file"] or "")])[0].rstrip("/")
        is_tag = file and ("/" in file or not file.endswith((*checkpoint.SUFFIXES, ".md")))
        return HubModel(page["repo"], revision, file if is_tag else None) if re.fullmatch(_REVISION, revision) else None
    name = next(filter(None, (re.fullmatch(form, text, re.ASCII) for form in _NAMES)), None)
    if name is None or (name["repo"] == text and text.lower().endswith((".gguf", ".safetensors", *checkpoint.PICKLES))):
        return None
    tag = None if (name["tag"] or "").lower() == "latest" else name["tag"]  # Ollama's word for the default
    return HubModel(name["repo"], name["revision"] or "main", tag)


def _lone_file(path: Path) -> Path:
    """The file, unless its name shows that it is part of a checkpoint. The GGUF reader judges all else by content."""
    if path.name in (checkpoint.CONFIG, safetensors.INDEX, checkpoint.PEFT_CONFIG) or path.suffix == ".safetensors":
        with map_file(path) as data:
            if data[:4] == spec.MAGIC:
                return path
        checkpoint.check_listing(os.listdir(path.parent), f"the folder of {quoted(path)}")
        raise FormatError(
            f"{quoted(path)} is one file of a safetensors checkpoint; give its folder, {quoted(path.parent)}"
        )
    return path


def _in_folder(folder: Path) -> Path:
    """The folder if it is a checkpoint, or else the one GGUF model in it."""
    names = os.listdir(folder)
    models = gguf_models(names)
    if has_checkpoint(names) or not models:
        return folder
    if len(models) > 1:
        raise ArgumentError(f"{quoted(folder)} holds several models, so name one: {listed(models)}")
    return folder / models[0]
