import itertools
import json
import re
import sys
from typing import Literal

import jsonschema
import numpy as np
import pydantic
import pytest

import ggjit as gg
from ggjit.sampling.constraints import Constraint
from ggjit.sampling.sampler import Sampler, Sampling, Shortlist

NORMAL, UNKNOWN, CONTROL, USER_DEFINED, UNUSED, BYTE = range(1, 7)
WORDS = ["▁", "▁▁", "▁a", "▁ab", "a", "b", "ab", "ba", "aab", "é", "▁{", '{"', '":', '",', '"}', "12", "true", "▁<"]
TOKENS = ["<unk>", "<s>", "</s>", *(f"<0x{byte:02X}>" for byte in range(256)), *WORDS, "<|im_end|>", "<think>", "[PAD]"]
IDS = {text: token for token, text in enumerate(TOKENS)}
SIZE = len(TOKENS) + 5  # models often have more rows than tokens
ENDS = {IDS["</s>"], IDS["<|im_end|>"]}
SCHEMA = {
    "type": "object",
    "properties": {
        "name": {"type": "string", "maxLength": 6},
        "tags": {"type": "array", "items": {"$ref": "#/$defs/tag"}, "minItems": 1, "maxItems": 3},
        'é"\n': {"type": "integer", "minimum": -5, "maximum": 120},
    },
    "required": ["name", "tags", 'é"\n'],
    "additionalProperties": False,
    "$defs": {"tag": {"enum": ["ab", None, True]}},
}
NESTED = 'root ::= "(" root* ")" | [^()]'


@pytest.fixture(scope="module")
def tokenizer():
    types = [UNKNOWN, CONTROL, CONTROL] + [BYTE] * 256 + [NORMAL] * len(WORDS) + [CONTROL, USER_DEFINED, UNUSED]
    keys = {"model": "llama", "tokens": TOKENS, "token_type": types, "scores": [0.0] * len(TOKENS)}
    return gg.Tokenizer({f"tokenizer.ggml.{key}": value for key, value in keys.items()})


@pytest.fixture(scope="module")
def model(folder):
    with gg.load(folder, device="cpu") as model:
        yield model


def accepts(tokenizer, kind, source, text, ends=ENDS):
    constraint = Constraint(kind, source, tokenizer, ends)
    for token in [3 + byte for byte in text.encode()] if isinstance(text, str) else text:
        if not constraint.allows(token):
            return False
        constraint.advance(token)
    return constraint.allows(IDS["</s>"])


@pytest.mark.parametrize("continuation", [False, True])
@pytest.mark.parametrize("texts", [["ab", "abab é", "12"], [" a", "  ab", "b"], ["<think>a", "<s>", ""]])
def test_a_token_is_allowed_if_the_decoded_text_can_still_match(tokenizer, texts, continuation):
    def decoded(ids):
        data = b"".join(tokenizer.piece(token) for token in ids)
        return data if continuation else data.removeprefix(b" ")

    wanted, random = [text.encode() for text in texts], np.random.RandomState(0)
    written = [token for token in range(len(TOKENS)) if tokenizer.piece(token, special=False)]
    for _ in range(12):
        constraint, ids = Constraint("regex", "|".join(texts), tokenizer, ENDS, continuation), []
        while not constraint.done:
            expected = {token for token in written if any(text.startswith(decoded([*ids, token])) for text in wanted)}
            expected = sorted(expected | ENDS if decoded(ids) in wanted else expected)
            assert [token for token in range(SIZE) if constraint.allows(token)] == expected
            assert constraint.allowed().tolist() == expected
            ids.append(int(random.choice(expected)))
            constraint.advance(ids[-1])
        assert decoded([token for token in ids if token not in ENDS]) in wanted


@pytest.mark.parametrize("filters", [(), (0,), (1, 0, 0.9, 0), (1.5, 0, 1, 0), (1, 5, 1, 0), (1, 100, 0.8, 0.01)])
@pytest.mark.parametrize("option", [{"json_schema": SCHEMA}, {"grammar": NESTED}, {"regex": "[a-z ]{5,30}é"}], ids=list)
def test_checking_the_top_tokens_draws_what_masking_first_would(tokenizer, option, filters):
    random = np.random.RandomState(1)
    for seed, spread in enumerate([0.3, 2, 6]):
        sampling = Sampling(*filters, seed=seed, **option)
        whole, short = (Sampler(sampling, [], SIZE, tokenizer, ENDS) for _ in range(2))
        plain, masks = (
            Sampler(Sampling(*filters, seed=seed), [], SIZE),
            Constraint(*sampling.constraint(), tokenizer, ENDS),
        )
        while not masks.done:
            logits, masked = random.normal(0, spread, SIZE).astype(np.float32), np.full(SIZE, -np.inf, np.float32)
            allowed = masks.allowed()
            logits[random.choice(allowed, 2)] += 2 * spread
            masked[allowed], leaders = logits[allowed], np.argsort(-logits)[:64]
            token = plain(masked).token
            assert (
                whole(logits).token
                == short(Shortlist(leaders.tolist(), logits[leaders].tolist(), logits.copy)).token
                == token
            )
            masks.advance(token)
        assert whole.done


