"""What a chat adds to generating: tools in the prompt, a parser for the reply, and a grammar around its content."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

from ggjit.errors import ArgumentError, Error
from ggjit.llm.sampler import Sampling
from ggjit.text import Tokenizer
from ggjit.text.chat import Messages
from ggjit.text.replies.parser import Format, ReplyParser
from ggjit.text.replies.tools import Tools, check_choice, check_tools

ANSWER_TOKENS = 1024  # kept from reasoning for a constrained answer, or half of the room if that is less
CALL_TOKENS = 100  # a grammar allows a call for each so many tokens of room, so that the last is not cut short
MOST_CALLS = 16
PROMPT_END = 32  # tokens: enough for a marker of reasoning, spelled in bytes, and the space after it


@dataclass(frozen=True)
class Chat:
    ids: list[int]
    variables: dict[str, Any]  # those that the template was given
    form: Format
    tools: Tools  # those that the reply may call
    forced: bool
    parallel: bool

    def reading(self, sampling: Sampling, tokenizer: Tokenizer, room: int) -> tuple[Sampling, ReplyParser]:
        """How to choose a reply of at most `room` tokens, and what reads it."""
        form = self.form
        constraint = sampling.constraint()
        if not constraint and not self.forced:
            return sampling, ReplyParser(form, self.tools, self.parallel)
        # The grammar now says where reasoning is, and how many calls there are.
        reasons = form.opened or (self.forced and form.reasons)
        form = replace(form, thought=form.thought if reasons else None, interruptions=(), exact=not self.forced)
        if self.tools or form.opened or form.family.channels:
            grammar = self._grammar(form, constraint, tokenizer, room)
            sampling = replace(sampling, json_schema=None, regex=None, grammar=grammar)
        return sampling, ReplyParser(form, self.tools)

    def _grammar(self, form: Format, constraint: tuple[str, str] | None, tokenizer: Tokenizer, room: int) -> str:
        from ggjit.llm.constraints import Constraint, lark_of, schema_text
        from ggjit.text.replies.grammar import Grammar

        grammar = Grammar(form, schema_text, thinking=room - min(room // 2, ANSWER_TOKENS))
        most = min(room // CALL_TOKENS, MOST_CALLS) if self.parallel else 1
        answers = [grammar.calls(self.tools, most)] if self.tools else []
        if constraint and not self.forced:
            Constraint(*constraint, tokenizer, ())  # alone first, so that an error in it is told in its own terms
            answers.append(grammar.content(lark_of(*constraint, tokenizer)[0]))
        lark = grammar.lark(answers)
        try:
            Constraint("grammar", lark, tokenizer, ())  # it is kept compiled, for the sampler
        except Error as error:
            subject = "the tools' parameters" if self.tools else "the constraint"
            message = str(error).replace("the grammar is too large", f"the grammar of {subject} is too large", 1)
            raise type(error)(message.replace("the grammar cannot", f"{subject} cannot", 1)) from None
        return lark


def prepare_chat(
    tokenizer: Tokenizer,
    messages: Messages,
    variables: Mapping[str, Any],
    tools: object = None,
    tool_choice: object = "auto",
    parallel_tool_calls: object = True,
) -> Chat:
    if unread := sorted(name for name in variables if not tokenizer.prompts.reads(name)):
        raise ArgumentError(f"{unread[0]!r} is neither an option of chat nor read by this model's chat template")
    if not isinstance(parallel_tool_calls, bool | None):
        raise ArgumentError(f"parallel_tool_calls should be True or False, not {parallel_tool_calls!r:.60}")
    allowed, forced = check_choice(tool_choice, check_tools(tools))
    # A model that is shown tools calls them, so with "none" it is shown none.
    given = {**variables, "tools": tools} if allowed else dict(variables)
    ids = tokenizer.encode_chat(messages, **given)
    dialect = tokenizer.prompts.dialect(given)
    form = dialect.reply_format(tokenizer.decode(ids[-PROMPT_END:], special=True))
    # A model that never learnt to call tools, once made to, goes on calling them.
    single = parallel_tool_calls is False or (forced and (tool_choice != "required" or not dialect.knows_tools))
    return Chat(ids, given, form, allowed, forced, not single)
