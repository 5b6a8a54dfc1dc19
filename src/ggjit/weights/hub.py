"""Finds a Hugging Face model in huggingface_hub's cache, or has that library download it.

Which file a tag such as Q4_K_M means depends on all the files of the repository, so each listing is saved. With a saved
listing, a warm start also avoids importing huggingface_hub's client, which would make it a fifth slower.
"""

import contextlib
import hashlib
import json
import warnings
from collections.abc import Callable, Collection, Iterable
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from ggjit.errors import Error, FileError, NotFoundError, quoted
from ggjit.gguf.files import replacing
from ggjit.gguf.reader import shard_names
from ggjit.weights import checkpoint, safetensors
from ggjit.weights.file_choice import VOCABULARIES, choose_gguf, gguf_models, has_checkpoint, settings_files
from ggjit.weights.mmproj import PROCESSOR_FILES
from ggjit.weights.sentence_modules import MODULES, module_files, read_modules, transformer_prefix


@dataclass(frozen=True)
class HubModel:
    repo: str
    revision: str
    tag: str | None
    adapter: bool = False  # whether an adapter is wanted, and not a model


def locate(model: HubModel, copy: Path | None = None) -> Path:
    """The model's file or folder. One that is whole in the cache is used with no network call, and is not updated.

    `copy` is the same model elsewhere on this machine, which serves in place of a download.
    """
    saved = Listings(model.repo)
    if saved.is_current(model.revision) and (path := _first_complete(model, saved.of(model.revision))):
        return path
    if path := find_cached(model) or copy:
        return path

    from ggjit.weights import hub_client

    try:
        commit, names = hub_client.listing(model.repo, model.revision)
    except FileError:
        if path := guess_cached(model):
            warnings.warn(f"the hub cannot confirm that {quoted(path)} is the model meant, and whole", stacklevel=1)
            return path
        raise
    return download(model, commit, names)


def find_cached(model: HubModel, record: bool = True) -> Path | None:
    """The model, if the cache surely holds all of it. `record` saves what the name means, for the next start."""
    from ggjit.weights import hub_client

    saved, current = Listings(model.repo), []
    if snapshot := hub_client.cached_snapshot(model.repo, model.revision):  # perhaps another program's download
        names = saved.names.get(str(snapshot)) or hub_client.cached_listing(model.repo, snapshot.name)
        if names := names or _checkpoint_in(model.repo, snapshot, sure=True):
            current.append((snapshot, names))
            if record:
                saved.add(model.revision, snapshot, names)
        elif model.tag in (files := _files(snapshot)):  # a file's name needs no listing
            current.append((snapshot, files))
    return _first_complete(model, current + saved.of(model.revision))


def guess_cached(model: HubModel) -> Path | None:
    """What seems to be the model, in a snapshot that has no listing. Call it after `find_cached`."""
    return _first_complete(model, ((each, _guess_listing(model.repo, each)) for each in unlisted_snapshots(model)))


def unlisted_snapshots(model: HubModel) -> list[Path]:
    from ggjit.weights import hub_client

    found, saved = [hub_client.cached_snapshot(model.repo, model.revision)], Listings(model.repo)
    if model.revision == "main":  # earlier releases wrote no refs, so their downloads look like pinned commits
        found += hub_client.snapshots_without_refs(model.repo)
    return [each for each in found if each and str(each) not in saved.names]


def download(model: HubModel, commit: str, names: list[str]) -> Path:
    """Fetches what the cache lacks of the model, from the commit whose files are `names`."""
    from ggjit.weights import hub_client

    saved = Listings(model.repo)

    def fetch(name: str) -> Path:
        if name not in names:
            raise NotFoundError(f"{model.repo} lacks its own file {quoted(name)}; tell its owner, or use another copy")
        path = hub_client.download(model.repo, commit, name)  # all from one commit, even if the repository changes
        hub_client.update_ref(model.repo, model.revision, commit)
        saved.add(model.revision, path.parents[name.count("/")], names)
        return path

    return _gather(model, names, fetch, check=True)


def _gather(model: HubModel, names: Collection[str], fetch: Callable[[str], Path], check: bool = False) -> Path:
    """Calls `fetch` for each file of the model. With `check`, an unsupported config is refused before the weights."""
    if model.adapter and model.tag is None and (checkpoint.PEFT_CONFIG in names or not gguf_models(names)):
        checkpoint.check_peft_listing(names, model.repo)
        fetch(checkpoint.PEFT_CONFIG)
        return fetch(checkpoint.PEFT_WEIGHTS).parent
    if model.tag is not None or (gguf_models(names) and not has_checkpoint(names)):
        first, *_ = map(fetch, choose_gguf(names, model.repo, model.tag))
        return first
    checkpoint.check_listing(names, model.repo)
    if transformer_prefix(names):
        return {name: fetch(name) for name in module_files(names)}[MODULES].parent
    folder = fetch(checkpoint.CONFIG).parent
    for name in settings_files(names):
        fetch(name)
    if check:
        checkpoint.map_config(folder, read_modules(folder).pooled)
        for name in PROCESSOR_FILES:  # a snapshot that lacks them still serves for text
            if name in names and checkpoint.read_config(folder).get("vision_config"):
                fetch(name)
    if safetensors.WEIGHTS not in names:
        fetch(safetensors.INDEX)
    for name in safetensors.weight_files(folder):  # last, so that having them all means having everything
        fetch(name)
    return folder


