"""From what a user calls a model to a file or folder on this machine, downloading it if need be."""

import contextlib
import errno
import os
import re
import stat
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import TYPE_CHECKING

from ggjit import progress
from ggjit.errors import ArgumentError, Error, FileError, FormatError, NotFoundError
from ggjit.gguf import spec
from ggjit.gguf.files import as_path, map_file, quoted, unreadable
from ggjit.gguf.reader import shard_names
from ggjit.models import checkpoint
from ggjit.models.pooling import MODULES, POOLING_FILE, pooling_settings
from ggjit.text.checkpoint import MAX_TEMPLATES
from ggjit.text.json_files import read_json

if TYPE_CHECKING:
    from logging import LogRecord

_HUB_NAME = re.compile(r"(\w[\w.-]*/\w[\w.-]*)(?::([\w./-]+))?", re.ASCII)
_SHARD_SUFFIX = re.compile(r"(-\d{5}-of-\d{5})?\.gguf$", re.IGNORECASE)
_TEMPLATE_FILE = re.compile(r"additional_chat_templates/[^/.][^/]*\.jinja")
_MAX_POOLINGS = 4
_VOCABULARIES = ("tokenizer.json", "tokenizer.model")
_SMALL_FILES = (
    "generation_config.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "added_tokens.json",
    "chat_template.jinja",
    "chat_template.json",
    MODULES,
    *_VOCABULARIES,
)
# With no tag, the first of these that the repository has.
_DEFAULT_TAGS = ("Q4_K_M", "Q4_0", "Q8_0", "Q6_K", "F16", "BF16", "F32")


def resolve(source: str | os.PathLike[str]) -> Path:
    """A GGUF file or a checkpoint's folder, given a path, "owner/name" or "owner/name-GGUF:Q4_K_M".

    A path that exists wins over a hub name. A model that is whole in the hub's cache is used with no network call,
    so it is not updated when its repository is.
    """
    path = as_path(source)
    try:
        return _in_folder(path) if stat.S_ISDIR(path.stat().st_mode) else _lone_file(path)
    except Error:
        raise
    except OSError as error:
        absent = (
            isinstance(error, FileNotFoundError | NotADirectoryError) or error.errno == errno.EINVAL
        )  # Windows, for ':'
        is_hidden = not path.is_absolute() and not os.path.isdir(os.curdir)  # by a working folder that is shut to us
        if os.path.lexists(path) or not (absent or is_hidden):
            raise unreadable(path, error) from error
    name = _HUB_NAME.fullmatch(source) if isinstance(source, str) else None
    if name is None or (name[2] is None and path.suffix.lower() in (".gguf", ".safetensors", *checkpoint.PICKLES)):
        raise NotFoundError(
            f"{quoted(path)} does not exist; a model is a .gguf file, a Hugging Face folder, or a name like owner/name"
        )
    return _cached(name[1], name[2]) or _download(name[1], name[2])


def _lone_file(path: Path) -> Path:
    """The file, unless its name shows that it is part of a checkpoint. The GGUF reader judges all else by content."""
    if path.name in (checkpoint.CONFIG, checkpoint.INDEX, "adapter_config.json") or path.suffix == ".safetensors":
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
    models = _gguf_models(names)
    if _has_safetensors(names) or not models:
        return folder
    if len(models) > 1:
        raise ArgumentError(f"{quoted(folder)} holds several models, so name one: {_listed(models)}")
    return folder / models[0]


def _has_safetensors(names: Collection[str]) -> bool:
    return checkpoint.CONFIG in names and (checkpoint.WEIGHTS in names or checkpoint.INDEX in names)


def _small_files(names: Collection[str]) -> list[str]:
    """What a checkpoint needs beside its config and weights."""
    templates = sorted(filter(_TEMPLATE_FILE.fullmatch, names))[: MAX_TEMPLATES + 1]  # reading refuses so many
    poolings = sorted(filter(POOLING_FILE.fullmatch, names))[:_MAX_POOLINGS]
    return sorted([*(name for name in _SMALL_FILES if name in names), *templates, *poolings])


def _listed(names: list[str]) -> str:
    return ", ".join(map(quoted, names[:40])) + (", ..." if len(names) > 40 else "")


def _gguf_models(names: Collection[str]) -> list[str]:
    """The first shard of each model among `names`, leaving out projectors and importance matrices.

    macOS puts a "._" file beside each file on a foreign disk.
    """
    others = re.compile(r"mmproj|imatrix\.gguf$|(^|/)\._", re.IGNORECASE)
    return sorted({shard_names(name)[0] for name in names if _SHARD_SUFFIX.search(name) and not others.search(name)})


