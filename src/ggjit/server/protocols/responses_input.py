"""The body of OpenAI's `/v1/responses`, and its translation to a chat."""

from collections.abc import Iterator, Sequence
from typing import Annotated, Any, Literal, Self

from pydantic import BeforeValidator, ConfigDict, Field, model_validator

from ggjit.server import limits
from ggjit.server.chat_request import ChatRequest, text_parts
from ggjit.server.errors import ApiError, unsupported
from ggjit.server.generation_request import Alternatives, SamplingFields, translated
from ggjit.server.schemas import Body, Constraint, Integer, Items, Schema
from ggjit.server.wire import Json

Parts = Annotated[Items[Json], BeforeValidator(text_parts)]  # a chat checks them

_REQUIRED = {
    "message": ("role", "content"),
    "reasoning": (),
    "additional_tools": ("tools",),
    "item_reference": ("id",),
    "function_call": ("call_id", "name", "arguments"),
    "function_call_output": ("output",),
    "custom_tool_call": ("call_id", "name", "input"),
    "custom_tool_call_output": ("call_id", "output"),
}
_IGNORED = ("web_search", "tool_search", "image_generation")  # Codex offers these tools unasked; the model is not told
_TEXT_INPUT = {"type": "object", "properties": {"input": {"type": "string"}}, "required": ["input"]}


class Tool(Schema):
    model_config = ConfigDict(extra="allow")  # the response repeats it

    type: str
    name: str | None = None
    description: str | None = None
    parameters: Constraint | None = None
    strict: bool | None = None
    format: Json | None = None
    tools: Items["Tool"] | None = None

    @model_validator(mode="after")
    def _supported(self) -> Self:
        if self.type.startswith(_IGNORED):
            return self
        if self.type not in ("function", "custom", "namespace"):
            raise unsupported(f"the built-in tool {self.type!r:.40}, only functions and custom tools", "tools")
        if not self.name:
            raise ValueError("has no name")
        return self


Functions = dict[str, tuple[str | None, Tool]]  # each with its namespace, under the name that the model sees


class Item(Schema):
    type: str = "message"
    id: str | None = None
    role: Literal["system", "developer", "user", "assistant"] | None = None
    content: Parts | None = None
    summary: Parts = []
    call_id: str | None = None
    name: str | None = None
    namespace: str | None = None
    arguments: str | None = None
    input: str | None = None
    output: Parts | None = None
    tools: Items[Tool] | None = None

    @model_validator(mode="before")
    @classmethod
    def _typed(cls, data: Any) -> Any:
        """A reference need not give its type. What an ignored tool did in another server's turns adds nothing."""
        if isinstance(data, dict) and "id" in data and not data.get("type") and not data.get("role"):
            return data | {"type": "item_reference"}
        ignored = isinstance(data, dict) and str(data.get("type")).startswith(_IGNORED)
        return {"type": "additional_tools", "tools": data.get("tools") or []} if ignored else data

    @model_validator(mode="after")
    def _complete(self) -> Self:
        if self.type not in _REQUIRED:
            raise unsupported(f"items of type {self.type!r:.40}", "input")
        if missing := [name for name in _REQUIRED[self.type] if getattr(self, name) is None]:
            raise ValueError(f"has no {missing[0]}")
        return self


class ToolChoice(Schema):
    type: Literal["none", "auto", "required", "function", "custom", "allowed_tools"]
    name: str | None = None
    mode: Literal["auto", "required"] | None = None
    tools: Items[Tool] | None = None


class Format(Schema):
    type: Literal["text", "json_object", "json_schema"]
    name: str | None = None
    value: Constraint | None = Field(None, alias="schema")
    strict: bool | None = None

    @model_validator(mode="after")
    def _complete(self) -> Self:
        if self.type == "json_schema" and self.value is None:
            raise ValueError("has no schema")
        return self


class Text(Schema):
    format: Format = Format(type="text", schema=None)


class Reasoning(Schema):
    effort: str | None = None


def _items(value: Any) -> Any:
    return [{"role": "user", "content": value}] if isinstance(value, str) else value


def _typed(value: Any) -> Any:
    return {"type": value} if isinstance(value, str) else value


