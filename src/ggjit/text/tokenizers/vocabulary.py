"""The tokens of a model, read from GGUF metadata and checked."""

from collections.abc import Mapping
from dataclasses import dataclass
from enum import IntEnum
from typing import Any, TypeVar

from ggjit.errors import FormatError
from ggjit.text.tokenizers.pipeline import Pipeline
from ggjit.text.tokenizers.steps import setting

T = TypeVar("T")

PREFIX = "tokenizer.ggml."
SPACE_MARK = "\u2581"  # how SentencePiece and WordPiece vocabularies write the space before a word
MAX_TOKEN_LENGTH = 1 << 14  # characters

# Unicode's White_Space property. Python's own also takes the separators U+001C to U+001F.
WHITE_SPACE = (
    "\t\n\v\f\r \x85\xa0\u1680\u2000\u2001\u2002\u2003\u2004\u2005\u2006\u2007\u2008\u2009\u200a"
    "\u2028\u2029\u202f\u205f\u3000"
)

# Byte-level tokens spell a visible Latin-1 byte as itself, and the others, in order, as the characters from U+0100 on.
_SPELLING = {byte: 0x100 + index for index, byte in enumerate([*range(0x21), *range(0x7F, 0xA1), 0xAD])}
SPELT_BYTES = {chr(_SPELLING.get(byte, byte)): bytes([byte]) for byte in range(256)}


class TokenType(IntEnum):
    """The values of `tokenizer.ggml.token_type`."""

    NORMAL = 1
    UNKNOWN = 2
    CONTROL = 3
    USER_DEFINED = 4
    UNUSED = 5
    BYTE = 6


# llama.cpp's converter names one end token, but models stop on several. In its files the rest are known by their text.
END_TEXTS = (
    "</s>", "<EOT>", "_<EOT>", "<end_of_turn>", "<end_of_utterance>", "<eos>", "<turn|>", "[EOS]", "[EOT]", "[e~[",
    "<|call|>", "<|calls|>", "<|end_of_text|>", "<|endoftext|>", "<|end|>", "<|eom_id|>", "<|eot_id|>", "<|eot|>",
    "<|flush|>", "<|ifm|im_end|>", "<|im_end|>", "<|return|>", "<|tool_response>",
    "<\uff5cend\u2581of\u2581sentence\uff5c>",
)  # fmt: skip

# Code models end a completion by starting the next file. The texts count only where the key is absent.
FILE_BREAKS = {
    "fim_pad": ("<|fim_pad|>", "<fim-pad>", "<fim_pad>", "<PAD>", "[PAD]"),
    "fim_rep": ("<|fim_repo|>", "<|repo_name|>", "<fim-repo>", "<REPO>", "<reponame>"),
    "fim_sep": ("<|file_sep|>", "<|plamo:file_separator|>"),
}

_DEFAULT_IDS = {
    "llama": {"unknown": 0, "bos": 1, "eos": 2},
    "t5": {"padding": 0, "eos": 1, "unknown": 2},
    "bert": {"padding": 0, "unknown": 100, "bos": 101, "seperator": 102},
}

# The roles of tokens in a checkpoint, and in GGUF. "seperator" is the format's own spelling.
ROLE_NAMES = {"bos": "bos", "eos": "eos", "unk": "unknown", "sep": "seperator", "pad": "padding", "mask": "mask"}
_ROLES = (*ROLE_NAMES.values(), "eot", "eom", *FILE_BREAKS)


@dataclass(frozen=True)
class Vocabulary:
    tokens: list[str]
    types: list[int]
    roles: dict[str, int]  # "bos", "eos", "unknown", ... for those that the model has
    stops: frozenset[int]
    controls: dict[str, int]  # text that becomes one token only where special tokens are parsed
    user_defined: dict[str, int]  # text that always becomes one token
    ordinary: dict[str, int]  # every token that plain text may turn into


def spell_bytes(text: str) -> str:
    """`text` with one character of GPT-2's byte alphabet for each of its bytes."""
    return text.encode("utf-8", "surrogateescape").decode("latin-1").translate(_SPELLING)


def read_value(metadata: Mapping[str, Any], key: str, kind: type[T], default: T) -> T:
    """The value of `key`, which must be a `kind` where present."""
    value = metadata.get(key, default)
    if kind in (bool, int) and isinstance(value, int) and (kind is int or value in (0, 1)):
        value = kind(value)  # type: ignore[call-arg]  # writers differ on the width, and some have no flags
    if not isinstance(value, kind):
        raise FormatError(f"{key} should be of type {kind.__name__}, but is {value!r:.40}")
    return value


