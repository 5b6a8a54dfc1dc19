"""Reads a sentence-transformers folder's modules into the settings that `Pooling` and `EmbeddingInput` use."""

import os
import re
from collections.abc import Collection
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from ggjit.errors import FormatError, UnsupportedError, quoted
from ggjit.text.json_files import read_json
from ggjit.weights.mapping import Settings, TensorRule
from ggjit.weights.pooling import ACTIVATIONS, ANSWER_KEYS, MAX_MODULES, MODES, POOLING_TYPES, RANK
from ggjit.weights.registry import CLASSIFIER

MODULES = "modules.json"
HADAMARD_MANIFEST = "hadamard_packing.json"
_MODEL_CONFIG = "config_sentence_transformers.json"
_TRANSFORMER_CONFIGS = [
    f"sentence_{name}_config.json"
    for name in ("bert", "roberta", "distilbert", "camembert", "albert", "xlm-roberta", "xlnet")
]
_MODULE_FILE = re.compile(r"[0-9]{1,2}_\w+/(config\.json|model\.safetensors)", re.ASCII)
_TRANSFORMER_FILE = re.compile(r"(additional_chat_templates/)?[^/]+\.(json|jinja|model|txt|safetensors)")
# The flags of older folders, in the order in which their results are joined.
_MODE_FLAGS = {
    "cls_token": "cls",
    "max_tokens": "max",
    "mean_tokens": "mean",
    "mean_sqrt_len_tokens": "mean_sqrt_len_tokens",
    "weightedmean_tokens": "weightedmean",
    "lasttoken": "lasttoken",
}
# For each task of a Transformer, transformers' name for its result, and sentence-transformers'.
_OUTPUTS = {
    "feature-extraction": ("last_hidden_state", "token_embeddings"),
    "sequence-classification": ("logits", "scores"),
    "text-generation": ("logits", "causal_logits"),
}
# Arguments that say how the libraries load, pad or compute, and not what.
_LOADING = {
    *("trust_remote_code", "revision", "token", "cache_dir", "local_files_only", "use_fast", "use_safetensors"),
    *("dtype", "torch_dtype", "attn_implementation", "device_map", "use_cache", "add_pooling_layer"),
    *("backend", "unpad_inputs", "padding", "padding_side", "pad_to_multiple_of", "return_tensors"),
    *("query_length", "document_length"),  # for encode_query and encode_document alone
}


@dataclass(frozen=True)
class Modules:
    transformer: Path  # the folder of its checkpoint
    settings: dict[str, Any] = field(default_factory=dict)  # GGUF keys without the architecture's prefix
    weights: dict[Path, list[TensorRule]] = field(default_factory=dict)  # by the folder that holds them
    pooled: bool = False  # they take the transformer's hidden states, and not what its head gives


def transformer_prefix(names: Collection[str]) -> str:
    """The subfolder, with its slash, in which a repository with these files has its transformer; usually none."""
    found = (name for name in sorted(names) if name.startswith("0_") and _MODULE_FILE.fullmatch(name))
    return next((name.partition("/")[0] + "/" for name in found), "") if MODULES in names else ""


def module_files(names: Collection[str]) -> list[str]:
    """Those of a repository's files that are read beside a checkpoint at its root, or that hold one in a subfolder."""
    wanted = {HADAMARD_MANIFEST}
    if MODULES in names:
        wanted |= {MODULES, _MODEL_CONFIG, *_TRANSFORMER_CONFIGS}
        wanted.update(sorted(filter(_MODULE_FILE.fullmatch, names))[: 2 * MAX_MODULES])
    if prefix := transformer_prefix(names):
        inside = (name.removeprefix(prefix) for name in names if name.startswith(prefix))
        wanted.update(prefix + name for name in inside if _TRANSFORMER_FILE.fullmatch(name))
    return sorted(wanted.intersection(names), key=lambda name: (name.endswith(".safetensors"), name))