def test_a_model_that_keeps_to_the_schema_needs_no_mask(tokenizer, monkeypatch):
    sampler = Sampler(Sampling(json_schema=SCHEMA), [], SIZE, tokenizer, ENDS)
    monkeypatch.delattr(Constraint, "allowed")
    for byte in json.dumps({"name": "a b", "tags": [None], 'é"\n': 7}, ensure_ascii=False).encode():
        logits = np.random.RandomState(byte).normal(0, 1, SIZE).astype(np.float32)
        logits[3 + byte] = 12
        assert sampler(logits).token == 3 + byte
    assert sampler.done


def test_json_has_no_special_tokens_and_little_white_space(tokenizer):
    _, source = Sampling(json_schema="{}").constraint()
    inside = Constraint("json_schema", source, tokenizer, ENDS)
    inside.advance(IDS['{"'])
    for text in ("<unk>", "<s>", "</s>", "<|im_end|>", "<think>", "[PAD]", "<0xFF>", "<0x0A>"):
        assert not inside.allows(IDS[text])
        assert IDS[text] not in inside.allowed()
    for text, fits in (('{"a": [1, 2],"</s>":"é\\n"}', True), ("[1,  2]", False), (" 1", False), ("[\n]", False)):
        assert accepts(tokenizer, "json_schema", source, text) == fits


@pytest.mark.parametrize(
    ("grammar", "pattern"),
    [
        ('root ::= number last\nnumber ::= [ab]+\nlast ::= "a"', "[ab]+a"),
        ('root ::= start Start # "b"\r\nstart ::= | "a" |\n "ab"\nStart ::= ("b"\n "a"?){1,2}', "(|a|ab)(ba?){1,2}"),
        (r'root ::= "\x61"{2,} "b"{0} . | "\u00e9" [^a\n]* | "\U000000e9"{ 2 }? "\n"', r"a{2,}(?s:.)|é[^a\n]*|(éé)?\n"),
        (r'root ::= [a-b-]+ "\[" | [\]^/&&-] "\"\\" | ""', r'[ab-]+\[|[]^/&-]"\\|'),
    ],
)
@pytest.mark.parametrize("recursive", ["", '\nloop ::= "(" loop ")" | "a"'], ids=["regular", "recursive"])
def test_gbnf_accepts_what_the_same_regular_expression_does(tokenizer, grammar, pattern, recursive):
    texts = ["".join(each) for size in range(5) for each in itertools.product("abé\n", repeat=size)]
    for text in [*texts, "a-[", ']"\\', '&"\\', '/"\\', '."\\']:
        assert accepts(tokenizer, "grammar", grammar + recursive, text) == bool(re.fullmatch(pattern, text)), text


def test_gbnf_may_be_deeper_than_a_usual_stack(tokenizer):
    rules = "".join(f'r{depth} ::= r{depth + 1} "a"\n' for depth in range(4000))
    for text, fits in (("b" + "a" * 4000, True), ("ba", False)):
        assert accepts(tokenizer, "grammar", f'root ::= r0\n{rules}r4000 ::= "b"', text) == fits


@pytest.mark.parametrize(
    ("more", "fits"),
    [
        ({}, False),
        ({"additionalProperties": True}, True),
        ({"required": ["b"]}, True),
        ({"allOf": [{"properties": {"b": {}}}]}, True),
        ({"anyOf": [{"properties": {"b": {}}}]}, True),
    ],
)
def test_an_object_gets_only_the_properties_that_its_schema_asks_for(tokenizer, more, fits):
    inner = {"type": "object", "properties": {"a": {}}} | more
    _, source = Sampling(json_schema={"type": "array", "items": inner}).constraint()
    assert accepts(tokenizer, "json_schema", source, '[{"a":1,"b":2}]') == fits
    assert inner == {"type": "object", "properties": {"a": {}}} | more


def test_gbnf_recurses(tokenizer):
    for text, fits in (("(a(é())b)", True), ("(a(b)", False), ("()()", False), ("(" * 200 + ")" * 200, True)):
        assert accepts(tokenizer, "grammar", NESTED, text) == fits


