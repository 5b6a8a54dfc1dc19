"""The prefix cache's tier on disk, which outlives the process. Any fault in it costs a miss and nothing else.

A full page of attention is one file, named by a hash of the model and of every token up to its end, so prompts share
the files of their common prefix. What else a sequence needs in order to go on from some length (a partly filled page,
its window and its recurrent state) is one more file, a checkpoint.
"""

from __future__ import annotations

import array
import contextlib
import hashlib
import os
import pickle
import time
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from ggjit.backends.device import Bytes
from ggjit.engine.config import SchedulerConfig
from ggjit.errors import Error, FileError, quoted
from ggjit.gguf.files import as_path
from ggjit.kernels.attention.paged_cache import PAGE
from ggjit.runtime.executor import Executor
from ggjit.runtime.kv_cache import NO_PAGE, Pool, SequenceState
from ggjit.system import file_cache, source_version
from ggjit.system.file_cache import Folder, name_of
from ggjit.weights.checkpoint import ModelFile, own_files
from ggjit.weights.lora import Adapter

MIN_TOKENS = 2 * PAGE  # a shorter sequence is recomputed about as soon
SAVE_SECONDS = 2  # between saves of a prompt that is being read, which is what a kill can lose
FAULTS = (OSError, MemoryError, Error)


