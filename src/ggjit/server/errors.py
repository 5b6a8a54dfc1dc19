"""Every failure as a status, a message and OpenAI's `param` and `code`. `wire` gives it a protocol's shape."""

import logging
from collections.abc import Mapping

from ggjit.errors import ArgumentError, ContextError, DeviceError, Error

logger = logging.getLogger("ggjit.server")


class ApiError(Exception):
    def __init__(
        self,
        status: int,
        message: str,
        param: str | None = None,
        code: str | None = None,
        headers: Mapping[str, str] | None = None,
    ) -> None:
        super().__init__(message.encode("utf-8", "backslashreplace").decode())  # it may quote a damaged file
        self.status, self.param, self.code, self.headers = status, param, code, headers


def unsupported(what: str, param: str) -> ApiError:
    return ApiError(400, f"ggjit does not support {what}", param, "unsupported_parameter")


def explain(error: Exception, generating: bool) -> ApiError:
    """Maps an error to a response. Requests are checked before generation, so a later error is usually a 500."""
    if isinstance(error, ApiError):
        return error
    if isinstance(error, ContextError):
        # LiteLLM, and so each agent that is built on it, knows this error only by such words.
        message = f"the input is longer than the model's context length: {error}"
        return ApiError(400, message, code="context_length_exceeded")
    if isinstance(error, MemoryError):
        return ApiError(503, str(error) or "the machine ran out of memory", code="out_of_memory")
    if not isinstance(error, Error):
        logger.error("a request failed", exc_info=error)
        return ApiError(500, "the server failed on this request; its log has the cause")
    if isinstance(error, DeviceError) or (generating and not isinstance(error, ArgumentError)):
        logger.error("a request failed: %s", error)
        return ApiError(500, str(error))
    return ApiError(400, str(error))
