"""What probing cannot find: the syntax of models whose templates write no calls, and models' habits beyond it."""

from collections.abc import Container
from dataclasses import replace

from ggjit.text.replies import harmony
from ggjit.text.replies.family import ID, MARKER, NAME, ArgumentTags, CallSyntax, Family

_JSON = f'{{"name": "{NAME}", "arguments": '
_KEYWORDS = ArgumentTags("", (), {"integer": ("=", "")}, ", ", frozenset(["boolean", "null", "array", "object"]))

_HERMES = CallSyntax("<tool_call>\n" + _JSON, "}\n</tool_call>")
_PARAMETER = ">\n", "\n</parameter>\n"
_CODER = CallSyntax(
    f"<tool_call>\n<function={NAME}>\n",
    "</function>\n</tool_call>",
    tags=ArgumentTags("<parameter=", (_PARAMETER,), {"integer": _PARAMETER}),
)
_LLAMA = CallSyntax(f'{{"name": "{NAME}", "parameters": ', "}", between=None)
_FUNCTION = CallSyntax(f"<function={NAME}>", "</function>")
_LLAMAS = (
    _LLAMA,
    _FUNCTION,
    *(replace(it, before="<|python_tag|>") for it in (_LLAMA, _FUNCTION)),
    CallSyntax(f"<|python_tag|>{NAME}.call(", ")", between=None, tags=_KEYWORDS),
)
_LISTED = CallSyntax(_JSON, "}", "[TOOL_CALLS][", ", ", "]")
_NAMED, _NUMBERED = (CallSyntax(f"[TOOL_CALLS]{NAME}{it}[ARGS]", between="") for it in ("", f"[CALL_ID]{ID}"))

_CALLS, _CALL, _SEP, _END_CALL, _END_CALLS = (
    f"<\uff5ctool {words}\uff5c>".replace(" ", "\u2581")
    for words in ("calls begin", "call begin", "sep", "call end", "calls end")
)
_V3 = CallSyntax(f"{_CALL}function{_SEP}{NAME}\n```json\n", "\n```" + _END_CALL, _CALLS, "\n", _END_CALLS)
_V3_1 = CallSyntax(_CALL + NAME + _SEP, _END_CALL, _CALLS, "", _END_CALLS)
_UNFENCED = replace(_V3, head=f"{_CALL}function{_SEP}{NAME}")
_DSML = "\uff5cDSML\uff5c"
_TEXT, _VALUE = ((f'" string="{it}">', f"</{_DSML}parameter>\n") for it in ("true", "false"))
_V3_2, _V4 = (
    CallSyntax(
        f'<{_DSML}invoke name="{NAME}">\n',
        f"</{_DSML}invoke>",
        f"<{_DSML}{block}>\n",
        after=f"\n</{_DSML}{block}>",
        tags=ArgumentTags(f'<{_DSML}parameter name="', (_TEXT,), {"integer": _VALUE}),
    )
    for block in ("function_calls", "tool_calls")
)

# The first row whose markers are all present gives the usual syntax, and then others that such models write.
_KNOWN: dict[tuple[str, ...], tuple[CallSyntax, ...]] = {
    (harmony.CHANNEL, harmony.MESSAGE): (harmony.CALL,),
    (_DSML, "function_calls>"): (_V3_2, _V4),
    (_DSML,): (_V4, _V3_2),
    (_CALLS, "```json"): (_V3, _V3_1, _UNFENCED),
    (_CALLS,): (_V3_1, _V3, _UNFENCED),
    ("<tool_call>", "<function=", "<parameter="): (_CODER, _HERMES, replace(_CODER, head=f"<function={NAME}>\n")),
    ("<tool_call>",): (_HERMES, _CODER),
    ("[TOOL_CALLS]", "[ARGS]"): (_NAMED, _NUMBERED, _LISTED),
    ("[TOOL_CALLS]",): (_LISTED, _NAMED, _NUMBERED),
    ("<|start_header_id|>",): _LLAMAS,
    ("<|python_tag|>",): _LLAMAS,
    ("<|tool_call|>",): (replace(_LISTED, before="<|tool_call|>["), _HERMES),
    ("<|tool_call_start|>",): (
        CallSyntax(NAME + "(", ")", "<|tool_call_start|>[", ", ", "]<|tool_call_end|>", _KEYWORDS),
        _HERMES,
    ),
}


def complete(derived: Family, template: str, specials: Container[str]) -> Family:
    """`derived`, with what is known of such models. One that shows no syntax is asked for the widely imitated Hermes's.

    Fine-tunes keep their base's tokens, so the vocabulary counts only where the template says nothing.
    """
    places = (template,) if derived.calls else (template, specials)
    rows = (row for place in places for marks, row in _KNOWN.items() if all(mark in place for mark in marks))
    known = next(rows, () if derived.calls else _KNOWN["<tool_call>",])
    if harmony.CALL in known and all("to=" in it.head for it in derived.calls):
        return Family((*known, *derived.calls), channels=True)
    if not derived.calls:
        opener = known[0].opener
        derived = replace(derived, calls=known[:1], trigger=opener if MARKER.fullmatch(opener) else "")
    others = [it for it in (*derived.variants, *known) if it not in derived.calls]
    # Models leave out what comes before a call that has a marker of its own.
    others += [replace(it, before="") for it in (*derived.calls, *known) if it.before and it.head.startswith("<")]
    return replace(derived, variants=tuple(others))
