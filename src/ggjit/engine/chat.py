"""Prepares a chat for the engine: renders its prompt, and chooses the reply's parser and constraint."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, cast

from ggjit.engine.image_prompt import ImagePrompts
from ggjit.engine.options import GENERATION_OPTIONS, ChatOptions, unknown_option
from ggjit.engine.prefix_cache import common_prefix_length
from ggjit.errors import ArgumentError, Error
from ggjit.runtime.image_spans import PlacedSpan
from ggjit.sampling.options import Sampling
from ggjit.sampling.sampler import Guide
from ggjit.text import Tokenizer
from ggjit.text.replies.parser import ReplyFormat, ReplyParser
from ggjit.text.replies.tools import Tools, check_choice, check_tools, strict_tools
from ggjit.text.templates.reasoning import continued_field
from ggjit.text.templates.template import Message, Messages, check_messages

PROMPT_END = 32  # tokens: enough for a marker of reasoning, spelled in bytes, and the space after it


@dataclass(frozen=True)
class Chat:
    ids: list[int]
    variables: dict[str, Any]  # given to the template, without those that choose how the prompt ends
    form: ReplyFormat
    tools: Tools  # those that the reply may call
    strict: frozenset[str]  # the tools whose arguments are always constrained
    forced: bool
    parallel: bool
    snapshot_points: Sequence[int] = ()  # see `Request`
    spans: Sequence[PlacedSpan] = ()
    images: ImagePrompts | None = None

    def sampling_and_parser(
        self, sampling: Sampling, tokenizer: Tokenizer, max_tokens: int
    ) -> tuple[Sampling, ReplyParser]:
        """Returns the sampling options, with a grammar for the whole reply if it needs one, and the reply's parser."""
        form = self.form
        constraint = sampling.constraint()
        if not constraint and not self.forced:
            if not self.strict:
                return sampling, ReplyParser(form, self.tools, self.parallel)
            from ggjit.sampling.chat_constraints import StrictCalls

            enforcer = StrictCalls(form, self.tools, self.strict, tokenizer)
            return sampling, ReplyParser(form, self.tools, self.parallel, enforcer)
        # The grammar now says where reasoning is, and how many calls there are. A caller's own grammar may say so too.
        reasons = form.opened or (form.reasons and (self.forced or sampling.json_schema is not None))
        form = replace(form, thought=form.thought if reasons else None, interruptions=(), exact=not self.forced)
        if self.tools or reasons or form.family.channels:
            from ggjit.sampling.chat_constraints import reply_grammar

            content = None if self.forced else constraint
            grammar = reply_grammar(form, self.tools, self.parallel, content, tokenizer, max_tokens)
            sampling = replace(sampling, json_schema=None, regex=None, grammar=grammar)
        return sampling, ReplyParser(form, self.tools)

    def guide(
        self, sampling: Sampling, parser: ReplyParser, tokenizer: Tokenizer, ends: frozenset[int]
    ) -> Guide | None:
        """The constraint to use in place of the one in `sampling`, if any. Call it after `sampling_and_parser`."""
        constraint, prefill = sampling.constraint(), self.form.prefill
        if not constraint or not prefill or self.form.opened or self.forced:
            return cast(Guide | None, parser.enforcer)
        from ggjit.sampling.chat_constraints import after_prefill

        return after_prefill(*constraint, tokenizer, ends, prefill)

    def with_snapshot_points(self, tokenizer: Tokenizer, messages: Messages) -> Chat:
        """Finds where the prompts for another last message, and for a next turn, would diverge from this one.

        Templates rewrite earlier turns, so the only way to know is to render those prompts.
        """
        question, points = {"role": "user", "content": "\N{SECTION SIGN}"}, []
        for other in ([*messages[:-1], question], [*messages, question | {"role": "assistant"}, question]):
            try:
                points.append(
                    common_prefix_length(self.ids, _encode(tokenizer, self.images, other, True, self.variables)[0])
                )
            except Error:  # the template refuses that order of roles
                points.append(len(self.ids))
        return replace(self, snapshot_points=points if len(messages) > 1 else points[1:])


def prepare_chat(
    tokenizer: Tokenizer,
    messages: Messages,
    variables: Mapping[str, Any],
    tools: object = None,
    tool_choice: object = "auto",
    parallel_tool_calls: object = True,
    add_generation_prompt: object = None,
    continue_final_message: object = None,
    images: ImagePrompts | None = None,
) -> Chat:
    if unread := sorted(name for name in variables if not tokenizer.prompts.reads(name)):
        message = f"{unread[0]!r} is neither an option of chat nor read by this model's chat template"
        raise unknown_option(message, unread[0], {"stream", *GENERATION_OPTIONS, *ChatOptions.__annotations__})
    if not isinstance(parallel_tool_calls, bool | None):
        raise ArgumentError(f"parallel_tool_calls should be True or False, not {parallel_tool_calls!r:.60}")
    allowed, forced = check_choice(tool_choice, check_tools(tools))
    # A model that is shown tools calls them, so with "none" it is shown none.
    given = {**variables, "tools": tools} if allowed else dict(variables)
    last = check_messages(messages)[-1]
    field = _continued(last, add_generation_prompt, continue_final_message)
    prompted = add_generation_prompt is not False
    ids, spans = _encode(tokenizer, images, messages, prompted, {"continue_final_message": field, **given})
    text = [token for token in (ids if field else ids[-PROMPT_END:]) if token >= 0]
    dialect = tokenizer.prompts.probe(given)
    form = dialect.reply_format(tokenizer.decode(text, special=True), last, field)
    # A model that never learnt to call tools, once made to, goes on calling them.
    single = parallel_tool_calls is False or (forced and (tool_choice != "required" or not dialect.knows_tools))
    strict = strict_tools(tools).intersection(allowed)
    return Chat(ids, given, form, allowed, strict, forced, not single, spans=spans, images=images)


def _encode(
    tokenizer: Tokenizer, images: ImagePrompts | None, messages: Messages, prompted: bool, variables: Mapping[str, Any]
) -> tuple[list[int], list[PlacedSpan]]:
    if images:
        return images.encode(messages, prompted, **variables)
    return tokenizer.encode_chat(messages, prompted, **variables), []


def _continued(last: Message, prompted: object, continued: object) -> str | None:
    """The field of the last message that the reply continues. By default an assistant's message is a prefill."""
    if not isinstance(prompted, bool | None):
        raise ArgumentError(f"add_generation_prompt should be True or False, not {prompted!r:.60}")
    if continued is None:
        continued = not prompted and last["role"] == "assistant" and not last.get("tool_calls")
    if continued and prompted:
        raise ArgumentError("add_generation_prompt begins a new message, so continue_final_message cannot be set too")
    return continued_field(last, continued)