class DiskCache:
    """Not thread-safe, though processes may share its folder."""

    def __init__(self, config: SchedulerConfig, file: ModelFile, executor: Executor, settings: object) -> None:
        """`settings` has whatever else of the load changes what is cached."""
        self._cache, self._most, self._saved = executor.cache, config.disk_bytes, 0.0
        self._path = Path("prompt-cache")
        try:
            self._path = (as_path(config.cache_dir) if config.cache_dir else file_cache.root()).absolute() / self._path
            with self._opened() as folder:
                self._path.chmod(0o700)  # even the names would let others test a guess at a prompt
                weights = [_content_hash(folder, path) for each in file.paths for path in _files(each)]
        except OSError as error:
            raise FileError(f"cannot keep prompts in {quoted(self._path)}: {error.strerror or error}") from None
        metadata = {key: value for key, value in file.metadata.items() if not key.startswith("tokenizer.")}
        adapters = [_adapter_hash(each) for each in file.adapters]
        code = source_version.digest(source_version.PACKAGE)
        types = [tensor.dtype.name for tensor in file.tensors.values()]
        assert weights, "a model must know its files"
        self._model = name_of(repr((weights, types, metadata, adapters, settings, executor.placement, code)))

    def restore(self, sequence: SequenceState, prompt: list[int]) -> int:
        """Extends a sequence whose pages are reserved by as much of the prompt as is stored, less its last token.

        Returns the length up to which another prompt is known to have been the same.
        """
        if len(prompt) <= len(sequence.tokens) + PAGE:
            return 0
        with contextlib.suppress(*FAULTS), self._opened() as folder:
            return self._restore(folder, sequence, prompt[:-1])
        return 0

    def save(self, sequence: SequenceState, prompt_tokens: int) -> None:
        """Stores what is missing of a sequence, and marks the rest as used."""
        if len(sequence.tokens) >= MIN_TOKENS:
            with contextlib.suppress(*FAULTS), self._opened() as folder:
                self._save(folder, sequence, prompt_tokens)
            self._saved = time.monotonic()

    @property
    def due(self) -> bool:
        return time.monotonic() - self._saved > SAVE_SECONDS

    def _opened(self) -> contextlib.AbstractContextManager[Folder]:
        return file_cache.opened(self._path, self._most, self._most // 2, create=True, own=True)

    def _chain(self, sequence: SequenceState, tokens: list[int]) -> list[str]:
        """A hash for each number of whole pages. That of `n + 1` pages names the file of page `n`."""
        layout = [(each.layer, each.pool, each.shape, each.dtype.name, each.window) for each in self._cache.states]
        chain = [name_of(repr((self._model, layout, sequence.key)))]
        for end in range(PAGE, len(tokens) + 1, PAGE):
            chain.append(_hash(chain[-1], tokens[end - PAGE : end]))
        return chain

    def _checkpoint(self, sequence: SequenceState, length: int) -> dict[Pool, list[int]]:
        """The pages and the slot that a sequence of this length needs, besides its full pages."""
        parts: dict[Pool, list[int]] = {
            "pages": sequence.pages[length // PAGE : -(-length // PAGE)],
            "window": sequence.window[self._first_in_window(length) : -(-length // PAGE)],
            "slots": [sequence.slot],
        }
        return {pool: parts[pool] for pool in self._cache.pools if parts[pool]}

    def _first_in_window(self, length: int) -> int:
        return max(length - self._cache.window, 0) // PAGE

    def _save(self, folder: Folder, sequence: SequenceState, prompt_tokens: int) -> None:
        cache, tokens, names, now = self._cache, sequence.tokens, folder.names(), time.time_ns()
        chain, pages = self._chain(sequence, tokens), sequence.pages[: len(tokens) // PAGE]
        files: list[tuple[int, str, dict[Pool, list[int]]]]
        files = [(PAGE * number, chain[number], {"pages": [page]}) for number, page in enumerate(pages, 1)]
        lengths = {each.tokens for each in sequence.snapshots if not each.passing}
        lengths |= {prompt_tokens - 1, len(tokens)} if len(tokens) > prompt_tokens else {prompt_tokens - 1}
        for length in (each for each in lengths if MIN_TOKENS <= each == sequence.reach(each)):
            if parts := self._checkpoint(sequence.at(length), length):
                files.append((length, _checkpoint_name(chain, tokens, length), parts))
        room = self._most * 3 // 4  # or a long sequence would push out its own beginning
        for length, name, parts in sorted(files, key=lambda each: each[0]):
            room -= file_cache.disk_bytes(sum(len(each) * cache.unit_bytes[pool] for pool, each in parts.items()))
            if room < 0:
                break
            if name not in names:
                folder.write(name, np.concatenate([cache.store.read(*each) for each in parts.items()]).data)
            folder.touch(name, now - 100 * length)  # a prompt's end is evicted first, since it needs its beginning

    def _restore(self, folder: Folder, sequence: SequenceState, tokens: list[int]) -> int:
        cache, names, chain = self._cache, folder.names(), self._chain(sequence, tokens)
        loaded = len(sequence.tokens) // PAGE if "pages" in cache.pools else len(chain)

        def read(name: str) -> Bytes | None:
            with contextlib.suppress(OSError):  # another process has evicted it
                if (content := folder.read(name)) is not None:
                    return np.frombuffer(content, np.uint8)
            names.remove(name)
            folder.remove(name)
            return None

        while True:  # each entry that turns out to be damaged makes the plan shorter
            whole = next((n for n in range(loaded, len(chain) - 1) if chain[n + 1] not in names), len(chain) - 1)
            lengths = range(min(PAGE * whole + PAGE - 1, len(tokens)), len(sequence.tokens) + PAGE - 1, -1)
            for length in lengths:
                name = _checkpoint_name(chain, tokens, length) if cache.forgets or length % PAGE else ""
                if not name or name in names:
                    break
            else:
                return PAGE * whole * ("pages" in cache.pools)
            while loaded < length // PAGE and (data := read(chain[loaded + 1])) is not None:
                cache.store.write("pages", [sequence.pages[loaded]], data)
                loaded += 1
            if loaded >= length // PAGE and (data := read(name) if name else np.empty(0, np.uint8)) is not None:
                self._resume(sequence, tokens[:length], data)
                return PAGE * whole * ("pages" in cache.pools)

    def _resume(self, sequence: SequenceState, tokens: list[int], checkpoint: Bytes) -> None:
        cache, new, first = self._cache, SequenceState(), self._first_in_window(len(tokens))
        cache.reserve(new, 0)  # which also keeps its pages from others
        if "window" in cache.pools:
            new.window = [NO_PAGE] * first + cache.allocate("window", -(-len(tokens) // PAGE) - first)
        new.pages, new.slot = sequence.pages, new.next_slot
        for pool, numbers in self._checkpoint(new, len(tokens)).items():
            cache.store.write(pool, numbers, checkpoint[: (end := len(numbers) * cache.unit_bytes[pool])])
            checkpoint = checkpoint[end:]
        least = PAGE * first + cache.window if first and "window" in cache.pools else 0
        vars(sequence).update(tokens=tokens, window=new.window, slot=new.slot, min_length=least)
        if cache.forgets:
            sequence.snapshot()


def _hash(before: str, tokens: Sequence[int]) -> str:
    return hashlib.sha256(before.encode() + array.array("q", tokens).tobytes()).hexdigest()


def _checkpoint_name(chain: list[str], tokens: list[int], length: int) -> str:
    return _hash(f"{chain[length // PAGE]} checkpoint", tokens[length - length % PAGE : length])


def _adapter_hash(adapter: Adapter) -> str:
    """Of what it does, and not of where it lies."""
    pairs = {name: (each.a, each.b, each.gain) for name, each in adapter.pairs.items()}
    content = pairs, adapter.norms, adapter.directions, adapter.scale, adapter.follows_tie
    return hashlib.sha256(pickle.dumps(content)).hexdigest()


def _files(path: Path) -> list[Path]:
    return sorted(own_files(path)) if path.is_dir() else [path]


def _content_hash(folder: Folder, path: Path) -> str:
    """Hashes a whole file, since a fine-tune may differ anywhere. The hash is kept until the file is next changed."""
    with path.open("rb") as file:
        status = os.fstat(file.fileno())
        name = name_of(f"{path.resolve()} {status.st_ino} {status.st_size} {status.st_mtime_ns} {status.st_ctime_ns}")
        with contextlib.suppress(OSError):
            if known := folder.read(name, touch_seconds=0):
                return known.hex()
        digest = hashlib.file_digest(file, "sha256").digest()
    with contextlib.suppress(OSError):
        folder.write(name, digest)
    return digest.hex()
