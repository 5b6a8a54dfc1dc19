"""Holding calls to their tools' schemas, as far as a grammar can."""

from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ggjit.errors import ArgumentError, Error
from ggjit.sampling.constraints import Constraint
from ggjit.sampling.json_schema import schema_text
from ggjit.text import Tokenizer
from ggjit.text.replies.grammar import ANY_OBJECT, Grammar
from ggjit.text.replies.parser import Format
from ggjit.text.replies.tools import JSON_TYPES, Schema, Tools, branches, types_of

MOST_TRIALS = 64  # arguments of one tool that are tried one by one
_END = 1 << 31  # no model's token: a constraint that may end with it allows it once a call is complete


def following(kind: str, source: str, tokenizer: Tokenizer, ends: frozenset[int], text: str) -> Constraint | None:
    """A constraint that has read `text`, or None if `text` goes against it."""
    constraint, tokens = _before(kind, source, tokenizer, ends, text)
    for token in tokens:
        if constraint.done or not constraint.allows(token):
            return None
        constraint.advance(token)
    return constraint


def _before(
    kind: str, source: str, tokenizer: Tokenizer, ends: frozenset[int], text: str
) -> tuple[Constraint, list[int]]:
    # Encoding gives SentencePiece's text a space in front, which a constraint at the start of a text passes over.
    tokens = tokenizer.encode(text, add_special=False, parse_special=True)
    return Constraint(kind, source, tokenizer, ends, continuation=not text), tokens


def enforceable(name: str, schema: Schema, form: Format, tokenizer: Tokenizer) -> Schema:
    """`schema`, or the nearest to it that a grammar can be made of. An argument that fails keeps only its type."""

    def works(candidate: Schema) -> bool:
        try:
            Constraint("grammar", Grammar(form, schema_text).arguments(name, candidate, True), tokenizer, ())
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

    if len(listed) <= MOST_TRIALS:
        alone = {key: works(having({key: it}) | {"required": [key]}) for key, it in listed.items()}
        yield having({key: it if alone[key] else typed(it) for key, it in listed.items()})
    yield having({key: typed(it) for key, it in listed.items()})


class StrictCalls:
    """Guides a sampler only while a call is being written, which the reply's parser tells it.

    Where a marker begins a call beyond doubt, the grammar covers the call from there. Otherwise it covers the arguments
    of a strict tool, once that has been named.
    """

    done = False

    def __init__(self, form: Format, tools: Tools, strict: frozenset[str], tokenizer: Tokenizer) -> None:
        Constraint("regex", "", tokenizer, ())  # a missing llguidance must not be taken for a bad schema
        self.strict, self._form, self._tokenizer = strict, form, tokenizer
        self._tools = tools
        self._schemas = {name: tools[name] if name in strict else ANY_OBJECT for name in tools}
        self._constraint: Constraint | None = None
        self._larks: dict[str, str] = {}  # by opener
        usual = form.family.before + form.family.head
        for opener in filter(usual.startswith, form.family.openers):  # now, since other requests wait on a sampler
            self._after(opener)

    def hold_call(self, opener: str, written: str) -> bool:
        return bool(lark := self._after(opener)) and self._hold(lark, written)

    def hold_arguments(self, name: str, tagged: bool, written: str) -> bool:
        schema = enforceable(name, self._tools[name], self._form, self._tokenizer)
        return self._hold(Grammar(self._form, schema_text).arguments(name, schema, tagged), written)

    def allows(self, token: int) -> bool:
        return self._constraint is None or self._constraint.allows(token)

    def allowed(self) -> NDArray[np.intp]:
        return np.arange(len(self._tokenizer)) if self._constraint is None else self._constraint.allowed()

    def advance(self, token: int) -> None:
        if self._constraint:
            self._constraint.advance(token)
            if self._constraint.allows(_END):
                self._constraint = None

    def _hold(self, lark: str, written: str) -> bool:
        self._constraint, tokens = _before("grammar", lark, self._tokenizer, frozenset([_END]), written)
        for token in tokens:
            if not self.allows(token):
                self._constraint = None
                return False
            self.advance(token)
        return True

    def _after(self, opener: str) -> str:
        """The grammar for the rest of a call. With none, each tool's arguments are held on their own."""
        if opener not in self._larks:
            try:
                self._larks[opener] = compiled(
                    lambda tools: Grammar(self._form, schema_text).rest_of_call(tools, opener),
                    self._schemas,
                    self._form,
                    self._tokenizer,
                )
            except Error:
                self._larks[opener] = ""
        return self._larks[opener]


def compiled(write: Callable[[Tools], str], tools: Tools, form: Format, tokenizer: Tokenizer) -> str:
    """The grammar that `write` makes of `tools`, loosened if need be. It is kept compiled, for the sampler."""

    def checked(schemas: Tools) -> str:
        if lark := write(schemas):
            Constraint("grammar", lark, tokenizer, ())
        return lark

    try:
        return checked(tools)
    except Error as error:
        if " is too large" in str(error):
            raise
    for name, schema in tools.items():
        if "object" not in types_of(schema, schema):
            raise ArgumentError(f"the parameters of the tool {name!r} should be the JSON Schema of an object")
    return checked({name: enforceable(name, schema, form, tokenizer) for name, schema in tools.items()})
