"""Reads Mistral's tekken.json, which some of its checkpoints have in place of a tokenizer.json and a chat template."""

import base64
from pathlib import Path

from ggjit.errors import FormatError, quoted
from ggjit.text.json_files import Limits, read_json
from ggjit.text.tokenizers.steps import Json
from ggjit.text.tokenizers.vocabulary import spell_bytes

_LIMITS = Limits(1 << 25, 1 << 22)
_MAX_TOKEN_BYTES = 256  # each token is split in every way
_OLDER_SPECIALS = (
    "<unk> <s> </s> [INST] [/INST] [AVAILABLE_TOOLS] [/AVAILABLE_TOOLS] [TOOL_RESULTS] [/TOOL_RESULTS] [TOOL_CALLS] "
    "[IMG] <pad> [IMG_BREAK] [IMG_END] [PREFIX] [MIDDLE] [SUFFIX] [SYSTEM_PROMPT] [/SYSTEM_PROMPT] [TOOL_CONTENT]"
)
_ROLES = {"bos_token": "<s>", "eos_token": "</s>", "unk_token": "<unk>", "pad_token": "<pad>"}
# The turns of version 7 and later. Tool calls differ in each version.
_TEMPLATE = (
    "{% if tools %}{{ raise_exception('for tools, give this model a chat template that has them') }}{% endif %}"
    "{{ bos_token }}{% for message in messages %}"
    "{% if message.role == 'system' %}[SYSTEM_PROMPT]{{ message.content }}[/SYSTEM_PROMPT]"
    "{% elif message.role == 'user' %}[INST]{{ message.content }}[/INST]"
    "{% elif message.role == 'assistant' %}{{ message.content + eos_token }}"
    "{% else %}{{ raise_exception('only system, user and assistant messages are supported') }}{% endif %}"
    "{% endfor %}"
)


def read_tekken(path: Path, vocab_size: int) -> tuple[Json, Json]:
    """The tokenizer.json and tokenizer_config.json that mean the same. Special tokens have the first ids."""
    file = read_json(path, _LIMITS)
    config = file["config"]
    size, first = config["default_vocab_size"], config["default_num_special_tokens"]
    if not 0 < first < size <= vocab_size:
        raise FormatError(f"{quoted(path)} has {size} tokens, {first} of them special; the model has {vocab_size}")
    named = {each["rank"]: each["token_str"] for each in file.get("special_tokens") or []}
    named = named or dict(enumerate(_OLDER_SPECIALS.split()))
    specials = [named.get(token, f"<SPECIAL_{token}>") for token in range(first)]
    pieces = (base64.b64decode(each["token_bytes"]) for each in file["vocab"][: size - first])
    ids = {spell_bytes(each.decode(errors="surrogateescape")): token for token, each in enumerate(pieces, first)}
    if max(map(len, ids)) > _MAX_TOKEN_BYTES:
        raise FormatError(f"{quoted(path)} has a token of more than {_MAX_TOKEN_BYTES} bytes")
    # Any two tokens that spell a third merge, in the order of that one's id.
    merges = [[x[:at], x[at:]] for x in ids for at in range(1, len(x)) if x[:at] in ids and x[at:] in ids]
    words = {"type": "Split", "pattern": {"Regex": config["pattern"]}, "behavior": "Isolated"}
    spec = {
        "model": {"type": "BPE", "vocab": ids, "merges": merges, "ignore_merges": True},
        "added_tokens": [{"id": token, "content": text, "special": True} for token, text in enumerate(specials)],
        "pre_tokenizer": {"type": "Sequence", "pretokenizers": [words, {"type": "ByteLevel", "use_regex": False}]},
        "post_processor": {
            "type": "TemplateProcessing",
            "single": [{"SpecialToken": {"id": "<s>"}}, {"Sequence": {"id": "A"}}],
            "special_tokens": {"<s>": {"ids": [specials.index("<s>")]}},
        },
    }
    is_recent = int(config["version"].removeprefix("v")) >= 7
    return spec, _ROLES | ({"chat_template": _TEMPLATE} if is_recent else {})
