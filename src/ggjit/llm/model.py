"""`Model`: a loaded language model, as users see it."""

from __future__ import annotations

import math
import operator
import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, Literal, Self, overload

import numpy as np
from numpy.typing import NDArray

from ggjit.backends import Device
from ggjit.dtypes import F16, DType
from ggjit.errors import ArgumentError, ContextError, OutOfMemoryError, RangeError, UnsupportedError
from ggjit.llm.engine import Engine
from ggjit.llm.placement import model_device
from ggjit.llm.sampler import Sampler, Sampling, check_number
from ggjit.llm.stops import StopFilter
from ggjit.models.cache import History
from ggjit.models.checkpoint import ModelFile
from ggjit.models.convert import open_model
from ggjit.models.forward import Forward, load_network
from ggjit.models.pooling import Pooling
from ggjit.ops.paged import CACHE_TYPES
from ggjit.text import Tokenizer

MAX_THREADS = 1024

Prompt = str | Iterable[int]
Messages = Sequence[Mapping[str, Any]]


@dataclass
class Completion:
    text: str = ""
    tokens: list[int] = field(default_factory=list)  # the new ones, without the token that ended the answer
    finish_reason: Literal["stop", "length"] | None = None  # "length" is max_tokens, or the end of the context
    prompt_tokens: int = 0
    cached_tokens: int = 0  # of the prompt's, those that were already in the cache

    def __str__(self) -> str:
        return self.text


@dataclass(frozen=True)
class PassReport:
    launches: int  # of kernels, the embedding's and the head's among them
    launches_per_layer: int
    host_seconds: float  # in Python, launching them and not waiting


class Stream(Iterator[str]):
    """Text as it is generated, in whole characters. `completion` holds what has been generated so far."""

    def __init__(self, pieces: Iterator[str], completion: Completion) -> None:
        self._pieces, self.completion = pieces, completion

    def __next__(self) -> str:
        piece = next(self._pieces)
        self.completion.text += piece
        return piece

    def close(self) -> None:
        """Stops generating."""
        self._pieces = iter(())

    def finish(self) -> Completion:
        for _ in self:
            pass
        return self.completion


def load(
    source: str | os.PathLike[str],
    quant: str | None = None,
    device: str = "auto",
    threads: int | None = None,
    context: int | None = None,
    *,
    repack: bool = True,
    cache_type: str = "f16",
) -> Model:
    """Loads a .gguf file, a Hugging Face folder, "owner/name" or "owner/name-GGUF:Q4_0".

    `quant` converts the weights as they load. `context` is how many tokens a sequence may hold, by default the trained
    length; cache memory is taken only as it fills. With `repack=False` the CPU reads weights straight from the file,
    which is slower but works for models larger than memory. `cache_type="q8_0"` keeps keys and values in 8.5 bits
    each, not 16.
    """
    if threads is not None:
        check_number("threads", threads, 1, MAX_THREADS, whole=True)
    if context is not None:
        check_number("context", context, 1, whole=True)
    target, kept_as = model_device(device), cache_dtype(cache_type)
    return Model(open_model(source, quant), target, threads and int(threads), context and int(context), repack, kept_as)


def cache_dtype(name: str) -> DType:
    if not isinstance(name, str) or name.lower() not in CACHE_TYPES:
        raise ArgumentError(f"the cache type must be {' or '.join(CACHE_TYPES)}, not {name!r}")
    return CACHE_TYPES[name.lower()]


