"""How much a request may hold, and checks that refuse more before it has cost much time or memory."""

import time
from collections.abc import Callable, Sequence, Sized
from typing import TypeVar

from ggjit.errors import ContextError
from ggjit.model import Model
from ggjit.server.errors import ApiError
from ggjit.text.json_files import chunked, scan_json

T = TypeVar("T")

MAX_BODY, MAX_MEDIA_BODY = 8 << 20, 64 << 20  # bytes, by default; the second is for images and recordings
MAX_CHOICES = 128
MAX_INPUTS = 2048  # prompts, or texts to embed, in a request
MAX_MESSAGES = 8192  # and as many tool calls among them
MAX_TOOLS = 1024
MAX_ALTERNATIVES = 20
MAX_STOPS, MAX_STOP_LENGTH = 64, 1024  # what may begin a stop string is searched again at each token
MAX_BIASES = 1 << 16
MAX_PIECES_BYTES = 1 << 20  # of a text that is tokenized with pieces, which take 30 times as much
# Compiling a constraint takes hundreds of bytes for each of its own, and some patterns take their square.
MAX_REGEX, MAX_GRAMMAR = 1 << 13, 1 << 18  # characters; the second is for JSON Schemas too
# Parsed, three bytes of JSON can take 70, and the parser holds the GIL throughout.
MAX_STRUCTURES = 1 << 18  # objects, arrays and strings
MAX_VALUES, MAX_IDS = 1 << 17, 1 << 21  # the second is for requests that may hold token ids
READ_SECONDS = 60  # of silence within a body

CHARACTERS_PER_TOKEN, ALWAYS_READ = 16, 1 << 18  # a text may be as long as either allows; prose has about 4
SLICE = 1 << 14  # characters that are tokenized at a time
CUT_TOKENS = 8  # more than cutting a text adds to its tokens
EXACT_SECONDS = 0.15  # a prompt that is too long is still counted exactly, if that takes no more


def check_json_size(texts: Sequence[bytes], most_values: int, subject: str = "the body") -> None:
    """Counts the values in JSON texts without parsing them, and raises 413 if there are too many in all."""
    if sum(map(len, texts)) <= min(MAX_STRUCTURES, most_values):
        return
    structures, values = 0, len(texts)
    for text in texts:
        for syntax, strings, _ in scan_json(chunked(text, 0, len(text))):
            structures += strings + syntax.count(b"[") + syntax.count(b"{")
            values += syntax.count(b",")
            if structures > MAX_STRUCTURES:
                raise too_large(f"there are more than {MAX_STRUCTURES} objects, arrays and strings in {subject}")
            if values > most_values:
                raise too_large(f"there are more than {most_values} values in {subject}")


def too_large(message: str) -> ApiError:
    return ApiError(413, message, code="request_too_large")


def check_text_fits(model: Model, text: str, subject: str) -> None:
    """Refuses a text that is far beyond the context, having tokenized little more of it than would fit."""
    if len(text) <= SLICE:
        return
    most, began = max(CHARACTERS_PER_TOKEN * model.context, ALWAYS_READ), time.thread_time()
    tokens = read = 0
    for count, start in enumerate(range(0, len(text), SLICE), 1):
        part = text[start : start + SLICE]
        tokens += len(model.tokenizer.encode(part, add_special=False, parse_special=True))
        read += len(part)
        beyond = len(text) > most or tokens - count * CUT_TOKENS > model.context
        if beyond and time.thread_time() - began > EXACT_SECONDS:
            break
    else:
        if len(text) <= most:
            return
    if (estimate := tokens * len(text) // read) > model.context:
        raise ContextError(f"{subject} has about {estimate} tokens, but the context holds {model.context}")
    raise ContextError(f"{subject} has {len(text)} characters, but a context of {model.context} tokens takes {most}")


def longest_first(prepare: Callable[[int], T], inputs: Sequence[Sized]) -> list[T]:
    """Returns `prepare(index)` for each input. The longest go first, so that one that is too long fails early."""
    prepared = {index: prepare(index) for index in sorted(range(len(inputs)), key=lambda at: -len(inputs[at]))}
    return [prepared[index] for index in range(len(inputs))]
