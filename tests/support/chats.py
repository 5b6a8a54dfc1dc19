"""Small tokenizers with each family's markers, and chats whose reply a test dictates."""

from functools import cache

from ggjit.engine.chat import prepare_chat
from ggjit.engine.outputs import Completion, Detokenizer, add_delta
from ggjit.engine.stop_strings import StopFilter
from ggjit.sampling.sampler import SampledToken, Sampling
from ggjit.text import Tokenizer

CONTROL, USER_DEFINED, SPELLED = 3, 4, None
END = 256
QUESTION = [{"role": "user", "content": "Well?"}]


def wide(text):
    """DeepSeek's markers, typed in ASCII."""
    return text.replace("|", "\uff5c").replace("~", "\u2581")


THINK = ["<think>", "</think>"]
_DEEPSEEK = wide("<|tool~calls~begin|> <|tool~call~begin|> <|tool~sep|> <|tool~call~end|> <|tool~calls~end|>").split()
# What a template of the family mentions, and the tokens that its vocabulary has.
FAMILIES = {
    "plain": ("", []),
    "qwen": ("<tool_call> </think>", ["<tool_call>", "</tool_call>", *THINK]),
    "coder": ("<tool_call><function=<parameter=", ["<tool_call>", "</tool_call>", *THINK]),
    "llama": ("<|start_header_id|>", ["<|python_tag|>"]),
    "v3": (_DEEPSEEK[0] + "```json", [*_DEEPSEEK, *THINK]),
    "v3.1": (_DEEPSEEK[0], [*_DEEPSEEK, *THINK]),
    "v3.2": (wide("|DSML|function_calls>"), [wide("|DSML|"), *THINK]),
    "v4": (wide("|DSML|tool_calls>"), [wide("|DSML|"), *THINK]),
    "nemo": ("[TOOL_CALLS]", ["[TOOL_CALLS]"]),
    "devstral": ("[TOOL_CALLS][ARGS]", ["[TOOL_CALLS]", "[ARGS]", "[CALL_ID]"]),
    "harmony": (
        "<|channel|><|message|>",
        [f"<|{n}|>" for n in ["start", "channel", "message", "constrain", "end", "call", "return"]],
    ),
}


def tool(name, required=(), **properties):
    schema = {"type": "object", "properties": properties, "required": list(required)}
    return {"type": "function", "function": {"name": name, "description": "Does it", "parameters": schema}}


def tokenizer_with(template, specials=(), kind=USER_DEFINED):
    """Ids below 256 are bytes, then comes the end, and then `specials`."""
    visible = [byte for byte in range(256) if chr(byte).isprintable() and byte != 32]
    others = iter(range(256, 512))
    keys = {
        "model": "gpt2",
        "pre": "gpt-2",
        "tokens": [*(chr(byte if byte in visible else next(others)) for byte in range(256)), "<|im_end|>", *specials],
        "token_type": [1] * 256 + [CONTROL] + [kind] * len(specials),
        "merges": [],
        "eos_token_id": END,
    }
    return Tokenizer({f"tokenizer.ggml.{key}": it for key, it in keys.items()} | {"tokenizer.chat_template": template})


@cache
def family(name, kind=USER_DEFINED, prompt_end=""):
    signs, specials = FAMILIES[name]
    template = "{# " + signs + " #}{{ tools | tojson }}{{ messages[-1].content }}" + prompt_end
    return tokenizer_with(template, specials if kind else (), kind)


def written(tokenizer, choose, sampling, room, stop=(), messages=QUESTION, variables=None, **options):
    """The completion and deltas of a chat. `choose(sampling, guide)` gives each token and why it is the last."""
    chat, ends = prepare_chat(tokenizer, messages, variables or {}, **options), tokenizer.stop_tokens
    sampling, parser = chat.sampling_and_parser(sampling, tokenizer, room)
    writer = Detokenizer(tokenizer, ends, StopFilter(stop), bool(chat.form.prefill), parser)
    completion, deltas = Completion(), []
    for token, last in choose(sampling, chat.guide(sampling, parser, tokenizer, ends)):
        deltas.append(writer.write(SampledToken(token), last))
        add_delta(completion, deltas[-1])
        if completion.finish_reason:
            break
    return completion, deltas


def replied(tokenizer, text, cut=False, **options):
    ids = tokenizer.encode(text, parse_special=True)
    tokens = [(token, None) for token in ids[:-1]] + ([(ids[-1], "length")] if cut else [(ids[-1], None), (END, None)])
    return written(tokenizer, lambda *_: tokens, Sampling(), 256, **options)
