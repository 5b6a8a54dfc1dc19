"""Reads a run of tool calls in any `CallSyntax`."""

import re
from collections.abc import Sequence
from functools import lru_cache

from ggjit.text.replies.family import NAME, CallSyntax
from ggjit.text.replies.reader import MalformedError, Step
from ggjit.text.replies.reply import Reply
from ggjit.text.replies.tagged import TaggedArguments

_MEMBER = r'\s*"[\w-]+"\s*:\s*(?:"[^"]*"|[\w\3]+)\s*'
_ARGUMENTS = "\5"
_OBJECT = re.compile(rf'\{{(?:{_MEMBER},)*\s*("[\w-]+")\s*:\s*{_ARGUMENTS}\s*(?:,{_MEMBER})*\}}')


def read_calls(reply: Reply, syntaxes: Sequence[CallSyntax]) -> Step[bool]:
    """Reads calls in the first of `syntaxes` that fits. If none does, nothing is read but a call that was withdrawn."""
    for syntax in syntaxes:
        start = reply.at
        if (yield from _call(reply, syntax, syntax.before)):
            while not reply.done and syntax.between is not None and (yield from reply.peek()):
                if not (yield from _call(reply, syntax, syntax.between)):
                    break
            if not reply.done:
                yield from reply.closing(syntax.after + (";," if syntax.between is None else "") + syntax.ending)
            return True
        if reply.at > start:
            break
    return False


def _call(reply: Reply, syntax: CallSyntax, lead: str) -> Step[bool]:
    start = reply.at
    if (yield from reply.try_call(_with_arguments(reply, syntax, lead))):
        return True
    return bool(syntax.empty) and reply.at == start and (yield from reply.try_call(_empty(reply, lead + syntax.empty)))


def _empty(reply: Reply, pattern: str) -> Step[None]:
    reply.whole_call((yield from reply.match(pattern)), "{}")


def _with_arguments(reply: Reply, syntax: CallSyntax, lead: str) -> Step[None]:
    tail = syntax.tail
    if not syntax.tags and (found := _json_object(syntax.head, tail)):
        head, keys, tail = found
        yield from reply.match(lead + head)
        yield from reply.json_call(*keys)
    elif not (name := (yield from reply.match(lead + syntax.head))):  # it follows the arguments
        yield from reply.space()
        if (yield from reply.peek()) != "{":
            raise MalformedError
        arguments = yield from reply.json_text()
        reply.whole_call((yield from reply.match(tail)), arguments)
        return
    elif syntax.tags:
        yield from TaggedArguments(reply, syntax, syntax.tags, name).read()
    else:
        yield from reply.json_arguments(name)
    yield from reply.closing(tail)


@lru_cache(256)
def _json_object(head: str, tail: str) -> tuple[str, tuple[str, ...], str] | None:
    """For a call that is a JSON object, whose members models reorder: the text around it, and its keys.

    The name's key comes first, and then that of the arguments.
    """
    call = head + _ARGUMENTS + tail
    if not (found := _OBJECT.search(call)) or not (name := re.search(rf'("[\w-]+")\s*:\s*"{NAME}"', found[0])):
        return None
    return call[: found.start()], (name[1], found[1], *re.findall(r'("[\w-]+")\s*:', found[0])), call[found.end() :]