def read_modules(folder: Path) -> Modules:
    if not os.path.lexists(folder / MODULES):
        classifies = CLASSIFIER in str(_config(folder / "config.json", optional=True).get("architectures"))
        return Modules(folder, _transformer(folder, "sequence-classification") if classifies else {})
    model = _config(folder / _MODEL_CONFIG, optional=True)
    ranks = model.choice("model_type", "SentenceTransformer", "CrossEncoder") == "CrossEncoder"
    (_, transformer), *rest = _listed(folder, ranks)
    settings = _prompts(model) | ({"embed.chat": False} if ranks else {})
    match rest:
        case []:
            return Modules(transformer, settings | _transformer(transformer, "sequence-classification"))
        case [("LogitScore", path)]:
            return Modules(transformer, settings | _transformer(transformer, "text-generation") | _logit_score(path))
    settings |= _transformer(transformer, "feature-extraction") | _pooling(
        _config(rest.pop(0)[1] / "config.json"), ranks
    )
    steps, weights = list[str](), {}
    for kind, path in rest:
        number, config = 2 + len(steps), _config(path / "config.json", optional=kind in ("Normalize", "Dropout"))
        config.choice("module_input_name", "sentence_embedding")
        config.choice("module_output_name", "sentence_embedding", *["scores"] * (ranks and path == rest[-1][1]))
        if kind == "Dense":
            step, sizes, weights[path] = _dense(config, f"dense_{number}")
            steps.append(step)
            settings |= sizes
        elif kind == "LayerNorm":
            steps.append("layer_norm")
            shape = (config.count("dimension"),)
            weights[path] = [TensorRule(f"layer_norm_{number}.{x}", f"norm.{x}", shape) for x in ("weight", "bias")]
        elif kind == "Normalize":
            steps.append("normalize")
    if ranks and settings.get("embedding_length_out") != 1:
        raise UnsupportedError(f"{model.origin} declares a CrossEncoder, but no Dense module ends it with one score")
    settings["pooling_normalize"] = last = steps[-1:] == ["normalize"]
    if steps := steps[: len(steps) - last]:
        settings["embed.modules"] = steps
    return Modules(transformer, settings, weights, pooled=True)


def _config(path: Path, optional: bool = False) -> Settings:
    return Settings({} if optional and not os.path.lexists(path) else read_json(path), quoted(path))


def _listed(folder: Path, ranks: bool) -> list[tuple[str, Path]]:
    """Each module's class and folder. A reranker needs no Pooling."""
    origin, modules = quoted(folder / MODULES), []
    listed = read_json(folder / MODULES, kind=list)
    second = ["Pooling", "LogitScore"] if ranks and len(listed) == 2 else ["Pooling"]
    for number, module in enumerate(listed):
        if not isinstance(module, dict) or not isinstance(name := module.get("type"), str):
            raise FormatError(f"{origin} lists a module that has no type")
        kinds = {0: ["Transformer"], 1: second}.get(number, ["Dense", "LayerNorm", "Normalize", "Dropout"])
        if not name.startswith("sentence_transformers.") or name.rpartition(".")[2] not in kinds:
            raise UnsupportedError(
                f"{origin} has {name!r:.120} as module {number}, where ggjit has only sentence-transformers' own "
                + " or ".join(kinds)
            )
        path = module.get("path", "")
        if not isinstance(path, str) or not re.fullmatch(r"\.?|\w[\w .-]{0,99}/?", path, re.ASCII):
            raise FormatError(f"{origin} has a module in {path!r:.80}, not in a folder like 1_Pooling")
        modules.append((name.rpartition(".")[2], folder / path))
    if not 2 - ranks <= len(modules) <= MAX_MODULES:
        raise UnsupportedError(f"{origin} must list a Transformer and its Pooling, and at most {MAX_MODULES} modules")
    return modules


def _prompts(model: Settings) -> dict[str, Any]:
    section, settings = model.section("prompts"), dict[str, Any]()
    prompts = {name: section.get(name, "") for name in section.values}
    if not all(isinstance(each, str) for each in prompts.values()):
        raise model.invalid("prompts", prompts, "a text for each name")
    if prompts:
        settings |= {"embed.prompt_names": list(prompts), "embed.prompts": list(prompts.values())}
    if (default := model.get("default_prompt_name")) is not None:
        if default not in [*prompts, "query", "document"]:  # every model has these two, if only empty
            raise model.invalid("default_prompt_name", default, "the name of one of its prompts")
        settings["embed.default_prompt"] = prompts.get(default, "")
    if model.get("truncate_dim") is not None:
        settings["embed.truncate_dim"] = model.count("truncate_dim")
    return settings


