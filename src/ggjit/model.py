"""`load` and `Model`: the public interface to a language model. The work is done in `engine/`."""

from __future__ import annotations

import math
import os
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Literal, Self, overload

import numpy as np
from numpy.typing import NDArray

from ggjit.backends import Device
from ggjit.dtypes import F16, DType
from ggjit.engine.config import SchedulerConfig, Stats
from ggjit.engine.disk_cache import DiskCache
from ggjit.engine.embeddings import Embedder
from ggjit.engine.engine import Engine
from ggjit.engine.generation import TextGeneration
from ggjit.engine.hidden_states import HiddenStates
from ggjit.engine.images import Images
from ggjit.engine.input_processor import InputProcessor, Prompt
from ggjit.engine.options import GENERATION_OPTIONS as GENERATION_OPTIONS
from ggjit.engine.prefill import Prefiller
from ggjit.engine.prefix_cache import CachedPrefix
from ggjit.engine.rerank import Reranker
from ggjit.engine.scheduler import Scheduler
from ggjit.engine.speculative import DraftSource, load_speculator, with_nextn
from ggjit.errors import ArgumentError, NotFoundError, OutOfMemoryError, UnsupportedError, check_number, quoted
from ggjit.ops.core.threads import check_threads
from ggjit.ops.paged_attention import CACHE_TYPES
from ggjit.runtime.executor import PassReport
from ggjit.runtime.model_loader import default_cache_type, require_output, trained_context
from ggjit.runtime.placement import Devices, LoadOptions, Placement
from ggjit.speech.audio import AudioSource
from ggjit.speech.transcriber import Options, Transcriber, Transcription
from ggjit.speech.transcript import Transcript
from ggjit.system import process
from ggjit.text import Tokenizer
from ggjit.weights.adapters import Choice, LoadedAdapters, Lora, read_adapters, with_adapters
from ggjit.weights.checkpoint import ModelFile
from ggjit.weights.convert import open_model
from ggjit.weights.overrides import overridden, read_overrides
from ggjit.weights.quant_mixes import FILE_TYPES

if TYPE_CHECKING:
    from ggjit.distributed.pipeline import PipelinePlacement


@dataclass(frozen=True, eq=False, repr=False)
class State:
    """A conversation that `Model.save_state` holds in the cache, for as long as this object lives."""

    _prefix: CachedPrefix
    _engine: Engine

    @property
    def tokens(self) -> list[int]:
        """The prompt's and the answer's. An image's are negative, so only `chat` can go on from a state with one."""
        return list(self._prefix.tokens)

    def __repr__(self) -> str:
        return f"<State of {len(self._prefix.tokens)} tokens>"


