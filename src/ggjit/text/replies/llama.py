"""Llama 3.1 to 3.3: bare JSON, the same after `<|python_tag|>`, `<function=name>`, and `name.call(key=...)`."""

import ast
from typing import Any

from ggjit.text.replies.family import Family
from ggjit.text.replies.reader import MalformedError, Step
from ggjit.text.replies.reply import Reply
from ggjit.text.replies.tagged import python_literal
from ggjit.text.replies.tools import to_json

_TAG = "<|python_tag|>"


def _bare(reply: Reply) -> Step[None]:
    if reply.in_json_object:
        raise MalformedError
    reply.at -= 1
    yield from _json(reply)


def _json(reply: Reply) -> Step[None]:
    yield from reply.json_call()
    yield from reply.closing(";", ",", "<|eom_id|>")


def _tagged(reply: Reply) -> Step[None]:
    yield from reply.space()
    if (yield from reply.lookahead("{")):
        yield from _json(reply)
    elif (yield from reply.accept("<function=")):
        yield from _function(reply)
    else:
        name = yield from reply.tool_name(".call(")
        parts = ["call("]
        yield from reply.until(("<|eom_id|>",), parts.append)
        reply.whole_call(name, to_json(python_literal("".join(parts), _keywords)))


def _keywords(call: ast.expr) -> dict[Any, Any]:
    if not isinstance(call, ast.Call) or call.args or not all(keyword.arg for keyword in call.keywords):
        raise MalformedError
    return {keyword.arg: ast.literal_eval(keyword.value) for keyword in call.keywords}


def _function(reply: Reply) -> Step[None]:
    yield from reply.json_arguments((yield from reply.tool_name(">")))
    yield from reply.closing("</function>", "<|eom_id|>")


LLAMA = Family(
    (_TAG,),
    '{"name": "',
    '", "parameters": ',
    "}",
    between=None,
    openers={"{": _bare, _TAG: _tagged, "<function=": _function},
)
