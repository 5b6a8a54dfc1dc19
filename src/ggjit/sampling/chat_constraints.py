"""Constraints on a chat's reply: tool calls that follow their schemas, and a caller's constraint after reasoning."""

import re
from collections.abc import Callable, Iterator
from contextlib import suppress
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ggjit.errors import ArgumentError, Error
from ggjit.sampling.constraints import Constraint, lark_of
from ggjit.sampling.json_schema import schema_text
from ggjit.text import Tokenizer
from ggjit.text.replies.family import CallSyntax
from ggjit.text.replies.grammar import ANY_OBJECT, Grammar
from ggjit.text.replies.parser import ReplyFormat
from ggjit.text.replies.tools import JSON_TYPES, Schema, Tools, branches, types_of

ANSWER_TOKENS = 1024  # that reasoning must leave for a constrained answer, or half of max_tokens if that is less
CALL_TOKENS = 100  # a grammar allows one call for each so many tokens, so that the last call is not cut short
MAX_CALLS = 16
MAX_PROBED_ARGUMENTS = 64  # of one tool, which are compiled one by one to find those that fail
_END = 1 << 31  # no model's token: a constraint that may end with it allows it once a call is complete
_JSON_SPACE = re.compile(r'("(?:[^"\\]|\\.)*+"?)|\s+')


