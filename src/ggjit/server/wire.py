"""How each protocol writes an error and frames a stream. A request's path says which protocol it speaks."""

import itertools
import json
import re
from typing import Any

from starlette.datastructures import Headers
from starlette.responses import JSONResponse
from starlette.types import Scope

from ggjit.server.errors import ApiError

Json = dict[str, Any]

_OPENAI_ERRORS = {401: "authentication_error", 403: "permission_error", 429: "rate_limit_error"}
_ANTHROPIC_ERRORS = _OPENAI_ERRORS | {
    404: "not_found_error",
    408: "timeout_error",
    413: "request_too_large",
    500: "api_error",
    503: "overloaded_error",
}


def encoded(value: Json) -> bytes:
    """In ASCII, because some clients also end a line at U+2028 or U+0085."""
    return json.dumps(value, allow_nan=False, separators=(",", ":")).encode()


class Wire:
    """OpenAI's errors and server-sent events, from which the other protocols differ. One serves one request."""

    media_type = b"text/event-stream; charset=utf-8"
    end = b"data: [DONE]\n\n"

    def error(self, error: ApiError) -> Json:
        kind = "server_error" if error.status >= 500 else _OPENAI_ERRORS.get(error.status, "invalid_request_error")
        return {"error": {"message": str(error), "type": kind, "param": error.param, "code": error.code}}

    def refusal(self, error: ApiError) -> JSONResponse:
        return JSONResponse(self.error(error), error.status, error.headers)

    def event(self, event: Json) -> bytes:
        return b"data: %s\n\n" % encoded(event)

    def ping(self) -> bytes:
        return b":\n\n"

    def failure(self, error: ApiError) -> bytes:
        """What ends a stream that fails, in place of `end`."""
        return self.event(self.error(error))


class LlamaWire(Wire):
    end = b""


class _NamedEvents(Wire):
    end = b""

    def event(self, event: Json) -> bytes:
        return b"event: %s\n" % event["type"].encode() + super().event(event)


class ResponsesWire(_NamedEvents):
    """Numbers the events. A ping and a failure repeat the first event's response, which has grown since."""

    def __init__(self) -> None:
        self._numbers, self._response = itertools.count(), Json()

    def event(self, event: Json) -> bytes:
        self._response = event.get("response", self._response)
        return super().event(event | {"sequence_number": next(self._numbers)})

    def ping(self) -> bytes:
        """An event, since Codex counts a stream of nothing but comments as idle."""
        return self.event({"type": "response.in_progress", "response": self._response})

    def failure(self, error: ApiError) -> bytes:
        cause = {"code": "server_error" if error.status >= 500 else "invalid_prompt", "message": str(error)}
        first = self.event({"type": "error", "code": error.code, "message": str(error), "param": error.param})
        response = self._response | {"status": "failed", "error": cause}
        return first + self.event({"type": "response.failed", "response": response})


class AnthropicWire(_NamedEvents):
    def error(self, error: ApiError) -> Json:
        message = str(error)
        if error.code == "context_length_exceeded":  # Claude Code compacts the conversation when it reads these words
            sizes = re.search(r"(\d+) tokens.* holds (\d+)", message)
            message = "prompt is too long: " + (f"{sizes[1]} tokens > {sizes[2]} maximum" if sizes else message)
        kind = _ANTHROPIC_ERRORS.get(error.status, "invalid_request_error")
        details = {"details": {"error_code": error.code}} if error.code == "thread_not_found" else {}
        return {"type": "error", "error": {"type": kind, "message": message} | details}

    def ping(self) -> bytes:
        return self.event({"type": "ping"})


class OllamaWire(Wire):
    media_type = b"application/x-ndjson"
    end = b""

    def error(self, error: ApiError) -> Json:
        return {"error": str(error)}

    def event(self, event: Json) -> bytes:
        return encoded(event) + b"\n"

    def ping(self) -> bytes:
        return b" "  # JSON may begin with spaces, but clients take a blank line for an object


_WIRES = {"/api/": OllamaWire, "/v1/messages": AnthropicWire, "/v1/responses": ResponsesWire, "/infill": LlamaWire}


def wire_for(scope: Scope) -> Wire:
    path = scope["path"].removeprefix(scope.get("root_path", ""))
    if path.startswith("/v1/models") and "anthropic-version" in Headers(scope=scope):
        return AnthropicWire()
    return next((wire for start, wire in _WIRES.items() if path.startswith(start)), Wire)()
