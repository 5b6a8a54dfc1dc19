"""Restructures a chat, without changing its words, until a template renders all of it.

A template is checked on the chat's skeleton, in which a numbered mark stands for each text. Each repair changes only
the messages that have its fault and looks at their neighbours alone, so earlier turns keep their text as a chat grows.
"""

import re
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from itertools import count, groupby, takewhile
from typing import Any

from ggjit.text.replies.tools import to_json
from ggjit.text.templates.template import REASONING_KEYS, Message, join_text_parts, text_of

Chat = list[Message]
Repair = Callable[[Chat], Chat]
CallWriter = Callable[[Sequence[tuple[str, Any]]], str] | None  # the syntax of calls, if the model may make any

SYSTEM_ROLES = ("system", "developer")
ID_LENGTH = 9  # Mistral's templates refuse any other

# A part of a message that was printed as data, by Python or as JSON, does not count as shown.
_MARK = re.compile(r"""(?<!'text': ')(?<!"text": ")part_mark_(\d+)_|text_mark_(\d+)_""", re.IGNORECASE)


def named_id(name: str) -> str:
    """What precedes a call's number in an id that holds the tool's name. Kimi writes these."""
    return f"functions.{name}:"


def skeleton(messages: Chat) -> tuple[Chat, int]:
    """`messages` with a mark in place of each text and of each call's arguments, and the number of marks."""
    numbers = count()

    def mark(kind: str = "text") -> str:
        return f"{kind}_mark_{next(numbers)}_"

    def marked_part(part: Any) -> Any:
        text = part.get("text") if isinstance(part, dict) else None
        return part | {"text": mark("part")} if isinstance(text, str) and text.strip() else part

    def marked_call(call: Message) -> Message:
        arguments = call["function"]["arguments"]
        if not arguments and str(call.get("id")).startswith(named_id(call["function"]["name"])):
            arguments = {"key": ""}  # a mark for its name would not be shown
        if isinstance(arguments, str):
            marks: Message = {"arguments": to_json({"key": mark()})}
        else:
            marks = {"arguments": {key: mark() for key in arguments}} if arguments else {"name": mark()}
        return call | (marks if "name" in call else {}) | {"function": call["function"] | marks}

    def marked(original: Message) -> Message:
        message, content = dict(original), original.get("content", "")
        if isinstance(content, list):
            message["content"] = list(map(marked_part, content))
        elif content.strip():
            message["content"] = mark()
        if "tool_calls" in message:
            message["tool_calls"] = list(map(marked_call, message["tool_calls"]))
        return message

    return list(map(marked, messages)), next(numbers)


def marks_in(prompt: str) -> int:
    return len(set(_MARK.findall(prompt)))


def repaired(messages: Chat, shows: Callable[[Chat], bool], write: CallWriter) -> Chat:
    """`messages` after the mildest repairs with which `shows` is true, or as they are if none help."""
    if shows(messages):
        return messages
    verdicts = [(messages, False)]

    def works(chat: Chat) -> bool:
        if (verdict := next((verdict for tried, verdict in verdicts if tried == chat), None)) is None:
            verdicts.append((chat, verdict := shows(chat)))
        return verdict

    # In the order in which they apply, each with how much it changes what the model sees.
    costs: dict[Repair, int] = {
        _join_parts: 0,
        _give_ids: 0,
        merge_system_messages: 0,
        _late_system_to_user: 0,
        _system_to_user: 1,
        _orphans_to_user: 0,
        _one_call_each: 0,
        results_as_text: 2,
        partial(calls_as_text, write=write): 3,
        partial(_text_before_calls, answered=True): 0,
        _reasoning_into_content: 0,
        _text_before_calls: 0,
        _begin_with_user: 0,
        _merge_neighbours: 0,
        _alternate: 0,
        _fill_empty: 0,
        _fill_reasoning: 1,
        _transcript: 4,
        partial(_transcript, but_answer=False): 5,
    }
    for max_cost in sorted(set(costs.values())):
        chat, used = _apply([repair for repair in costs if costs[repair] <= max_cost], messages)
        if works(chat):
            # Take back each that is not needed, the costliest first.
            for dropped in sorted(used, key=costs.__getitem__)[::-1]:
                milder, rest = _apply([repair for repair in used if repair is not dropped], messages)
                if works(milder):
                    chat, used = milder, rest
            return chat
    return messages


