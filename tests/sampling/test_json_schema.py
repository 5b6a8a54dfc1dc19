import decimal
import itertools
import json
import pathlib
import random
import re
from typing import Annotated, Literal

import jsonschema
import numpy as np
import pydantic
import pytest
from pydantic import Field

import ggjit as gg
from ggjit.sampling.constraints import Constraint
from ggjit.sampling.lookaround import Patterns
from ggjit.sampling.sampler import Sampler, Sampling

pytestmark = pytest.mark.filterwarnings("ignore:Possible .* at position:FutureWarning")  # from `re`, about a class

END, SIZE = 2, 259


@pytest.fixture(scope="module")
def tokenizer():
    tokens = ["<unk>", "<s>", "</s>", *(f"<0x{byte:02X}>" for byte in range(256))]
    keys = {"model": "llama", "tokens": tokens, "token_type": [2, 3, 3] + [6] * 256, "scores": [0.0] * SIZE}
    return gg.Tokenizer({f"tokenizer.ggml.{key}": value for key, value in keys.items()})


def accepts(tokenizer, schema, value):
    constraint = Constraint(*Sampling(json_schema=schema).constraint(), tokenizer, {END})
    for byte in json.dumps(value, ensure_ascii=False).encode():
        if not constraint.allows(3 + byte):
            return False
        constraint.advance(3 + byte)
    return constraint.allows(END)


def of(annotation):
    return pydantic.TypeAdapter(annotation).json_schema()


def string(pattern):
    return {"type": "string", "pattern": pattern}


class Leaf(pydantic.BaseModel):
    kind: Literal["leaf"] = "leaf"


class Größe(pydantic.BaseModel):
    kind: Literal["fork"] = "fork"
    below: Annotated["Leaf | Größe", Field(discriminator="kind")] | None = None


