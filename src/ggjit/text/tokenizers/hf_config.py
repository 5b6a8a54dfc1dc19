"""Combines a checkpoint's tokenizer files into a pipeline and added tokens, as transformers does.

`config` is tokenizer_config.json with special_tokens_map.json. docs/tokenizers.md says how each field is used.
"""

from typing import Any

from ggjit.errors import UnsupportedError
from ggjit.text.tokenizers.llama_cpp import MARK_SPACES, PREPEND_MARK, sentencepiece_decoder, sentencepiece_normalizer
from ggjit.text.tokenizers.pipeline import FIRST, SECOND, Pipeline, usual_pair
from ggjit.text.tokenizers.pretokenizers import TEKKEN
from ggjit.text.tokenizers.sentencepiece_file import SentencePieceModel
from ggjit.text.tokenizers.steps import Json, prepend_scheme, setting, steps, unsupported
from ggjit.text.tokenizers.vocabulary import TokenType

FLAGS = ("lstrip", "rstrip", "single_word", "normalized")

_MODEL_FIELDS = (
    "unk_token", "continuing_subword_prefix", "end_of_word_suffix", "fuse_unk", "byte_fallback", "ignore_merges",
    "max_input_chars_per_word",
)  # fmt: skip
_BERT_SETTINGS = {
    "do_lower_case": "lowercase",
    "strip_accents": "strip_accents",
    "tokenize_chinese_chars": "handle_chinese_chars",
}
_PLAIN_CLASSES = ("PreTrainedTokenizer", "TokenizersBackend")  # these take tokenizer.json as it is
_TYPED_CLASSES = ("", "BertTokenizer", "ElectraTokenizer")  # these give the model token types
_CLASS_TOKENS = {
    "LlamaTokenizer": {"bos_token": "<s>", "eos_token": "</s>", "unk_token": "<unk>"},
    "GemmaTokenizer": {"bos_token": "<bos>", "eos_token": "<eos>", "unk_token": "<unk>", "pad_token": "<pad>"},
    "GPT2Tokenizer": dict.fromkeys(("bos_token", "eos_token", "unk_token"), "<|endoftext|>"),
    "Qwen2Tokenizer": dict.fromkeys(("eos_token", "unk_token", "pad_token"), "<|endoftext|>"),
}
_FORCE_CLEAN_UP = "clean_up_tokenization_spaces_for_bpe_even_though_it_will_corrupt_output"


def json_pipeline(spec: Json, config: Json) -> Pipeline:
    """The steps of a tokenizer.json, with the settings of `config` that override them."""
    model = {name: spec["model"][name] for name in _MODEL_FIELDS if spec["model"].get(name) is not None}
    # Older files give their model no type.
    guess = "WordPiece" if "max_input_chars_per_word" in model else "Unigram" if "unk_id" in spec["model"] else "BPE"
    model["type"] = spec["model"].get("type", guess)
    if model["type"] not in ("BPE", "Unigram", "WordPiece"):
        raise UnsupportedError(f"tokenizer.json has a {model['type']!r:.40} model, which is not supported")
    if spec["model"].get("unk_id") is not None:
        model["unk_token"] = spec["model"]["vocab"][spec["model"]["unk_id"]][0]
    if spec["model"].get("dropout"):
        raise UnsupportedError("tokenizer.json sets dropout, which makes tokens random and is for training; remove it")
    normalizer, words, decoder = (steps(spec.get(stage)) for stage in ("normalizer", "pre_tokenizer", "decoder"))
    if config.get("fix_mistral_regex") is True and words and words[0]["type"] == "Split":
        words[0] = {"type": "Split", "pattern": {"Regex": TEKKEN}, "behavior": "Isolated"}
    if (name := _class(config)) not in _PLAIN_CLASSES:
        given = {field: config[key] for key, field in _BERT_SETTINGS.items() if key in config}
        normalizer = [{**step, **given} if step["type"] == "BertNormalizer" else step for step in normalizer]
        wanted = config.get("add_prefix_space")
        if isinstance(wanted, bool) and _has(words, "ByteLevel") and name != "LlamaTokenizer":
            words = [{**step, "add_prefix_space": wanted} if step["type"] == "ByteLevel" else step for step in words]
        elif model.get("byte_fallback") and wanted is (not _prepends(normalizer + words)) and name != "GemmaTokenizer":
            normalizer, words, decoder = [], [_metaspace(config, wanted)], sentencepiece_decoder(wanted)
    before, after, pair = _post_processor_ids(steps(spec.get("post_processor")), model["type"])
    if "token_type_ids" not in (config.get("model_input_names") or ["token_type_ids"] * (name in _TYPED_CLASSES)):
        pair = [(token, 0) for token, _ in pair]
    decoder = decoder or _default_decoder(model, normalizer + words)
    return Pipeline(model, normalizer, words, decoder, before, after, pair, **_text_options(config, model["type"]))


def sentencepiece_pipeline(model: SentencePieceModel, config: Json) -> Pipeline:
    """The steps of a tokenizer.model."""
    normalizer = sentencepiece_normalizer(model.precompiled_charsmap, model.remove_extra_whitespaces)
    if not model.escape_whitespaces:
        raise UnsupportedError("tokenizer.model turns escape_whitespaces off, which is not supported")
    prefix = setting(config, "add_prefix_space", model.add_dummy_prefix)
    words = [_metaspace(config, prefix)] if _class(config) == "LlamaTokenizer" or config.get("legacy") is False else []
    normalizer += [PREPEND_MARK, MARK_SPACES] if prefix and not words else [MARK_SPACES]
    fields = {"type": model.algorithm, "ranks": "scores", "merges_first": True, "fuse_unk": True}
    fields |= {"byte_fallback": model.byte_fallback, "unk_token": model.roles.get("unk_token")}
    symbols = [token for token, (_, _, kind) in enumerate(model.pieces) if kind == TokenType.USER_DEFINED]
    return Pipeline(
        fields,
        normalizer,
        words,
        sentencepiece_decoder(prefix),
        symbols=symbols,
        **_text_options(config, model.algorithm),
    )


