"""llama.cpp's importance matrices: for each weight, the mean square of the activation that meets each column."""

import math
import mmap
import os
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ggjit.errors import FormatError, ShapeError, quoted
from ggjit.gguf import GGUF, spec
from ggjit.gguf.files import as_path, map_file

KEYS = "quantize.imatrix."

Floats = NDArray[np.float32]


@dataclass(frozen=True)
class Importance:
    path: Path
    entries: dict[str, Floats]  # flat: one expert's columns after another's
    dataset: str | None
    chunks: int

    def of(self, name: str, shape: tuple[int, ...]) -> Floats | None:
        """The importance for a weight of shape (..., N, K), as (..., 1, K)."""
        if name not in self.entries:
            return None
        entry, wanted = self.entries[name], (*shape[:-2], 1, shape[-1])
        if entry.size == math.prod(wanted):
            return entry.reshape(wanted)
        if name.endswith("token_embd.weight"):  # it is looked up, so it needs none
            return None
        raise ShapeError(
            f"{quoted(self.path)} has {entry.size:,} numbers for the tensor {quoted(name)}, whose shape {shape} needs "
            f"{math.prod(wanted):,}; it was made for another model"
        )

    @property
    def metadata(self) -> dict[str, Any]:
        """The keys that record this matrix in a file quantized with it."""
        facts = {"file": str(self.path), "dataset": self.dataset, "entries_count": len(self.entries)}
        return {KEYS + key: value for key, value in {**facts, "chunks_count": self.chunks}.items() if value}


def read_importance(source: str | os.PathLike[str]) -> Importance:
    """From either of the formats that llama-imatrix writes: GGUF, and the older .dat."""
    path = as_path(source)
    data = map_file(path)
    with np.errstate(all="ignore"):  # what is not finite is refused below
        importance = _from_gguf(GGUF(path)) if data[:4] == spec.MAGIC else _from_dat(path, data)
    for name, entry in importance.entries.items():
        if not (np.isfinite(entry) & (entry >= 0)).all():
            raise FormatError(f"{quoted(path)} is damaged: an importance for {quoted(name)} is negative or not finite")
    return importance


def _from_gguf(file: GGUF) -> Importance:
    entries = {}
    for name in (each.removesuffix(".in_sum2") for each in file.tensors if each.endswith(".in_sum2")):
        sums, counts = file.tensors[f"{name}.in_sum2"], file.tensors.get(f"{name}.counts")
        if counts is None or not counts.size or sums.size % counts.size:
            raise FormatError(f"{quoted(file.path)} is damaged: the sums and counts for {quoted(name)} do not match")
        tokens = counts.numpy().astype(np.float32).reshape(-1, 1)
        means = sums.numpy().astype(np.float32).reshape(len(tokens), sums.size // len(tokens)) / tokens
        entries[name] = np.where(tokens > 0, means, np.float32(1)).ravel()  # no token may have chosen an expert
    if not entries:
        raise FormatError(f"{quoted(file.path)} is a GGUF file, but not an importance matrix; llama-imatrix makes one")
    datasets, chunks = file.metadata.get("imatrix.datasets"), file.metadata.get("imatrix.chunk_count")
    dataset = str(datasets[0]) if isinstance(datasets, list) and datasets else None
    return Importance(file.path, entries, dataset, max(int(chunks), 0) if isinstance(chunks, int) else 0)


def _from_dat(path: Path, data: mmap.mmap) -> Importance:
    """A count of entries; for each a name, a count of calls and the sums; then perhaps the chunks and the dataset."""
    wrong = FormatError(f"{quoted(path)} is not an importance matrix, or is cut short; llama-imatrix makes one")

    def take(size: int) -> bytes:
        if not 0 <= size <= min(len(data) - data.tell(), spec.MAX_STRING_BYTES):
            raise wrong
        return data.read(size)

    def number() -> int:
        return int.from_bytes(take(4), "little", signed=True)

    entries = {}
    if (count := number()) > spec.MAX_TENSORS:
        raise wrong
    for _ in range(count):
        name, calls = take(number()).decode(errors="surrogateescape"), number()
        entries[name] = np.frombuffer(take(4 * number()), "<f4") / np.float32(max(calls, 1))
        if not entries[name].size:
            raise wrong
    if not entries:
        raise wrong
    chunks = number() if data.tell() < len(data) else 0
    dataset = take(number()).decode(errors="surrogateescape") if data.tell() < len(data) else None
    return Importance(path, entries, dataset, max(chunks, 0))
