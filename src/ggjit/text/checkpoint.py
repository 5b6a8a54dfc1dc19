"""The GGUF tokenizer metadata for a Hugging Face folder."""

import os
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ggjit.errors import Error, FormatError, NotFoundError, UnsupportedError
from ggjit.gguf.files import map_file, quoted
from ggjit.text.json_files import SETTINGS, TOKENIZER, Limits, read_json
from ggjit.text.pipeline import (
    Json,
    byte_level_settings,
    framing,
    is_byte_level,
    sentencepiece_settings,
    wordpiece_settings,
)
from ggjit.text.sentencepiece_file import read_sentencepiece
from ggjit.text.vocabulary import END_TEXTS, PREFIX, SPACE_MARK, TokenType

MAX_VOCABULARY = 1 << 20  # four times Gemma's
MAX_SENTENCEPIECE_BYTES = 1 << 25
MAX_TEMPLATE_BYTES = 1 << 20
MAX_TEMPLATES = 64

# The names of special tokens in a checkpoint, and in GGUF.
_ROLES = {"bos": "bos", "eos": "eos", "unk": "unknown", "sep": "seperator", "pad": "padding", "mask": "mask"}

# Checkpoints often leave control tokens unmarked, which would let plain text produce them.
_LOOKS_LIKE_CONTROL = re.compile("<\\|.*\\|>|<\uff5c.*\uff5c>|<unused.*>|<pad>|<mask>|<2mass>|\\[@BOS@\\]")

_OTHER_TOKENIZER_FILES = ("vocab.json", "vocab.txt", "spiece.model", "tekken.json", "tiktoken.model")

# The scores that llama.cpp's converter gives to tokens that have none.
_ADDED_SCORE = -1000.0
_PADDING_SCORE = -10000.0


@dataclass(frozen=True)
class _Table:
    """A row for each of the model's ids."""

    tokens: list[str]
    types: list[int]
    scores: list[float]


def tokenizer_metadata(folder: Path, vocab_size: int, gemma4: bool = False) -> dict[str, Any]:
    """The `tokenizer.*` keys for the checkpoint in `folder`, with the vocabulary padded to `vocab_size`.

    Nothing in the files tells the `gemma4` kind from SentencePiece, so the architecture says which it has.
    """
    folder = Path(folder)
    if not os.path.isdir(folder):
        raise NotFoundError(f"there is no folder {quoted(folder)}")
    if not os.path.lexists(folder / "tokenizer.json") and not os.path.lexists(folder / "tokenizer.model"):
        for name in _OTHER_TOKENIZER_FILES:
            if os.path.lexists(folder / name):
                raise UnsupportedError(f"{quoted(folder)} has its tokenizer as {name}; save it as a tokenizer.json")
        return {PREFIX + "model": "none"}
    try:
        spec = _read_json(folder / "tokenizer.json", TOKENIZER)
        config = _read_json(folder / "special_tokens_map.json") | _read_json(folder / "tokenizer_config.json")
        keys, table = _read_tokens(folder, spec, config, vocab_size, gemma4)
        keys |= _special_ids(folder, spec, config, table, keys["model"])
        return {PREFIX + key: value for key, value in keys.items()} | _chat_templates(folder, config)
    except Error:
        raise
    except (ArithmeticError, AttributeError, LookupError, RecursionError, TypeError, ValueError) as error:
        # The files have hundreds of fields; any of them may be absent or of the wrong type.
        raise FormatError(
            f"the tokenizer files in {quoted(folder)} are malformed ({error!r:.200}); download them again"
        ) from error


