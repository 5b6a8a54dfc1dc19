"""`/markdown`: parses an answer into a tree, from which the chat page builds elements. It makes no HTML."""

import time
from collections.abc import Iterator, Sequence
from typing import Any

from markdown_it import MarkdownIt
from markdown_it.rules_block import StateBlock
from markdown_it.rules_inline import StateInline
from markdown_it.token import Token

from ggjit.server.exchange import Answer
from ggjit.server.limits import too_large
from ggjit.server.schemas import Body
from ggjit.server.service import RequestContext

Node = str | dict[str, Any]  # text, or {"tag": ..., "children": [...]} with attributes beside them

MAX_CHARACTERS = 1 << 17
MAX_DEPTH = 64  # the parser would drop blocks that lie deeper than 100
MAX_TOKENS = 1 << 15  # a short row of a wide table is padded, so a few bytes can make many cells
MAX_SECONDS = 1.0  # of CPU time; unclosed brackets take the parser far longer than prose does


class MarkdownRequest(Body):
    needs_model = False

    text: str


async def parse_markdown(ctx: RequestContext, request: MarkdownRequest) -> Answer:
    if len(request.text) > MAX_CHARACTERS:
        raise too_large(f"the text has more than {MAX_CHARACTERS} characters")
    return lambda: {"tree": parse(request.text)}


def _check_budget(state: StateBlock | StateInline, *_: object) -> bool:
    """A rule that the parser tries first at each step, and that never matches."""
    if time.thread_time() > state.env["deadline"] or len(state.tokens) > MAX_TOKENS:
        raise too_large("the text is too intricate to format")
    return False


# Without reference links, their definitions stay visible, and one long address cannot be repeated at no cost.
_PARSER = MarkdownIt("js-default").disable("reference")
_PARSER.block.ruler.before("table", "budget", _check_budget)
_PARSER.inline.ruler.before("text", "budget", _check_budget)


def parse(text: str) -> list[Node]:
    """CommonMark, with tables and strikethrough. HTML is text, and an image is a link to it."""
    stack: list[list[Node]] = [[]]
    for token in _flattened(_PARSER.parse(text, {"deadline": time.thread_time() + MAX_SECONDS})):
        if token.nesting > 0:
            children: list[Node] = []
            stack[-1].append({"tag": token.tag, **token.attrs, "children": children})
            stack.append(children)
            if len(stack) > MAX_DEPTH:
                raise too_large("the text is nested too deeply to format")
        elif token.nesting < 0:
            stack.pop()
        else:
            stack[-1].append(_leaf(token))
    return stack[0]


def _flattened(blocks: Sequence[Token]) -> Iterator[Token]:
    for block in blocks:
        if not block.hidden:  # the paragraphs of a tight list
            yield from [block] if block.children is None else block.children


def _leaf(token: Token) -> Node:
    match token.type:
        case "fence" | "code_block":
            return {"tag": "pre", "language": next(iter(token.info.split()), ""), "children": [token.content]}
        case "code_inline":
            return {"tag": "code", "children": [token.content]}
        case "image":
            return {"tag": "a", "href": token.attrs["src"], "children": [token.content or token.attrs["src"]]}
    return {"tag": token.tag, "children": []} if token.tag else token.content
