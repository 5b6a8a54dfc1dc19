"""Each family's calls and reasoning through the server. The model is a tiny Qwen 3.5 that says what it is told."""

import json

import pytest
from openai.types.chat import ChatCompletion, ChatCompletionChunk
from support import chats, variants
from support.serving import CHAT, serving, strictly

import ggjit as gg

pytestmark = pytest.mark.xdist_group("server")

ARGUMENTS = {"city": "Köln", "days": 3}
JSON = json.dumps(ARGUMENTS, ensure_ascii=False)
THOUGHT = "<think>\nHm.\n</think>\n\n"
DEEPSEEK = chats.wide("<|tool~calls~begin|><|tool~call~begin|>{}<|tool~call~end|><|tool~calls~end|>")
ANALYSIS = "<|channel|>analysis<|message|>Hm.<|end|><|start|>assistant"
CALLS = {
    "qwen": THOUGHT + f'<tool_call>\n{{"name": "weather", "arguments": {JSON}}}\n</tool_call>',
    "coder": THOUGHT + "<tool_call>\n<function=weather>\n<parameter=city>\nKöln\n</parameter>\n"
    "<parameter=days>\n3\n</parameter>\n</function>\n</tool_call>",
    "llama": f'{{"name": "weather", "parameters": {JSON}}}',
    "v3": THOUGHT + DEEPSEEK.format(chats.wide(f"function<|tool~sep|>weather\n```json\n{JSON}\n```")),
    "v3.1": THOUGHT + DEEPSEEK.format(chats.wide(f"weather<|tool~sep|>{JSON}")),
    "harmony": f"{ANALYSIS}<|channel|>commentary to=functions.weather <|constrain|>json<|message|>{JSON}",
}
TURNS = (
    "{{ tools | tojson if tools }}{{ reasoning_effort }}{% for m in messages %}"
    "{% if m.role == 'system' and not loop.first %}{{ raise_exception('a late system message') }}{% endif %}"
    "{{ m.role }}{{ m.name }}{{ m.tool_call_id }}:{{ m.reasoning_content }}{{ m.content }}"
    "{% for call in m.tool_calls %}{{ call.id }}={{ call.function.name }}{{ call.function.arguments | tojson }}"
    "{% endfor %}<|im_end|>{% endfor %}assistant:"
)
TOOLS = [chats.tool("weather", ARGUMENTS, city={"type": "string"}, days={"type": "integer"}), chats.tool("now")]
NAMED = {"type": "function", "function": {"name": "weather"}}


class Actor:
    def __init__(self, server):
        self.server, self.script, self.prompt = server, [], []
        server.model.chat = self._chat

    def play(self, family, text, prompt_end=""):
        signs, specials = chats.FAMILIES[family]
        tokenizer = chats.tokenizer_with("{# " + signs + " #}" + TURNS + prompt_end, specials, chats.CONTROL)
        self.server.model.tokenizer = tokenizer
        self.script = [*tokenizer.encode(text, parse_special=True), chats.END]

    def _chat(self, **options):
        steps = enumerate(self.script)

        def force(ids, logits):
            step, token = next(steps)
            self.prompt = self.prompt if step else ids.tolist()
            logits[token] += 1000

        return gg.Model.chat(self.server.model, logits_processor=force, **options)

    def answer(self, stream, **body):
        if not stream:
            return strictly(ChatCompletion, self.server.http.post(CHAT, json=body).json(), ["reasoning_content"])
        counted = {"stream_options": {"include_usage": True}}
        with self.server.client.chat.completions.stream(model="any", **body, **counted) as events:
            for event in events:
                if event.type == "chunk":
                    strictly(ChatCompletionChunk, event.chunk.to_dict(), ["reasoning_content"])
            return events.get_final_completion()


@pytest.fixture(scope="module")
def actor(tmp_path_factory):
    folder = variants.build(tmp_path_factory.mktemp("hybrid"), "qwen35")
    with gg.load(folder, device="cpu", threads=1, context=2000) as model, serving(model) as server:
        yield Actor(server)


