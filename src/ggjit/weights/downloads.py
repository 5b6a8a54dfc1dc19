"""Pulls, lists and removes the models in huggingface_hub's cache. A name means here what it means to `load`."""

import contextlib
import os
import warnings
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from pathlib import Path

from huggingface_hub import CachedFileInfo, CachedRepoInfo, CachedRevisionInfo

from ggjit.errors import ArgumentError, Error, FileError, NotFoundError, UnsupportedError, quoted
from ggjit.gguf.reader import shard_names
from ggjit.weights import hub, hub_client
from ggjit.weights.convert import open_model
from ggjit.weights.file_choice import choose_gguf, gguf_models, has_checkpoint, listed, tags_for
from ggjit.weights.hub import HubModel, Listings
from ggjit.weights.ollama_store import find_model, stored_names
from ggjit.weights.sources import hub_model


@dataclass(frozen=True)
class LocalModel:
    name: str
    size: int  # bytes
    store: str  # "hub" or "ollama"
    path: str


def pull(source: str, mmproj: bool = True) -> Path:
    """Downloads the model as it is on the hub now, and the image encoder that its first image would fetch."""
    model = _named(source, "there is nothing to download")
    try:
        commit, names = hub_client.listing(model.repo, model.revision)
    except FileError:
        if not (path := hub.find_cached(model)):
            raise
        warnings.warn(f"{quoted(source)} is downloaded, but the hub cannot say if it is the latest", stacklevel=1)
    else:
        path = hub.download(model, commit, names)
    tower = open_model(path).mmproj
    if mmproj and tower:
        with contextlib.suppress(UnsupportedError, NotFoundError):  # it takes only text
            tower()
    return path


def local_models() -> list[LocalModel]:
    """The models that are whole and that ggjit can read. It makes no network call."""
    cache, found = hub_client.scan_cache(), list[LocalModel]()
    for fault in cache.warnings:
        if "models--" in str(fault):
            warnings.warn(f"a damaged repository is left out: {fault}", stacklevel=1)
    for repo in cache.repos:
        if repo.repo_type == "model":
            found += _models_in(repo)
    for name in stored_names():
        with contextlib.suppress(Error):
            if stored := find_model(name):
                blobs = {blob for each in stored.layers.values() for blob in each if blob.exists()}
                found.append(LocalModel(name, sum(blob.stat().st_size for blob in blobs), "ollama", str(stored.path)))
    return sorted(filter(_opens, found), key=lambda each: (each.store, each.name.lower()))


def remove(source: str) -> int:
    """Deletes the model from each snapshot that its revision has meant, and returns the bytes that this frees."""
    model, cache = _named(source, "ggjit removes only what is in the hub's cache"), hub_client.scan_cache()
    repo = next((each for each in cache.repos if each.cache_id == f"model/{model.repo}"), None)
    revisions = _revisions(model, repo) if repo else []
    chosen = [file for each in revisions for file in _files_to_remove(model, each)]
    doomed = set(chosen)
    emptied = [each.commit_hash for each in revisions if each.files <= doomed and (each.files or model.tag is None)]
    if not repo or not (chosen or emptied):
        raise _absent(source, model, repo, cache.warnings)

    files = cache.delete_files(*chosen)
    # A snapshot may link to a file of the user's own, and huggingface_hub would delete that too.
    replace(files, blobs=frozenset(blob for blob in files.blobs if blob.is_relative_to(repo.repo_path))).execute()
    if emptied:  # a copy of the repository has the same commits, so this must see no other
        cache = hub_client.scan_cache()
        own = frozenset(each for each in cache.repos if each.cache_id == repo.cache_id)
        replace(cache, repos=own).delete_revisions(*emptied).execute()
    return files.expected_freed_size


def _named(source: str, refusal: str) -> HubModel:
    if os.path.lexists(os.path.expanduser(source)):
        raise ArgumentError(f"{quoted(source)} is a path on this machine, so {refusal}")
    if model := hub_model(source.strip()):
        return model
    if find_model(source.strip()):
        raise ArgumentError(f"{quoted(source)} is in Ollama's store, so {refusal}")
    raise ArgumentError(
        f"{quoted(source)} is not a name on the Hugging Face hub, such as owner/name or owner/name:Q4_0"
    )


def _opens(model: LocalModel) -> bool:
    with contextlib.suppress(Error), warnings.catch_warnings(action="ignore"):
        return bool(open_model(Path(model.path)))
    return False