def _read_tokens(folder: Path, spec: Json, config: Json, size: int, gemma4: bool) -> tuple[dict[str, Any], _Table]:
    model_file = folder / "tokenizer.model"
    keys: dict[str, Any]
    if is_byte_level(spec):
        table = _table_from_json(spec["model"], size)
        keys = {"model": "gpt2", **byte_level_settings(spec), "merges": _merges(spec["model"])}
    elif spec and _is_wordpiece(spec["model"]):
        table = _table_from_ids(spec["model"]["vocab"], size)
        keys = {"model": "bert", "pre": "default", **wordpiece_settings(spec)}
    elif gemma4 and spec and spec["model"].get("byte_fallback"):
        if sentencepiece_settings(spec)["add_space_prefix"]:
            raise UnsupportedError("tokenizer.json puts a space before text, which the gemma4 kind cannot express")
        table = _table_from_json(spec["model"], size)
        _score_by_merges(table, spec["model"])
        keys = {"model": "gemma4", "add_space_prefix": False, "merges": _merges(spec["model"])}
    elif os.path.lexists(model_file):
        model = read_sentencepiece(_read_bytes(model_file, MAX_SENTENCEPIECE_BYTES), quoted(model_file), size)
        table = _padding(len(model.pieces), size)
        for token, piece in enumerate(model.pieces):
            table.tokens[token], table.scores[token], table.types[token] = piece
        keys = {"model": "llama", "pre": "default", "add_space_prefix": model.space_prefix}
        keys |= sentencepiece_settings(spec) if spec else {}
    elif spec["model"].get("byte_fallback"):
        table = _table_from_json(spec["model"], size)
        _score_by_merges(table, spec["model"])
        keys = {"model": "llama", "pre": "default", **sentencepiece_settings(spec)}
    else:
        raise UnsupportedError(
            f"tokenizer.json has a {spec['model'].get('type')!r:.40} model "
            "with neither byte-level tokens nor byte fallback"
        )

    for token, (text, special) in _added_tokens(folder, spec, config).items():
        # Some checkpoints list a padding token that has no row in the model.
        if 0 <= token < size:
            control = special or _LOOKS_LIKE_CONTROL.fullmatch(text)
            table.tokens[token] = text if control else text.replace(SPACE_MARK, " ")
            table.types[token] = int(TokenType.CONTROL if control else TokenType.USER_DEFINED)
            table.scores[token] = _ADDED_SCORE
    if keys["model"] == "bert":
        for token, text in enumerate(table.tokens):
            if table.types[token] == TokenType.NORMAL:
                table.tokens[token] = text[2:] if text.startswith("##") else SPACE_MARK + text
    keys |= {"tokens": table.tokens, "token_type": table.types}
    if keys["model"] == "llama":
        keys["scores"] = table.scores
        if isinstance(config.get("add_prefix_space"), bool):
            keys["add_space_prefix"] = config["add_prefix_space"]
    if isinstance(config.get("clean_up_tokenization_spaces"), bool):
        keys["clean_spaces"] = config["clean_up_tokenization_spaces"]
    return keys, table


def _is_wordpiece(model: Json) -> bool:
    """Older files give their model no type."""
    return model.get("type") == "WordPiece" or ("type" not in model and "max_input_chars_per_word" in model)


def _padding(needed: int, size: int) -> _Table:
    if needed > size:
        raise FormatError(f"the tokenizer has {needed!r:.20} tokens, but the model's vocab_size is {size}")
    return _Table([f"[PAD{token}]" for token in range(size)], [int(TokenType.UNUSED)] * size, [_PADDING_SCORE] * size)


def _table_from_json(model: Json, size: int) -> _Table:
    if model.get("type", "BPE") != "BPE":
        raise UnsupportedError(f"tokenizer.json has a {model['type']!r:.40} model; only BPE is supported")
    for affix in ("continuing_subword_prefix", "end_of_word_suffix"):
        if model.get(affix):
            raise UnsupportedError(f"tokenizer.json sets {affix}, which GGUF cannot express")
    return _table_from_ids(model["vocab"], size)


def _table_from_ids(ids: Json, size: int) -> _Table:
    if set(map(type, ids.values())) != {int} or min(ids.values()) < 0:
        raise FormatError("tokenizer.json gives a token an id that is negative or no integer; download it again")
    table = _padding(max(ids.values()) + 1, size)
    normal = int(TokenType.NORMAL)
    for text, token in ids.items():
        table.tokens[token] = text
        table.types[token] = normal
    return table


def _merges(model: Json) -> list[str]:
    return [pair if isinstance(pair, str) else " ".join(pair) for pair in model["merges"]]


def _score_by_merges(table: _Table, model: Json) -> None:
    """Give scores that repeat the order of the merges, and mark the byte tokens.

    llama.cpp's converter gives every token the same score here, which loses that order and changes the ids.
    """
    ids, merges = model["vocab"], _merges(model)
    for token in ids.values():
        table.scores[token] = -float(len(merges))
    for rank in reversed(range(len(merges))):
        if (token := ids.get(merges[rank].replace(" ", "", 1))) is not None:
            table.scores[token] = float(-rank)
    for byte in range(256):
        if (token := ids.get(f"<0x{byte:02X}>")) is not None:
            table.types[token] = int(TokenType.BYTE)


