"""Recognizing the steps of a `tokenizer.json`: its normalizer, pre-tokenizer and post-processor."""

import json
from collections.abc import Mapping
from typing import Any

from ggjit.errors import UnsupportedError
from ggjit.text.pretokenizers import DIGIT, DIGITS, GPT2, PUNCTUATION, name_pre_tokenizer
from ggjit.text.vocabulary import SPACE_MARK

Json = Mapping[str, Any]


def steps(stage: Json | None) -> list[Json]:
    """The steps of a stage, with sequences flattened."""
    if not stage:
        return []
    if stage["type"] != "Sequence":
        return [stage]
    inner = stage.get("normalizers") or stage.get("pretokenizers") or stage.get("processors") or []
    return [step for item in inner for step in steps(item)]


def is_byte_level(spec: Json) -> bool:
    return any(step["type"] == "ByteLevel" for step in steps(spec.get("pre_tokenizer")))


def byte_level_settings(spec: Json) -> dict[str, Any]:
    """The keys under `tokenizer.ggml.` that make byte-level BPE treat text as `spec` does."""
    expressions = tuple(found for step in steps(spec["pre_tokenizer"]) for found in _expressions(step))
    name = name_pre_tokenizer(expressions, bool(spec["model"].get("ignore_merges")))
    if name is None:
        raise _unknown("pre-tokenizer", spec["pre_tokenizer"])
    settings: dict[str, Any] = {"pre": name}
    for step in steps(spec.get("normalizer")):
        if step["type"] != "NFC":
            raise _unknown("normalizer", step)
        settings["normalizer.nfc"] = True
    return settings


def _expressions(step: Json) -> list[str]:
    match step:
        case {"type": "ByteLevel"} if not step.get("add_prefix_space"):
            return [GPT2] if step.get("use_regex", True) else []
        case {"type": "Digits"}:
            return [DIGIT if step.get("individual_digits") else DIGITS]
        case {"type": "Punctuation", "behavior": "Contiguous"}:
            return [PUNCTUATION]
        case {"type": "Split", "pattern": {"Regex": str(expression)}, "behavior": behavior}:
            # Keeping only the matches is the same as isolating them, for an expression that matches all text.
            keeps_matches = behavior == "Removed" and step.get("invert") and expression.endswith(r"|\s+")
            if behavior == "Isolated" or keeps_matches:
                return [expression.replace("\r", r"\r").replace("\n", r"\n")]
    raise _unknown("pre-tokenizer", step)


def sentencepiece_settings(spec: Json) -> dict[str, Any]:
    """The same for BPE over characters, where all that happens to text is that its spaces are marked."""
    settings: dict[str, Any] = {"add_space_prefix": False}
    for step in steps(spec.get("normalizer")) + steps(spec.get("pre_tokenizer")):
        match step:
            case {"type": "Prepend", "prepend": mark} if mark == SPACE_MARK:
                settings["add_space_prefix"] = True
            case {"type": "Metaspace"}:
                scheme = step.get("prepend_scheme", "always" if step.get("add_prefix_space", True) else "never")
                settings |= {"add_space_prefix": scheme != "never", "metaspace.prepend_scheme": scheme}
            case {"type": "Replace" | "Split", "pattern": {"String": " "}}:
                pass  # the marking itself, and Gemma's split at the spaces that it has just replaced
            case _:
                raise _unknown("step for a SentencePiece vocabulary", step)
    return settings


def wordpiece_settings(spec: Json) -> dict[str, Any]:
    """The same for WordPiece."""
    if spec["model"].get("continuing_subword_prefix", "##") != "##":
        raise UnsupportedError("tokenizer.json sets a continuing_subword_prefix other than ##")
    if [step["type"] for step in steps(spec.get("pre_tokenizer"))] != ["BertPreTokenizer"]:
        raise _unknown("pre-tokenizer", spec.get("pre_tokenizer") or {})
    match steps(spec.get("normalizer")):
        case [{"type": "BertNormalizer", "clean_text": True, "handle_chinese_chars": True, **step}]:
            lowercase, strip = bool(step.get("lowercase", True)), step.get("strip_accents")
            return {
                "normalizer.lowercase": lowercase,
                "normalizer.strip_accents": lowercase if strip is None else bool(strip),
            }
    raise _unknown("normalizer", spec.get("normalizer") or {})


def framing(spec: Json) -> dict[str, str | None]:
    """The token that the post-processor adds as "bos" and as "eos": None for none, absent if it does not say."""
    found: dict[str, str | None] = {}
    for step in steps(spec.get("post_processor")):
        if step["type"] == "ByteLevel":
            found = {"bos": None, "eos": None} | found
        elif step["type"] in ("RobertaProcessing", "BertProcessing"):
            found = {"bos": step["cls"][0], "eos": step["sep"][0]}
        elif step["type"] == "TemplateProcessing":
            first, last = (step["single"][end].get("SpecialToken", {}).get("id") for end in (0, -1))
            found = {"bos": first, "eos": last}
    return found


def _unknown(what: str, step: Json) -> UnsupportedError:
    return UnsupportedError(f"tokenizer.json has an unknown {what}: {json.dumps(step)[:600]}")
