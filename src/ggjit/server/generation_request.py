"""The fields of every request that generates text: sampling, limits and constraints."""

from typing import Annotated, Any, Literal, Self, TypeVar

from pydantic import AfterValidator, AliasChoices, BeforeValidator, ConfigDict, Field, model_validator
from pydantic_core import from_json

from ggjit.sampling.options import read_order
from ggjit.server import limits
from ggjit.server.adapters import AdapterFields
from ggjit.server.errors import ApiError
from ggjit.server.schemas import Constraint, Integer, Items, Schema

G = TypeVar("G", bound="GenerationRequest")


def _listed(value: Any) -> Any:
    return [value] if isinstance(value, str) else value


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


Count = Annotated[Integer, Field(ge=-1)]  # -1 is no limit, as in llama.cpp
Alternatives = Annotated[Integer, Field(ge=0, le=limits.MAX_ALTERNATIVES)]
Probability = Annotated[float, Field(ge=0, le=1)]
Penalty = Annotated[float, Field(ge=-2, le=2)]
Stop = Annotated[str, Field(max_length=limits.MAX_STOP_LENGTH)]
Stops = Annotated[Items[Stop], Field(max_length=limits.MAX_STOPS), BeforeValidator(_listed)]
Biases = Annotated[dict[int, Annotated[float, Field(ge=-100, le=100)]], BeforeValidator(_biases)]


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


class GenerationRequest(SamplingFields, AdapterFields):
    max_tokens: Count | None = None
    max_completion_tokens: Count | None = None
    n_predict: Count | None = None
    max_new_tokens: Count | None = None
    repetition_penalty: float | None = None  # vLLM's, which covers the whole sequence
    n: Annotated[Integer, Field(ge=1, le=limits.MAX_CHOICES)] = 1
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


def translated(kind: type[G], sampling: SamplingFields, /, **fields: Any) -> G:
    """The request that a codec makes of `fields`, and of the sampling fields in its own body."""
    given = {name: getattr(sampling, name) for name in SamplingFields.model_fields}
    return kind.checked(fields).model_copy(update=given)