def _apply(repairs: list[Repair], messages: Chat) -> tuple[Chat, list[Repair]]:
    """The result, and the repairs that changed something."""
    used = []
    for repair in repairs:
        if (changed := repair(messages)) != messages:
            messages = changed
            used.append(repair)
    return messages, used


def _merged(messages: Sequence[Message], **fields: Any) -> Message:
    return messages[0] | {"content": "\n\n".join(filter(None, map(text_of, messages))), **fields}


def _leading_system_count(messages: Chat) -> int:
    return len(list(takewhile(lambda message: message["role"] in SYSTEM_ROLES, messages)))


def _is_answer(message: Message) -> bool:
    return message["role"] == "assistant" and "tool_calls" not in message


def _without(message: Message, *keys: str) -> Message:
    return {key: value for key, value in message.items() if key not in keys}


def _join_parts(messages: Chat) -> Chat:
    def is_text(message: Message) -> bool:
        parts = message.get("content")
        return isinstance(parts, list) and all(isinstance(part, dict) and "text" in part for part in parts)

    return [join_text_parts(message) if is_text(message) else message for message in messages]


def _give_ids(messages: Chat) -> Chat:
    """Every call gets an id, and a result that names no call answers the first that is still open."""
    chat, numbers, waiting = [], count(), list[Message]()
    for message in messages:
        if "tool_calls" in message:
            waiting = [{"id": f"{next(numbers):0{ID_LENGTH}}"} | call for call in message["tool_calls"]]
            message = message | {"tool_calls": list(waiting)}
        elif message["role"] != "tool":
            waiting = []
        elif call := next((it for it in waiting if message.get("tool_call_id") in (None, "", it["id"])), None):
            waiting.remove(call)
            message = {"name": call["function"]["name"]} | message | {"tool_call_id": call["id"]}
        chat.append(message)
    return chat


def merge_system_messages(messages: Chat) -> Chat:
    leading = _leading_system_count(messages)
    return [_merged(messages[:leading]), *messages[leading:]] if leading > 1 else messages


def _late_system_to_user(messages: Chat) -> Chat:
    """Late system messages stay in place: moved to the top, they would change the whole prompt's prefix."""
    leading = _leading_system_count(messages)
    return messages[:leading] + [m | {"role": "user"} if m["role"] in SYSTEM_ROLES else m for m in messages[leading:]]


def _system_to_user(messages: Chat) -> Chat:
    if not (leading := _leading_system_count(messages)):
        return messages
    leading += leading < len(messages) and messages[leading]["role"] == "user"
    return [_merged(messages[:leading], role="user"), *messages[leading:]]


def _results_message(results: Sequence[Message]) -> Message:
    # In words, since a model that was never taught tags for results answers by repeating the tags.
    texts = (f"The tool {result.get('name', 'call')} returned:\n{text_of(result)}" for result in results)
    return {"role": "user", "content": "\n\n".join(texts)}


def _orphans_to_user(messages: Chat) -> Chat:
    """Gives the user results that answer no call of the turn before, and messages in roles that few templates have."""
    chat, waiting = list[Message](), list[Any]()
    for are_results, group in groupby(messages, lambda message: message["role"] in ("tool", "function")):
        orphans = []
        for message in group:
            if not are_results:
                waiting = [call.get("id") for call in message.get("tool_calls", ())]
                known = message["role"] in (*SYSTEM_ROLES, "user", "assistant")
                chat.append(message if known else message | {"role": "user"})
            elif message.get("tool_call_id") in waiting:
                waiting.remove(message.get("tool_call_id"))
                chat.append(message | {"role": "tool"})
            else:
                orphans.append(message)
        chat += [_results_message(orphans)] if orphans else []
    return chat


def results_in_order(messages: Chat) -> Chat:
    """Results in their calls' order. Clients send them as they finish, and most templates show no ids."""
    chat = list[Message]()
    for are_results, group in groupby(messages, lambda message: message["role"] == "tool"):
        run, calls = list(group), chat[-1].get("tool_calls", ()) if chat and are_results else ()
        places = {call["id"]: at for at, call in enumerate(calls) if "id" in call}
        order = [places.get(str(message.get("tool_call_id")), -1) for message in run]
        chat += run if -1 in order else [run[at] for at in sorted(range(len(run)), key=order.__getitem__)]
    return chat


