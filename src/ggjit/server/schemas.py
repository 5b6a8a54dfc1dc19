"""What all bodies share. A null is a field left out, harmless unknown fields are ignored, and no type is coerced."""

import codecs
from typing import Annotated, Any, ClassVar, Self, TypeVar

from pydantic import AfterValidator, BaseModel, BeforeValidator, ConfigDict, Field, ValidationError, model_validator
from pydantic_core import from_json, to_json

from ggjit.server import limits
from ggjit.server.errors import ApiError
from ggjit.server.unsupported import refuse_unsupported

T = TypeVar("T")


def _integral(value: Any) -> Any:
    return int(value) if isinstance(value, float) and value.is_integer() else value  # JSON has one kind of number


def _prompts(value: Any) -> list[str | list[int]]:
    def are_ids(items: Any) -> bool:
        return isinstance(items, list) and all(type(item) is int for item in items)

    prompts = [value] if isinstance(value, str) or (value and are_ids(value)) else value
    if not isinstance(prompts, list) or not all(isinstance(each, str) or are_ids(each) for each in prompts):
        raise ValueError("should be a string, a list of token ids, or a list of either")
    return prompts


def _check_schema_size(schema: dict[str, Any]) -> dict[str, Any]:
    if (size := len(to_json(schema))) > limits.MAX_GRAMMAR:
        raise ValueError(f"should have at most {limits.MAX_GRAMMAR} bytes as JSON, not {size}")
    return schema


Items = Annotated[list[T], Field(fail_fast=True)]  # or a long list of wrong items would cost an error each
Integer = Annotated[int, BeforeValidator(_integral)]
Constraint = Annotated[dict[str, Any], AfterValidator(_check_schema_size)]
Prompts = Annotated[list[Any], Field(min_length=1, max_length=limits.MAX_INPUTS), BeforeValidator(_prompts)]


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
    refuses_fields: ClassVar[bool] = True  # those of other servers that would change the answer

    model: str | None = None

    @classmethod
    def read(cls, body: bytes, content_type: str = "") -> Self:
        limits.check_json_size([body], cls.most_values)
        try:  # this parser refuses lone surrogates and deep nesting too
            data = from_json(body.removeprefix(codecs.BOM_UTF8), allow_inf_nan=False)
        except ValueError as error:
            raise ApiError(400, f"the body is not valid JSON in UTF-8: {error}", code="invalid_json") from None
        if isinstance(data, dict) and cls.refuses_fields:
            refuse_unsupported(data, cls.model_fields)
        return cls.checked(data)
