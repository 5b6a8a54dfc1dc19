"""DeepSeek: fenced JSON from V3 and R1, plain JSON from V3.1, and the DSML tags of V3.2 and V4."""

from ggjit.text.replies.family import ArgumentTags, Family
from ggjit.text.replies.reader import Step
from ggjit.text.replies.reply import CallReader, Reply
from ggjit.text.replies.tagged import tagged_arguments


def marker(words: str) -> str:
    return "<\uff5c" + words.replace(" ", "\u2581") + "\uff5c>"


DSML = "\uff5cDSML\uff5c"
_MARKERS = _CALLS, _CALL, _SEP, _END_CALL, _END_CALLS = tuple(
    map(marker, ("tool calls begin", "tool call begin", "tool sep", "tool call end", "tool calls end"))
)
_INVOKE, _END_INVOKE = f'<{DSML}invoke name="', f"</{DSML}invoke>"
_BLOCKS = ("function_calls", "tool_calls")
_TAGS = ArgumentTags(f'<{DSML}parameter name="', '" string="true">', '" string="false">', f"</{DSML}parameter>\n")


def _call(reply: Reply) -> Step[None]:
    start = reply.at
    # V3 writes the word "function" where V3.1 writes the name, which may be that word too.
    if (yield from reply.accept("function" + _SEP)) and (yield from reply.peek()) != "{":
        name = yield from reply.tool_name("\n", " ", "```")
    else:
        reply.at = start
        name = yield from reply.tool_name(_SEP)
    yield from reply.space()
    yield from reply.accept("```json", "```", "json")
    yield from reply.json_arguments(name)
    yield from reply.closing("```", _END_CALL, _END_CALLS)


def _invoke(reply: Reply) -> Step[None]:
    name = yield from reply.tool_name('">')
    yield from tagged_arguments(reply, name, _TAGS, _END_INVOKE)
    yield from reply.closing(*(f"</{DSML}{block}>" for block in _BLOCKS))


def _first(opener: str, call: CallReader) -> CallReader:
    def read(reply: Reply) -> Step[None]:
        yield from reply.space()
        yield from reply.expect(opener)
        yield from call(reply)

    return read


_OPENERS = {_CALLS: _first(_CALL, _call), _CALL: _call, _INVOKE: _invoke} | {
    f"<{DSML}{block}>": _first(_INVOKE, _invoke) for block in _BLOCKS
}

V3 = Family(
    _MARKERS, f"{_CALL}function{_SEP}", "\n```json\n", "\n```" + _END_CALL, _CALLS, "\n", _END_CALLS, None, _OPENERS
)
V3_1 = Family(_MARKERS, _CALL, _SEP, _END_CALL, _CALLS, "", _END_CALLS, None, _OPENERS)
V3_2, V4 = (
    Family((DSML,), _INVOKE, '">\n', _END_INVOKE, f"<{DSML}{block}>\n", "\n", f"\n</{DSML}{block}>", _TAGS, _OPENERS)
    for block in _BLOCKS
)
