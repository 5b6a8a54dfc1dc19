"""The methods of `Model` that generate text. Each checks its arguments, and opens a `Stream`."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import partial
from typing import Any, Literal, Unpack, overload

from ggjit.engine.chat import Chat, prepare_chat
from ggjit.engine.engine import Engine
from ggjit.engine.image_prompt import ImagePrompts, take_images
from ggjit.engine.infill import Files, Infill, prepare_infill
from ggjit.engine.input_processor import InputProcessor, Prompt
from ggjit.engine.options import (
    GENERATION_OPTIONS,
    ChatOptions,
    Options,
    Stop,
    UnknownOptionError,
    listing_options,
    unknown_option,
)
from ggjit.engine.outputs import Completion
from ggjit.engine.stream import Stream, finish_all
from ggjit.errors import ArgumentError, Error
from ggjit.text.templates.template import Messages
from ggjit.weights.adapters import LoadedAdapters

DEFAULT_TOKENS = 256


class TextGeneration(ABC):
    _engine: Engine
    _inputs: InputProcessor
    adapters: LoadedAdapters
    metadata: dict[str, Any]

    @abstractmethod
    def _require_decoder(self) -> None: ...

    @listing_options
    def generate(
        self,
        text_or_ids: Prompt,
        max_tokens: int | None = DEFAULT_TOKENS,
        temperature: float | None = None,
        top_k: int | None = None,
        top_p: float | None = None,
        min_p: float | None = None,
        seed: int | None = None,
        stop: Stop = None,
        ignore_eos: bool = False,
        **options: Unpack[Options],
    ) -> Completion:
        """Continues a text or a list of ids, and waits for the whole answer. It takes the arguments of `stream`."""
        args = max_tokens, temperature, top_k, top_p, min_p, seed, stop, ignore_eos
        return self.stream(text_or_ids, *args, **options).finish()

    @listing_options
    def generate_many(
        self,
        prompts: Iterable[Prompt | Messages],
        max_tokens: int | None = DEFAULT_TOKENS,
        temperature: float | None = None,
        top_k: int | None = None,
        top_p: float | None = None,
        min_p: float | None = None,
        seed: int | None = None,
        stop: Stop = None,
        ignore_eos: bool = False,
        **options: Unpack[ChatOptions],
    ) -> list[Completion]:
        """Answers texts, lists of ids and chats in shared batches, each as `generate` or `chat` would alone."""
        self._require_decoder()
        if isinstance(prompts, str | bytes | bytearray | Mapping) or not isinstance(prompts, Iterable):
            raise ArgumentError(f"expected a list of texts, of lists of ids or of chats, not {type(prompts).__name__}")
        stop = list(stop) if isinstance(stop, Iterator) else stop  # an iterator could be read only once
        args = max_tokens, temperature, top_k, top_p, min_p, seed, stop, ignore_eos
        given: dict[str, Any] = {
            name: list(each) if isinstance(each, Iterator) else each for name, each in options.items()
        }
        if "stream" in given:
            raise UnknownOptionError("generate_many does not stream; call stream or chat for each prompt")
        batch: list[Any] = list(prompts)
        checked = GENERATION_OPTIONS & given.keys() if any(map(_is_chat, batch)) else given
        self.stream([0], *args, **{name: given[name] for name in checked})  # so that no prompt gets an option's blame
        streams = []
        for number, prompt in enumerate(batch):
            try:
                if isinstance(prompt, Mapping):
                    raise ArgumentError("this is one message, and a chat is a list of them; give a list of chats")
                start: Any = partial(self.chat, stream=True) if _is_chat(prompt) else self.stream
                streams.append(start(prompt, *args, **given))
            except Error as error:
                raise type(error)(f"prompt {number}: {error}") from None
        return finish_all(streams)

    @listing_options
    def stream(
        self,
        text_or_ids: Prompt | Chat | Infill,
        max_tokens: int | None = DEFAULT_TOKENS,
        temperature: float | None = None,
        top_k: int | None = None,
        top_p: float | None = None,
        min_p: float | None = None,
        seed: int | None = None,
        stop: Stop = None,
        ignore_eos: bool = False,
        **options: Unpack[Options],
    ) -> Stream:
        """Continues a text, or ids that are taken as given. `max_tokens=None` goes on to the end of the context.

        A sampling option left as None is the model's own recommendation, or else llama.cpp's default.
        The options are llama.cpp's penalties and samplers, such as `repeat_penalty`, `dry_multiplier` and `mirostat`;
        `logit_bias`, `logits_processor` and `logprobs`; and one of `json_schema`, `regex` and `grammar`.

        `lora` and `control_vectors` choose among those that were loaded, and switch the rest off: a name, an index, a
        {name or index: scale}, or {} for none. Left out, they have the scales that they were loaded with.
        """
        self._require_decoder()
        if unknown := sorted(options.keys() - GENERATION_OPTIONS):
            raise unknown_option(f"there is no option {unknown[0]!r}", unknown[0], GENERATION_OPTIONS)
        common = {"temperature": temperature, "top_k": top_k, "top_p": top_p, "min_p": min_p, "seed": seed}
        scales = self.adapters.scales(options.pop("lora", None), options.pop("control_vectors", None))
        request = self._inputs.request(text_or_ids, max_tokens, stop, ignore_eos, **common, **options)
        request.adapters = scales
        if request.spans:
            self._engine.get_images().check_adapters(scales)
        stream = Stream(self._engine, request)
        form = text_or_ids.form if isinstance(text_or_ids, Chat) else None
        stream.completion._schema = options.get("json_schema")
        stream.completion._prefill = form.prefill if form and form.prefill and not form.opened else ""
        return stream

    @overload
    def chat(
        self, messages: Messages, max_tokens: int | None = ..., temperature: float | None = ...,
        top_k: int | None = ..., top_p: float | None = ..., min_p: float | None = ..., seed: int | None = ...,
        stop: Stop = ..., ignore_eos: bool = ..., stream: Literal[False] = ..., **options: Unpack[ChatOptions],
    ) -> Completion: ...  # fmt: skip
    @overload
    def chat(
        self, messages: Messages, max_tokens: int | None = ..., temperature: float | None = ...,
        top_k: int | None = ..., top_p: float | None = ..., min_p: float | None = ..., seed: int | None = ...,
        stop: Stop = ..., ignore_eos: bool = ..., *, stream: Literal[True], **options: Unpack[ChatOptions],
    ) -> Stream: ...  # fmt: skip
    @overload
    def chat(
        self, messages: Messages, max_tokens: int | None = ..., temperature: float | None = ...,
        top_k: int | None = ..., top_p: float | None = ..., min_p: float | None = ..., seed: int | None = ...,
        stop: Stop = ..., ignore_eos: bool = ..., stream: bool = ..., **options: Unpack[ChatOptions],
    ) -> Completion | Stream: ...  # fmt: skip
    @listing_options
    def chat(
        self,
        messages: Messages,
        max_tokens: int | None = DEFAULT_TOKENS,
        temperature: float | None = None,
        top_k: int | None = None,
        top_p: float | None = None,
        min_p: float | None = None,
        seed: int | None = None,
        stop: Stop = None,
        ignore_eos: bool = False,
        stream: bool = False,
        *,
        tools: Sequence[Mapping[str, Any]] | None = None,
        tool_choice: str | Mapping[str, Any] | None = "auto",
        parallel_tool_calls: bool | None = True,
        add_generation_prompt: bool | None = None,
        continue_final_message: bool | str | None = None,
        **variables: Any,
    ) -> Completion | Stream:
        """Answers `[{"role": "user", "content": ...}, ...]`. A further turn reads only what is new.

        It takes the arguments of `stream`, and tools in OpenAI's form. `tool_choice` is "auto", "none", "required" or
        the tool to call. Other keywords are variables that the chat template reads, such as `enable_thinking=False`.
        `reasoning_effort="none"` switches reasoning off with any template that can.

        A message's content may be a list of parts, with {"type": "image_url", "image_url": {"url": ...}} for an image:
        a data URL, a path, bytes or a PIL image.

        A last message from the assistant is continued, unless `add_generation_prompt` is True or
        `continue_final_message` is False. The answer holds only what is new.
        """
        self._require_decoder()
        options = {name: variables.pop(name) for name in GENERATION_OPTIONS & variables.keys()}
        tokenizer, ending = self._inputs.tokenizer, (add_generation_prompt, continue_final_message)
        messages, sources = take_images(messages)
        images = ImagePrompts(tokenizer, self._engine.get_images(), sources) if sources else None
        chat = prepare_chat(tokenizer, messages, variables, tools, tool_choice, parallel_tool_calls, *ending, images)
        if self._engine.get_executor().cache.forgets:
            chat = chat.with_snapshot_points(tokenizer, messages)
        answer = self.stream(chat, max_tokens, temperature, top_k, top_p, min_p, seed, stop, ignore_eos, **options)
        return answer if stream else answer.finish()

    @overload
    def infill(
        self, prefix: str, suffix: str, max_tokens: int | None = ..., temperature: float | None = ...,
        top_k: int | None = ..., top_p: float | None = ..., min_p: float | None = ..., seed: int | None = ...,
        stop: Stop = ..., ignore_eos: bool = ..., *, stream: Literal[False] = ..., extra: Files = ...,
        **options: Unpack[Options],
    ) -> Completion: ...  # fmt: skip
    @overload
    def infill(
        self, prefix: str, suffix: str, max_tokens: int | None = ..., temperature: float | None = ...,
        top_k: int | None = ..., top_p: float | None = ..., min_p: float | None = ..., seed: int | None = ...,
        stop: Stop = ..., ignore_eos: bool = ..., *, stream: Literal[True], extra: Files = ...,
        **options: Unpack[Options],
    ) -> Stream: ...  # fmt: skip
    @overload
    def infill(
        self, prefix: str, suffix: str, max_tokens: int | None = ..., temperature: float | None = ...,
        top_k: int | None = ..., top_p: float | None = ..., min_p: float | None = ..., seed: int | None = ...,
        stop: Stop = ..., ignore_eos: bool = ..., *, stream: bool = ..., extra: Files = ...,
        **options: Unpack[Options],
    ) -> Completion | Stream: ...  # fmt: skip
    def infill(
        self, prefix: str, suffix: str, *args: Any, stream: bool = False, extra: Files = (), **options: Any
    ) -> Completion | Stream:
        """Writes the code between `prefix` and `suffix`, with a model that was trained to fill in the middle.

        It takes the arguments of `stream`. `extra` is {filename: text}, for other files that the model should see.
        """
        self._require_decoder()
        prompt = prepare_infill(self._inputs.tokenizer, self.metadata, prefix, suffix, extra)
        answer = self.stream(prompt, *args, **options)
        return answer if stream else answer.finish()


def _is_chat(prompt: object) -> bool:
    return isinstance(prompt, Sequence) and len(prompt) > 0 and isinstance(prompt[0], Mapping)
