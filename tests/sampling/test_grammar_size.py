import json
import socket

import pytest
from support.capped import needs_a_cap, outcomes, report
from support.chats import END, QUESTION, family, tool

from ggjit.engine.chat import prepare_chat
from ggjit.errors import ArgumentError
from ggjit.sampling.constraints import Constraint
from ggjit.sampling.sampler import Sampling

LARK = "%llguidance {}\n"


def chain(count, link):
    links = {f"d{n}": link({"$ref": f"#/$defs/d{n + 1}"}) for n in range(count)}
    return {"$defs": links | {f"d{count}": {"type": "integer"}}, "$ref": "#/$defs/d0"}


def nested(count, wrap):
    schema = {"type": "null"}
    for _ in range(count):
        schema = wrap(schema)
    return schema


def doubled(count, rule, last):
    return "".join(rule.format(n, n + 1) for n in range(count)) + last


def hostile():
    copies = chain(40, lambda ref: {"properties": dict.fromkeys("ab", ref | {"minProperties": 0})})
    schemas = {
        "cycle": {"$ref": "#"},
        "copies": copies,
        "alternatives": chain(40, lambda ref: {"anyOf": [ref | {"minimum": 1}, ref | {"maximum": 9}]}),
        "product": {"allOf": [{"anyOf": [{"required": [f"a{n}"]}, {"required": [f"b{n}"]}]} for n in range(40)]},
        "siblings": nested(30, lambda it: {"properties": {"a": it}, "anyOf": [{"required": [k]} for k in "bc"]}),
        "unlisted": nested(40, lambda it: {"required": ["a", "b"], "additionalProperties": it}),
        "shared": nested(60, lambda it: {"anyOf": [it, it]}),
        "deep": nested(5000, lambda it: {"items": it}),
        "deep text": "[" * 100_000,
        "long chain": chain(9000, lambda ref: ref | {"minimum": 0}),
        "properties": {"properties": {f"p{n}": True for n in range(5000)}},
        "required": {"required": [f"p{n}" for n in range(20_000)]},
        "items": {"prefixItems": [True] * 100_000},
        "constant": {"const": [0] * 150_000},
        "long": {"const": "a" * 3_000_000},
        "counts": {"anyOf": [{"maxItems": 10**9 + n, "items": {"const": n}} for n in range(1200)]},
        "formats": {"anyOf": [{"type": "string", "format": "uri"}] * 7000},
        "patterns": {"allOf": [{"pattern": f"a.{{{n}}}$"} for n in range(20, 200)]},
        "pattern": {"pattern": "a?" * 50_000},
    }
    regexes = ["a?" * 50_000, "(a|)" * 20_000, "." * 500_000, r"\pL" * 50_000, r"(?i:[\x00-\x{10ffff}])" * 2000]
    regexes += ["(" * 20_000 + ")" * 20_000, "a" + "*" * 100_000, "a" * 3_000_000]
    grammars = [
        "root ::= " + "(" * 20_000 + '"a"' + ")" * 20_000,
        'root ::= "a"' + "?" * 90_000,
        'root ::= "' + "a" * 900_000 + '"',
        "root ::= " + "[a]? " * 40_000,
        "root ::= " + " ".join(f"x{{0,{9_999_999 + n}}}" for n in range(20_000)) + '\nx ::= "a" x?',
        LARK + "start: A0\n" + doubled(15, "A{0}: A{1} A{1}\n", 'A15: "a"?'),
        LARK + "start: A\nA: " + " & ".join(f"/.*a.{{{n}}}/" for n in range(20, 200)),
        LARK + "start: " + "%lark { start: " * 5000 + '"a"' + "}" * 5000,
        LARK + 'start: A\nA: %regex {"substring_chars": "' + "ab" * 400_000 + '"}',
        LARK + "start: %json " + json.dumps(copies),
        LARK + 'start: p::0\np::_: "a" | ' + " | ".join(f"p::set_bit({n})" for n in range(60)),  # llguidance panics
    ]
    tools = {
        "many": [tool(f"f{n}") for n in range(5000)],
        "different": [tool(f"f{n}", a={"const": n}) for n in range(300)],
        "shared": [tool("f", a=schemas["shared"])],
        "deep": [tool("f", a=schemas["deep"])],
        "copies": [{"name": "f", "parameters": copies | {"type": "object"}}],
        "wide": [tool("f", **{f"p{n}": {"type": "integer"} for n in range(5000)})],
    }
    return {
        **{f"schema: {name}": {"json_schema": schema} for name, schema in schemas.items()},
        **{f"regex: {regex[:30]}": {"regex": regex} for regex in regexes},
        **{f"grammar: {grammar[:50]}": {"grammar": grammar} for grammar in grammars},
        **{f"tools: {name}": {"tools": listed} for name, listed in tools.items()},
    }