UUID4 = "123e4567-e89b-42d3-a456-426614174000"
PAIR = {"type": "object", "properties": {"a": of(bool), "b": of(bool)}, "additionalProperties": False}
# A schema, values that it allows, and values that it does not.
CASES = {
    "e-mail": (
        string(r"^(?!\.)(?!.*\.\.)([a-z_'+\-\.]*)[a-z_+-]@([a-z][a-z\-]*\.)+[a-z]{2,}$") | {"format": "email"},
        ["a.b@c.de"],
        [".a@c.de", "a..b@c.de"],
    ),
    "password": (string(r"^(?=.*[A-Z])(?=.*\d).{4,}$"), ["aB3é"], ["ab3d", "aBcd", "B3"]),
    "duration": (
        string(r"^P(?:(\d+W)|(?!.*W)(?=\d|T\d)(\d+Y)?(\d+D)?(T(?=\d)(\d+H)?(\d+([.,]\d+)?S)?)?)$"),
        ["P2W", "P1YT3.5S"],
        ["P", "P1DT"],
    ),
    "host": (string(r"^(?=.{1,9}\.?$)[a-z]+(?:\.[a-z]+)*\.?$"), ["abcd.efgh."], ["abcde.fghi"]),
    "word": (string(r"\bon\b"), ["go on!"], ["gone"]),
    "look-behind": (string(r"^[a-z.]+(?<!\.)$"), ["a.b"], ["a."]),
    "bracket in a class": (string(r"^[[\]a&&]+$"), ["[a]&"], ["b"]),
    "decimal": (
        of(decimal.Decimal)
        | {"anyOf": [string(r"^(?!^[-+.]*$)[+-]?0*(?:\d{0,2}|(?=[\d.]{1,4}0*$)\d{0,2}\.\d{0,1}0*$)")]},
        ["-12.50"],
        ["-", "."],
    ),
    "path": (of(pathlib.Path), ["/a b"], [1]),
    "uuid4": (of(pydantic.UUID4), [UUID4], [1]),
    "i64": (of(Annotated[int, Field(ge=-(2**63), le=2**63 - 1)]), [-(2**62) - 1, 1234567890123456789], [2**63]),
    "u64": (of(Annotated[int, Field(ge=0, lt=2**64)]), [0, 1234567890123456789], [-1, 2**64]),
    "f32": ({"type": "number", "minimum": -3.4028234663852886e38, "maximum": 3.4028234663852886e38}, [-1.5], [10**39]),
    "record": ({"type": "object", "propertyNames": {"type": "string"}}, [{"a": 1}], [[]]),
    "listed names": (of(dict[Literal["a", "b"], int]), [{"b": 1}], [{"c": 1}, {"a": "x"}]),
    "short names": (of(dict[Annotated[str, Field(max_length=2)], bool]), [{"ab": True}], [{"abc": True}]),
    "narrow names": (
        {"type": "object", "propertyNames": {"pattern": "^a", "minLength": 2}},
        [{"ab": 1}],
        [{"a": 1}, {"ba": 1}],
    ),
    "undefined": ({"anyOf": [{"not": {}}, {"type": "string"}]}, ["a"], [1]),
    "labels": (
        string(r"^(?:(?!-)[A-Za-z0-9-]{1,63}(?<!-)\.)+[A-Za-z]{2,6}$"),
        ["a.de", "a-b." + "c" * 63 + ".de"],
        ["-a.de", "a-.de", "-.de", "c" * 64 + ".de"],
    ),
    "ending": (string(r"^[a-z.]+(?<!\.lock)$"), ["a.locks"], ["a.lock"]),
    "look-ahead first": (string(r"(?!(^xn--|.+-s3alias$))^[a-z][a-z0-9-]{1,61}[a-z]$"), ["xn-a"], ["xn--a"]),
    "loose password": (string(r"(?=.*\d)(?=.*[a-z])(?=.*[A-Z]).{8,}"), ["aB3aaaaa"], ["aB3a", "ab3aaaaa"]),
    "other escapes": (string(r"\A{\<[^\0]}\Z"), ["{<a}"], ["<a", "{<a}b"]),
    "local time": (string(r"^(?:[01]\d|2[0-3]):[0-5]\d$") | {"format": "time"}, ["12:05"], ["12:65"]),
    "patterned names": (of(dict[Annotated[str, Field(pattern="^a", max_length=2)], int]), [{"ab": 1}], [{"abc": 1}]),
    "not listed": ({"not": {"enum": ["a.", 2, True]}}, ["ab", 1, 3, False, None], ["a.", 2, True]),
    "if": (
        PAIR | {"if": {"properties": {"a": {"const": True}}}, "then": {"required": ["b"]}},
        [{"a": False}, {"a": True, "b": True}],
        [{"a": True}, {}],
    ),
    "dependent": (PAIR | {"dependentRequired": {"a": ["b"]}}, [{"b": True}, {"a": True, "b": True}], [{"a": True}]),
    "one of two": (
        PAIR | {"oneOf": [{"required": ["a"]}, {"required": ["b"]}]},
        [{"a": True}, {"b": True}],
        [{}, {"a": True, "b": True}],
    ),
    "unevaluated": (
        {
            "type": "object",
            "allOf": [{"properties": {name: of(bool)}} for name in "ab"],
            "unevaluatedProperties": False,
        },
        [{"a": True, "b": False}],
        [{"a": 1}, {"c": True}],
    ),
    "not null": ({"not": {"type": "null"}}, [1], [None]),
    "names with spaces": ({"$ref": "#/$defs/a <é>", "$defs": {"a <é>": {"type": "boolean"}}}, [True], [1]),
    "tags with defaults": (of(Größe), [{"kind": "fork", "below": {"kind": "leaf"}}], [{"below": {"kind": "twig"}}]),
    "set": (of(set[str]), [["a", "ab", 'a"]']], [["a", "b", "a"], ['"', '"']]),
    "set of numbers": (of(set[float]), [[1, 12, 1.5]], [[1, 1.0], [12, 12, 3]]),
    "set of choices": (of(set[Literal["red", "rose", "blue"]]), [["rose", "red", "blue"]], [["red", "red"]]),
    "set of pairs": (
        of(tuple[list[int], set[tuple[int, int]]]),
        [[[1, 1], [[1, 1], [1, 2]]]],
        [[[], [[1, 2], [1, 2]]]],
    ),
    "set in an object": (
        {"properties": {"é": of(set[bool]), "b": of(list[bool])}, "type": "object"},
        [{"é": [True, False], "b": [True, True]}],
        [{"é": [True, True]}],
    ),
}


