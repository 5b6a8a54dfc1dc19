"""The bodies of requests. A null is a field left out, harmless unknown fields are ignored, and no type is coerced."""

import codecs
from typing import Annotated, Any, ClassVar, Literal, Self, TypeVar

from pydantic import (
    AfterValidator,
    AliasChoices,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    ValidationError,
    model_validator,
)
from pydantic_core import from_json, to_json

from ggjit.engine.image_files import data_of, is_data_url
from ggjit.sampling.options import read_order
from ggjit.server import limits
from ggjit.server.errors import ApiError, unsupported
from ggjit.server.unsupported import refuse_unsupported

T = TypeVar("T")
G = TypeVar("G", bound="GenerationRequest")

REASONING_PARTS = ("thinking", "reasoning", "reasoning_text", "redacted_thinking")


def _integral(value: Any) -> Any:
    return int(value) if isinstance(value, float) and value.is_integer() else value  # JSON has one kind of number


def _listed(value: Any) -> Any:
    return [value] if isinstance(value, str) else value


def _prompts(value: Any) -> list[str | list[int]]:
    def are_ids(items: Any) -> bool:
        return isinstance(items, list) and all(type(item) is int for item in items)

    prompts = [value] if isinstance(value, str) or (value and are_ids(value)) else value
    if not isinstance(prompts, list) or not all(isinstance(each, str) or are_ids(each) for each in prompts):
        raise ValueError("should be a string, a list of token ids, or a list of either")
    return prompts


def _biases(value: Any) -> Any:
    """Also llama.cpp's form: a list of [id, bias], where a bias of false bans the token."""
    if isinstance(value, list | dict) and len(value) > limits.MAX_BIASES:
        raise ValueError(f"should have at most {limits.MAX_BIASES} tokens, not {len(value)}")
    if isinstance(value, list) and all(isinstance(pair, list) and len(pair) == 2 for pair in value):
        value = {str(token): bias for token, bias in value}
    if not isinstance(value, dict) or not all(key.isdecimal() and len(key) < 20 for key in value):
        raise ValueError("should map token ids to biases")
    return {int(key): -100 if bias is False else bias for key, bias in value.items()}


def _order(value: Any) -> list[str] | None:
    """As llama-server does, it passes over unknown samplers. A field that would switch one on is refused."""
    return read_order(value)[0] if value else None


def _breakers(value: Any) -> Any:
    return from_json(value or "null") if isinstance(value, str) else value  # some clients send the list as JSON text


def _check_schema_size(schema: dict[str, Any]) -> dict[str, Any]:
    if (size := len(to_json(schema))) > limits.MAX_GRAMMAR:
        raise ValueError(f"should have at most {limits.MAX_GRAMMAR} bytes as JSON, not {size}")
    return schema


def text_parts(value: Any) -> Any:
    if not isinstance(value, str | list):
        raise ValueError("should be a string or a list of parts")
    return [{"type": "text", "text": value}] if isinstance(value, str) else value


Items = Annotated[list[T], Field(fail_fast=True)]  # or a long list of wrong items would cost an error each
Integer = Annotated[int, BeforeValidator(_integral)]
Count = Annotated[int, Field(ge=-1), BeforeValidator(_integral)]  # -1 is no limit, as in llama.cpp
Alternatives = Annotated[int, Field(ge=0, le=limits.MAX_ALTERNATIVES), BeforeValidator(_integral)]
Probability = Annotated[float, Field(ge=0, le=1)]
Penalty = Annotated[float, Field(ge=-2, le=2)]
Constraint = Annotated[dict[str, Any], AfterValidator(_check_schema_size)]
Stop = Annotated[str, Field(max_length=limits.MAX_STOP_LENGTH)]
Stops = Annotated[Items[Stop], Field(max_length=limits.MAX_STOPS), BeforeValidator(_listed)]
Prompts = Annotated[list[Any], Field(min_length=1, max_length=limits.MAX_INPUTS), BeforeValidator(_prompts)]
Biases = Annotated[dict[int, Annotated[float, Field(ge=-100, le=100)]], BeforeValidator(_biases)]