def read_list(metadata: Mapping[str, Any], key: str, *kinds: type, length: int | None = None) -> list[Any]:
    """The array under `key`, whose items must be among `kinds`. Items past `length` are dropped."""
    if key not in metadata:
        raise FormatError(f"the tokenizer needs {key}, which the model's metadata lacks")
    values = metadata[key]
    if not isinstance(values, list | tuple) or not all(issubclass(kind, kinds) for kind in set(map(type, values))):
        raise FormatError(f"{key} should be an array of {kinds[0].__name__}")
    if length is not None and len(values) < length:
        raise FormatError(f"{key} has {len(values)} entries, but there are {length} tokens")
    return list(values[:length])


def read_vocabulary(metadata: Mapping[str, Any], kind: str, pipeline: Pipeline | None) -> Vocabulary:
    """The tokens, written as in a checkpoint. Without a `pipeline`, llama.cpp's defaults stand in for missing ids."""
    tokens = read_list(metadata, PREFIX + "tokens", str)
    if not tokens:
        raise FormatError(f"{PREFIX}tokens is empty")
    if (longest := max(map(len, tokens))) > MAX_TOKEN_LENGTH:
        raise FormatError(f"{PREFIX}tokens has one of {longest:,} characters, and the limit is {MAX_TOKEN_LENGTH:,}")
    if PREFIX + "token_type" in metadata:
        types = read_list(metadata, PREFIX + "token_type", int, length=len(tokens))
    else:
        types = [TokenType.NORMAL] * len(tokens)
    normal = int(TokenType.NORMAL)
    if kind == "bert":
        prefix = setting(pipeline.model, "continuing_subword_prefix", "##") if pipeline else "##"
        tokens = [
            text if token_type != normal else text[1:] if text.startswith(SPACE_MARK) else prefix + text
            for text, token_type in zip(tokens, types, strict=True)
        ]
    for token, text in pipeline.spellings if pipeline else ():
        tokens[token] = text
    ids = dict(zip(tokens, range(len(tokens)), strict=True))
    ids.pop("", None)

    roles = _read_roles(metadata, {} if pipeline else _DEFAULT_IDS.get(kind, {}), len(tokens))
    stops = {roles[role] for role in ("eos", "eot", "eom", *FILE_BREAKS) if role in roles}
    if (key := PREFIX + "eos_token_ids") in metadata:  # Ollama's
        stops.update(token for token in read_list(metadata, key, int) if 0 <= token < len(tokens))
    if pipeline:
        stops.update(pipeline.end_tokens)
    else:
        stops.update(ids[text] for text in _end_texts(ids, roles, metadata.get(PREFIX + "pre")))
        # Older converters left end tokens untyped; they must neither show in output nor come from plain text.
        for token in stops:
            if tokens[token] in END_TEXTS:
                types[token] = TokenType.CONTROL

    unusual = [token for token, token_type in enumerate(types) if token_type != normal and tokens[token]]
    controls = {tokens[token]: token for token in unusual if types[token] in (TokenType.CONTROL, TokenType.UNKNOWN)}
    user_defined = {tokens[token]: token for token in unusual if types[token] == TokenType.USER_DEFINED}
    # A byte has no other spelling, so it stays in plain text even if it also serves as, say, the padding token.
    apart = [token for text, token in controls.items() if kind != "gpt2" or text not in SPELT_BYTES]
    if pipeline:
        apart += [*pipeline.outside_model, *(token for token in unusual if types[token] == TokenType.UNUSED)]
    for token in apart:
        if ids.get(tokens[token]) == token:
            del ids[tokens[token]]
    return Vocabulary(tokens, types, roles, frozenset(stops), controls, user_defined, ids)


def _read_roles(metadata: Mapping[str, Any], defaults: Mapping[str, int], size: int) -> dict[str, int]:
    roles = {role: token for role, token in defaults.items() if token < size}
    for role in _ROLES:
        # Published files write "none" as -1 or 2**32 - 1, so an id out of range is no error.
        token = read_value(metadata, f"{PREFIX}{role}_token_id", int, -1)
        if 0 <= token < size:
            roles[role] = token
    return roles


def _end_texts(ids: Mapping[str, int], roles: Mapping[str, int], pre: object) -> set[str]:
    turns = ("<|user|>", "<|observation|>") if pre in ("flint", "glm4", "glm5", "chatglm-bpe") else ()  # as GLM ends
    texts = {text for text in END_TEXTS + turns if text in ids}
    if texts >= {"<|return|>", "<|call|>"} or texts >= {"<|flush|>", "<|calls|>"}:
        texts.discard("<|end|>")  # in these formats it closes one message of a reply that goes on
    if "<|tool_response>" in texts or '<rfl:parameter name="' in ids:
        texts.discard("</s>")  # these vocabularies have it as an HTML tag
    for role, names in FILE_BREAKS.items():
        if role not in roles:
            texts.update([name for name in names if name in ids][:1])
    return texts
