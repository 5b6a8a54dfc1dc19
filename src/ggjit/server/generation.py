"""What chats and completions share: the arguments for `Model`, and the common fields of a response."""

import secrets
import time
from collections.abc import Mapping, Sequence
from typing import Any

from ggjit.sampling.options import CONSTRAINTS
from ggjit.sampling.sampler import TokenLogprob
from ggjit.server.adapters import answering_model
from ggjit.server.errors import ApiError
from ggjit.server.exchange import Json
from ggjit.server.generation_request import GenerationRequest, SamplingFields
from ggjit.server.service import RequestContext
from ggjit.text import Tokenizer

IMPOSSIBLE = -9999.0  # OpenAI's log-probability for an impossible token, since JSON has no infinity
SEEDS = 1 << 64


def choice_arguments(
    request: GenerationRequest, defaults: Mapping[str, Any], max_tokens: int | None = None
) -> list[Json]:
    """The keywords of `Model.stream` for each of the `n` choices. `max_tokens` applies if nobody sets a limit."""
    arguments = {"max_tokens": max_tokens} | {name: value for name, value in defaults.items() if value is not None}
    if request.repetition_penalty is not None:
        arguments |= {"repeat_penalty": request.repetition_penalty, "repeat_last_n": -1}
    arguments |= {name: value for name in SamplingFields.model_fields if (value := getattr(request, name)) is not None}
    if (limit := next((each for each in request.token_limits() if each is not None), None)) is not None:
        arguments["max_tokens"] = None if limit < 0 else limit
    if request.stop is not None:
        arguments["stop"] = [text for text in request.stop if text]
    if constraints := _constraints(request):
        arguments |= dict.fromkeys(CONSTRAINTS) | constraints  # in place of the server's own
    seed = arguments.get("seed") if request.seed is None else request.seed
    # -1 is llama.cpp's random seed. OpenAI's seeds may be negative, and the choices must differ.
    return [arguments | {"seed": None if seed in (None, -1) else (seed + at) % SEEDS} for at in range(request.n)]


def _constraints(request: GenerationRequest) -> Json:
    schema = request.response_format.constraint() if request.response_format else None
    if schema is not None and request.json_schema is not None:
        raise ApiError(400, "give either response_format or json_schema, not both", "json_schema")
    schema = request.json_schema if schema is None else schema
    given = {"json_schema": schema, "grammar": request.grammar or None, "regex": request.regex or None}
    return {name: value for name, value in given.items() if value is not None}


def response_header(ctx: RequestContext, request: GenerationRequest, prefix: str, kind: str) -> Json:
    name = answering_model(ctx, request)
    return {"id": f"{prefix}-{secrets.token_hex(12)}", "object": kind, "created": int(time.time()), "model": name}


def usage(ctx: RequestContext, n: int) -> Json:
    """A prompt counts once, however many choices continue it."""
    answers = [stream.completion for stream in ctx.streams]
    prompt, generated = sum(each.prompt_tokens for each in answers[::n]), sum(len(each.tokens) for each in answers)
    cached = sum(min(each.cached_tokens for each in answers[at : at + n]) for at in range(0, len(answers), n))
    return {
        "prompt_tokens": prompt,
        "completion_tokens": generated,
        "total_tokens": prompt + generated,
        "prompt_tokens_details": {"cached_tokens": cached},
        "completion_tokens_details": {"reasoning_tokens": sum(each.reasoning_tokens for each in answers)},
    }


def stop_string(tokenizer: Tokenizer, tokens: Sequence[int], stops: Sequence[str]) -> str | None:
    """The stop string that an answer's last token completed, if any."""
    before, text = (b"".join(token_bytes(tokenizer, each) for each in part) for part in (tokens[:-1], tokens))
    found = {stop: text.find(stop.encode(), max(len(before) - len(stop.encode()) + 1, 0)) for stop in stops if stop}
    return min((stop for stop in found if found[stop] >= 0), key=found.__getitem__, default=None)


def logprob_entries(tokenizer: Tokenizer, logprobs: Sequence[TokenLogprob]) -> list[Json]:
    def entry(token: int, logprob: float) -> Json:
        piece = token_bytes(tokenizer, token)
        return {"token": token_text(piece), "logprob": max(IMPOSSIBLE, logprob), "bytes": list(piece)}

    return [entry(x.token, x.logprob) | {"top_logprobs": [entry(*other) for other in x.top]} for x in logprobs]


def token_bytes(tokenizer: Tokenizer, token: int) -> bytes:
    return tokenizer.piece(token) if token < len(tokenizer) else b""  # a model may have more rows than tokens


def token_text(piece: bytes) -> str:
    """OpenAI's spelling, in which a part of a character is `bytes:\\xe2\\x80`."""
    try:
        return piece.decode()
    except UnicodeDecodeError:
        return "bytes:" + "".join(f"\\x{byte:02x}" for byte in piece)
