"""The body of a chat: its messages, tools and reasoning."""

from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import AfterValidator, BeforeValidator, Field, model_validator

from ggjit.engine.image_files import data_of, is_data_url
from ggjit.server import limits
from ggjit.server.errors import ApiError, unsupported
from ggjit.server.generation_request import Alternatives, GenerationRequest
from ggjit.server.schemas import Constraint, Items, Schema

REASONING_PARTS = ("thinking", "reasoning", "reasoning_text", "redacted_thinking")


def text_parts(value: Any) -> Any:
    if not isinstance(value, str | list):
        raise ValueError("should be a string or a list of parts")
    return [{"type": "text", "text": value}] if isinstance(value, str) else value


def image_part(data: str) -> dict[str, Any]:
    """A part of a message, for an image in base64."""
    return {"type": "image_url", "image_url": data if is_data_url(data) else f"data:;base64,{data}"}


def _image_data(value: Any) -> bytes:
    """Only bytes go on to the model, which would take a string for a path."""
    url = value.get("url") if isinstance(value, dict) else value
    if not isinstance(url, str) or not is_data_url(url):
        raise ValueError("should be a data URL, such as data:image/png;base64,...: the server opens no URL and no path")
    return data_of(url, "the image")


class Part(Schema):
    type: str
    image_url: Annotated[bytes, BeforeValidator(_image_data)] | None = Field(None, exclude=True)
    text: str | None = None
    refusal: str | None = None
    thinking: Any = None
    reasoning: str | None = None

    @model_validator(mode="after")
    def _check_supported(self) -> Self:
        if (self.type in ("image_url", "input_image")) != (self.image_url is not None):
            raise ValueError("should have both the type image_url and an image_url, or neither")
        if self.image_url is not None:
            return self
        if self.type not in ("text", "input_text", "output_text", "refusal", *REASONING_PARTS):
            raise unsupported(f"content of type {self.type!r:.40}, only text and image_url", "messages")
        if self.type not in REASONING_PARTS and self.words is None:
            raise ValueError(f"has no {'refusal' if self.type == 'refusal' else 'text'}")
        return self

    @property
    def words(self) -> str | None:
        return self.refusal if self.type == "refusal" else self.text


class FunctionCall(Schema):
    name: str
    arguments: Any = "{}"  # JSON text, though some clients send the object

    @model_validator(mode="after")
    def _checked(self) -> Self:
        if not isinstance(self.arguments, str | dict):
            raise ValueError("its arguments should be a string of JSON")
        return self


class ToolCall(Schema):
    id: str | None = None
    type: Literal["function"] = "function"
    function: FunctionCall


class Message(Schema):
    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: Annotated[Items[Part], BeforeValidator(text_parts)] | None = None
    name: str | None = None
    refusal: str | None = None
    reasoning_content: str | None = None
    reasoning: str | None = None
    reasoning_text: str | None = None
    reasoning_details: Items[dict[str, Any]] | None = None
    thinking: str | None = None
    prefix: bool = Field(False, exclude=True)  # how Mistral and DeepSeek ask for it to be continued
    tool_calls: Annotated[Items[ToolCall], Field(max_length=limits.MAX_TOOLS)] | None = None
    tool_call_id: str | None = None
    audio: Any = Field(None, exclude=True)
    function_call: Any = Field(None, exclude=True)
    images: Any = Field(None, exclude=True)  # Ollama's

    @model_validator(mode="after")
    def _check_supported(self) -> Self:
        if self.images:
            raise unsupported("a message's images; give them as image_url parts of its content", "messages")
        if self.audio is not None:
            raise unsupported("audio", "messages")
        if self.function_call is not None:
            raise unsupported("the deprecated function_call; use tool_calls", "messages")
        if self.content is None and self.role not in ("assistant", "tool"):
            raise ValueError("has no content")
        return self


def _without_nulls(schema: dict[str, Any]) -> dict[str, Any]:
    """Clients in Go, and Anthropic's, may write null for the `properties` and `required` of a tool that has none."""
    return {key: value for key, value in schema.items() if value is not None}