def reply_grammar(
    form: ReplyFormat,
    tools: Tools,
    parallel: bool,
    content: tuple[str, str] | None,
    tokenizer: Tokenizer,
    max_tokens: int,
) -> str:
    """The grammar of a whole reply: reasoning, then tool calls or text that follows the `content` constraint."""
    contents = []
    if content:
        Constraint(*content, tokenizer, ())  # compiled alone first, so that an error names the caller's own option
        contents.append(lark_of(*content, tokenizer)[0])

    def write(tools: Tools) -> str:
        grammar = Grammar(form, schema_text, thinking=max_tokens - min(max_tokens // 2, ANSWER_TOKENS))
        most = min(max_tokens // CALL_TOKENS, MAX_CALLS) if parallel else 1
        calls = [grammar.calls(tools, most)] if tools else []
        return grammar.lark([*calls, *map(grammar.content, contents)])

    try:
        return _compiled(write, tools, form, tokenizer)
    except Error as error:
        subject = "the tools' parameters" if tools else "the constraint"
        message = str(error).replace("the grammar is too large", f"the grammar of {subject} is too large", 1)
        raise type(error)(message.replace("the grammar cannot", f"{subject} cannot", 1)) from None


def after_prefill(
    kind: str, source: str, tokenizer: Tokenizer, ends: frozenset[int], prefill: str
) -> Constraint | None:
    """A constraint that has consumed `prefill`. None if the prefill does not match it, and so is only a preamble."""
    is_json = kind == "json_schema" or "%json" in source  # whose grammar allows no indentation
    for text in [prefill, _JSON_SPACE.sub(r"\1", prefill)] if is_json else [prefill]:
        constraint, tokens = _constraint_and_tokens(kind, source, tokenizer, ends, text)
        for token in tokens:
            if constraint.done or not constraint.allows(token):
                break
            constraint.advance(token)
        else:
            return constraint
    return None


def _constraint_and_tokens(
    kind: str, source: str, tokenizer: Tokenizer, ends: frozenset[int], text: str
) -> tuple[Constraint, list[int]]:
    # Encoding gives SentencePiece's text a space in front, which a constraint at the start of a text passes over.
    tokens = tokenizer.encode(text, add_special=False, parse_special=True)
    return Constraint(kind, source, tokenizer, ends, continuation=not text), tokens


def _enforceable(name: str, schema: Schema, form: ReplyFormat, tokenizer: Tokenizer) -> Schema:
    """`schema`, or the nearest schema that compiles. An argument that does not compile keeps only its type."""

    def works(candidate: Schema) -> bool:
        try:
            Constraint(
                "grammar", Grammar(form, schema_text).arguments(name, candidate, form.family.calls[0]), tokenizer, ()
            )
        except Error:
            return False
        return True

    return next(filter(works, _loosened(schema, works)), ANY_OBJECT)


def _loosened(root: Schema, works: Callable[[Schema], bool]) -> Iterator[Schema]:
    yield root
    top = root if "properties" in root else next(iter(branches(root, root)), root)
    listed, required = top.get("properties"), top.get("required")
    if not isinstance(listed, dict):
        return

    def typed(schema: Any) -> Schema:
        types = sorted(types_of(schema, root) & {*JSON_TYPES.values()})
        if "number" in types and all(branch.get("type") == "integer" for branch in branches(schema, root)):
            types.remove("number")
        return {"type": types[0] if len(types) == 1 else types} if types else {}

    def having(properties: Schema) -> Schema:
        needed = [key for key in properties if isinstance(required, list) and key in required]
        definitions = {key: root[key] for key in ("$defs", "definitions") if key in root and "$ref" in str(properties)}
        return {"type": "object", "properties": properties, "required": needed} | definitions

    if len(listed) <= MAX_PROBED_ARGUMENTS:
        alone = {key: works(having({key: it}) | {"required": [key]}) for key, it in listed.items()}
        yield having({key: it if alone[key] else typed(it) for key, it in listed.items()})
    yield having({key: typed(it) for key, it in listed.items()})


class StrictCalls:
    """Constrains a sampler only during a tool call. The reply's parser says when one begins.

    Where a marker always begins a call, the grammar covers the call from there. Otherwise it covers the arguments of a
    strict tool, once that has been named.
    """

    done = False

    def __init__(self, form: ReplyFormat, tools: Tools, strict: frozenset[str], tokenizer: Tokenizer) -> None:
        Constraint("regex", "", tokenizer, ())  # a missing llguidance must not be taken for a bad schema
        self.strict, self._form, self._tokenizer = strict, form, tokenizer
        self._tools = tools
        self._constraint: Constraint | None = None
        self._lark = ""  # for the rest of a call; without it, each tool's arguments are constrained on their own
        if form.family.trigger:  # compiled now, since other requests wait on a sampler
            schemas = {name: tools[name] if name in strict else ANY_OBJECT for name in tools}
            with suppress(Error):
                self._lark = _compiled(lambda it: Grammar(form, schema_text).rest_of_call(it), schemas, form, tokenizer)

    def hold_call(self, written: str) -> bool:
        return bool(self._lark) and self._constrain(self._lark, written)

    def hold_arguments(self, name: str, tagged: CallSyntax | None, written: str) -> bool:
        schema = _enforceable(name, self._tools[name], self._form, self._tokenizer)
        return self._constrain(Grammar(self._form, schema_text).arguments(name, schema, tagged), written)

    def allows(self, token: int) -> bool:
        return self._constraint is None or self._constraint.allows(token)

    def allowed(self) -> NDArray[np.intp]:
        return np.arange(len(self._tokenizer)) if self._constraint is None else self._constraint.allowed()

    def advance(self, token: int) -> None:
        if self._constraint:
            self._constraint.advance(token)
            if self._constraint.allows(_END):
                self._constraint = None

    def _constrain(self, lark: str, written: str) -> bool:
        self._constraint, tokens = _constraint_and_tokens("grammar", lark, self._tokenizer, frozenset([_END]), written)
        for token in tokens:
            if not self.allows(token):
                self._constraint = None
                return False
            self.advance(token)
        return True


def _compiled(write: Callable[[Tools], str], tools: Tools, form: ReplyFormat, tokenizer: Tokenizer) -> str:
    """The grammar that `write` makes of `tools`, loosened until it compiles. It stays cached for the sampler."""

    def checked(schemas: Tools) -> str:
        Constraint("grammar", lark := write(schemas), tokenizer, ())
        return lark

    try:
        return checked(tools)
    except Error as error:
        if " is too large" in str(error):
            raise
    for name, schema in tools.items():
        if "object" not in types_of(schema, schema):
            raise ArgumentError(f"the parameters of the tool {name!r} should be the JSON Schema of an object")
    return checked({name: _enforceable(name, schema, form, tokenizer) for name, schema in tools.items()})
