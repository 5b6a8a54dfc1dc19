"""gpt-oss: a reply is a series of messages, each with a header that names its channel and perhaps a recipient."""

import re

from ggjit.text.replies.family import NAME, CallSyntax
from ggjit.text.replies.reader import Step
from ggjit.text.replies.reply import Reply

START, CHANNEL, MESSAGE, END = "<|start|>", "<|channel|>", "<|message|>", "<|end|>"
_CONSTRAIN = "<|constrain|>"
_ENDS = (END, "<|call|>", "<|return|>")
MARKERS = (START, CHANNEL, MESSAGE, _CONSTRAIN, *_ENDS)
_HEADER_WORDS = re.compile(r"^(<\|\w+\|>|(to=)?assistant|analysis|commentary|final|[\s?])+|<\|\w+\|>")

ANALYSIS = f"{CHANNEL}analysis{MESSAGE}"
ASSISTANT = f"{START}assistant"
FINAL = f"{CHANNEL}final{MESSAGE}"
# The model names the recipient after the channel, though its template does so before.
CALL = CallSyntax(f"{CHANNEL}commentary to=functions.{NAME} {_CONSTRAIN}json{MESSAGE}", between=None)


def read_messages(reply: Reply, begun: str | None) -> Step[None]:
    """`begun` says that the prompt ends within a message, of "reasoning" or of "content"."""
    if begun:
        yield from _text(reply, begun == "reasoning")
    while not reply.done and (yield from reply.peek()):
        start, parts = reply.at, list[str]()
        yield from reply.space()
        if (yield from reply.lookahead(START, CHANNEL, MESSAGE, "to=")):
            reply.phase = "reasoning"  # a header is no part of the answer
            if (yield from reply.until((MESSAGE, *_ENDS), parts.append)) != MESSAGE:
                # A header with no message: only what follows its standard words is worth keeping.
                reply.content(_HEADER_WORDS.sub("", "".join(parts)))
                continue
        else:
            reply.at = start
        yield from _body(reply, "".join(parts))


def _body(reply: Reply, header: str) -> Step[None]:
    named = (name for name in reply.tools if name in header) if "to=" in header else ()
    names = (name for name in named if re.search(rf"to=(functions\.)?{re.escape(name)}(\s|<\||$)", header))
    if (name := max(names, key=len, default=None)) is not None:
        reply.paragraph("content")
        if (yield from reply.try_call(reply.json_arguments(name))):
            yield from reply.closing("".join(_ENDS))
        else:
            yield from _text(reply, False)
    else:
        thinking = bool(re.search(re.escape(CHANNEL) + r"\s*analysis", header))
        reply.paragraph("reasoning" if thinking else "content")
        yield from _text(reply, thinking)


def _text(reply: Reply, thinking: bool) -> Step[None]:
    if (yield from reply.peek()):
        reply.phase = "reasoning" if thinking else "answer"
    found = yield from reply.until((*_ENDS, START, CHANNEL), reply.reasoning if thinking else reply.content)
    if found in (START, CHANNEL):
        reply.at -= len(found)
    elif found and thinking:
        reply.end_reasoning()
