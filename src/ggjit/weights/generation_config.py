"""Converts a checkpoint's generation_config.json to GGUF metadata. The tokenizer reads the end tokens."""

import os
from pathlib import Path
from typing import Any

from ggjit.errors import FormatError, quoted
from ggjit.text.json_files import read_json

PREFIX = "general.sampling."
SUPPRESSED = "tokenizer.ggml.suppress_tokens"
SUPPRESSED_FIRST = "tokenizer.ggml.begin_suppress_tokens"

# The settings under PREFIX that have the names of ggjit's own options.
SAME_NAMES = (
    *("top_k", "top_p", "min_p", "typical_p", "top_n_sigma", "xtc_probability", "xtc_threshold", "mirostat"),
    *("mirostat_tau", "mirostat_eta", "dry_multiplier", "dry_base", "dry_allowed_length", "dry_penalty_last_n"),
    *("dynatemp_range", "dynatemp_exponent"),
)
# Each key of generation_config.json that bears on which token is chosen, with its name under PREFIX. The rest set
# lengths, which are the caller's to choose, or say how transformers caches, compiles and returns its results.
_NAMES = {
    "temperature": "temp",
    "repetition_penalty": "penalty_repeat",
    "presence_penalty": "penalty_present",
    "frequency_penalty": "penalty_freq",
} | {
    name: name
    for name in (
        *(*SAME_NAMES, "penalty_repeat", "penalty_last_n", "stop_strings", "sequence"),
        *("top_h", "epsilon_cutoff", "eta_cutoff", "num_beams", "penalty_alpha"),
        *("no_repeat_ngram_size", "min_length", "min_new_tokens", "guidance_scale", "forced_bos_token_id"),
    )
}
# These have no form in GGUF, so only their presence is recorded.
_STRUCTURED = ("sequence_bias", "force_words_ids", "exponential_decay_length_penalty", "watermarking_config")


def generation_metadata(folder: Path) -> dict[str, Any]:
    """As in transformers, config.json serves where there is no generation_config.json."""
    path = folder / ("generation_config.json" if os.path.lexists(folder / "generation_config.json") else "config.json")
    config = {key: value for key, value in read_json(path).items() if value is not None and value != []}

    def listed(key: str, kind: type) -> list[Any]:
        values = config.get(key, [])
        values = [values] if kind is str and isinstance(values, str) else values
        values = _whole(values)
        if not isinstance(values, list) or not all(type(each) is kind for each in values):
            raise FormatError(f"{key} in {quoted(path)} is {values!r:.80}, but must be a list of {kind.__name__}")
        return values

    if path.name == "config.json" and not config.get("do_sample"):  # older versions saved every default there
        config = {key: config[key] for key in config.keys() - {"do_sample", "temperature", "top_k", "top_p"}}
    sampling = {name: config[key] for key, name in _NAMES.items() if key in config}
    if "stop_strings" in config:
        sampling["stop_strings"] = listed("stop_strings", str)
    for name in sampling.keys() - {"stop_strings"}:
        if not isinstance(sampling[name], str if name == "sequence" else int | float):
            raise FormatError(f"{quoted(path)} gives {sampling[name]!r:.80} for the sampling setting {name}")
    if config.get("do_sample") is False:
        sampling["temp"] = 0.0
    if config.get("repetition_penalty", 1) != 1:
        sampling.setdefault("penalty_last_n", -1)  # transformers penalizes every token so far
    phrases = listed("bad_words_ids", list)
    words = [each[0] for each in phrases if len(each) == 1 and type(each[0]) is int]
    sampling |= {key: True for key in _STRUCTURED if key in config}
    if len(words) < len(phrases):
        sampling["bad_words_ids"] = True
    tokens = {
        SUPPRESSED: listed("suppress_tokens", int) + words,
        SUPPRESSED_FIRST: listed("begin_suppress_tokens", int),
    }
    return {PREFIX + name: value for name, value in sampling.items()} | {key: ids for key, ids in tokens.items() if ids}


def _whole(value: Any) -> Any:
    """JSON has one kind of number, and some writers give a token id as 262.0."""
    if isinstance(value, list):
        return list(map(_whole, value))
    return int(value) if isinstance(value, float) and value.is_integer() else value
