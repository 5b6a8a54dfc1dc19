"""The engine's settings, and its counters."""

from __future__ import annotations

import os
from dataclasses import dataclass

from ggjit.errors import ArgumentError, check_number

MAX_PARALLEL = 256
MAX_DRAFT_TOKENS = 31  # a sliding window can go back by a page with no snapshot
DISK_MIB = 8192  # for a `cache_dir` that is given no size


@dataclass(frozen=True)
class SchedulerConfig:
    """The arguments of `ggjit.load` that the engine takes. Sizes are in MiB."""

    parallel: int = 16
    cache_ram: int = 1024
    draft_tokens: int = 8
    cache_limit: int | None = None
    cache_disk: int | None = None
    cache_dir: str | os.PathLike[str] | None = None

    def __post_init__(self) -> None:
        check_number("parallel", self.parallel, 1, MAX_PARALLEL, whole=True)
        check_number("cache_ram", self.cache_ram, 0, whole=True)
        check_number("draft_tokens", self.draft_tokens, 0, MAX_DRAFT_TOKENS, whole=True)
        if self.cache_limit is not None:
            check_number("cache_limit", self.cache_limit, 1, whole=True)
        if self.cache_disk is not None:
            check_number("cache_disk", self.cache_disk, 0, whole=True)
        if self.cache_dir is not None and not (isinstance(self.cache_dir, str | os.PathLike) and self.cache_dir):
            raise ArgumentError(f"cache_dir must be a folder's path, not {self.cache_dir!r:.60}")

    @property
    def cache_bytes(self) -> int:
        return int(self.cache_ram) << 20

    @property
    def limit_bytes(self) -> float:
        return float("inf") if self.cache_limit is None else int(self.cache_limit) << 20

    @property
    def disk_bytes(self) -> int:
        return int(DISK_MIB * bool(self.cache_dir) if self.cache_disk is None else self.cache_disk) << 20


@dataclass
class Stats:
    """The first three are of this moment, and the others are totals since the model was loaded."""

    running: int = 0  # requests that are being batched
    waiting: int = 0
    cache_bytes: int = 0
    prompt_tokens: int = 0
    cached_tokens: int = 0  # of those, the ones found in the prefix cache
    generated_tokens: int = 0
    passes: int = 0
    drafted_tokens: int = 0
    accepted_tokens: int = 0  # of those
    disk_tokens: int = 0  # read from the prompt cache on disk
    preemptions: int = 0  # times that a request lost its cache to make room for others