class Model:
    """Made by `load`. Threads may share one: their passes take turns."""

    def __init__(
        self,
        file: ModelFile,
        device: Device,
        threads: int | None,
        context: int | None,
        repack: bool,
        cache_type: DType = F16,
    ) -> None:
        network, self.trained_context = load_network(file, device, repack, context, cache_type)
        self._engine = Engine(Forward(network, device, threads))
        self._embedder = self._engine if network.whole else None
        if network.norm and file.metadata.get(f"{file.metadata['general.architecture']}.pooling_type"):
            self._embedder = Engine(Forward(replace(network, head=network.norm), device, threads))
        self.context = context or self.trained_context
        self.metadata, self.vocab_size, self.device = file.metadata, network.vocab, device.name

    @cached_property
    def tokenizer(self) -> Tokenizer:
        return Tokenizer(self.metadata)

    def logits(self, ids: Iterable[int]) -> NDArray[np.float32]:
        """(len(ids), vocab): the scores of the token after each. It keeps no state."""
        self._require_decoder()
        tokens = self._checked(ids)
        try:
            logits, row = np.empty((len(tokens), self.vocab_size), np.float32), 0
        except MemoryError:
            nbytes = 4 * len(tokens) * self.vocab_size
            raise OutOfMemoryError(f"the logits of {len(tokens):,} tokens take {nbytes:,} bytes, too many") from None
        for part in self._engine.read(History(), tokens, len(tokens)):
            logits[row : row + len(part)] = part
            row += len(part)
        return logits

    def log_probs(self, ids: Iterable[int], start: int = 1) -> NDArray[np.float64]:
        """The natural log of the probability of each of `ids[start:]`, given those before it. It keeps no state."""
        self._require_decoder()
        tokens = self._checked(ids)
        check_number("start", start, 1, whole=True)
        targets, scores = tokens[start:], list[float]()
        for part in self._engine.read(History(), tokens[:-1] if targets else [], len(targets)):
            for row in part:  # a row at a time, which stays in the processor's cache
                row -= row.max()
                scores.append(float(row[targets[len(scores)]]) - math.log(np.exp(row).sum(dtype=np.float64)))
        return np.array(scores, np.float64)

    def embed(self, texts: str | Iterable[Prompt], normalize: bool | None = None) -> NDArray[np.float32]:
        """(len(texts), width): a vector for each text or list of ids, by the model's own pooling. A str gives one.

        `normalize` says whether vectors have unit length. By default they do if a sentence-transformers folder says so,
        or if the model is a GGUF file that does not record it. A text is never cut short.
        """
        if self._embedder is None:
            raise UnsupportedError("this model generates text and declares no pooling, so it gives no embeddings")
        if isinstance(texts, str):
            return np.asarray(self.embed([texts], normalize)[0])
        if not isinstance(texts, Iterable) or isinstance(texts, bytes | bytearray | Mapping):
            raise ArgumentError(f"expected a text, or a list of texts or of lists of ids, not {type(texts).__name__}")
        pooling, lists = Pooling.read(self.metadata), list[list[int]]()
        if normalize is not None:
            pooling = replace(pooling, normalize=bool(normalize))
        for number, text in enumerate(texts):
            lists.append(
                self._checked(self.tokenizer.encode(text) if isinstance(text, str) else text, f"text {number}")
            )
            if not lists[-1]:
                raise ArgumentError(f"text {number} has no tokens, and an embedding needs at least one")
        vectors = np.empty((len(lists), self._embedder.open_forward().columns), np.float32)
        for number, states in enumerate(self._embedder.read_each(lists, pooling.rows)):
            vectors[number] = pooling(states)
        return vectors

    def generate(
        self,
        text_or_ids: Prompt,
        max_tokens: int | None = 256,
        temperature: float = 0.8,
        top_k: int = 40,
        top_p: float = 0.95,
        min_p: float = 0.05,
        seed: int | None = None,
        stop: str | Iterable[str] | None = (),
        ignore_eos: bool = False,
    ) -> Completion:
        """Continues a text, or ids that are taken as given. `max_tokens=None` goes on to the end of the context."""
        return self.stream(text_or_ids, max_tokens, temperature, top_k, top_p, min_p, seed, stop, ignore_eos).finish()

    def stream(
        self,
        text_or_ids: Prompt,
        max_tokens: int | None = 256,
        temperature: float = 0.8,
        top_k: int = 40,
        top_p: float = 0.95,
        min_p: float = 0.05,
        seed: int | None = None,
        stop: str | Iterable[str] | None = (),
        ignore_eos: bool = False,
    ) -> Stream:
        """`generate`, yielding text as it comes."""
        self._require_decoder()
        ids = self.tokenizer.encode(text_or_ids) if isinstance(text_or_ids, str) else text_or_ids
        sampling = Sampling(temperature, top_k, top_p, min_p, seed)
        return self._start(ids, max_tokens, sampling, StopFilter(stop), ignore_eos, continuation=True)

    @overload
    def chat(self, messages: Messages, *args: Any, stream: Literal[False] = False, **options: Any) -> Completion: ...
    @overload
    def chat(self, messages: Messages, *args: Any, stream: Literal[True], **options: Any) -> Stream: ...
    def chat(  # type: ignore[misc]
        self,
        messages: Messages,
        max_tokens: int | None = 256,
        temperature: float = 0.8,
        top_k: int = 40,
        top_p: float = 0.95,
        min_p: float = 0.05,
        seed: int | None = None,
        stop: str | Iterable[str] | None = (),
        ignore_eos: bool = False,
        stream: bool = False,
        **variables: Any,
    ) -> Completion | Stream:
        """Answers `[{"role": "user", "content": ...}, ...]`. A further turn reads only what is new.

        Other keywords are variables that the chat template reads, such as `enable_thinking=False` or `tools=[...]`.
        """
        self._require_decoder()
        if unread := sorted(name for name in variables if not self.tokenizer.chat_reads(name)):
            raise ArgumentError(f"{unread[0]!r} is neither an option of chat nor read by this model's chat template")
        ids, sampling = (
            self.tokenizer.encode_chat(messages, **variables),
            Sampling(temperature, top_k, top_p, min_p, seed),
        )
        answer = self._start(ids, max_tokens, sampling, StopFilter(stop), ignore_eos, continuation=False)
        return answer if stream else answer.finish()

    def last_pass(self) -> PassReport:
        """What the latest forward pass cost the host."""
        forward = self._engine.open_forward()
        program = forward.program
        return PassReport(len(program.launches), forward.launches_per_layer(), program.recording.host_seconds)

    def close(self) -> None:
        """Frees the weights and the cache."""
        self._engine.close()
        if self._embedder:
            self._embedder.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _require_decoder(self) -> None:
        if self._engine.open_forward().encoder:
            raise UnsupportedError("this model is an encoder: it gives embeddings (Model.embed), not logits or text")

    def _checked(self, ids: Iterable[int], subject: str = "the prompt") -> list[int]:
        self._engine.open_forward()
        if isinstance(ids, str | bytes | bytearray):  # bytes would pass for ids
            raise ArgumentError(f"expected token ids, not {type(ids).__name__}; Tokenizer.encode makes them from a str")
        try:
            tokens = [operator.index(token) for token in ids]
        except TypeError:
            raise ArgumentError(f"token ids must be a flat list of integers, not {ids!r:.60}") from None
        if (bad := next((token for token in tokens if not 0 <= token < self.vocab_size), None)) is not None:
            raise RangeError(f"token id {bad} is out of range for a vocabulary of {self.vocab_size}")
        if len(tokens) > self.context:
            raise ContextError(f"{subject} has {len(tokens)} tokens, but the context holds {self.context}")
        return tokens

    def _start(
        self,
        ids: Iterable[int],
        max_tokens: int | None,
        sampling: Sampling,
        stops: StopFilter,
        ignore_eos: bool,
        continuation: bool,
    ) -> Stream:
        prompt = self._checked(ids)
        if not prompt:
            raise ArgumentError("the prompt is empty, and a model needs at least one token to continue")
        room = self.context - len(prompt) + 1  # the last new token is never read, so it takes no place
        if max_tokens is not None:
            check_number("max_tokens", max_tokens, 0, whole=True)
            room = min(room, max_tokens)
        # A model with no tokenizer can still continue ids.
        tokenizer = (
            None if self.metadata.get("tokenizer.ggml.model", "none") in ("none", "no_vocab") else self.tokenizer
        )
        decoder = tokenizer.stream_decoder(continuation=continuation) if tokenizer else None
        ends = tokenizer.stop_tokens if tokenizer and not ignore_eos else frozenset()
        sampler = Sampler(sampling, prompt, self.vocab_size, tokenizer, ends)
        completion, named = Completion(prompt_tokens=len(prompt)), len(tokenizer or ())

        def pieces() -> Iterator[str]:
            with self._engine.history(prompt) as history:
                completion.cached_tokens = len(history.tokens)
                unread, ended = prompt[completion.cached_tokens :], False
                while len(completion.tokens) < room and not stops.stopped:
                    (logits,) = self._engine.read(history, unread, 1)
                    if not completion.tokens:  # a next turn shares the prompt, if not the answer
                        history.snapshot()
                    token = sampler(logits[0]).token
                    if ended := token in ends:
                        break
                    completion.tokens.append(token)
                    unread = [token]
                    if decoder and token < named and (text := stops.push(decoder.push(token))):
                        yield text
            rest = "" if stops.stopped or not decoder else stops.push(decoder.flush()) + stops.held
            completion.finish_reason = "stop" if ended or stops.stopped else "length"
            if rest:
                yield rest

        return Stream(pieces(), completion)
