"""The keywords of `generate`, `chat` and the like, declared for editors and type checkers."""

import inspect
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, TypedDict, TypeVar

from ggjit.errors import ArgumentError
from ggjit.sampling.options import LogitsProcessor
from ggjit.weights.adapters import Choice

Method = TypeVar("Method", bound=Callable[..., Any])
Stop = str | Iterable[str] | None


class Options(TypedDict, total=False):
    """The keyword-only fields of `Sampling`, to which a test holds these, and the choice of adapters."""

    repeat_penalty: float | None
    repeat_last_n: int | None
    presence_penalty: float | None
    frequency_penalty: float | None
    dry_multiplier: float | None
    dry_base: float | None
    dry_allowed_length: int | None
    dry_penalty_last_n: int | None
    dry_sequence_breakers: Sequence[str] | None
    top_n_sigma: float | None
    typical_p: float | None
    xtc_probability: float | None
    xtc_threshold: float | None
    dynatemp_range: float | None
    dynatemp_exponent: float | None
    mirostat: int | None
    mirostat_tau: float | None
    mirostat_eta: float | None
    samplers: str | Sequence[str] | None
    logit_bias: Mapping[int, float] | None
    logits_processor: LogitsProcessor | Sequence[LogitsProcessor] | None
    logprobs: int | None
    json_schema: Mapping[str, Any] | str | type | None
    regex: str | None
    grammar: str | None
    lora: Choice
    control_vectors: Choice


class ChatOptions(Options, total=False):
    tools: Sequence[Mapping[str, Any]] | None
    tool_choice: str | Mapping[str, Any] | None
    parallel_tool_calls: bool | None
    add_generation_prompt: bool | None
    continue_final_message: bool | str | None
    # The variables that many templates read. At run time a chat takes any that its template reads.
    reasoning_effort: str | None
    enable_thinking: bool
    thinking: bool
    documents: Sequence[Mapping[str, Any]]
    date_string: str


GENERATION_OPTIONS = frozenset(
    ["max_tokens", "temperature", "top_k", "top_p", "min_p", "seed", "stop", "ignore_eos", *Options.__annotations__]
)


class UnknownOptionError(ArgumentError, TypeError):
    """A TypeError too, as for any function's unexpected keyword."""


def unknown_option(message: str, name: str, known: Iterable[str]) -> UnknownOptionError:
    import difflib  # only an error needs it

    close = difflib.get_close_matches(name[:100], set(known) - {name}, 1)
    return UnknownOptionError(message + (f"; did you mean {close[0]!r}?" if close else ""))


def listing_options(method: Method) -> Method:
    """Spells `Options` out in a method's signature, which is what `help` and a notebook's completion read."""
    signature = inspect.signature(method)
    *named, rest = signature.parameters.values()
    kinds = Options.__annotations__.items()
    named += [inspect.Parameter(name, rest.KEYWORD_ONLY, default=None, annotation=kind) for name, kind in kinds]
    method.__signature__ = signature.replace(parameters=[*named, rest])  # type: ignore[attr-defined]
    return method
