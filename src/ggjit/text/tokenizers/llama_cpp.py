"""Converts llama.cpp's GGUF tokenizer keys to a pipeline, and a pipeline to the closest such keys."""

import base64
import warnings
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from ggjit.gguf.values import Kind, remember
from ggjit.text.tokenizers.pipeline import Pipeline
from ggjit.text.tokenizers.pretokenizers import DIGIT, DIGITS, GPT2, PUNCTUATION, find_pre_tokenizer, name_pre_tokenizer
from ggjit.text.tokenizers.steps import Json, expression_of, prepend_scheme
from ggjit.text.tokenizers.vocabulary import PREFIX, ROLE_NAMES, SPACE_MARK, Vocabulary, read_list, read_value

MARK_SPACES: Json = {"type": "Replace", "pattern": {"String": " "}, "content": SPACE_MARK}
PREPEND_MARK: Json = {"type": "Prepend", "prepend": SPACE_MARK}
_REMOVE_EXTRA_SPACES: list[Json] = [
    {"type": "Replace", "pattern": {"Regex": " {2,}"}, "content": " "},
    {"type": "Replace", "pattern": {"Regex": r"\A | \z"}, "content": ""},
]


def sentencepiece_normalizer(charsmap: bytes, remove_extra_whitespaces: bool) -> list[Json]:
    """The steps that come before spaces are marked."""
    rules = {"type": "Precompiled", "precompiled_charsmap": base64.b64encode(charsmap).decode(), "by_grapheme": False}
    return [rules] * bool(charsmap) + _REMOVE_EXTRA_SPACES * remove_extra_whitespaces


def sentencepiece_decoder(space_prefix: bool) -> list[Json]:
    unmark = {"type": "Replace", "pattern": {"String": SPACE_MARK}, "content": " "}
    strip = {"type": "Strip", "content": " ", "start": int(space_prefix), "stop": 0}
    return [unmark, {"type": "ByteFallback"}, {"type": "Fuse"}, strip]


def implied_pipeline(metadata: Mapping[str, Any], kind: str, vocabulary: Vocabulary) -> Pipeline:
    roles = vocabulary.roles
    bos = [roles["bos"]] if "bos" in roles else []
    if kind == "bert":
        pipeline = _wordpiece(metadata, bos, [roles["seperator"]] if "seperator" in roles else [])
    elif kind == "t5":
        pipeline = _unigram(metadata, [roles["eos"]] if "eos" in roles else [])
    else:
        pipeline = _sentencepiece(metadata, bos) if kind == "llama" else _bpe(metadata, kind, bos)
    nfc: list[Json] = [{"type": "NFC"}] if read_value(metadata, PREFIX + "normalizer.nfc", bool, False) else []
    lstrip, rstrip = _stripping_tokens(metadata, vocabulary.controls | vocabulary.user_defined)
    named = {f"{name}_token": vocabulary.tokens[roles[role]] for name, role in ROLE_NAMES.items() if role in roles}
    return replace(pipeline, normalizer=nfc + pipeline.normalizer, lstrip=lstrip, rstrip=rstrip, named=named)


def _wordpiece(metadata: Mapping[str, Any], before: list[int], after: list[int]) -> Pipeline:
    lowercase = read_value(metadata, PREFIX + "normalizer.lowercase", bool, True)
    strip_accents = read_value(metadata, PREFIX + "normalizer.strip_accents", bool, lowercase)
    clean = read_value(metadata, PREFIX + "clean_spaces", bool, True)
    # These are white space to llama.cpp, and control codes to BertNormalizer.
    blanks: list[Json] = [{"type": "Replace", "pattern": {"String": char}, "content": " "} for char in "\v\f\x85"]
    return Pipeline(
        {"type": "WordPiece", "max_input_chars_per_word": 1 << 62},
        [*blanks, {"type": "BertNormalizer", "lowercase": lowercase, "strip_accents": strip_accents}],
        [{"type": "BertPreTokenizer"}],
        [{"type": "WordPiece", "cleanup": clean}],
        before,
        after,
        clean_up_tokenization_spaces=clean,
    )