def _tagged(models: list[str], tag: str) -> list[str]:
    """The models whose names end in `tag`: "Q4_0" is not "Q4_0_4_8", and "F16" is "fp16" but not "BF16"."""
    wanted = re.escape(_SHARD_SUFFIX.sub("", tag).lower())
    ending = re.compile(r"(^|[-._/])" + re.sub(r"^fp?(16|32)$", r"fp?\1", wanted) + "$", re.IGNORECASE)
    return [name for name in models if ending.search(_SHARD_SUFFIX.sub("", name))]


def _choose_gguf(names: Collection[str], repo: str, tag: str | None) -> list[str]:
    """The shards of the model that `tag` picks from a repository's files."""
    models = _gguf_models(names)
    if not models:
        raise NotFoundError(f"{repo} has no GGUF files for the tag {tag!r} to choose from; leave the tag out")
    if tag is None:
        defaults = (_tagged(models, default) for default in _DEFAULT_TAGS)
        matches = next(filter(None, defaults), models)
    else:
        matches = _tagged(models, tag)
    if not matches:
        raise NotFoundError(f"{repo} has no file for the tag {tag!r}; it has {_listed(models)}")
    if len(matches) > 1:
        raise ArgumentError(f"{repo} has several files that fit, so put one's name after a colon: {_listed(matches)}")
    return shard_names(matches[0])


def _cache_folder() -> Path:
    """Where huggingface_hub keeps downloads, by its documented rules. Asking it would cost a slow import."""
    home = os.environ.get("HF_HOME") or os.path.join(os.environ.get("XDG_CACHE_HOME") or "~/.cache", "huggingface")
    folder = os.environ.get("HF_HUB_CACHE") or os.environ.get("HUGGINGFACE_HUB_CACHE") or os.path.join(home, "hub")
    return Path(os.path.expandvars(os.path.expanduser(folder)))


def _cached(repo: str, tag: str | None) -> Path | None:
    """The model from the newest snapshot that holds all of it. A file enters a snapshot only once it is complete."""
    root = _cache_folder() / f"models--{repo.replace('/', '--')}"
    try:
        snapshots = sorted((root / "snapshots").iterdir(), key=os.path.getmtime, reverse=True)
    except OSError:
        return None
    with contextlib.suppress(OSError, ValueError):
        main = (root / "refs" / "main").read_text().strip()
        snapshots.sort(key=lambda snapshot: snapshot.name != main)
    for snapshot in snapshots:
        with contextlib.suppress(Error, OSError):  # whatever is wrong with a snapshot, the hub gets the last word
            present = {path.relative_to(snapshot).as_posix() for path in snapshot.rglob("*") if path.is_file()}
            if tag is None and _has_safetensors(present):
                needed = {*checkpoint.weight_files(snapshot), *_small_files(_known_files(snapshot))}
                if needed <= present and present.intersection(_VOCABULARIES) and _pooling_is_known(snapshot, present):
                    return snapshot
            else:
                whole = [name for name in present if present.issuperset(shard_names(name))]
                return snapshot / _choose_gguf(whole, repo, tag)[0]
    return None


def _pooling_is_known(snapshot: Path, present: Collection[str]) -> bool:
    """transformers fetches an encoder without its pooling, and embeddings would then be wrong with no sign of it."""
    if MODULES in present:
        return any(map(POOLING_FILE.fullmatch, present))
    return not _is_encoder(snapshot) or _absence_mark(snapshot, MODULES).exists() or bool(_known_files(snapshot))


def _is_encoder(folder: Path) -> bool:
    try:
        return checkpoint.translate(folder)[1].settings.get("attention.causal") is False
    except Error:  # which reading the checkpoint will report
        return False


def _absence_mark(snapshot: Path, name: str) -> Path:
    """The empty file by which the hub's cache records that a commit has no such file."""
    return snapshot.parents[1] / ".no_exist" / snapshot.name / name


def _known_files(snapshot: Path) -> set[str]:
    """The repository's files, where another program's download left a listing of them."""
    try:
        files = read_json(snapshot.parents[1] / "trees" / f"{snapshot.name}.json").get("files")
    except Error:
        return set()
    return set(files) if isinstance(files, dict) else set()