class Schema(BaseModel):
    model_config = ConfigDict(strict=True, allow_inf_nan=False, frozen=True)

    @model_validator(mode="before")
    @classmethod
    def _without_nulls(cls, data: Any) -> Any:
        if not isinstance(data, dict):
            raise ValueError("should be an object")
        return {key: value for key, value in data.items() if value is not None}

    @classmethod
    def checked(cls, data: Any) -> Self:
        try:
            return cls.model_validate(data)
        except ValidationError as errors:
            first = errors.errors(include_url=False, include_input=False)[0]
        param = "".join(f"[{at}]" if isinstance(at, int) else f".{at}" for at in first["loc"]).removeprefix(".")
        raise ApiError(400, f"{param or 'the body'}: {first['msg'].removeprefix('Value error, ')}", param or None)


class Body(Schema):
    """A whole request: the JSON of a POST, or else the parameters in its address."""

    most_values: ClassVar[int] = limits.MAX_IDS
    takes_images: ClassVar[bool] = False
    takes_audio: ClassVar[bool] = False
    needs_model: ClassVar[bool] = True  # loaded, before the handler is called

    model: str | None = None

    @classmethod
    def read(cls, body: bytes, content_type: str = "") -> Self:
        limits.check_json_size([body], cls.most_values)
        try:  # this parser refuses lone surrogates and deep nesting too
            data = from_json(body.removeprefix(codecs.BOM_UTF8), allow_inf_nan=False)
        except ValueError as error:
            raise ApiError(400, f"the body is not valid JSON in UTF-8: {error}", code="invalid_json") from None
        if isinstance(data, dict):
            refuse_unsupported(data, cls.model_fields)
        return cls.checked(data)


class StreamOptions(Schema):
    include_usage: bool = False


class JsonSchema(Schema):
    model_config = ConfigDict(extra="allow")

    value: Constraint | None = Field(None, alias="schema")

    @model_validator(mode="after")
    def _wrapped(self) -> Self:
        if self.value is None and set(self.model_extra or ()) - {"name", "description", "strict"}:
            raise ValueError('should hold the schema under "schema", as in {"name": "answer", "schema": {...}}')
        return self


class ResponseFormat(Schema):
    type: Literal["text", "json_object", "json_schema"]
    json_schema: JsonSchema | None = None
    value: Constraint | None = Field(None, alias="schema")  # where llama.cpp also takes it

    def constraint(self) -> dict[str, Any] | None:
        if self.type == "text":
            return None
        if self.type == "json_schema" and self.json_schema is None and self.value is None:
            raise ApiError(400, "response_format.json_schema is missing", "response_format.json_schema")
        given = (each.value for each in (self.json_schema, self) if each and each.value is not None)
        return next(given, {"type": "object"})


class SamplingFields(Schema):
    """The fields that `Model.stream` takes under the same names. None leaves one to the server's default."""

    temperature: Annotated[float, Field(ge=0)] | None = None
    top_k: Count | None = None
    top_p: Probability | None = None
    min_p: Probability | None = None
    repeat_penalty: float | None = None
    repeat_last_n: Count | None = None
    presence_penalty: Penalty | None = None
    frequency_penalty: Penalty | None = None
    dry_multiplier: float | None = None
    dry_base: Annotated[float | None, AfterValidator(lambda base: base if base >= 1 else None)] = None  # as llama.cpp
    dry_allowed_length: Integer | None = None
    dry_penalty_last_n: Count | None = None
    dry_sequence_breakers: Annotated[Items[str] | None, BeforeValidator(_breakers)] = None
    top_n_sigma: float | None = None
    typical_p: Probability | None = Field(None, validation_alias=AliasChoices("typical_p", "typ_p", "typical"))
    xtc_probability: Probability | None = None
    xtc_threshold: Probability | None = None
    dynatemp_range: float | None = None
    dynatemp_exponent: float | None = None
    mirostat: Integer | None = Field(None, validation_alias=AliasChoices("mirostat", "mirostat_mode"))
    mirostat_tau: float | None = None
    mirostat_eta: float | None = None
    samplers: Annotated[list[str] | None, BeforeValidator(_order)] = None
    logit_bias: Biases | None = None
    ignore_eos: bool | None = None


class AdapterScale(Schema):
    id: Integer
    # Bounded, since activations that overflow an f16 cache make it f32 for every client.
    scale: Annotated[float, Field(ge=-100, le=100)]