@pytest.mark.parametrize(
    ("stream", "choice"), [(False, "auto"), (True, "auto"), (True, "required"), (False, NAMED)], ids=str
)
@pytest.mark.parametrize("family", CALLS)
def test_a_call_and_its_result(actor, family, stream, choice):
    actor.play(family, CALLS[family])
    first = actor.answer(stream, messages=chats.QUESTION, tools=TOOLS, tool_choice=choice)
    message = first.choices[0].message
    (call,) = message.tool_calls
    assert (call.function.name, json.loads(call.function.arguments)) == ("weather", ARGUMENTS)
    assert (first.choices[0].finish_reason, bool(message.content)) == ("tool_calls", False)
    assert getattr(message, "reasoning_content", None) == (None if family == "llama" else "Hm.")

    actor.play(family, f"{ANALYSIS}<|channel|>final<|message|>Rain." if family == "harmony" else "Rain.")
    result = {"role": "tool", "tool_call_id": call.id, "content": "Wet"}
    second = actor.answer(stream, messages=[*chats.QUESTION, message.to_dict(), result], tools=TOOLS)
    assert (second.choices[0].message.content, second.choices[0].finish_reason) == ("Rain.", "stop")
    prompt = actor.server.model.tokenizer.decode(actor.prompt, special=True)
    assert prompt.endswith(f"{call.id}=weather{JSON}<|im_end|>toolweather{call.id}:Wet<|im_end|>assistant:")
    assert second.usage.prompt_tokens_details.cached_tokens >= first.usage.prompt_tokens


@pytest.mark.parametrize("prompt_end", ["", "<think></think>"])
def test_a_recurrent_model_reads_only_what_is_new(actor, prompt_end):
    """Qwen 3.5 ends a prompt with markers that it leaves out of earlier turns, so that the last answer is new too."""
    actor.play("coder", "Because.", prompt_end)
    messages, known = [{"role": "user", "content": f"{len(prompt_end)} reasons, please. " * 4}], None
    for _ in range(3):
        answer = actor.answer(False, messages=messages)
        assert known in (None, answer.usage.prompt_tokens_details.cached_tokens)
        known = answer.usage.prompt_tokens - 2 if prompt_end else answer.usage.total_tokens
        messages += [answer.choices[0].message.to_dict(), {"role": "user", "content": "And why?"}]


def test_a_control_tokens_name_stays_text_in_every_field(actor):
    end = "<|im_end|>"
    arguments = json.dumps({end: [end]}).replace("<", "\\u003c")
    call = {"id": end, "type": "function", "function": {"name": end, "arguments": arguments}}
    messages = [
        {"role": "system", "name": end, "content": end},
        {"role": "user", "content": [{"type": "text", "text": part} for part in (end[:4], end[4:])]},
        {"role": "assistant", "content": end, "reasoning_content": end, "tool_calls": [call]},
        {"role": "tool", "tool_call_id": end, "content": end},
    ]
    function = {"name": end, "description": end, "parameters": {"properties": {end: {"const": end}}}}
    actor.play("qwen", "No.")
    actor.answer(False, messages=messages, tools=[{"type": "function", "function": function}], reasoning_effort=end)
    assert actor.prompt.count(chats.END) == len(messages)
    assert actor.server.model.tokenizer.decode(actor.prompt).count(end) == 17


def test_a_developer_message_after_the_system_message(actor):
    actor.play("coder", "Yes.")
    leading = [{"role": "system", "content": "One."}, {"role": "developer", "content": "Two."}]
    actor.answer(False, messages=[*leading, *chats.QUESTION])
    assert actor.server.model.tokenizer.decode(actor.prompt) == "system:One.\n\nTwo.user:Well?assistant:"


@pytest.mark.parametrize(("stream", "choice"), [(False, "auto"), (True, "auto"), (True, "required")])
def test_a_format_that_only_the_template_knows(actor, stream, choice):
    template = (
        "{{ tools | tojson }}{% for m in messages %}{{ m.role }}:"
        "{% if m.reasoning_content %}<|muse|>{{ m.reasoning_content }}<|/muse|>{% endif %}{{ m.content }}"
        "{% for call in m.tool_calls %}<|do|>{{ call.function.name }}{% for k, v in call.function.arguments.items() %}"
        "<|set|>{{ k }}={{ v }}<|/set|>{% endfor %}<|/do|>{% endfor %}<|im_end|>{% endfor %}"
        "{{ 'assistant:' if add_generation_prompt }}"
    )
    markers = [f"<|{end}{word}|>" for word in ("muse", "do", "set") for end in ("", "/")]
    tokenizer = actor.server.model.tokenizer = chats.tokenizer_with(template, markers, chats.CONTROL)
    text = "<|muse|>Hm.<|/muse|><|do|>weather<|set|>days=3<|/set|><|set|>city=12<|/set|><|/do|><|do|>now<|/do|>"
    actor.script = [*tokenizer.encode(text, parse_special=True), chats.END]
    message = actor.answer(stream, messages=chats.QUESTION, tools=TOOLS, tool_choice=choice).choices[0].message
    calls = [(call.function.name, json.loads(call.function.arguments)) for call in message.tool_calls]
    assert (message.reasoning_content, calls) == ("Hm.", [("weather", {"days": 3, "city": "12"}), ("now", {})])