class Function(Schema):
    name: Annotated[str, Field(min_length=1)]
    description: str | None = None
    parameters: Annotated[Constraint, AfterValidator(_without_nulls)] | None = None
    strict: bool | None = None


class Tool(Schema):
    type: Literal["function"] = "function"
    function: Function


class AllowedTools(Schema):
    mode: Literal["auto", "required"]
    tools: Items[Tool]


class ToolChoice(Schema):
    type: Literal["none", "auto", "required", "function", "allowed_tools"]
    function: Function | None = None
    allowed_tools: AllowedTools | None = None

    @model_validator(mode="after")
    def _complete(self) -> Self:
        if self.type in ("function", "allowed_tools") and getattr(self, self.type) is None:
            raise ValueError(f"has no {self.type}")
        return self


def _choice(value: Any) -> Any:
    return {"type": value} if isinstance(value, str) else value


class Reasoning(Schema):
    """OpenRouter's `reasoning`, and the `thinking` of DeepSeek and Anthropic."""

    effort: str | None = None
    enabled: bool | None = None
    type: str | None = None

    @property
    def switch(self) -> bool | None:
        return self.enabled if self.type is None else self.type != "disabled"


def _reasoning(value: Any) -> Any:
    if isinstance(value, dict) and (value.get("exclude") or value.get("max_tokens") or value.get("budget_tokens")):
        raise ValueError("ggjit does not support exclude, max_tokens or budget_tokens; give an effort")
    return {"enabled": value} if isinstance(value, bool) else {"effort": value} if isinstance(value, str) else value


Thinking = Annotated[Reasoning, BeforeValidator(_reasoning)]


class ChatRequest(GenerationRequest):
    """The one chat request. It is OpenAI's, and the codecs in `protocols/` translate the others to it."""

    most_values = limits.MAX_VALUES

    messages: Annotated[Items[Message], Field(min_length=1, max_length=limits.MAX_MESSAGES)]
    logprobs: bool = False
    top_logprobs: Alternatives = 0
    tools: Annotated[Items[Tool], Field(max_length=limits.MAX_TOOLS)] = []
    tool_choice: Annotated[ToolChoice, BeforeValidator(_choice)] = ToolChoice(type="auto")
    parallel_tool_calls: bool = True
    reasoning_effort: str | None = None
    reasoning: Thinking = Reasoning()
    thinking: Thinking = Reasoning()
    think: Thinking = Reasoning()  # Ollama's
    enable_thinking: bool | None = None
    add_generation_prompt: bool | None = None
    continue_final_message: bool | str | None = None
    add_special_tokens: bool = False
    chat_template_kwargs: dict[str, Any] = {}
    takes_images: ClassVar[bool] = True
    modalities: Items[str] = []
    functions: Any = None
    function_call: Any = None
    audio: Any = None
    web_search_options: Any = None
    moderation: Any = None

    @model_validator(mode="after")
    def _check_supported(self) -> Self:
        for name in ("audio", "web_search_options", "moderation"):
            if getattr(self, name) is not None:
                raise unsupported(name, name)
        if self.add_special_tokens:
            raise unsupported("add_special_tokens in a chat, whose template writes them", "add_special_tokens")
        if set(self.modalities) - {"text"}:
            raise unsupported("modalities other than text", "modalities")
        if self.functions or self.function_call not in (None, "none", "auto"):
            raise unsupported("the deprecated functions and function_call; use tools and tool_choice", "functions")
        if self.top_logprobs and not self.logprobs:
            raise ApiError(400, "top_logprobs needs logprobs to be true", "top_logprobs")
        return self

    @model_validator(mode="after")
    def _check_size(self) -> Self:
        """Arguments are JSON within strings, which is parsed for most templates."""
        arguments = [call.function.arguments for each in self.messages for call in each.tool_calls or ()]
        if len(arguments) > limits.MAX_MESSAGES:
            raise ApiError(
                400, f"the messages have {len(arguments)} tool calls, but {limits.MAX_MESSAGES} fit", "messages"
            )
        limits.check_json_size(
            [each.encode() for each in arguments if isinstance(each, str)], limits.MAX_VALUES, "the tool calls"
        )
        return self