def named_tokens(config: Json, vocabulary: Json) -> dict[str, str]:
    """The text of each token that has a name, such as `bos_token`."""
    return {name: _content(entry) for name, entry in _named(config, vocabulary).items()}


def added_tokens(spec: Json, config: Json, listed: Json, vocabulary: Json) -> dict[int, dict[str, Any]]:
    """Each added token's `content`, `special` and `FLAGS`, by id. `listed` is added_tokens.json."""
    added: dict[int, dict[str, Any]] = {token: {"content": text} for text, token in listed.items()}
    added |= {entry["id"]: dict(entry) for entry in spec.get("added_tokens") or []}
    added |= {int(token): dict(entry) for token, entry in (config.get("added_tokens_decoder") or {}).items()}
    named = list(_named(config, vocabulary).values())
    extra = [config.get(key) for key in ("additional_special_tokens", "extra_special_tokens")]
    ids = {entry["content"]: token for token, entry in added.items()}
    free = max([len(vocabulary), *(token + 1 for token in added)])
    unnamed = [entry for entries in extra if isinstance(entries, list) for entry in entries]
    for index, entry in enumerate(named + unnamed):
        if not (text := _content(entry)):
            continue
        if text not in ids:
            ids[text] = vocabulary.get(text, free)
            free += text not in vocabulary
            added[ids[text]] = dict(entry) if isinstance(entry, dict) else {"content": text}
            added[ids[text]]["special"] = True
        added[ids[text]]["special"] = index < len(named) or added[ids[text]].get("special", True)
    for entry in added.values():
        entry.setdefault("normalized", not entry.setdefault("special", False))
    return added


def _named(config: Json, vocabulary: Json) -> dict[str, Any]:
    defaults = {name: text for name, text in _CLASS_TOKENS.get(_class(config), {}).items() if text in vocabulary}
    named = defaults | {name: entry for name, entry in config.items() if name.endswith("_token")}
    for key in ("extra_special_tokens", "model_specific_special_tokens"):
        named |= config[key] if isinstance(config.get(key), dict) else {}
    return {name: entry for name, entry in named.items() if isinstance(_content(entry), str)}


def _content(entry: Any) -> Any:
    return entry.get("content") if isinstance(entry, dict) else entry


def _class(config: Json) -> str:
    return setting(config, "tokenizer_class", "").removesuffix("Fast")


def _has(stage: list[Json], kind: str) -> bool:
    return any(step["type"] == kind for step in stage)


def _prepends(stage: list[Json]) -> bool:
    return _has(stage, "Prepend") or any(it["type"] == "Metaspace" and prepend_scheme(it) != "never" for it in stage)


def _metaspace(config: Json, prefix: bool) -> Json:
    scheme = "never" if not prefix else "always" if config.get("legacy") else "first"
    return {"type": "Metaspace", "prepend_scheme": scheme, "split": False}


def _default_decoder(model: Json, stage: list[Json]) -> list[Json]:
    """The decoder that inverts the other steps, for a file that has none."""
    if model["type"] == "WordPiece":
        return [{"type": "WordPiece", "prefix": model.get("continuing_subword_prefix"), "cleanup": False}]
    if _has(stage, "ByteLevel"):
        return [{"type": "ByteLevel"}]
    if model.get("end_of_word_suffix"):
        return [{"type": "BPEDecoder", "suffix": model["end_of_word_suffix"]}]
    return sentencepiece_decoder(_prepends(stage))


def _text_options(config: Json, model: str) -> dict[str, Any]:
    clean = bool(config.get("clean_up_tokenization_spaces"))
    if clean and model == "BPE" and config.get(_FORCE_CLEAN_UP):
        raise UnsupportedError(f"tokenizer_config.json sets {_FORCE_CLEAN_UP}, which is not supported; remove it")
    split = bool(config.get("split_special_tokens"))
    return {"split_special_tokens": split, "clean_up_tokenization_spaces": clean and model != "BPE"}


def _post_processor_ids(processors: list[Json], model: str) -> tuple[list[int], list[int], list[tuple[int, int]]]:
    """The ids that the post-processor puts before and after one text, and `Pipeline.pair`."""
    match [step for step in processors if step["type"] != "ByteLevel"]:  # that one only moves offsets
        case []:
            return [], [], [(FIRST, 0), (SECOND, 1)]
        case [{"type": "BertProcessing" | "RobertaProcessing"} as step]:
            before, after = [step["cls"][1]], [step["sep"][1]]
            return before, after, usual_pair(before, after, roberta=step["type"] == "RobertaProcessing")
        case [{"type": "TemplateProcessing"} as step]:
            sides: list[list[int]] = [[]]
            for item in step["single"]:
                ((kind, piece),) = item.items()
                if piece.get("type_id") and model == "WordPiece":
                    raise unsupported("type_id for a single text", item)
                if kind == "Sequence":
                    sides.append([])
                else:
                    sides[-1] += step["special_tokens"][piece["id"]]["ids"]
            texts, pair = {"A": [FIRST], "B": [SECOND]}, []
            for ((kind, piece),) in map(dict.items, step.get("pair") or []):
                ids = texts[piece["id"]] if kind == "Sequence" else step["special_tokens"][piece["id"]]["ids"]
                pair += [(token, int(piece.get("type_id", 0))) for token in ids]
            if len(sides) == 2:
                return sides[0], sides[1], pair
    raise unsupported("post_processor", {"type": "Sequence", "processors": processors})