def results_as_text(messages: Chat) -> Chat:
    groups = groupby(messages, lambda message: message["role"] == "tool")
    return [
        message
        for are_results, group in groups
        for message in ([_results_message(list(group))] if are_results else group)
    ]


def calls_as_text(messages: Chat, write: CallWriter) -> Chat:
    def worded(message: Message) -> Message:
        calls = [(call["function"]["name"], call["function"]["arguments"]) for call in message["tool_calls"]]
        # A model imitates its earlier turns, so one that may not call sees no call's syntax in them.
        words = (f"I asked {name} about {it if isinstance(it, str) else to_json(it)}." for name, it in calls)
        content = "\n".join(filter(None, [text_of(message), *([write(calls)] if write else words)]))
        return _without(message, "tool_calls") | {"content": content}

    return [worded(message) if "tool_calls" in message else message for message in messages]


def _one_call_each(messages: Chat) -> Chat:
    """A turn for each call, followed by its result."""
    chat, at = [], 0
    while at < len(messages):
        message, at = messages[at], at + 1
        if len(calls := message.get("tool_calls", ())) < 2:
            chat.append(message)
            continue
        start = at
        while at < len(messages) and messages[at]["role"] == "tool":
            at += 1
        results: dict[str, Chat] = {}
        for result in messages[start:at]:
            results.setdefault(str(result.get("tool_call_id")), []).append(result)
        for index, call in enumerate(calls):
            chat.append((message if index == 0 else {"role": message["role"]}) | {"tool_calls": [call]})
            chat += [own.pop(0)] if (own := results.get(str(call.get("id")))) else []
        chat += [result for others in results.values() for result in others]
    return chat


def _text_before_calls(messages: Chat, answered: bool = False) -> Chat:
    """Words beside calls get a turn of their own. With `answered`, only those that an answer has followed."""
    end = max((at for at, m in enumerate(messages) if _is_answer(m)), default=0) if answered else len(messages)

    def divided(message: Message) -> Iterator[Message]:
        if "tool_calls" in message and message.get("content"):
            yield _without(message, "tool_calls", *REASONING_KEYS)
            message = _without(message, "content")
        yield message

    return [part for message in messages[:end] for part in divided(message)] + messages[end:]


def _reasoning_into_content(messages: Chat) -> Chat:
    """Joins reasoning and content, for templates such as gpt-oss's that have one place for both before a call."""
    return [
        _without(m, *REASONING_KEYS) | {"content": f"{m['reasoning_content']}\n{text_of(m)}"}
        if "tool_calls" in m and m.get("content") and m.get("reasoning_content")
        else m
        for m in messages
    ]


def _begin_with_user(messages: Chat) -> Chat:
    leading = _leading_system_count(messages)
    if leading < len(messages) and messages[leading]["role"] == "user":
        return messages
    return [*messages[:leading], {"role": "user", "content": ""}, *messages[leading:]]


def _merge_neighbours(messages: Chat) -> Chat:
    runs: list[Chat] = []
    for message in messages:
        last = runs[-1][-1] if runs else {"role": None}
        answers = _is_answer(last) and _is_answer(message) and not message.get("reasoning_content")
        if answers or last["role"] == message["role"] == "user":
            runs[-1].append(message)
        else:
            runs.append([message])
    return [_merged(run) if len(run) > 1 else run[0] for run in runs]


def _alternate(messages: Chat) -> Chat:
    """Empty turns make the user and the assistant alternate. Calls and their results are within the assistant's."""
    chat, due = list[Message](), "user"
    for message in messages:
        if message["role"] in ("user", "assistant"):
            chat += [{"role": due, "content": ""}] if message["role"] != due else []
            due = "user" if _is_answer(message) else "assistant"
        chat.append(message)
    return chat


def _fill_empty(messages: Chat) -> Chat:
    return [m if m.get("content") or "tool_calls" in m else m | {"content": " "} for m in messages]


def _fill_reasoning(messages: Chat) -> Chat:
    return [{"reasoning_content": ""} | m if m["role"] == "assistant" else m for m in messages]


def _transcript(messages: Chat, but_answer: bool = True) -> Chat:
    """The last resort, for a template that shows one turn: all is the user's, but perhaps an answer at the end."""
    end = len(messages) - (but_answer and _is_answer(messages[-1]))
    if end < 2:
        return messages
    text = "\n\n".join(f"{message['role']}: {text_of(message)}" for message in messages[:end])
    return [{"role": "user", "content": text}, *messages[end:]]