def _download(repo: str, tag: str | None) -> Path:
    import huggingface_hub

    with _hub_errors(repo), _tame_hub_log():
        info = huggingface_hub.model_info(repo, timeout=30)
    if not isinstance(info.sha, str) or not re.fullmatch("[0-9a-f]{40}", info.sha):
        raise FileError(f"the hub's answer for {repo} names no commit; check HF_ENDPOINT and any proxy")
    # These become paths in the cache, and labels of the hub's progress bars.
    listed = (sibling.rfilename for sibling in info.siblings or ())
    names = {name for name in listed if isinstance(name, str) and all(map(checkpoint.is_plain_name, name.split("/")))}

    def fetch(name: str) -> Path:
        if name not in names:
            raise NotFoundError(f"{repo} lacks its own file {quoted(name)}; tell its owner, or use another copy")
        with _hub_errors(repo), _tame_hub_log():  # all from one commit, even if the repository changes
            return Path(huggingface_hub.hf_hub_download(repo, name, revision=info.sha, cache_dir=_cache_folder()))

    if tag is not None or (_gguf_models(names) and not _has_safetensors(names)):
        first, *_ = map(fetch, _choose_gguf(names, repo, tag))
        return first

    checkpoint.check_listing(names, repo)
    folder = fetch(checkpoint.CONFIG).parent
    checkpoint.translate(folder)  # refuse a model that we cannot run before fetching gigabytes of it
    for name in _small_files(names):
        fetch(name)
    pooling_settings(folder)
    if MODULES not in names and _is_encoder(folder):
        with contextlib.suppress(OSError):
            _absence_mark(folder, MODULES).parent.mkdir(parents=True, exist_ok=True)
            _absence_mark(folder, MODULES).touch()
    if checkpoint.WEIGHTS not in names:
        fetch(checkpoint.INDEX)
    # The weights come last, so that having them all means having everything.
    for name in checkpoint.weight_files(folder):
        fetch(name)
    return folder


@contextlib.contextmanager
def _tame_hub_log() -> Iterator[None]:
    """huggingface_hub logs a server's words as they are, and each retry, which only a person who waits wants."""
    from huggingface_hub import logging

    def tame(record: "LogRecord") -> bool:
        message = record.getMessage()
        record.msg, record.args = "".join(c if c.isprintable() or c == "\n" else ascii(c)[1:-1] for c in message), ()
        return progress.visible() or not re.search("Trying to resume|Retrying in|thrown while requesting", message)

    handlers = list(logging.get_logger().handlers)
    for handler in handlers:
        handler.addFilter(tame)
    try:
        yield
    finally:
        for handler in handlers:
            handler.removeFilter(tame)


@contextlib.contextmanager
def _hub_errors(repo: str) -> Iterator[None]:
    from huggingface_hub import errors

    try:
        yield
    except errors.GatedRepoError as error:
        raise FileError(
            f"{repo} is gated: accept its terms on its Hugging Face page, then run `hf auth login` or set HF_TOKEN"
        ) from error
    except (errors.RepositoryNotFoundError, errors.HFValidationError) as error:
        raise NotFoundError(
            f"{repo} is neither a path here nor a model on the Hugging Face hub; check the spelling, "
            "and if it is private, run `hf auth login` or set HF_TOKEN"
        ) from error
    except errors.OfflineModeIsEnabled as error:
        raise FileError(
            f"{repo} is no path here and is not fully downloaded, and HF_HUB_OFFLINE forbids fetching it; "
            "check the spelling, or unset that"
        ) from error
    except errors.HfHubHTTPError as error:
        status = error.response.status_code
        if status == 404:
            raise NotFoundError(f"the hub does not have {repo}, or a file that it needs; check the spelling") from error
        advice = "check the spelling, and your access to it" if status in (401, 403) else "try again later"
        raise FileError(f"the hub refused {repo} with HTTP status {status}; {advice}") from error
    # Failed connections come as the classes of whichever HTTP library this version of the hub uses.
    except Exception as error:
        if isinstance(error, OSError) and error.errno and not isinstance(error, ConnectionError | TimeoutError):
            raise FileError(f"cannot store {repo} in {quoted(_cache_folder())}: {error.strerror}") from error
        reason = quoted(f"{type(error).__name__}: {error}".splitlines()[0])
        raise FileError(
            f"{repo} is no path here and is not fully downloaded, and the hub cannot be reached ({reason}); "
            "check the network and try again, which keeps the files that are whole"
        ) from error
