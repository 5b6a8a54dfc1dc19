"""Converts a checkpoint's tokenizer files to GGUF metadata: its pipeline, and the closest keys for llama.cpp."""

import os
import re
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from ggjit.errors import FormatError, NotFoundError, UnsupportedError, quoted
from ggjit.gguf.files import map_file
from ggjit.text.json_files import SETTINGS, TOKENIZER, Limits, read_json
from ggjit.text.tokenizers.bpe import SPACE_IN_MERGE
from ggjit.text.tokenizers.decoders import Decoder
from ggjit.text.tokenizers.hf_config import (
    FLAGS,
    added_tokens,
    json_pipeline,
    named_tokens,
    sentencepiece_pipeline,
)
from ggjit.text.tokenizers.llama_cpp import nearest_keys
from ggjit.text.tokenizers.normalizers import Normalizer
from ggjit.text.tokenizers.pipeline import FIRST, KEY, SECOND, Pipeline
from ggjit.text.tokenizers.sentencepiece_file import read_sentencepiece
from ggjit.text.tokenizers.splitter import Splitter
from ggjit.text.tokenizers.steps import Json, malformed
from ggjit.text.tokenizers.tekken import read_tekken
from ggjit.text.tokenizers.vocabulary import END_TEXTS, PREFIX, ROLE_NAMES, SPACE_MARK, TokenType

MAX_VOCABULARY = 1 << 20  # four times Gemma's
MAX_SENTENCEPIECE_BYTES = 1 << 25
MAX_TEMPLATE_BYTES = 1 << 20
MAX_TEMPLATES = 64