def repository_of(path: Path) -> tuple[str, list[str], Callable[[str], Path]] | None:
    """For a file or folder that `locate` gave: its name there, all the names of its repository, and their download."""
    for snapshot in (each for each in (path, *path.parents) if each.parent.name == "snapshots"):
        repo = snapshot.parents[1].name.removeprefix("models--").replace("--", "/", 1)
        if names := Listings(repo).names.get(str(snapshot)):
            return path.relative_to(snapshot).as_posix(), names, partial(_fetch_missing, repo, snapshot)
    return None


def _fetch_missing(repo: str, snapshot: Path, name: str) -> Path:
    if (snapshot / name).exists():
        return snapshot / name
    from ggjit.weights import hub_client

    return hub_client.download(repo, snapshot.name, name)


def _first_complete(model: HubModel, snapshots: Iterable[tuple[Path, list[str]]]) -> Path | None:
    """The model from the first snapshot that holds all of it. A file enters a snapshot only once it is complete."""
    for snapshot, names in snapshots:
        with contextlib.suppress(Error, OSError):  # a faulty snapshot is skipped, and the hub is asked
            return _gather(model, names, partial(_existing_file, snapshot))
    return None


def _existing_file(snapshot: Path, name: str) -> Path:
    (snapshot / name).stat()
    return snapshot / name


def _files(snapshot: Path) -> list[str]:
    return [path.relative_to(snapshot).as_posix() for path in snapshot.rglob("*") if path.is_file()]


def _guess_listing(repo: str, snapshot: Path) -> list[str]:
    """Guesses a snapshot's listing from its files: a complete checkpoint, and complete GGUF models."""
    files = set(_files(snapshot))
    return _checkpoint_in(repo, snapshot) + [name for name in gguf_models(files) if files.issuperset(shard_names(name))]


def _checkpoint_in(repo: str, snapshot: Path, sure: bool = False) -> list[str]:
    """The files of a checkpoint that has no listing, or none if a file that changes its results may be missing.

    For example, transformers fetches an encoder without its pooling. `sure` also asks for files that most models have.
    """
    from ggjit.weights import hub_client

    names = [name for name in _files(snapshot) if not name.lower().endswith(".gguf")]
    try:
        metadata = checkpoint.read_checkpoint(snapshot).metadata
    except Error:
        return []
    prefix = transformer_prefix(names)
    wanted = [MODULES] if metadata.get(f"{metadata['general.architecture']}.attention.causal") is False else []
    if sure:
        wanted.append(f"{prefix}tokenizer_config.json")
    if sure and MODULES in names:
        wanted += [f"{prefix}sentence_bert_config.json", "config_sentence_transformers.json"]
    complete = all(name in names or hub_client.is_known_absent(repo, snapshot.name, name) for name in wanted)
    return names if complete and any(prefix + name in names for name in VOCABULARIES) else []


class Listings:
    """The names of all the files in each snapshot of a repository, and the snapshots that each revision has meant."""

    def __init__(self, repo: str) -> None:
        from huggingface_hub import constants  # which, unlike the client, is quick to import

        key = hashlib.sha256(ascii((Path(constants.HF_HUB_CACHE).absolute(), repo)).encode()).hexdigest()[:32]
        self._path = Path(constants.HF_ASSETS_CACHE) / "ggjit" / "listings" / f"{key}.json"
        self.names: dict[str, list[str]] = {}
        self._revisions: dict[str, list[str]] = {}  # newest first
        self._stamps: dict[str, int] = {}
        with contextlib.suppress(OSError, ValueError, TypeError):
            self.names, self._revisions, self._stamps = map(dict, json.loads(self._path.read_bytes()))

    def of(self, revision: str) -> list[tuple[Path, list[str]]]:
        return [(Path(snapshot), self.names[snapshot]) for snapshot in self._revisions.get(revision, ())]

    def revisions_of(self, commit: str) -> set[str]:
        return {name for name, meant in self._revisions.items() if any(Path(each).name == commit for each in meant)}

    def is_current(self, revision: str) -> bool:
        """Whether the repository's cache is as it was, so that no other program can have moved the revision."""
        with contextlib.suppress(OSError, LookupError):
            return self._stamps[revision] == _last_change(self.of(revision)[0][0])
        return False

    def add(self, revision: str, snapshot: Path, names: list[str]) -> None:
        self.names[str(snapshot)] = names
        self._revisions[revision] = list(dict.fromkeys([str(snapshot), *self._revisions.get(revision, ())]))
        with contextlib.suppress(OSError):  # a read-only cache serves all the same
            self._stamps[revision] = _last_change(snapshot)
            self._path.parent.mkdir(parents=True, exist_ok=True)
            with replacing(self._path) as file:
                file.write(json.dumps([self.names, self._revisions, self._stamps]).encode())


def _last_change(snapshot: Path) -> int:
    return max(folder.stat().st_mtime_ns for folder in snapshot.parents[1].iterdir())