class ResponsesRequest(SamplingFields, Body):
    most_values = limits.MAX_VALUES
    takes_images = True

    input: Annotated[Items[Item], Field(max_length=4 * limits.MAX_MESSAGES), BeforeValidator(_items)] = []
    instructions: str | None = None
    previous_response_id: str | None = None
    store: bool = True
    stream: bool = False
    max_output_tokens: Annotated[Integer, Field(ge=0)] | None = None
    seed: Integer | None = None
    tools: Annotated[Items[Tool], Field(max_length=limits.MAX_TOOLS)] = []
    tool_choice: Annotated[ToolChoice, BeforeValidator(_typed)] = ToolChoice(type="auto")
    parallel_tool_calls: bool = True
    text: Text = Text()
    reasoning: Reasoning = Reasoning()
    include: Items[str] = []
    top_logprobs: Alternatives = 0
    metadata: dict[str, str] = {}
    chat_template_kwargs: Json = {}
    background: bool = False
    conversation: Any = None
    prompt: Any = None
    moderation: Any = None

    @model_validator(mode="after")
    def _check_supported(self) -> Self:
        for name in ("background", "conversation", "prompt", "moderation"):
            if getattr(self, name):
                raise unsupported(f"{name} in a response", name)
        return self

    def functions(self, items: Sequence[Item]) -> Functions:
        """The request's tools and those that items add. Of two with one name, the later counts."""
        named = Functions()
        for each in (*self.tools, *(tool for item in items for tool in item.tools or ())):
            space, tools = (each.name, each.tools or []) if each.type == "namespace" else (None, [each])
            named |= {_joined(space, x.name): (space, x) for x in tools if x.type in ("function", "custom")}
        return named

    def chat(self, items: Sequence[Item], functions: Functions) -> ChatRequest:
        """`items` is the whole input, with that of earlier responses."""
        if not items:
            raise ApiError(400, "input is missing or empty", "input")
        system = [{"role": "system", "content": self.instructions}] if self.instructions else []
        return translated(
            ChatRequest,
            self,
            model=self.model,
            messages=[*system, *_messages(items)],
            add_generation_prompt=True,  # this protocol has no prefill
            max_tokens=self.max_output_tokens,
            seed=self.seed,
            tools=[_function(name, tool) for name, (_, tool) in functions.items()],
            tool_choice=_choice(self.tool_choice),
            parallel_tool_calls=self.parallel_tool_calls,
            response_format={"type": self.text.format.type, "schema": self.text.format.value},
            reasoning_effort=self.reasoning.effort,
            logprobs=bool(self.top_logprobs) or "message.output_text.logprobs" in self.include,
            top_logprobs=self.top_logprobs,
            chat_template_kwargs=self.chat_template_kwargs,
        )


def _joined(namespace: str | None, name: str | None) -> str:
    return f"{namespace.removesuffix('__')}__{name}" if namespace and namespace != "functions" else name or ""


def _function(name: str, tool: Tool) -> Json:
    """A custom tool takes free text, which the model gives as a function's one argument."""
    if tool.type == "function":
        return {"function": {"name": name} | tool.model_dump(include={"description", "parameters", "strict"})}
    grammar = (tool.format or {}).get("definition")
    description = (tool.description or "") + (f"\n\nThe input follows this grammar:\n{grammar}" if grammar else "")
    return {"function": {"name": name, "description": description, "parameters": _TEXT_INPUT, "strict": True}}


def _choice(choice: ToolChoice) -> Json | str:
    if choice.type == "allowed_tools":
        tools = [{"function": {"name": each.name}} for each in choice.tools or () if each.name]
        return {"type": choice.type, "allowed_tools": {"mode": choice.mode, "tools": tools}}
    named = choice.type in ("function", "custom")
    return {"type": "function", "function": {"name": choice.name}} if named else choice.type


def _messages(items: Sequence[Item]) -> Iterator[Json]:
    """An assistant's turn is several items: its reasoning, its words and each of its calls."""
    turn = Json()
    for item in (each for each in items if each.type != "additional_tools"):
        own = item.type in ("reasoning", "function_call", "custom_tool_call") or item.role == "assistant"
        said = "content" in turn and "tool_calls" not in turn  # words after a call must not part it from its result
        if turn and (not own or (item.type in ("reasoning", "message") and said)):
            yield {"role": "assistant"} | turn
            turn = {}
        if item.type == "reasoning":
            if parts := item.content or item.summary:
                turn.setdefault("reasoning_details", []).extend(parts)
        elif item.type in ("function_call", "custom_tool_call"):
            arguments = {"input": item.input} if item.type == "custom_tool_call" else item.arguments
            function = {"name": _joined(item.namespace, item.name), "arguments": arguments}
            turn.setdefault("tool_calls", []).append({"id": item.call_id, "function": function})
        elif own:
            turn["content"] = [*turn.get("content", ()), *(item.content or ())]
        elif item.type == "message":
            yield {"role": item.role, "content": _apart(item.content or ())}
        else:
            yield {
                "role": "tool",
                "tool_call_id": item.call_id,
                "content": _apart(list(map(_readable, item.output or ()))),
            }
    if turn:
        yield {"role": "assistant"} | turn


def _readable(part: Json) -> Json:
    """A note in place of a tool's file or recording. A refusal would end the agent's session."""
    if (kind := part.get("type")) in ("input_file", "input_audio"):
        return {"type": "text", "text": f"[An {kind} is left out: this model cannot read it.]"}
    return part


def _apart(parts: Sequence[Json]) -> list[Json]:
    """With a blank line between neighbouring texts, which are separate documents to Codex."""
    spaced = list[Json]()
    for part in parts:
        spaced += [{"type": "text", "text": "\n\n"}] * bool(spaced and "text" in spaced[-1] and "text" in part)
        spaced.append(part)
    return spaced