@pytest.mark.parametrize("name", CASES)
def test_generated_schemas_allow_what_a_validator_does(tokenizer, name):
    schema, good, bad = CASES[name]
    validator = jsonschema.Draft202012Validator(schema)
    for value in (*good, *bad):
        assert accepts(tokenizer, schema, value) == validator.is_valid(value) == any(value is each for each in good), (
            value
        )


@pytest.mark.parametrize("name", [name for name in CASES if name != "word"])  # chance seldom spells a word
def test_random_answers_are_valid(tokenizer, name):
    schema, rng, answers = CASES[name][0], np.random.default_rng(0), []
    for seed in range(8):
        sampler, text = Sampler(Sampling(1, 0, 1, 0, seed, json_schema=schema), [], SIZE, tokenizer, {END}), b""
        while not sampler.done and len(text) < 300:
            row = rng.normal(size=SIZE).astype(np.float32)
            row[3 + 128 :] -= 8
            row[[3 + byte for byte in b'"]}@.']] += len(text) / 10
            text += tokenizer.piece(sampler(row).token, special=False)
        answers += [json.loads(text)] if sampler.done else []
    assert answers
    for answer in answers:
        assert jsonschema.Draft202012Validator(schema).is_valid(answer), answer


def test_other_dialects(tokenizer):
    loose = {"type": "STRING", "nullable": True, "maxLength": None, "required": True, "deprecated": True}
    schema = {"type": "object", "properties": {"a": loose}}
    assert [accepts(tokenizer, schema, {"a": value}) for value in ("x", None, 1)] == [True, True, False]
    assert not accepts(tokenizer, of(pydantic.UUID4), UUID4.replace("-4", "-1", 1))


@pytest.mark.parametrize(
    ("schema", "message"),
    [
        (string("(?<=ab)c"), "look-behind"),
        (string(r"^(?!.*a.{40}b)"), "too complex"),
        ({"not": {"required": list(map(str, range(20_000)))}}, "too complex"),
        ({"enum": [2**53 + 1]}, "9007199254740993"),
    ],
)
def test_what_cannot_be_enforced_is_refused_unless_lenient(tokenizer, schema, message):
    with pytest.raises(gg.UnsupportedError, match=message):
        accepts(tokenizer, schema, "")
    Constraint(*Sampling(json_schema=schema | {"x-guidance": {"lenient": True}}).constraint(), tokenizer, {END})


def random_pattern(rng, depth=3):
    if not depth:
        return rng.choice(["a", "b", ".", "[^a]", r"\.", "^", "$", r"\b", "(?<=a)", "(?<!b)"])
    one, other = random_pattern(rng, depth - 1), random_pattern(rng, rng.randrange(depth))
    forms = ["{0}{1}", "{1}{0}", "({0}|{1})", "(?={0}){1}", "(?!{1}){0}", "^(?!{0}){1}", "(?:{0})*{1}", "({0}){{1,2}}"]
    return rng.choice(forms).format(one, other)


def test_plain_patterns_match_what_python_does():
    rng, texts = (
        random.Random(0),
        ["".join(each) for size in range(1, 5) for each in itertools.product("ab.", repeat=size)],
    )
    for _ in range(60):
        pattern = random_pattern(rng)
        plain = Patterns().plain(pattern)
        assert not re.search(r"\(\?<?[=!]|\\b", "".join(plain))
        for text in texts:
            assert all(re.search(each, text) for each in plain) == bool(re.search(pattern, text)), (pattern, text)
