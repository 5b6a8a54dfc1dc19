"""Calls huggingface_hub and turns its errors into ours. This module is slow to import, so a warm start avoids it."""

import contextlib
import importlib
import re
import time
from collections.abc import Iterator
from logging import LogRecord
from pathlib import Path
from typing import Any
from urllib.parse import quote

import huggingface_hub as hf
from huggingface_hub import constants, errors, logging

from ggjit.errors import FileError, NotFoundError, quoted
from ggjit.system import progress
from ggjit.weights.safetensors import is_plain_name

utils: Any = importlib.import_module("huggingface_hub.utils")  # public, but it lists no names for mypy


def cached_snapshot(repo: str, revision: str) -> Path | None:
    """The folder of the commit that `revision` meant when it was last downloaded."""
    with contextlib.suppress(OSError, ValueError):
        return Path(hf.snapshot_download(repo, revision=revision, local_files_only=True, allow_patterns=[]))
    return None


def cached_listing(repo: str, commit: str) -> list[str]:
    """The repository's files, if `snapshot_download` has listed them."""
    with contextlib.suppress(errors.CachedRepoTreeNotFoundError):
        return [file.path for file in hf.get_cached_repo_tree(repo, revision=commit) if _is_plain(file.path)]
    return []


def is_known_absent(repo: str, commit: str, name: str) -> bool:
    return hf.try_to_load_from_cache(repo, name, revision=commit) is hf._CACHED_NO_EXIST


def snapshots_without_refs(repo: str) -> list[Path]:
    """The cached snapshots that no branch or tag points to, newest first."""
    with contextlib.suppress(OSError):
        found = (one for each in scan_cache().repos if each.cache_id == f"model/{repo}" for one in each.revisions)
        ordered = sorted(found, key=lambda one: (-one.last_modified, one.commit_hash))  # shared files give equal times
        return [one.snapshot_path for one in ordered if not one.refs]
    return []


def scan_cache() -> hf.HFCacheInfo:
    try:
        return hf.scan_cache_dir(constants.HF_HUB_CACHE)
    except errors.CacheNotFound:
        return hf.HFCacheInfo(size_on_disk=0, repos=frozenset(), incomplete_files=frozenset(), warnings=[])
    except ValueError as error:
        raise FileError(f"cannot read the hub's cache, {quoted(constants.HF_HUB_CACHE)}: {error}") from error


def listing(repo: str, revision: str) -> tuple[str, list[str]]:
    """The commit that `revision` means now, and its files. This is `model_info`'s request, which would not retry."""
    url = f"{constants.ENDPOINT}/api/models/{repo}" + ("" if revision == "main" else f"/revision/{quote(revision, '')}")
    with _our_errors(repo), _filtered_log():
        utils.validate_repo_id(repo)
        response = utils.http_backoff("GET", url, headers=utils.build_hf_headers(), timeout=10, retry_on_exceptions=())
        utils.hf_raise_for_status(response)
        info = response.json()
        commit, names = info.get("sha"), [sibling["rfilename"] for sibling in info.get("siblings") or ()]
    if not isinstance(commit, str) or not re.fullmatch("[0-9a-f]{40}", commit):
        raise FileError(f"the hub's answer for {repo} names no commit; check HF_ENDPOINT and any proxy")
    return commit, list(filter(_is_plain, names))


def download(repo: str, commit: str, name: str) -> Path:
    with _our_errors(repo), _filtered_log():
        for seconds in (1, 2, 4, 8):  # huggingface_hub retries all but a server's error on the file's content
            try:
                return Path(hf.hf_hub_download(repo, name, revision=commit))
            except errors.HfHubHTTPError as error:
                if error.response.status_code < 500:
                    raise
            time.sleep(seconds)
        return Path(hf.hf_hub_download(repo, name, revision=commit))


def update_ref(repo: str, revision: str, commit: str) -> None:
    """Records the revision's commit in the cache for other programs, which downloading by commit does not do."""
    snapshot = cached_snapshot(repo, revision)
    if snapshot is None or snapshot.name != commit:
        with contextlib.suppress(FileError), _our_errors(repo), _filtered_log():
            hf.resolve_revision(repo, revision=None if revision == "main" else revision)


def _is_plain(name: object) -> bool:
    """Whether a listed name is safe as a path in the cache and as the label of a progress bar."""
    return isinstance(name, str) and all(map(is_plain_name, name.split("/")))


@contextlib.contextmanager
def _filtered_log() -> Iterator[None]:
    """Escapes control characters in huggingface_hub's log, and hides its retries unless progress is shown."""

    def keep_record(record: LogRecord) -> bool:
        message = record.getMessage()
        record.msg, record.args = "".join(c if c.isprintable() or c == "\n" else ascii(c)[1:-1] for c in message), ()
        return progress.visible() or not re.search(
            "Trying to resume|Retrying in|Rate limited|thrown while requesting", message
        )

    handlers = list(logging.get_logger().handlers)
    for handler in handlers:
        handler.addFilter(keep_record)
    try:
        yield
    finally:
        for handler in handlers:
            handler.removeFilter(keep_record)


@contextlib.contextmanager
def _our_errors(repo: str) -> Iterator[None]:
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
    except errors.RevisionNotFoundError as error:
        raise NotFoundError(f"{repo} has no such branch, tag or commit; check what follows the @") from error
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
        if isinstance(error, errors.LocalEntryNotFoundError) and isinstance(error.__cause__, errors.HfHubHTTPError):
            with _our_errors(repo):
                raise error.__cause__ from None
        if isinstance(error, OSError) and error.errno and not isinstance(error, ConnectionError | TimeoutError):
            raise FileError(
                f"cannot store {repo} in {quoted(Path(constants.HF_HUB_CACHE).absolute())}: {error.strerror}"
            ) from error
        reason = quoted(f"{type(error).__name__}: {error}".splitlines()[0])
        raise FileError(
            f"{repo} is no path here and is not fully downloaded, and the hub cannot be reached ({reason}); "
            "check the network and try again, which keeps the files that are whole"
        ) from error