def _by_name(revision: CachedRevisionInfo) -> dict[str, CachedFileInfo]:
    return {file.file_path.relative_to(revision.snapshot_path).as_posix(): file for file in revision.files}


def _is_gguf(name: str) -> bool:
    return name.lower().endswith(".gguf")


def _models_in(repo: CachedRepoInfo) -> Iterator[LocalModel]:
    for revision in repo.revisions:
        files = _by_name(revision)
        parts = {name: shard_names(name) for name in gguf_models(files)}
        if has_checkpoint(files):
            parts[""] = [name for name in files if not _is_gguf(name)]
        own = sorted((revision.refs | Listings(repo.repo_id).revisions_of(revision.commit_hash)) - {"main"})
        labels = [*revision.refs & {"main"}, *own, "main", revision.commit_hash]  # main may fall back on an older one
        for first, names in parts.items():
            path = revision.snapshot_path / first
            tags = tags_for(first) if first else [None]
            choices = (HubModel(repo.repo_id, at, tag) for at in labels for tag in tags)
            if files.keys() >= set(names) and (name := next(filter(None, (_name(each, path) for each in choices)), "")):
                yield LocalModel(name, sum(files[each].size_on_disk for each in names), "hub", str(path))


def _name(model: HubModel, path: Path) -> str | None:
    """How `model` is written, if loading that gives `path` with no network."""
    text = (
        model.repo + ("" if model.revision == "main" else f"@{model.revision}") + (f":{model.tag}" if model.tag else "")
    )
    found = hub.find_cached(model, record=False) or (None if model.tag else hub.guess_cached(model))
    if not found or found.parent.resolve() / found.name != path:
        return None
    return next(
        (each for each in (text, f"hf.co/{text}") if hub_model(each) == model and not os.path.lexists(each)), None
    )


def _revisions(model: HubModel, repo: CachedRepoInfo) -> list[CachedRevisionInfo]:
    """The snapshots that loading would look in. An older one is spared if the user has also named it otherwise."""
    saved = Listings(model.repo)
    unlisted = hub.unlisted_snapshots(model)
    meant = [snapshot.name for snapshot, _ in saved.of(model.revision)]
    if not meant and not any(model.revision in each.refs for each in repo.revisions):
        guess = hub.guess_cached(model)  # the other snapshots are commits that some program has pinned
        meant = [each.name for each in unlisted if not guess or guess.is_relative_to(each)][:1]
    return [
        each
        for each in repo.revisions
        if model.revision in (*each.refs, each.commit_hash)
        or each.commit_hash in meant[:1]
        or (each.commit_hash in meant and each.refs | saved.revisions_of(each.commit_hash) <= {model.revision})
    ]


def _files_to_remove(model: HubModel, revision: CachedRevisionInfo) -> list[CachedFileInfo]:
    """A snapshot's GGUF models share its image encoders, which go with the last of them."""
    files = _by_name(revision)
    saved = (names for path, names in Listings(model.repo).names.items() if Path(path).name == revision.commit_hash)
    listing, ggufs = {*next(saved, ()), *files}, gguf_models(files)
    if model.tag is not None:
        try:
            names = set(choose_gguf(listing, model.repo, model.tag)).intersection(files)
        except NotFoundError:
            return []
    elif has_checkpoint(listing):
        names = {name for name in files if not _is_gguf(name)}
    elif len(ggufs) > 1:
        raise ArgumentError(f"{model.repo} has several models in the cache, so add one as a tag: {listed(ggufs)}")
    else:
        names = set(files)
    if gguf_models(names) and not gguf_models(files.keys() - names):
        names |= {name for name in files if _is_gguf(name) and "mmproj" in name.lower()}
    return [files[name] for name in names]


def _absent(source: str, model: HubModel, repo: CachedRepoInfo | None, faults: Iterable[Exception]) -> Error:
    if find_model(source.strip()):
        return ArgumentError(f"{quoted(source)} is in Ollama's store, so `ollama rm` removes it")
    folder = f"models--{model.repo.replace('/', '--')}"
    if fault := next((each for each in faults if f"{folder}{os.sep}" in str(each) or f"{folder})" in str(each)), None):
        return FileError(f"the cache of {model.repo} is damaged, so delete its folder yourself: {fault}")
    others = sorted(each.name for each in _models_in(repo)) if repo else []
    rest = f"of that repository it has {listed(others)}" if others else "`ggjit list` shows what is"
    return NotFoundError(f"{quoted(source)} is not in the hub's cache; {rest}")