@process.needing_memory("load the model")
def load(
    source: str | os.PathLike[str],
    quant: str | None = None,
    device: Devices = "auto",
    threads: int | None = None,
    context: int | None = None,
    *,
    repack: bool = True,
    cache_type: str = "auto",
    parallel: int = SchedulerConfig.parallel,
    cache_ram: int = SchedulerConfig.cache_ram,
    cache_limit: int | None = None,
    cache_disk: int | None = None,
    cache_dir: str | os.PathLike[str] | None = None,
    draft: DraftSource = "auto",
    draft_tokens: int = SchedulerConfig.draft_tokens,
    lora: Lora = None,
    control_vectors: Lora = None,
    control_vector_layers: tuple[int, int] | None = None,
    mmproj: str | os.PathLike[str] | Literal[False] | None = None,
    chat_template: str | None = None,
    kv_overrides: Mapping[str, Any] | None = None,
    gpu_layers: int | None = None,
    cpu_moe: bool | int = False,
    tensor_split: Sequence[float] | None = None,
    stages: int | None = None,
    ray_address: str | None = None,
) -> Model:
    """Loads a .gguf file, a Hugging Face folder, "owner/name" or "owner/name-GGUF:Q4_0".

    `quant` converts the weights as they load. `context` is how many tokens a sequence may hold, by default the trained
    length; cache memory is taken only as it fills. With `repack=False` the CPU reads weights straight from the file,
    which is slower but works for models larger than memory. `cache_type` is that of keys and values: "f32", "f16",
    "q8_0" or "q4_0". "auto" is f32 for a decoder whose weights are, and else f16.

    Up to `parallel` requests share each batch, as far as the KV cache has room: `cache_limit` MiB, or what is free. The
    prefix cache keeps up to `cache_ram` MiB of finished conversations. With `cache_disk` or `cache_dir`, it also keeps
    that many MiB (8,192) in that folder (the user's cache), for later processes.

    Speculative decoding checks up to `draft_tokens` at a time, where that is seen to pay, and changes the speed and not
    the answer. `draft` is "lookup", to draft from the text so far; "mtp", for the model's own multi-token prediction
    layer; a smaller model with the same tokens; or None. "auto" is the first two on the CPU, and None on GPUs and in
    stages.

    `lora` loads adapters, in GGUF form or PEFT's: a path, a (path, scale), a list of those, or a {path: scale}. So does
    `control_vectors`, for all layers or for (first, last). The scales are for requests that do not choose their own.

    `mmproj` is the file of the image encoder, or False for none. By default it is the checkpoint's own, or the one that
    lies beside a GGUF file or in its repository. It is loaded at the first image.

    `chat_template` is Jinja text to use in place of the model's own, and `kv_overrides` sets keys of its GGUF metadata.

    A list of devices shares the layers, evenly or as `tensor_split` says. `gpu_layers` puts only that many on GPUs, or
    all if it is -1. `cpu_moe` keeps the experts on the CPU: all, or those of that many layers. "auto" fits what it can.

    `stages` spreads the layers over that many Ray actors, within each of which those four apply, and `threads`. They
    run on the cluster that this process has joined, or on the one at `ray_address`, or else on a private one.
    """
    check_threads(threads)
    if context is not None:
        check_number("context", context, 1, whole=True)
    if not isinstance(cache_type, str) or cache_type.lower() not in ("auto", *CACHE_TYPES):
        raise ArgumentError(f"the cache type must be auto or {' or '.join(CACHE_TYPES)}, not {cache_type!r}")
    config = SchedulerConfig(parallel, cache_ram, draft_tokens, cache_limit, cache_disk, cache_dir)
    keys = read_overrides(kv_overrides, chat_template)
    placing: dict[str, Any]
    placing = {"device": device, "gpu_layers": gpu_layers, "cpu_moe": cpu_moe, "tensor_split": tensor_split}
    if stages is not None:
        from ggjit.distributed.pipeline import PipelinePlacement  # slow to import

        target: Placement | PipelinePlacement = PipelinePlacement(stages, ray_address, source, quant, placing, keys)
    elif ray_address is not None:
        raise ArgumentError("a Ray address is for a model in stages; give their number with --stages or stages=")
    else:
        target = Placement.parse(**placing)
    adapters = read_adapters(lora, control_vectors, control_vector_layers)  # first: a typo should not cost a download
    file = with_adapters(overridden(open_model(source, quant, mmproj), keys), adapters)
    dtype = CACHE_TYPES.get(cache_type.lower()) or default_cache_type(file)
    return Model(file, target, threads and int(threads), context and int(context), repack, dtype, config, draft)