def _sentencepiece(metadata: Mapping[str, Any], bos: list[int]) -> Pipeline:
    prefix = read_value(metadata, PREFIX + "add_space_prefix", bool, True)
    metaspace = _metaspace(metadata) if prefix else []
    normalizer = [PREPEND_MARK, MARK_SPACES] if prefix and not metaspace else [MARK_SPACES]
    model = {"type": "BPE", "ranks": "scores", "byte_fallback": True, "merges_first": True}
    return Pipeline(model, normalizer, metaspace, sentencepiece_decoder(prefix), bos)


def _unigram(metadata: Mapping[str, Any], eos: list[int]) -> Pipeline:
    key, prefix = PREFIX + "precompiled_charsmap", read_value(metadata, PREFIX + "add_space_prefix", bool, False)
    charsmap = bytes(byte & 0xFF for byte in read_list(metadata, key, int)) if key in metadata else b""
    normalizer = sentencepiece_normalizer(
        charsmap, read_value(metadata, PREFIX + "remove_extra_whitespaces", bool, False)
    )
    normalizer += [PREPEND_MARK, MARK_SPACES] if prefix else [MARK_SPACES]
    return Pipeline({"type": "Unigram"}, normalizer, [], sentencepiece_decoder(prefix), after=eos)


def _metaspace(metadata: Mapping[str, Any]) -> list[Json]:
    scheme = read_value(metadata, PREFIX + "metaspace.prepend_scheme", str, "")
    return [{"type": "Metaspace", "prepend_scheme": scheme, "split": False}] if scheme else []


def _bpe(metadata: Mapping[str, Any], kind: str, bos: list[int]) -> Pipeline:
    name = "gemma4" if kind == "gemma4" else read_value(metadata, PREFIX + "pre", str, "")
    if not name:
        warnings.warn(
            f"the model has no {PREFIX}pre, so its text is split by the default rules, which may not be those it "
            "was trained with; convert it again to fix that",
            stacklevel=5,
        )
    row = find_pre_tokenizer(name or "default")
    model = {"type": "BPE", "ignore_merges": row.ignore_merges, "merges_first": True}
    if name == "kimi-k2" and PREFIX + "merges" not in metadata:
        model["ranks"] = "ids"
    words: list[Json] = [{"type": "Split", "pattern": {"Regex": expression}} for expression in row.expressions]
    normalizer: list[Json] = []
    decoder: list[Json] = []
    if row.byte_level:
        words.append({"type": "ByteLevel", "use_regex": False})
        decoder = [{"type": "ByteLevel"}]
        if name == "nemotron-3.5-embed":
            normalizer = [{"type": "Replace", "pattern": {"String": f"{it}\u200c"}, "content": it} for it in "[<"]
    elif name == "soprano":
        normalizer = [{"type": "Lowercase"}, {"type": "Replace", "pattern": {"Regex": r"\s+"}, "content": " "}]
    elif name != "whitespace":
        whole_lines = name not in ("sarvam-moe", "domyn-small")
        model |= {"byte_fallback": True, "whole_line_breaks": whole_lines}
        metaspace = _metaspace(metadata)
        words = metaspace + words
        if name == "mmbert":
            start = {"type": "Replace", "pattern": {"Regex": f"^(?=[^\\n {SPACE_MARK}])"}, "content": " "}
            normalizer = [start]
            words.append({"type": "Metaspace", "prepend_scheme": "never"})
        normalizer.append(MARK_SPACES)
        decoder = sentencepiece_decoder(any(step["prepend_scheme"] != "never" for step in metaspace))
    if kind == "whitespace":
        words.insert(0, {"type": "WhitespaceSplit"})
        if read_value(metadata, PREFIX + "normalizer.lowercase", bool, name != "whitespace"):
            normalizer.append({"type": "Lowercase"})
    return Pipeline(model, normalizer, words, decoder, bos if row.add_bos or always_wants_bos(metadata) else [])