class AdapterFields(Body):
    lora: Items[AdapterScale] = []
    control_vectors: Items[AdapterScale] = []


class GenerationRequest(SamplingFields, AdapterFields):
    max_tokens: Count | None = None
    max_completion_tokens: Count | None = None
    n_predict: Count | None = None
    max_new_tokens: Count | None = None
    repetition_penalty: float | None = None  # vLLM's, which covers the whole sequence
    n: Annotated[int, Field(ge=1, le=limits.MAX_CHOICES), BeforeValidator(_integral)] = 1
    seed: Integer | None = None
    stop: Stops | None = None
    stream: bool = False
    stream_options: StreamOptions = StreamOptions()
    response_format: ResponseFormat | None = None
    json_schema: Constraint | None = None
    grammar: Annotated[str, Field(max_length=limits.MAX_GRAMMAR)] = ""
    regex: Annotated[str, Field(max_length=limits.MAX_REGEX)] = ""

    def token_limits(self) -> tuple[int | None, ...]:
        """The fields that limit an answer's tokens. The first that is given counts."""
        return self.max_completion_tokens, self.max_tokens, self.n_predict, self.max_new_tokens


class CompletionRequest(GenerationRequest):
    prompt: Prompts
    suffix: str = ""
    echo: bool = False
    logprobs: Alternatives | None = None
    best_of: Integer = 1
    add_special_tokens: bool = True

    @model_validator(mode="after")
    def _check_supported(self) -> Self:
        if self.best_of not in (1, self.n):
            raise unsupported("a best_of other than n", "best_of")
        if self.suffix and (self.echo or not all(isinstance(each, str) for each in self.prompt)):
            raise unsupported("a suffix with echo, or with a prompt of token ids", "suffix")
        if len(self.prompt) * self.n > limits.MAX_INPUTS:
            raise ApiError(
                400, f"{len(self.prompt)} prompts times n={self.n} is more than {limits.MAX_INPUTS} choices", "n"
            )
        return self


class ExtraFile(Schema):
    text: str
    filename: str = "tmp"


class InfillRequest(GenerationRequest):
    most_values = limits.MAX_VALUES

    input_prefix: str
    input_suffix: str
    input_extra: Annotated[Items[ExtraFile], Field(max_length=limits.MAX_INPUTS)] = []
    prompt: str = ""  # the line so far, which follows the prefix
    n: Literal[1] = 1
    n_indent: Annotated[int, Field(le=1 << 16), BeforeValidator(_integral)] = 0
    t_max_predict_ms: float = 0
    return_tokens: bool = False
    response_fields: Annotated[Items[str], Field(max_length=64)] = []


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


class Function(Schema):
    name: Annotated[str, Field(min_length=1)]
    description: str | None = None
    parameters: Constraint | None = None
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


def translated(kind: type[G], sampling: SamplingFields, /, **fields: Any) -> G:
    """The request that a codec makes of `fields`, and of the sampling fields in its own body."""
    given = {name: getattr(sampling, name) for name in SamplingFields.model_fields}
    return kind.checked(fields).model_copy(update=given)


def image_part(data: str) -> dict[str, Any]:
    """A part of a message, for an image in base64."""
    return {"type": "image_url", "image_url": data if is_data_url(data) else f"data:;base64,{data}"}


class EmbeddingRequest(AdapterFields):
    input: Prompts
    encoding_format: Literal["float", "base64"] = "float"
    add_special_tokens: Literal[True] = True
    truncate: bool = False
    prompt_name: str | None = None
    dimensions: Annotated[int, Field(ge=1), BeforeValidator(_integral)] | None = None


class TokenizeRequest(Body):
    content: str
    add_special: bool = False
    parse_special: bool = True
    with_pieces: bool = False

    @model_validator(mode="after")
    def _check_size(self) -> Self:
        if self.with_pieces and (size := len(self.content.encode())) > limits.MAX_PIECES_BYTES:
            raise ApiError(
                400, f"content has {size} bytes, but with_pieces takes up to {limits.MAX_PIECES_BYTES}", "content"
            )
        return self


class DetokenizeRequest(Body):
    tokens: Items[int]