class Model(TextGeneration):
    """Made by `load`. Threads and tasks may share one, and their requests are batched."""

    def __init__(
        self,
        file: ModelFile,
        device: Device | Placement | PipelinePlacement,
        threads: int | None,
        context: int | None,
        repack: bool,
        cache_type: DType = F16,
        config: SchedulerConfig | None = None,
        draft: DraftSource = None,
    ) -> None:
        placement = Placement((device,)) if isinstance(device, Device) else device
        self.trained_context, config = trained_context(file), config or SchedulerConfig()
        executor = placement.load(with_nextn(file, draft), LoadOptions(threads, context, repack, cache_type))
        speculator = load_speculator(draft, file, executor, context, config.cache_bytes)
        disk = DiskCache(config, file, executor, (context, repack)) if config.disk_bytes else None
        images = Images(file, executor, context or self.trained_context, repack)
        self._engine = Engine(Scheduler(executor, config, speculator, disk, images))
        self.parallel = int(config.parallel)
        self._prefiller, self._states = Prefiller(self._engine), HiddenStates(self._engine)
        self.context = context or self.trained_context
        self._inputs = InputProcessor(file.metadata, executor.vocab, self.context)
        self._embedder = Embedder(file, self._inputs, self._states, executor.encoder)
        self._reranker = Reranker(file.metadata, self._embedder.pooling, self._inputs, self._engine, self._states)
        self._transcriber = Transcriber(self._engine, self._inputs, file.metadata)
        self.takes_audio, self._closed = bool(executor.audio), False
        self.metadata, self.vocab_size, self.device = file.metadata, executor.vocab, executor.device_names
        self.placement, self.adapters = executor.placement, LoadedAdapters(file.adapters)

    def __repr__(self) -> str:
        name, kind, number = (self.metadata.get(f"general.{key}") for key in ("name", "architecture", "file_type"))
        mixes = [mix for mix, each in FILE_TYPES.items() if isinstance(number, int) and each == number]
        facts = [kind, *mixes, f"context {self.context}", "closed" if self._closed else f"on {self.device}"]
        return f"<Model {quoted(name or 'unnamed')}: {', '.join(map(str, facts))}>"

    @property
    def tokenizer(self) -> Tokenizer:
        return self._inputs.tokenizer

    @tokenizer.setter
    def tokenizer(self, tokenizer: Tokenizer) -> None:
        self._inputs.tokenizer = tokenizer

    @property
    def takes_images(self) -> bool:
        """Whether it has an image encoder that ggjit runs. Asking downloads that, if it is still on the hub."""
        try:
            return bool(self._engine.get_images().tower)
        except (UnsupportedError, NotFoundError):
            return False

    def logits(
        self,
        ids: Iterable[int],
        *,
        lora: Choice = None,
        control_vectors: Choice = None,
        audio: AudioSource | None = None,
    ) -> NDArray[np.float32]:
        """(len(ids), vocab): the scores of the token after each. It keeps no state. A speech model needs `audio`."""
        if audio is not None:
            return self._transcriber.logits(audio, self._inputs.check_ids(ids))
        self._require_decoder()
        tokens = self._inputs.check_ids(ids)
        try:
            logits, row = np.empty((len(tokens), self.vocab_size), np.float32), 0
        except MemoryError:
            nbytes = 4 * len(tokens) * self.vocab_size
            raise OutOfMemoryError(f"the logits of {len(tokens):,} tokens take {nbytes:,} bytes, too many") from None
        for part in self._prefiller.chunks(tokens, len(tokens), adapters=self.adapters.scales(lora, control_vectors)):
            logits[row : row + len(part)] = part
            row += len(part)
        return logits

    def log_probs(
        self, ids: Iterable[int], start: int = 1, *, lora: Choice = None, control_vectors: Choice = None
    ) -> NDArray[np.float64]:
        """The natural log of the probability of each of `ids[start:]`, given those before it. It keeps no state."""
        self._require_decoder()
        tokens = self._inputs.check_ids(ids)
        check_number("start", start, 1, whole=True)
        targets, scores = tokens[start:], list[float]()
        scales = self.adapters.scales(lora, control_vectors)
        for part in self._prefiller.chunks(tokens[:-1], len(targets), len(tokens), scales):
            for row in part:  # a row at a time, which stays in the processor's cache
                row -= row.max()
                scores.append(float(row[targets[len(scores)]]) - math.log(np.exp(row).sum(dtype=np.float64)))
        return np.array(scores, np.float64)

    def embed(
        self,
        texts: str | Iterable[Prompt],
        normalize: bool | None = None,
        *,
        pooling: str | None = None,
        truncate: bool = False,
        prompt: str | None = None,
        prompt_name: str | None = None,
        lora: Choice = None,
        control_vectors: Choice = None,
    ) -> NDArray[np.float32]:
        """(len(texts), width): a vector for each text or list of ids, as sentence-transformers gives. A str gives one.

        `normalize` says whether vectors have unit length. By default they do if a sentence-transformers folder says so,
        or if the model is a GGUF file that does not record it. `pooling` is "mean", "last" or "cls": a model that
        generates and declares none needs it. A text that is longer than the model's own length is a ContextError,
        unless `truncate` cuts it. Each text follows `prompt`, the model's prompt `prompt_name`, or else its default.
        """
        self._require_text()
        batch, scales = [texts] if isinstance(texts, str) else texts, self.adapters.scales(lora, control_vectors)
        vectors = self._embedder.embed(batch, normalize, pooling, truncate, prompt, prompt_name, scales)
        return np.asarray(vectors[0]) if isinstance(texts, str) else vectors

    def rerank(
        self,
        query: str,
        documents: Iterable[str],
        *,
        prompt: str | None = None,
        prompt_name: str | None = None,
        lora: Choice = None,
        control_vectors: Choice = None,
    ) -> NDArray[np.float32]:
        """A raw score for each document, in their order: the higher, the better it answers `query`.

        A pair that is longer than the model's own length is cut. `prompt`, or the model's prompt `prompt_name`, is the
        instruction of a reranker that takes one, and otherwise goes before the query.
        """
        self._require_text()
        return self._reranker.rerank(query, documents, prompt, prompt_name, self.adapters.scales(lora, control_vectors))

    def hidden_states(self, ids: Iterable[int], layers: int | Iterable[int] | None = None) -> NDArray[np.float32]:
        """(layers, len(ids), width), numbered as in transformers: 0 is the embedding, and -1 is after the final norm.

        `layers` is one such number, a list of them, or None for all. It keeps no state.
        """
        self._require_text()
        return self._states.of_layers(self._inputs.check_ids(ids), layers)

    @overload
    def transcribe(
        self, audio: AudioSource, *args: Any, stream: Literal[False] = False, **options: Any
    ) -> Transcript: ...
    @overload
    def transcribe(self, audio: AudioSource, *args: Any, stream: Literal[True], **options: Any) -> Transcription: ...
    def transcribe(  # type: ignore[misc]
        self,
        audio: AudioSource,
        language: str | None = None,
        *,
        task: str = "transcribe",
        prompt: str | None = None,
        temperature: float | Sequence[float] | None = None,
        condition_on_previous_text: bool = True,
        seed: int = 0,
        sample_rate: int | None = None,
        stream: bool = False,
    ) -> Transcript | Transcription:
        """Writes down the speech in a file (a path, an open file or bytes), or in samples at `sample_rate` (16 kHz).

        `language` is a code such as "de", and is detected if it is None. `task="translate"` writes English. `prompt` is
        text that seems to come before, which suggests spellings and a style. `temperature` is one value, or several to
        try in turn on a window that decodes badly; by default 0 to 1 in steps of 0.2.
        """
        options = Options(language, task, prompt, temperature, condition_on_previous_text, seed)
        transcription = Transcription(self._transcriber, audio, sample_rate, options)
        return transcription if stream else transcription.finish()

    def save_state(self, prompt: Prompt | None = None) -> State:
        """Pins the last finished conversation in the cache, or else prefills `prompt` and pins that."""
        tokens = None if prompt is None else self._inputs.encode(prompt)
        while True:
            if tokens is not None:
                self.generate(tokens, 1, temperature=0, ignore_eos=True)
            if prefix := self._engine.latest_prefix(tokens):
                return State(CachedPrefix(tokens or prefix.read_tokens, prefix.sequence), self._engine)
            if tokens is None:  # with a prompt, another thread's request has pushed it out
                raise ArgumentError("there is no state to save: the cache holds no conversation that has ended")

    def restore_state(self, state: State) -> None:
        """Puts a saved conversation back in the prefix cache, so that a prompt that begins with it skips that part."""
        if not isinstance(state, State) or state._engine is not self._engine:
            raise ArgumentError("restore_state takes what save_state of this same model returned")
        self._engine.restore_prefix(state._prefix)

    def stats(self) -> Stats:
        """Counts of requests, tokens and passes."""
        return self._engine.stats()

    def last_pass(self) -> PassReport:
        """What the latest forward pass cost the host."""
        return self._engine.get_executor().report()

    def close(self) -> None:
        """Frees the weights and the cache."""
        try:
            executor = self._engine.get_executor()
        except ArgumentError:  # it is closed already
            executor = None
        self._closed = True
        self._engine.close()
        self._states.close()
        if executor:
            executor.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _require_text(self) -> None:
        if self.takes_audio:
            raise UnsupportedError(
                "this is a speech model: it reads audio (Model.transcribe, `ggjit transcribe`), not text"
            )

    def _require_decoder(self) -> None:
        self._require_text()
        if self._engine.get_executor().encoder:
            own = "scores (Model.rerank)" if self._embedder.pooling.ranks else "embeddings (Model.embed)"
            raise UnsupportedError(f"this model is an encoder: it gives {own}, not logits or text")
        require_output(self.metadata)