def _transformer(folder: Path, task: str) -> dict[str, Any]:
    """How texts become tokens. Newer folders keep the length in the tokenizer's config."""
    configs = (_config(folder / name, optional=True) for name in _TRANSFORMER_CONFIGS)
    config = next((each for each in configs if each.values), Settings({}))
    config.choice("transformer_task", task)
    config.choice("module_output_name", _OUTPUTS[task][1])
    modalities, processing = config.section("modality_config"), config.section("processing_kwargs")
    as_chat = modalities.get("message") is not None
    route = modalities.section("message" if as_chat else "text")
    route.choice("method", "forward")
    route.choice("method_output_name", _OUTPUTS[task][0])
    given = config.section("tokenizer_args" if config.get("tokenizer_args") else "processor_kwargs")
    text, chat = processing.section("text"), processing.section("chat_template")
    text.choice("truncation", True, "longest_first", "only_first")
    saved = _config(folder / "tokenizer_config.json", optional=True)
    settings: dict[str, Any] = {
        "embed.do_lower_case": config.flag("do_lower_case"),
        "embed.truncation_side": given.choice("truncation_side", saved.choice("truncation_side", "right", "left")),
    }
    places = (text, "max_length"), (given, "model_max_length"), (config, "max_seq_length"), (saved, "model_max_length")
    place, key = next(iter([each for each in places if each[0].get(each[1]) is not None]), places[-1])
    if place.number(key, 1e30) < 1 << 31:  # transformers writes 1e30 for no limit
        settings["embed.max_seq_length"] = place.count(key)
    if as_chat:
        settings |= {"embed.chat": True, "embed.add_generation_prompt": chat.flag("add_generation_prompt")}
    others = map(config.section, ("model_args", "model_kwargs", "config_args", "config_kwargs"))
    for each in (*others, given, text, processing.section("common"), *[chat] * as_chat, config):
        if unread := [key for key in each.unread() if key not in _LOADING]:
            raise UnsupportedError(f"{each.origin} sets {unread[0]!r:.80}, which ggjit lacks")
    return settings


def _logit_score(folder: Path) -> dict[str, Any]:
    config = _config(folder / "config.json")
    config.choice("module_input_name", "causal_logits")
    names = ["true_token_id", *["false_token_id"] * (config.get("false_token_id") is not None)]
    return {key: config.count(name, least=0) for key, name in zip(ANSWER_KEYS, names, strict=False)}


def _pooling(config: Settings, ranks: bool) -> dict[str, Any]:
    flagged = [mode for flag, mode in _MODE_FLAGS.items() if config.flag(f"pooling_mode_{flag}")]
    flagged += [key for key in config.unread() if key.startswith("pooling_mode_") and config.get(key)]
    given = config.get("pooling_mode", flagged or "mean")
    modes = given if isinstance(given, list) and given else [given]
    for mode in modes:
        if mode not in list(MODES):
            raise UnsupportedError(f"{config.origin} pools by {mode!r:.80}; ggjit has {', '.join(MODES)}")
    settings = {} if config.flag("include_prompt", True) else {"embed.include_prompt": False}
    if ranks:
        return {**settings, "pooling_type": RANK, "embed.pooling_modes": modes}
    if len(modes) == 1 and modes[0] in POOLING_TYPES:
        return {**settings, "pooling_type": POOLING_TYPES.index(modes[0])}
    return {**settings, "embed.pooling_modes": modes}


def _dense(config: Settings, name: str) -> tuple[str, dict[str, int], list[TensorRule]]:
    """A Dense module's entry in embed.modules, its sizes under llama.cpp's keys, and its weights."""
    outputs, inputs = shape = config.count("out_features"), config.count("in_features")
    given = str(config.get("activation_function", "torch.nn.Tanh"))
    if not given.startswith("torch.") or (activation := given.rpartition(".")[2]) not in ACTIVATIONS:
        raise UnsupportedError(
            f"{config.origin} sets activation_function to {given!r:.80}; ggjit has torch's {', '.join(ACTIVATIONS)}"
        )
    weights = [TensorRule(f"{name}.weight", "linear.weight", shape)]
    if config.flag("bias", True):
        weights.append(TensorRule(f"{name}.bias", "linear.bias", (outputs,)))
    if (residual := config.flag("use_residual")) and inputs != outputs:
        weights.append(TensorRule(f"{name}_residual.weight", "residual.weight", shape))
    step = f"{'residual' if residual else 'dense'} {activation}"
    return step, {f"{name}_feat_in": inputs, f"{name}_feat_out": outputs, "embedding_length_out": outputs}, weights
