"""Changes to a model's metadata as it loads: llama.cpp's --override-kv and --chat-template."""

import difflib
import json
import re
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from ggjit.errors import ArgumentError, check_number, quoted
from ggjit.text.templates.template import CHATML, ChatTemplate
from ggjit.text.tokenizers.pipeline import KEY as PIPELINE
from ggjit.text.tokenizers.vocabulary import PREFIX as TOKENIZER
from ggjit.weights.checkpoint import ModelFile
from ggjit.weights.generation_config import PREFIX as SAMPLING
from ggjit.weights.generation_config import SAME_NAMES, SUPPRESSED, SUPPRESSED_FIRST
from ggjit.weights.mapping import Settings

ARCHITECTURE = "{arch}"  # at the start of a key, as in GGUF's specification
TEMPLATE = "tokenizer.chat_template"
_TYPE_NAMES = {bool: "a bool", int: "an int", float: "a float", str: "a str", list: "a list"}

# Keys that shape llama.cpp's tokenizers. A tokenizer that comes from a tokenizer.json does not read them.
_SPLITTING = {TOKENIZER + name: str for name in ("pre", "metaspace.prepend_scheme")} | {
    TOKENIZER + name: bool
    for name in (
        *("add_space_prefix", "remove_extra_whitespaces", "clean_spaces"),
        *("normalizer.nfc", "normalizer.lowercase", "normalizer.strip_accents"),
    )
}
_ROLES = (
    *("bos", "eos", "eot", "eom", "unknown", "seperator", "padding", "mask"),
    *("fim_pre", "fim_suf", "fim_mid", "fim_pad", "fim_rep", "fim_sep"),
)
# Keys that are read if a file has them. Those of an architecture are checked as it loads, like any file's.
_OPTIONAL: dict[str, type] = {
    **_SPLITTING,
    **{f"{TOKENIZER}{role}_token_id": int for role in _ROLES},
    **{f"{TOKENIZER}add_{role}_token": bool for role in ("bos", "eos")},
    **{SAMPLING + name: float for name in (*SAME_NAMES, "temp", "penalty_repeat", "penalty_present", "penalty_freq")},
    **{SAMPLING + name: int for name in ("top_k", "penalty_last_n", "mirostat")},
    **dict.fromkeys((SAMPLING + "stop_strings", SUPPRESSED, SUPPRESSED_FIRST), list),
    **dict.fromkeys((SAMPLING + "sequence", TEMPLATE, f"{TEMPLATE}.tool_use", "general.name"), str),
}


def read_overrides(kv_overrides: object, chat_template: object) -> dict[str, Any]:
    """Both as one dict from keys to values, checked as far as is possible before the model is fetched."""
    if not isinstance(kv_overrides, Mapping | None):
        raise ArgumentError(f"kv_overrides must be a dict from metadata keys to values, not {kv_overrides!r:.60}")
    overrides = {}
    for key, given in (kv_overrides or {}).items():
        value = given.tolist() if isinstance(given, np.generic | np.ndarray) else given
        overrides[key] = list(value) if isinstance(value, tuple) else value
        if not isinstance(key, str) or type(overrides[key]) not in _TYPE_NAMES:
            raise ArgumentError(
                f"an override maps a key to a bool, int, float, str or list, not {key!r:.80} to {given!r:.60}"
            )
    if chat_template is not None:
        overrides[TEMPLATE] = CHATML if chat_template == "chatml" else chat_template
    if TEMPLATE in overrides:
        _check_template(overrides[TEMPLATE])
    return overrides


def _check_template(source: object) -> None:
    if not isinstance(source, str) or not re.search(r"{[{%]", source):
        raise ArgumentError(f'a chat template must be Jinja text or "chatml", not {source!r:.60}')
    try:
        json.loads(source)
    except (ValueError, RecursionError):
        pass
    else:
        raise ArgumentError("the chat template is JSON; give only the Jinja text in it, without its quotes and escapes")
    if fault := ChatTemplate(source).fault:
        raise ArgumentError(fault)
    if "messages" not in source:
        raise ArgumentError("the chat template never reads `messages`, so a prompt would hold none of the chat")


def overridden(file: ModelFile, overrides: Mapping[str, Any]) -> ModelFile:
    """The model with what `read_overrides` gave."""
    if not overrides:
        return file
    metadata, architecture = dict(file.metadata), file.metadata["general.architecture"]
    if TEMPLATE in overrides:  # it serves for chats with tools too
        metadata = {key: value for key, value in metadata.items() if not key.startswith(TEMPLATE)}
    changes = {key.replace(ARCHITECTURE, architecture): value for key, value in overrides.items()}
    for key, value in changes.items():
        _check(key, value, file.metadata, architecture)
    metadata |= changes
    if f"{architecture}.rope.scaling.factor" in changes:
        _scale_context(metadata, architecture, keep=f"{architecture}.context_length" in changes)
    return replace(file, metadata=metadata)


def _check(key: str, value: Any, metadata: Mapping[str, Any], architecture: str) -> None:
    own = key.startswith(f"{architecture}.")
    if key not in metadata and key not in _OPTIONAL and not own:
        spelt = [key, f"{architecture}.{key}", f"{architecture}.{key.partition('.')[2]}"]
        near = [each for each in spelt if each in metadata] or difflib.get_close_matches(key, [*metadata, *_OPTIONAL])
        raise ArgumentError(
            f"cannot override {quoted(key)}: this {architecture} model has no such key, and ggjit would not read it"
            + (f"; did you mean {quoted(near[0])}?" if near else "")
        )
    if key in _SPLITTING and metadata.get(PIPELINE):
        raise ArgumentError(f"cannot override {key}: this model's tokenizer follows its tokenizer.json instead")
    kind = _OPTIONAL.get(key, type(metadata.get(key, value)))
    if type(value) is not kind and (kind, type(value)) != (float, int) and not (own and list in (kind, type(value))):
        wanted = _TYPE_NAMES.get(kind, kind.__name__)
        raise ArgumentError(f"the override of {quoted(key)} must be {wanted}, not {value!r:.60}")
    if key.startswith(TOKENIZER) and key.endswith("_token_id"):  # -1 is none
        check_number(key, value, -1, len(metadata.get(TOKENIZER + "tokens", ())) - 1, whole=True)


def _scale_context(metadata: dict[str, Any], architecture: str, keep: bool) -> None:
    """As in llama.cpp, a YaRN factor makes the trained length that many times the original one."""
    prefix, length = f"{architecture}.rope.scaling.", f"{architecture}.context_length"
    if metadata.get(prefix + "type") == "none":
        raise ArgumentError("a RoPE scale does nothing while the scaling is none; give --rope-scaling too")
    if metadata.get(prefix + "type") == "yarn" and not keep:
        settings = Settings(metadata, "the model's metadata")
        original = settings.count(prefix + "original_context_length", settings.count(length))
        metadata[prefix + "original_context_length"] = original
        metadata[length] = round(original * settings.number(prefix + "factor"))
