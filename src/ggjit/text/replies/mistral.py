"""Mistral: after `[TOOL_CALLS]` comes a JSON list of calls or, from Small 3.2 on, a name, `[ARGS]` and JSON."""

import re

from ggjit.text.replies.family import Family
from ggjit.text.replies.reader import Step
from ggjit.text.replies.reply import Reply

CALLS, ARGS, _ID = "[TOOL_CALLS]", "[ARGS]", "[CALL_ID]"
_WORD = re.compile(r"\w*")


def _calls(reply: Reply) -> Step[None]:
    yield from reply.space()
    if following := (yield from reply.accept("[")):
        while following != "]" and not reply.done:
            yield from reply.space()
            yield from reply.json_call()
            yield from reply.space()
            following = yield from reply.expect(",", "]")
        return
    name = yield from reply.tool_name(ARGS, _ID)
    if reply.text.endswith(_ID, 0, reply.at):
        yield from reply.span(_WORD)
        yield from reply.expect(ARGS)
    yield from reply.json_arguments(name)


LISTED = Family((CALLS,), '{"name": "', '", "arguments": ', "}", CALLS + "[", ", ", "]", openers={CALLS: _calls})
NAMED = Family((CALLS, ARGS, _ID), CALLS, ARGS, "", between="", openers={CALLS: _calls})