def _added_tokens(folder: Path, spec: Json, config: Json) -> dict[int, tuple[str, bool]]:
    """The text of each added token, and whether it is special."""
    added = {token: {"content": text} for text, token in _read_json(folder / "added_tokens.json").items()}
    added |= {entry["id"]: entry for entry in spec.get("added_tokens") or []}
    added |= {int(token): entry for token, entry in (config.get("added_tokens_decoder") or {}).items()}
    named = {_content(config.get(f"{role}_token")) for role in _ROLES}
    named.update(map(_content, config.get("additional_special_tokens") or []))
    found = {}
    for token, entry in added.items():
        if not isinstance(text := entry["content"], str):
            raise FormatError(f"the text of added token {token} in {quoted(folder)} is not a string")
        found[token] = text, bool(entry.get("special", text in named))
    return found


def _content(entry: Any) -> Any:
    return entry.get("content") if isinstance(entry, dict) else entry


def _special_ids(folder: Path, spec: Json, config: Json, table: _Table, kind: str) -> dict[str, Any]:
    model_config = _read_json(folder / "config.json")
    by_number = [model_config, model_config.get("text_config") or {}, _read_json(folder / "generation_config.json")]
    added = framing(spec)
    keys: dict[str, Any] = {}
    for role, name in _ROLES.items():
        texts = (added.get(role), _content(config.get(f"{role}_token")))
        ids: list[Any] = [table.tokens.index(text) for text in texts if text is not None and text in table.tokens]
        for source in by_number:
            listed = source.get(f"{role}_token_id")
            ids += listed if isinstance(listed, list) else [listed]
        ids = list(dict.fromkeys(token for token in ids if type(token) is int and 0 <= token < len(table.tokens)))
        if ids:
            keys[f"{name}_token_id"] = ids[0]
        if role == "eos":
            # GGUF has room for two more end tokens; spend it on those that a reader would not know by their text.
            others = [
                token
                for token in ids[1:]
                if table.types[token] != TokenType.NORMAL and table.tokens[token] not in END_TEXTS
            ]
            keys.update(zip(("eot_token_id", "eom_token_id"), others, strict=False))
    if kind == "bert" and added.get("eos") in table.tokens:
        keys["seperator_token_id"] = table.tokens.index(added["eos"] or "")
    if kind == "bert" or "type_vocab_size" in model_config:  # llama.cpp loads no BERT without it
        keys["token_type_count"] = int(model_config.get("type_vocab_size") or 2)
    # Always written, since a reader's default goes by the pre-tokenizer's name, which several models share.
    for role, default in (("bos", kind == "llama"), ("eos", False)):
        wanted = added[role] is not None if role in added else config.get(f"add_{role}_token", default)
        keys[f"add_{role}_token"] = bool(wanted) and (f"{role}_token_id" in keys or kind == "llama")
    return keys


def _chat_templates(folder: Path, config: Json) -> dict[str, Any]:
    found = _read_json(folder / "chat_template.json").get("chat_template") or config.get("chat_template") or []
    if isinstance(found, list):
        found = {entry["name"]: entry["template"] for entry in found}
    named = found if isinstance(found, dict) else {"default": found}
    if os.path.lexists(folder / "chat_template.jinja"):
        named = {"default": _read_text(folder / "chat_template.jinja")}
    others = sorted(folder.glob("additional_chat_templates/[!.]*.jinja"))
    if (count := len(named) + len(others)) > MAX_TEMPLATES:
        raise FormatError(f"{quoted(folder)} has {count:,} chat templates, and the limit is {MAX_TEMPLATES}")
    named |= {path.stem: _read_text(path) for path in others}
    if not all(isinstance(source, str) for source in named.values()):
        raise FormatError(f"a chat template in {quoted(folder)} is not a string")
    keys: dict[str, Any] = {"tokenizer.chat_template": named.pop("default")} if "default" in named else {}
    named = {re.sub("[^A-Za-z0-9]", "_", name): source for name, source in named.items()}
    keys |= {f"tokenizer.chat_template.{name}": source for name, source in named.items()}
    return keys | ({"tokenizer.chat_templates": list(named)} if named else {})


def _read_bytes(path: Path, most: int) -> bytes:
    with map_file(path) as data:
        if len(data) > most:
            raise FormatError(f"{quoted(path)} has {len(data):,} bytes, and the limit is {most:,}")
        return data[:]


def _read_text(path: Path) -> str:
    try:
        return _read_bytes(path, MAX_TEMPLATE_BYTES).decode("utf-8-sig").replace("\r\n", "\n").replace("\r", "\n")
    except UnicodeDecodeError as error:
        raise FormatError(f"{quoted(path)} is not UTF-8 text ({error}); save it as UTF-8") from None


def _read_json(path: Path, limits: Limits = SETTINGS) -> dict[str, Any]:
    """The object in `path`, or an empty one if nothing has that name. A broken link is an error."""
    return read_json(path, limits) if os.path.lexists(path) else {}
