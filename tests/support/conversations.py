"""Conversations in the shapes that agents send. Every text that must reach the prompt holds a word `w<number>x`."""

import json
import re
from itertools import count

from support.chats import tool

TOOLS = [tool("tide", ["port"], port={"type": "string", "description": "A port"})]

# s, d, u, a: system, developer, user, assistant. A capital has its text in two parts, and 0 after a letter empties it.
# c: a call. b: a call beside words. k: one beside words and reasoning. m: two calls. t: the next open call's result.
# o: a result that answers no call. r: reasoning alone. n: a call, and j: a result, with no id.
# x, y, z, e: a call whose arguments are cut short, broken, a list, or empty. f: a role that no template has.
_SHAPES = """
    u su suau ssu sdu dsu du s ss d sa sau au a uu suu uaau uuaauu suasu uasu uadu us suas ssuuasdau
    uct suct uctau uctu uctctau sct ct sctau sctsu ubt ubtau ubtbtau ukt uktau umtt umttau umtu ucu uc uact ucst
    uo o uou so ucto uctoau uao unj unjau uxtu uytu uztu uetu uxu ua0u u0 s0u uct0 uct0au uau0 uru
    SU SUAU UBT UCTAU uaSu DU ufu
"""
SHAPES = _SHAPES.split()
LETTERS = "sduuuaaacccbkmtttttornjxyzefSUAT"


def conversation(shape):
    numbers, messages, waiting = count(), [], []

    def word():
        return f"w{next(numbers)}x"

    def call(letter):
        port = word() if letter != "e" else ""
        odd = {"x": f'{{"port": "{port} and', "y": f"{{port: {port}", "z": f'["{port}"]', "e": ""}
        function = {"name": "tide", "arguments": odd.get(letter, json.dumps({"port": port}))}
        waiting.append(f"call_{len(messages)}_{len(waiting)}")
        return {"type": "function", "function": function} | ({} if letter == "n" else {"id": waiting[-1]})

    roles = {"s": "system", "d": "developer", "u": "user", "f": "critic", "t": "tool", "o": "tool", "j": "tool"}
    for given, empty in re.findall("(.)(0?)", shape):
        letter = given.lower()
        message = {"role": roles.get(letter, "assistant"), "content": None}
        if letter not in "cmnxyzer":
            parts = [{"type": "text", "text": word()} for _ in range(2)] if given.isupper() else word()
            message["content"] = "" if empty else parts
        if letter in "kr":
            message["reasoning_content"] = "Hm."
        if letter in "cbkmnxyze":
            waiting.clear()
            message["tool_calls"] = [call(letter) for _ in range(1 + (letter == "m"))]
        if letter in "to":
            message["tool_call_id"] = waiting.pop(0) if waiting and letter == "t" else "call_unknown"
        messages.append(message)
    return messages


def lost(messages, prompt):
    return [word for word in re.findall(r"w\d+x", json.dumps(messages)) if word not in prompt]


def _with(**properties):
    return [tool("tide", **properties)]


_PLACE = {"type": "object", "properties": {"within": {"$ref": "#/$defs/place"}}}
ODD_TOOLS = {
    "bare": [{"type": "function", "function": {"name": "tide"}}],
    "unwrapped": [TOOLS[0]["function"]],
    "nulls": [{"type": "function", "function": {"name": "tide", "description": None, "parameters": None}}],
    "empty": [{"type": "function", "function": {"name": "tide", "description": "", "parameters": {}}}],
    "no properties": [{"type": "function", "function": {"name": "tide", "parameters": {"type": "object"}}}],
    "type list": _with(
        port={"type": ["string", "null"]}, days={"type": ["array", "null"], "items": {"type": ["integer"]}}
    ),
    "anyOf": _with(port={"anyOf": [{"type": "string"}, {"type": "null"}], "default": None}),
    "oneOf": _with(port={"oneOf": [{"const": 1}, {"type": "object"}], "default": 1}),
    "no items": _with(port={"type": "array"}, days={"type": "array", "items": [{"type": "integer"}]}),
    "anything": _with(port={}, days=True, unit={"enum": [1, None], "default": 1, "description": None}),
    "map": _with(
        port={"type": "object", "additionalProperties": True}, type={"type": "object"}, items={"type": "null"}
    ),
    "$ref": [
        {
            "type": "function",
            "function": {
                "name": "tide",
                "parameters": {"properties": {"port": {"$ref": "#/$defs/place"}}, "$defs": {"place": _PLACE}},
            },
        }
    ],
}