def always_wants_bos(metadata: Mapping[str, Any]) -> bool:
    """Early Gemma 4 files say that they want no BOS, and answer badly without one."""
    pre = metadata.get(PREFIX + "pre") if metadata.get(PREFIX + "model") == "gpt2" else metadata.get(PREFIX + "model")
    return pre in ("gemma4", "granite-embed-multi-311m")


def _stripping_tokens(metadata: Mapping[str, Any], added: Mapping[str, int]) -> tuple[list[int], list[int]]:
    """The tokens with `lstrip`, and those with `rstrip`. GGUF has no key for them, so llama.cpp goes by model name."""
    name = str(metadata.get("general.name", "")).lower()
    masked = metadata.get("general.architecture") in ("nomic-bert-moe", "jina-bert-v3")
    if masked or metadata.get(PREFIX + "pre") in ("jina-v2-de", "jina-v2-es", "jina-v2-code", "mmbert"):
        return [added["<mask>"]] if "<mask>" in added else [], []
    if "phi-3" in name or "phi3" in name:
        return [], [token for text, token in added.items() if text not in ("<unk>", "<s>", "<|endoftext|>")]
    return [added["[MASK]"]] if "modern-bert" in name and "[MASK]" in added else [], []


def nearest_keys(pipeline: Pipeline, gemma4: bool) -> dict[str, Any]:
    """The keys under `tokenizer.ggml.` with which llama.cpp does most nearly what `pipeline` does."""
    steps = {step["type"]: step for step in pipeline.normalizer + pipeline.pre_tokenizer}
    keys: dict[str, Any] = {"normalizer.nfc": True} if "NFC" in steps else {}
    if pipeline.model["type"] == "WordPiece":
        bert = steps.get(
            "BertNormalizer", {"lowercase": "Lowercase" in steps, "strip_accents": "StripAccents" in steps}
        )
        lowercase, strip = bool(bert.get("lowercase", True)), bert.get("strip_accents")
        keys |= {"normalizer.lowercase": lowercase, "normalizer.strip_accents": lowercase if strip is None else strip}
        return keys | {"model": "bert", "pre": "default"}
    if "ByteLevel" in steps and pipeline.model["type"] == "BPE":
        expressions = tuple(found for step in pipeline.pre_tokenizer for found in _expressions(step))
        # With no name llama.cpp opens the file, and warns that it does not know how to cut text.
        name = name_pre_tokenizer(expressions, bool(pipeline.model.get("ignore_merges")))
        return keys | {"model": "gpt2"} | ({"pre": name} if name else {})
    keys["add_space_prefix"] = "Prepend" in steps
    if "Metaspace" in steps:
        scheme = prepend_scheme(steps["Metaspace"])
        keys |= {"add_space_prefix": scheme != "never", "metaspace.prepend_scheme": scheme}
    if pipeline.model["type"] == "Unigram":
        squeezes = any(step.get("pattern") == {"Regex": " {2,}"} for step in pipeline.normalizer)
        keys["remove_extra_whitespaces"] = squeezes or "WhitespaceSplit" in steps
        if charsmap := steps.get("Precompiled", {}).get("precompiled_charsmap"):
            keys["precompiled_charsmap"] = remember(list(base64.b64decode(charsmap)), Kind.UINT8)
        return keys | {"model": "t5", "pre": "default"}
    if gemma4 and not keys["add_space_prefix"] and "ranks" not in pipeline.model:
        return keys | {"model": "gemma4"}
    return keys | {"model": "llama", "pre": "default"}


def _expressions(step: Json) -> list[str]:
    match step:
        case {"type": "ByteLevel"}:
            return [GPT2] if step.get("use_regex", True) else []
        case {"type": "Digits"}:
            return [DIGIT if step.get("individual_digits") else DIGITS]
        case {"type": "Punctuation", "behavior": "Contiguous"}:
            return [PUNCTUATION]
        # Keeping only the matches is the same as isolating them, for an expression that matches all text.
        case {"pattern": {"Regex": _}, "behavior": "Isolated"} | {
            "pattern": {"Regex": _},
            "behavior": "Removed",
            "invert": True,
        }:
            return [expression_of(step)]
    return [""]  # matches no pre-tokenizer's name
