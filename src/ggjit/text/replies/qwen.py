"""Calls in `<tool_call>`: JSON from Qwen 2.5, Qwen 3 and Hermes, and tags from Qwen3-Coder and Qwen 3.5."""

from ggjit.text.replies.family import ArgumentTags, Family
from ggjit.text.replies.reader import Step
from ggjit.text.replies.reply import Reply
from ggjit.text.replies.tagged import tagged_arguments

_OPEN, _CLOSE = "<tool_call>", "</tool_call>"
_TAGS = ArgumentTags("<parameter=", ">\n", ">\n", "\n</parameter>\n", ("</function>\n" + _CLOSE,))


def _call(reply: Reply) -> Step[None]:
    yield from reply.space()
    if (yield from reply.accept("<function=")):
        yield from _function(reply)
    else:
        yield from reply.json_call()
        yield from reply.closing(_CLOSE)


def _function(reply: Reply) -> Step[None]:
    name = yield from reply.tool_name(">")
    yield from tagged_arguments(reply, name, _TAGS, "</function>")
    yield from reply.closing(_CLOSE)


QWEN = Family((_OPEN, _CLOSE), _OPEN + '\n{"name": "', '", "arguments": ', "}\n" + _CLOSE, openers={_OPEN: _call})
QWEN_CODER = Family(
    (_OPEN, _CLOSE),
    _OPEN + "\n<function=",
    ">\n",
    "</function>\n" + _CLOSE,
    tags=_TAGS,
    openers={_OPEN: _call, "<function=": _function},  # Qwen3-Coder often leaves the outer tag out
    interruptions=(_OPEN + "\n<function=",),
)