def first_tokens(options, name="coder"):
    tokenizer = family(name)
    if "tools" in options:
        chat = prepare_chat(tokenizer, QUESTION, {}, options["tools"], "required")
        sampling, _ = chat.sampling_and_parser(Sampling(), tokenizer, 256)
    else:
        sampling = Sampling(**options)
    return Constraint(*sampling.constraint(), tokenizer, {END}).allowed().tolist()


@needs_a_cap
@pytest.mark.slow
@pytest.mark.exhaustive
def test_hostile_constraints_are_refused_quickly_and_in_little_memory():
    found = outcomes(__file__)
    assert found.keys() == hostile().keys()
    for name, (kind, message, lines) in found.items():
        assert kind in ("ArgumentError", "UnsupportedError"), name
        assert len(message) < 600, name
        assert lines < 20_000_000, name


def test_a_refusal_names_the_remedy():
    with pytest.raises(ArgumentError, match=r"the regular expression is too large: .* use a simpler one"):
        first_tokens({"regex": "a?" * 5000})


@pytest.mark.parametrize(
    ("options", "first"),
    [
        ({"regex": "((a{1000}){1000}){1000}"}, b"a"),
        ({"regex": "|".join(f"w{n}" for n in range(10_000))}, b"w"),
        ({"json_schema": {"type": "array", "maxItems": 10**9}}, b"["),
        ({"json_schema": {"enum": [f"v{n}" for n in range(10_000)]}}, b'"'),
        ({"json_schema": {"type": "object", "properties": {f"p{n}": {"type": "string"} for n in range(1000)}}}, b"{"),
        (
            {"json_schema": chain(40, lambda ref: tool("f", a=ref | {"title": "A"}, b=ref)["function"]["parameters"])},
            b"{",
        ),
        (
            {"grammar": "root ::= r0\n" + doubled(14, "r{0} ::= r{1} r{1}\n", 'r14 ::= "a"?') + '\nroot ::= "b" r0'},
            b"b",
        ),
    ],
)
def test_large_but_cheap_constraints_work(options, first):
    assert first_tokens(options) == [*first]


@pytest.mark.parametrize("name", ["qwen", "coder"])
def test_a_long_list_of_tools_works(name):
    text = {"type": "string", "description": "x" * 80}
    tools = [tool(f"f{n}", ["a"], a=text, b={"maximum": n, "type": "integer"}, c={"enum": [n]}) for n in range(240)]
    assert family(name).encode("<tool_call>")[0] in first_tokens({"tools": tools}, name)


def test_a_ref_reads_no_other_document(tmp_path):
    (path := tmp_path / "schema.json").write_text('{"type": "null"}')
    with socket.create_server(("127.0.0.1", 0)) as server:
        server.setblocking(False)
        for address in (path.as_uri(), f"http://127.0.0.1:{server.getsockname()[1]}/schema.json"):
            with pytest.raises(ArgumentError, match="another document"):
                first_tokens({"json_schema": {"$ref": address}})
        with pytest.raises(BlockingIOError):
            server.accept()


if __name__ == "__main__":
    first_tokens({"regex": "a"})
    report(hostile(), first_tokens)