@pytest.mark.parametrize(
    "grammar",
    [
        '%llguidance {}\nstart: <think> "a"* <[1]> <|im_end|>?',
        "root ::= <think> !<s>* <[1]> <|im_end|>?",
    ],
)
def test_grammars_name_special_tokens(tokenizer, grammar):
    think, a, start = IDS["<think>"], IDS["a"], IDS["<s>"]
    assert accepts(tokenizer, "grammar", grammar, [think, a, a, start])
    assert not accepts(tokenizer, "grammar", grammar, [think, start, start])
    assert not accepts(tokenizer, "grammar", grammar, [*(3 + byte for byte in b"<think>"), start])


@pytest.mark.parametrize(
    ("option", "error", "message"),
    [
        ({"json_schema": {"type": "text"}}, gg.ArgumentError, "schema cannot be used: Invalid type: text$"),
        ({"json_schema": {"$ref": "#/$defs/gone"}}, gg.ArgumentError, "gone"),
        ({"json_schema": {"$ref": "#"}}, gg.ArgumentError, "no text can satisfy"),
        ({"json_schema": {"type": "integer", "minimum": 2, "maximum": 1}}, gg.ArgumentError, "Unsatisfiable"),
        ({"json_schema": {"type": "array", "contains": {"const": 1}}}, gg.UnsupportedError, "contains"),
        ({"regex": "(a)" * 100_000}, gg.ArgumentError, "too large"),
        ({"regex": "(a"}, gg.ArgumentError, "unclosed group"),
        ({"regex": "(?=a)a"}, gg.UnsupportedError, "look-around"),
        ({"regex": "a\\"}, gg.ArgumentError, "regular expression"),
        ({"regex": "\ud800"}, gg.ArgumentError, "surrogate"),
        ({"regex": "a", "grammar": "b"}, gg.ArgumentError, "regex and grammar"),
        ({"grammar": 'start ::= "a"'}, gg.ArgumentError, "root"),
        ({"grammar": "\nroot ::= gone"}, gg.ArgumentError, "no rule is named 'gone' on line 2"),
        ({"grammar": 'root ::= "a'}, gg.ArgumentError, "unclosed"),
        ({"grammar": 'root ::= ("a"'}, gg.ArgumentError, "left open"),
        ({"grammar": 'root ::= "a")'}, gg.ArgumentError, "never opened"),
        ({"grammar": "root ::= *"}, gg.ArgumentError, "nothing to repeat"),
        ({"grammar": r'root ::= "\q"'}, gg.ArgumentError, "unknown escape"),
        ({"grammar": r'root ::= "\x4"'}, gg.ArgumentError, "hexadecimal"),
        ({"grammar": "root ::= <gone>"}, gg.ArgumentError, "no such token"),
        ({"grammar": "%llguidance {}\nstart: <gone>"}, gg.ArgumentError, "unknown special token"),
    ],
    ids=lambda value: str(value)[:50],
)
def test_bad_constraints_are_explained(tokenizer, option, error, message):
    with pytest.raises(error, match=message):
        Sampler(Sampling(**option), [], SIZE, tokenizer, ENDS)


def test_a_regular_expression_cannot_reach_the_grammar_around_it(tokenizer):
    assert accepts(tokenizer, "regex", 'a/ "b"\n\\/', 'a/ "b"\n/')


def test_what_is_missing_is_named(tokenizer, monkeypatch):
    with pytest.raises(gg.UnsupportedError, match="no tokenizer"):
        Sampler(Sampling(regex="a"), [], SIZE)
    monkeypatch.setitem(sys.modules, "llguidance", None)
    with pytest.raises(gg.UnsupportedError, match=r"\.\[server\]"):
        Sampler(Sampling(regex="never compiled"), [], SIZE, tokenizer)


class Pet(pydantic.BaseModel):
    kind: Literal["cat", "dog"]
    legs: int = pydantic.Field(ge=0, le=4)


def test_a_random_model_writes_valid_json(model):
    for seed in range(4):
        answer = model.chat([{"role": "user", "content": "Hello"}], seed=seed, json_schema=SCHEMA)
        jsonschema.validate(json.loads(answer.text), SCHEMA)
        assert answer.finish_reason == "stop"
    for schema in (Pet, json.dumps(Pet.model_json_schema())):
        Pet.model_validate_json(model.generate("Hello", json_schema=schema, ignore_eos=True).text)


def test_an_answer_stops_with_its_constraint(model):
    before = model.stats().passes
    answer = model.generate([5], 3, regex="[0-9]{3}", ignore_eos=True)
    assert (answer.text.isdigit(), answer.finish_reason, model.stats().passes - before) == (True, "stop", 3)
    assert model.generate([5], 2, regex="[0-9]{3}").finish_reason == "length"
    for ignore_eos in (False, True):
        answer = model.generate([5], regex="", ignore_eos=ignore_eos)
        assert (answer.tokens, answer.finish_reason) == ([], "stop")
    with pytest.raises(gg.ArgumentError, match="allows no token"):
        model.generate([5], regex="7", logit_bias={model.tokenizer.encode("7")[-1]: -np.inf})
