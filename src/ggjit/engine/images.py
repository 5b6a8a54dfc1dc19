"""A model's images: processing them, remembering them, and encoding them a stage at a time.

Nothing of the tower is read, downloaded or loaded before the first image.
"""

from __future__ import annotations

import hashlib
import weakref
from collections.abc import Container, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
from numpy.typing import NDArray

from ggjit.backends import get_device
from ggjit.engine.image_files import ImageFile
from ggjit.errors import ContextError, FormatError, OutOfMemoryError, UnsupportedError
from ggjit.runtime.executor import MAX_TOKENS, Executor, LocalExecutor
from ggjit.runtime.image_spans import EncodedImage, Span
from ggjit.runtime.tower import Tower, TowerRunner, load_tower
from ggjit.system import process
from ggjit.weights.checkpoint import ModelFile
from ggjit.weights.mmproj import misfit
from ggjit.weights.mmproj_choice import stamps

CACHE_BYTES = 256 << 20  # of the latest images' patches or embeddings


@dataclass(frozen=True)
class PromptImage:
    layout: Sequence[str | Span]
    encoded: EncodedImage


class Images:
    """Any thread may call `read`. `advance` and `abandon` need the executor's lock."""

    def __init__(self, file: ModelFile, executor: Executor, context: int, repack: bool) -> None:
        self._metadata, self._find = file.metadata, file.mmproj  # not its tensors, which would keep the file mapped
        self._adapters = [(each.name, each.scale, each.changes_tower) for each in file.adapters]
        self._context, self._repack, self._threads = context, repack, executor.threads
        self._device = executor.runner.first if isinstance(executor, LocalExecutor) else None
        self._lock = process.lock()  # guards the two below
        self._latest: dict[bytes | int, PromptImage] = {}  # by its file's hash or else its id, the oldest first
        self._alive = weakref.WeakValueDictionary[int, EncodedImage]()
        self._encodings: dict[EncodedImage, Iterator[NDArray[np.float32] | None]] = {}

    @cached_property
    def _file(self) -> ModelFile:
        if not self._find:
            raise UnsupportedError("this model takes only text, since it was loaded without an image encoder")
        if not self._device:
            raise UnsupportedError("a model in stages takes only text; load it without stages for images")
        file = self._find()
        if reason := misfit(self._metadata, file.metadata):
            raise FormatError(f"the image encoder is another model's: {reason}")
        return file

    @cached_property
    def tower(self) -> Tower:
        """It has no weights."""
        return load_tower(self._file, None)

    @cached_property
    def _identity(self) -> bytes:
        """Part of each image's id, so that prompts on disk are not used with another encoder."""
        types = [tensor.dtype.name for tensor in self._file.tensors.values()]
        return repr((stamps(self._file.paths, strict=True), self._file.metadata, types)).encode()

    @cached_property
    def _runner(self) -> TowerRunner:
        assert self._device
        try:
            return TowerRunner(self._file, self._device, self._threads, self._repack)
        except OutOfMemoryError:
            if self._device is get_device():
                raise
        return TowerRunner(self._file, get_device(), self._threads, self._repack)  # the decoder has filled the GPU

    def check_adapters(self, scales: Sequence[float]) -> None:
        """`scales` are a request's, or empty for those of the load."""
        for at, (name, scale, changes_tower) in enumerate(self._adapters):
            if changes_tower and (scales[at] if scales else scale):
                raise UnsupportedError(
                    f"the adapter {name!r} also changes the image encoder, which ggjit does not follow; "
                    "merge it into the checkpoint to use it with images"
                )

    def read(self, sources: Sequence[object]) -> list[PromptImage]:
        """Checks every image's size, and that all fit in the context, before it decodes any."""
        tower, files, tokens = self.tower, [], 0
        for number, source in enumerate(sources, 1):
            files.append(file := ImageFile(source, f"image {number}" if len(sources) > 1 else "the image"))
            spans = [len(each) for each in tower.layout(*file.size) if isinstance(each, Span)]
            if tower.decoder.bidirectional and max(spans) > MAX_TOKENS:
                raise UnsupportedError(
                    f"{file.name} takes {max(spans):,} tokens in one pass; the limit is {MAX_TOKENS}"
                )
            if (tokens := tokens + sum(spans)) > self._context:
                raise ContextError(
                    f"the prompt has over {tokens} tokens of images, but the context holds {self._context}"
                )
        return [self._processed(file) for file in files]

    def _processed(self, file: ImageFile) -> PromptImage:
        if not (image := self._latest.get(file.digest)):
            pixels = file.decode()
            layout, patches = self.tower.layout(*pixels.size), self.tower.patches(pixels)
            digest = hashlib.sha256(self._identity + repr(layout).encode())
            for array in (each for run in patches for each in run.values()):
                digest.update(np.ascontiguousarray(array).data)
            new = EncodedImage(-1 - (int.from_bytes(digest.digest()[:8]) >> 2), self.tower.decoder, patches)
            with self._lock:
                image = PromptImage(layout, self._alive.setdefault(new.id, new))
        with self._lock:
            self._latest.pop(key := file.digest or image.encoded.id, None)
            self._latest[key] = image
            while sum(each.encoded.nbytes for each in self._latest.values()) > CACHE_BYTES:
                del self._latest[next(iter(self._latest))]
        return image

    def advance(self, image: EncodedImage) -> None:
        """Runs the next stage of the image's encoding. After a failure or Ctrl-C, it starts again."""
        stages = self._encodings.pop(image, None) or self._runner.encode(image.patches)
        if (embeddings := next(stages)) is None:
            self._encodings[image] = stages
        else:
            vars(image).update(embeddings=embeddings, patches=())

    def abandon(self, but: Container[EncodedImage]) -> None:
        """Frees the encodings that no request waits for."""
        if self._encodings:
            self._encodings = {image: stages for image, stages in self._encodings.items() if image in but}
