"""What a chat adds to generating: tools in the prompt, a parser for the reply, and a grammar around its content."""

from __future__ import annotations

import re
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any, cast

from ggjit.errors import ArgumentError, Error
from ggjit.sampling.sampler import Guide, Sampling
from ggjit.text import Tokenizer
from ggjit.text.replies.parser import Format, ReplyParser
from ggjit.text.replies.tools import Tools, check_choice, check_tools, strict_tools
from ggjit.text.templates.reasoning import continued_field
from ggjit.text.templates.template import Message, Messages, check_messages

ANSWER_TOKENS = 1024  # kept from reasoning for a constrained answer, or half of the room if that is less
CALL_TOKENS = 100  # a grammar allows a call for each so many tokens of room, so that the last is not cut short
MOST_CALLS = 16
PROMPT_END = 32  # tokens: enough for a marker of reasoning, spelled in bytes, and the space after it

_JSON_SPACE = re.compile(r'("(?:[^"\\]|\\.)*+"?)|\s+')


@dataclass(frozen=True)
class Chat:
    ids: list[int]
    variables: dict[str, Any]  # those that the template was given, but for how the prompt ends
    form: Format
    tools: Tools  # those that the reply may call
    strict: frozenset[str]  # those of them that are always held to their schemas
    forced: bool
    parallel: bool

    def reading(self, sampling: Sampling, tokenizer: Tokenizer, room: int) -> tuple[Sampling, ReplyParser]:
        """How to choose a reply of at most `room` tokens, and what reads it."""
        form = self.form
        constraint = sampling.constraint()
        if not constraint and not self.forced:
            if not self.strict:
                return sampling, ReplyParser(form, self.tools, self.parallel)
            from ggjit.sampling.tool_grammars import StrictCalls

            enforcer = StrictCalls(form, self.tools, self.strict, tokenizer)
            return sampling, ReplyParser(form, self.tools, self.parallel, enforcer)
        # The grammar now says where reasoning is, and how many calls there are. A caller's own grammar may say so too.
        reasons = form.opened or (form.reasons and (self.forced or sampling.json_schema is not None))
        form = replace(form, thought=form.thought if reasons else None, interruptions=(), exact=not self.forced)
        if self.tools or reasons or form.family.channels:
            grammar = self._grammar(form, constraint, tokenizer, room)
            sampling = replace(sampling, json_schema=None, regex=None, grammar=grammar)
        return sampling, ReplyParser(form, self.tools)

    def guide(
        self, sampling: Sampling, parser: ReplyParser, tokenizer: Tokenizer, ends: frozenset[int]
    ) -> Guide | None:
        """What constrains the reply in place of `sampling`, if anything does. The arguments are `reading`'s results.

        Prefilled content that begins as a constraint asks is completed. Any other is a preamble to what it asks.
        """
        constraint, prefill = sampling.constraint(), self.form.prefill
        if not constraint or not prefill or self.form.opened or self.forced:
            return cast(Guide | None, parser.enforcer)
        from ggjit.sampling.tool_grammars import following

        texts = [prefill]
        if constraint[0] == "json_schema" or "%json" in constraint[1]:  # its grammar has no room for indentation
            texts.append(_JSON_SPACE.sub(r"\1", prefill))
        return next(filter(None, (following(*constraint, tokenizer, ends, text) for text in texts)), None)

    def _grammar(self, form: Format, constraint: tuple[str, str] | None, tokenizer: Tokenizer, room: int) -> str:
        from ggjit.sampling.constraints import Constraint, lark_of
        from ggjit.sampling.json_schema import schema_text
        from ggjit.sampling.tool_grammars import compiled
        from ggjit.text.replies.grammar import Grammar

        contents = []
        if constraint and not self.forced:
            Constraint(*constraint, tokenizer, ())  # alone first, so that an error in it is told in its own terms
            contents.append(lark_of(*constraint, tokenizer)[0])

        def write(tools: Tools) -> str:
            grammar = Grammar(form, schema_text, thinking=room - min(room // 2, ANSWER_TOKENS))
            most = min(room // CALL_TOKENS, MOST_CALLS) if self.parallel else 1
            calls = [grammar.calls(tools, most)] if tools else []
            return grammar.lark([*calls, *map(grammar.content, contents)])

        try:
            return compiled(write, self.tools, form, tokenizer)
        except Error as error:
            subject = "the tools' parameters" if self.tools else "the constraint"
            message = str(error).replace("the grammar is too large", f"the grammar of {subject} is too large", 1)
            raise type(error)(message.replace("the grammar cannot", f"{subject} cannot", 1)) from None


def prepare_chat(
    tokenizer: Tokenizer,
    messages: Messages,
    variables: Mapping[str, Any],
    tools: object = None,
    tool_choice: object = "auto",
    parallel_tool_calls: object = True,
    add_generation_prompt: object = None,
    continue_final_message: object = None,
) -> Chat:
    if unread := sorted(name for name in variables if not tokenizer.prompts.reads(name)):
        raise ArgumentError(f"{unread[0]!r} is neither an option of chat nor read by this model's chat template")
    if not isinstance(parallel_tool_calls, bool | None):
        raise ArgumentError(f"parallel_tool_calls should be True or False, not {parallel_tool_calls!r:.60}")
    allowed, forced = check_choice(tool_choice, check_tools(tools))
    # A model that is shown tools calls them, so with "none" it is shown none.
    given = {**variables, "tools": tools} if allowed else dict(variables)
    last = check_messages(messages)[-1]
    field = _continued(last, add_generation_prompt, continue_final_message)
    ids = tokenizer.encode_chat(messages, add_generation_prompt is not False, continue_final_message=field, **given)
    dialect = tokenizer.prompts.dialect(given)
    form = dialect.reply_format(tokenizer.decode(ids if field else ids[-PROMPT_END:], special=True), last, field)
    # A model that never learnt to call tools, once made to, goes on calling them.
    single = parallel_tool_calls is False or (forced and (tool_choice != "required" or not dialect.knows_tools))
    return Chat(ids, given, form, allowed, strict_tools(tools).intersection(allowed), forced, not single)


def _continued(last: Message, prompted: object, continued: object) -> str | None:
    """The field of the last message that the answer goes on with. By default an assistant's words are a prefill."""
    if not isinstance(prompted, bool | None):
        raise ArgumentError(f"add_generation_prompt should be True or False, not {prompted!r:.60}")
    if continued is None:
        continued = not prompted and last["role"] == "assistant" and not last.get("tool_calls")
    if continued and prompted:
        raise ArgumentError("add_generation_prompt begins a new message, so continue_final_message cannot be set too")
    return continued_field(last, continued)
