"""Turns a chat with images into a prompt: the template's text, with each image's tokens and spans in its place."""

from __future__ import annotations

import itertools
import secrets
from collections.abc import Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any

from ggjit.errors import ArgumentError, Error, FormatError, UnsupportedError
from ggjit.runtime.image_spans import PlacedSpan, Span
from ggjit.text import Tokenizer
from ggjit.text.templates.template import Messages

if TYPE_CHECKING:
    from ggjit.engine.images import Images, PromptImage

IMAGE_PARTS = ("image_url", "image", "input_image")  # OpenAI's, transformers', and that of OpenAI's Responses
_OTHER_MEDIA = ("video", "video_url", "audio", "audio_url", "input_audio", "file", "input_file")
_SOURCE_KEYS = ("image_url", "image", "url", "path")

Parts = list["str | int | PromptImage"]


def take_images(messages: Messages) -> tuple[Messages, list[object]]:
    """The messages with {"type": "image", "index": n} for each image, and the images. It checks nothing else."""
    sources: list[object] = []

    def taken(part: Any) -> Any:
        if not isinstance(part, Mapping):
            return part
        kind = part.get("type") or next((key for key in (*IMAGE_PARTS, *_OTHER_MEDIA) if key in part), None)
        if kind in _OTHER_MEDIA:
            raise UnsupportedError(f"a chat takes text and images, not a part of the type {kind!r}")
        if kind not in IMAGE_PARTS:
            return part
        source = next((part[key] for key in _SOURCE_KEYS if part.get(key) is not None), None)
        sources.append(source.get("url") if isinstance(source, Mapping) else source)
        return {"type": "image", "index": len(sources) - 1}

    def with_indices(message: Any) -> Any:
        if isinstance(message, Mapping) and message.get("images"):
            raise ArgumentError("a message's images belong in its content, as parts of the type 'image_url'")
        if not isinstance(message, Mapping) or not isinstance(message.get("content"), list | tuple):
            return message
        return {**message, "content": [taken(part) for part in message["content"]]}

    return [with_indices(each) for each in messages] if isinstance(messages, list | tuple) else messages, sources


def _index(part: Any) -> int | None:
    return part["index"] if isinstance(part, Mapping) and part.get("type") == "image" else None


def _parts_of(message: Mapping[str, Any]) -> Sequence[Any]:
    return message["content"] if isinstance(message.get("content"), list) else ()


class ImagePrompts:
    """Encodes messages from `take_images`."""

    def __init__(self, tokenizer: Tokenizer, images: Images, sources: Sequence[object]) -> None:
        self._tokenizer, self._images, self._tower = tokenizer, images.read(sources), images.tower

    def encode(self, messages: Messages, prompted: bool = True, **variables: Any) -> tuple[list[int], list[PlacedSpan]]:
        """`Tokenizer.encode_chat`, which also returns the spans."""
        parts = self._by_template(messages, prompted, variables) or self._by_text(messages, prompted, variables)
        ids, spans, pending = list[int](), list[PlacedSpan](), list[str | int]()
        for part in parts:
            if isinstance(part, str | int):
                pending.append(part)
                continue
            row = 0
            for piece in part.layout:
                if isinstance(piece, Span):
                    ids += self._tokenizer.encode_rendered(_joined(pending), variables, first=not ids)
                    spans.append(PlacedSpan(len(ids), piece, part.encoded, row))
                    ids += [part.encoded.id] * len(piece)
                    row, pending = row + len(piece), []
                else:
                    pending += self._tokenizer.prompts.specials.split(piece)
        return ids + self._tokenizer.encode_rendered(_joined(pending), variables, first=not ids), spans

    def _by_template(self, messages: Messages, prompted: bool, variables: Mapping[str, Any]) -> Parts | None:
        """Has the template place its marker. Only users' messages are sure to keep their order."""
        prompts = self._tokenizer.prompts
        found = [(each.get("role"), n) for each in messages for n in map(_index, _parts_of(each)) if n is not None]
        marker = prompts.probe(variables).guarded[0].ids.get(self._tower.marker)  # no message can spell such a token
        if marker is None or any(role != "user" for role, _ in found):
            return None
        try:
            parts = prompts.parts(messages, prompted, variables)
        except Error:
            return None
        images = (self._images[n] for _, n in found)
        return [next(images) if it == marker else it for it in parts] if parts.count(marker) == len(found) else None

    def _by_text(self, messages: Messages, prompted: bool, variables: Mapping[str, Any]) -> Parts:
        """For messages or images that the template cannot show: a word that nobody can guess stands for each image."""
        prompts, word, wanted = self._tokenizer.prompts, secrets.token_hex(16), set[int]()

        def worded(part: Any) -> Any:
            if (index := _index(part)) is None:
                return part
            wanted.add(index)
            return {"type": "text", "text": f"{word}{index}{word}"}

        shown = [
            {**each, "content": list(map(worded, _parts_of(each)))} if _parts_of(each) else each for each in messages
        ]
        before, after = (list(prompts.specials.split(each)) for each in self._tower.around)
        parts: Parts = []
        for part in prompts.parts(shown, prompted, variables):
            if isinstance(part, int):
                parts.append(part)
                continue
            for at, piece in enumerate(part.split(word)):
                parts += [*before, self._images[int(piece)], *after] if at % 2 else [piece]
                wanted -= {int(piece)} if at % 2 else set()
        if wanted:
            raise FormatError(f"the chat template leaves out the message that holds image {min(wanted) + 1}")
        return parts


def _joined(parts: Sequence[str | int]) -> Iterator[str | int]:
    """Adjacent texts are tokenized as one."""
    for is_text, run in itertools.groupby(parts, lambda part: isinstance(part, str)):
        own = list(run)
        yield from filter(None, ["".join(map(str, own))]) if is_text else own
