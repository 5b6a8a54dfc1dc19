"""Helpers that read and check the steps of a `tokenizer.json`, such as its normalizers and decoders."""

import json
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any, TypeVar

from ggjit.errors import Error, FormatError, UnsupportedError
from ggjit.text.tokenizers.oniguruma import Pattern, literal
from ggjit.text.tokenizers.pretokenizers import LINEAR

T = TypeVar("T")
Json = Mapping[str, Any]

MAX_STEPS = 64  # in one stage
MAX_SETTING = 256  # characters of a prefix or a replacement


@contextmanager
def malformed(message: str) -> Iterator[None]:
    """Turns the error from a missing or mistyped field, of which a tokenizer has hundreds, into a FormatError."""
    try:
        yield
    except Error:
        raise
    except (ArithmeticError, AttributeError, LookupError, RecursionError, TypeError, ValueError) as error:
        raise FormatError(f"{message} ({error!r:.200}); download the model again") from error


def steps(stage: Json | None) -> list[Json]:
    """The steps of a stage, with sequences flattened."""
    if not stage:
        return []
    if stage["type"] != "Sequence":
        return [stage]
    inner = (stage.get(name) or [] for name in ("normalizers", "pretokenizers", "processors", "decoders"))
    return [step for items in inner for item in items for step in steps(item)]


def setting(step: Json, name: str, default: T) -> T:
    """A field, which must be of the type of `default` unless it is absent or null."""
    value = step.get(name)
    if value is None:
        return default
    if not isinstance(value, type(default)):
        raise FormatError(f"the tokenizer's {name} should be of type {type(default).__name__}, but is {value!r:.40}")
    if isinstance(value, str) and len(value) > MAX_SETTING:
        raise FormatError(f"the tokenizer's {name} has {len(value):,} characters, and the limit is {MAX_SETTING}")
    return value


def pattern_of(step: Json) -> Pattern:
    if "String" in step["pattern"]:
        text = setting(step["pattern"], "String", "")
        return Pattern(literal(text), trusted=bool(text))
    expression = expression_of(step)
    return Pattern(LINEAR.get(expression, expression), trusted=expression in LINEAR)


def expression_of(step: Json) -> str:
    """The step's regular expression with line breaks escaped, since files write them both ways."""
    return str(step["pattern"]["Regex"].replace("\r", r"\r").replace("\n", r"\n"))


def prepend_scheme(metaspace: Json) -> str:
    scheme = setting(metaspace, "prepend_scheme", "always")
    if scheme not in ("always", "first", "never"):
        raise unsupported("prepend_scheme", metaspace)
    return scheme if setting(metaspace, "add_prefix_space", True) else "never"


def unsupported(what: str, step: Json) -> UnsupportedError:
    return UnsupportedError(f"the tokenizer has an unsupported {what}: {json.dumps(step)[:600]}")