_OWN_FILES = ("tokenizer.json", "tokenizer.model", "tekken.json")  # of which the first that is there is read
_OTHER_TOKENIZER_FILES = ("vocab.json", "vocab.txt", "spiece.model", "sentencepiece.bpe.model", "tiktoken.model")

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

    The files do not distinguish llama.cpp's `gemma4` tokenizer from SentencePiece, so the caller says which it is.
    """
    folder = Path(folder)
    if not os.path.isdir(folder):
        raise NotFoundError(f"there is no folder {quoted(folder)}")
    if not (own := next((name for name in _OWN_FILES if os.path.lexists(folder / name)), None)):
        for name in _OTHER_TOKENIZER_FILES:
            if os.path.lexists(folder / name):
                raise UnsupportedError(f"{quoted(folder)} has its tokenizer as {name}; save it as a tokenizer.json")
        return {PREFIX + "model": "none"}
    with malformed(f"the tokenizer files in {quoted(folder)} are malformed"):
        config, older = (_read_json(folder / f"{name}.json") for name in ("tokenizer_config", "special_tokens_map"))
        # transformers lets the older files override a config only if that has no added_tokens_decoder.
        current = "added_tokens_decoder" in config
        config = older | config if current else config | older
        listed = {} if current else _read_json(folder / "added_tokens.json")
        spec: Json | None = _read_json(folder / own, TOKENIZER) if own == "tokenizer.json" else None
        if own == "tekken.json":
            spec, implied = read_tekken(folder / own, vocab_size)
            config = {**implied, **config}
        keys, pipeline = _convert(folder, spec, config, listed, vocab_size, gemma4)
        metadata = {PREFIX + key: value for key, value in keys.items()} | {KEY: pipeline.to_json()}
        return metadata | _chat_templates(folder, config)


def _convert(
    folder: Path, spec: Json | None, config: Json, listed: Json, size: int, gemma4: bool
) -> tuple[dict[str, Any], Pipeline]:
    keys: dict[str, Any] = {}
    if spec is not None:
        pipeline = json_pipeline(spec, config)
        ids = spec["model"]["vocab"]
        scored = ids if pipeline.model["type"] == "Unigram" else []
        ids = {text: token for token, (text, _) in enumerate(scored)} or ids
        table = _table_from_ids(ids, size)
        table.scores[: len(scored)] = [float(score) for _, score in scored]
        if pipeline.model["type"] == "BPE":
            keys["merges"] = _merges(spec["model"]["merges"])
    else:
        path = folder / "tokenizer.model"
        model = read_sentencepiece(_read_bytes(path, MAX_SENTENCEPIECE_BYTES), quoted(path), size)
        config = model.roles | dict(config)
        table = _padded_table(len(model.pieces), size)
        for token, piece in enumerate(model.pieces):
            table.tokens[token], table.scores[token], table.types[token] = piece
        ids = {text: token for token, (text, _, _) in enumerate(model.pieces)}
        pipeline = sentencepiece_pipeline(model, config)
    # An unsupported step is refused now, and not at the first text.
    Normalizer(pipeline.normalizer), Splitter(pipeline.pre_tokenizer), Decoder(pipeline.decoder)
    keys |= nearest_keys(pipeline, gemma4)
    if spec and keys["model"] == "llama":
        _score_by_merges(table, ids, keys["merges"])
    if spec and pipeline.model.get("byte_fallback"):
        for byte in range(256):
            if (token := ids.get(f"<0x{byte:02X}>")) is not None:
                table.types[token] = int(TokenType.BYTE)

    # Some checkpoints list a padding token that has no row in the model.
    added = {token: it for token, it in added_tokens(spec or {}, config, listed, ids).items() if 0 <= token < size}
    for token, entry in added.items():
        if not isinstance(entry["content"], str):
            raise FormatError(f"the text of added token {token} in {quoted(folder)} is not a string")
        table.tokens[token] = entry["content"]
        table.types[token] = int(TokenType.CONTROL if entry["special"] else TokenType.USER_DEFINED)
        table.scores[token] = table.scores[token] if ids.get(entry["content"]) == token else _ADDED_SCORE
    flags: dict[str, Any] = {flag: [token for token, entry in added.items() if entry.get(flag)] for flag in FLAGS}
    pipeline = replace(
        pipeline,
        **flags,
        symbols=[token for token in pipeline.symbols if token not in added],
        outside_model=[token for token, entry in added.items() if ids.get(entry["content"]) != token],
        named=named_tokens(config, ids),
    )
    pipeline, roles = _special_ids(folder, config, pipeline, table.tokens, keys["model"], bool(spec))
    pipeline = replace(pipeline, spellings=_respell(table, pipeline, keys["model"]))
    keys |= roles | {"tokens": table.tokens, "token_type": table.types}
    return keys | ({"scores": table.scores} if keys["model"] in ("llama", "t5") else {}), pipeline


def _padded_table(needed: int, size: int) -> _Table:
    if needed > size:
        raise FormatError(f"the tokenizer has {needed!r:.20} tokens, but the model's vocab_size is {size}")
    return _Table([f"[PAD{token}]" for token in range(size)], [int(TokenType.UNUSED)] * size, [_PADDING_SCORE] * size)


def _table_from_ids(ids: Json, size: int) -> _Table:
    if set(map(type, ids.values())) != {int} or min(ids.values()) < 0:
        raise FormatError("tokenizer.json gives a token an id that is negative or no integer; download it again")
    table = _padded_table(max(ids.values()) + 1, size)
    normal = int(TokenType.NORMAL)
    for text, token in ids.items():
        table.tokens[token] = text
        table.types[token] = normal
    return table


def _merges(pairs: list[Any]) -> list[str]:
    merges = [pair if isinstance(pair, str) else " ".join(pair) for pair in pairs]
    if "".join(merges).count(" ") == len(merges):
        return merges
    return [it if isinstance(it, str) else " ".join(half.replace(" ", SPACE_IN_MERGE) for half in it) for it in pairs]


def _score_by_merges(table: _Table, ids: Json, merges: list[str]) -> None:
    """Give llama.cpp scores that repeat the order of the merges.

    Its own converter gives every token the same score here, which loses that order and changes the ids.
    """
    for token in ids.values():
        table.scores[token] = -float(len(merges))
    for rank in reversed(range(len(merges))):
        if (token := ids.get(merges[rank].replace(" ", "", 1))) is not None:
            table.scores[token] = float(-rank)


def _respell(table: _Table, pipeline: Pipeline, kind: str) -> list[tuple[int, str]]:
    """Rewrites the tokens as llama.cpp wants them. Returns the originals that cannot be recovered from the result."""
    own, lost = list(table.tokens), set()
    prefix = pipeline.model.get("continuing_subword_prefix", "##")
    normal, user_defined = int(TokenType.NORMAL), int(TokenType.USER_DEFINED)
    for token, (text, token_type) in enumerate(zip(own, table.types, strict=True)):
        if token_type == user_defined and kind != "gpt2" and SPACE_MARK in text:
            table.tokens[token] = text.replace(SPACE_MARK, " ")
            lost.add(token)
        elif token_type == normal and kind == "bert":
            # GGUF marks the start of a word, where checkpoints mark its continuation.
            continues = prefix and text.startswith(prefix) and text != prefix
            table.tokens[token] = text[len(prefix) :] if continues else SPACE_MARK + text
            if continues and text.startswith(SPACE_MARK, len(prefix)):
                lost.add(token)
    # llama.cpp refuses a file with two equal tokens, and compares them only up to a NUL.
    if len(set(table.tokens)) < len(own) or "\0" in "".join(own):
        first: dict[str, int] = {}
        for token, text in enumerate(table.tokens):
            if first.setdefault(text.partition("\0")[0], token) != token:
                table.tokens[token] = f"[PAD{token}]"
                lost.add(token)
    return [(token, own[token]) for token in sorted(lost)]


def _special_ids(
    folder: Path, config: Json, pipeline: Pipeline, tokens: list[str], kind: str, has_json: bool
) -> tuple[Pipeline, dict[str, Any]]:
    """Finds the end tokens and the `*_token_id` keys. Without tokenizer.json, `config` adds BOS and EOS."""
    model_config, generation = (_read_json(folder / f"{name}.json") for name in ("config", "generation_config"))
    sources = [model_config, model_config.get("text_config") or {}, generation]

    def find(role: str, text: str | None) -> list[int]:
        ids: list[Any] = [tokens.index(text)] if text is not None and text in tokens else []
        for source in sources:
            listed = source.get(f"{role}_token_id")
            ids += listed if isinstance(listed, list) else [listed]
        return list(dict.fromkeys(token for token in ids if type(token) is int and 0 <= token < len(tokens)))

    texts = pipeline.named | ({"unk_token": unk} if (unk := pipeline.model.get("unk_token")) is not None else {})
    found = {name: find(name, texts.get(f"{name}_token")) for name in ROLE_NAMES}
    ends = find("eos", texts.get("eos_token") if "eos_token" in config else None) or found["eos"]
    before, after = pipeline.before, pipeline.after
    if not has_json:
        before = found["bos"][:1] if config.get("add_bos_token", True) else []
        after = found["eos"][:1] if config.get("add_eos_token") else []
    paired = [token for token, _ in pipeline.pair if token not in (FIRST, SECOND)]
    if not all(type(token) is int and 0 <= token < len(tokens) for token in before + after + paired):
        raise FormatError(f"the post_processor of tokenizer.json adds a token that is not among the {len(tokens)}")
    found |= {"bos": before or found["bos"], "eos": ends} | ({"sep": after} if kind == "bert" and after else {})
    keys: dict[str, Any] = {f"{ROLE_NAMES[name]}_token_id": ids[0] for name, ids in found.items() if ids}
    # llama.cpp has room for two more end tokens; spend it on those that it would not know by their text.
    others = [token for token in ends[1:] if tokens[token] not in END_TEXTS]
    keys.update(zip(("eot_token_id", "eom_token_id"), others, strict=False))
    if kind == "bert" or "type_vocab_size" in model_config:  # llama.cpp loads no BERT without it
        keys["token_type_count"] = int(model_config.get("type_vocab_size") or 2)
    # Always written, since a reader's default goes by the pre-tokenizer's name, which several models share.
    keys |= {"add_bos_token": bool(before), "add_eos_token": bool(after) and (kind != "bert" or bool(ends))}
    if kind != "bert" and after and "seperator_token_id" in keys:  # llama.cpp then doubles it between two texts
        keys["add_sep_token"] = paired == before + after * 3
    if after and kind != "bert" and after[-1] in ends:
        keys["eos_token_id"] = after[-1]
    return replace(pipeline, before=before, after=after, end_tokens=ends), keys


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


def _read_bytes(path: Path, limit: int) -> bytes:
    with map_file(path) as data:
        if len(data) > limit:
            raise FormatError(f"{quoted(path)} has {len(data):,} bytes, and the limit is {limit:,}")
        return data[:]


def _read_text(path: Path) -> str:
    try:
        return _read_bytes(path, MAX_TEMPLATE_BYTES).decode("utf-8-sig").replace("\r\n", "\n").replace("\r", "\n")
    except UnicodeDecodeError as error:
        raise FormatError(f"{quoted(path)} is not UTF-8 text ({error}); save it as UTF-8") from None


def _read_json(path: Path, limits: Limits = SETTINGS) -> dict[str, Any]:
    """The object in `path`, or an empty one if nothing has that name. A broken link is an error."""
    return read_json(path, limits) if os.path.lexists(path) else {}
