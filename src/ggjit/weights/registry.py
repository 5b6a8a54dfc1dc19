"""Finds a model's architecture among the files of `ggjit.models`. Adding a file there is all it takes to add one."""

import importlib
import pkgutil
import re
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from types import ModuleType

from ggjit.errors import FormatError, UnsupportedError
from ggjit.weights.mapping import Architecture, CheckpointMapping, Settings
from ggjit.weights.pooling import RANK

_HEAD = re.compile(
    r"(For((Sequence|Token)Classification|QuestionAnswering|MultipleChoice|NextSentencePrediction)|DoubleHeadsModel)$"
)
CLASSIFIER = "ForSequenceClassification"  # an architecture that lists such a class has `map_checkpoint(classifier=)`


def architecture(name: str) -> ModuleType:
    """The module for a GGUF file's `general.architecture`."""
    for module in _modules(name):
        if module.ARCHITECTURE.architecture == name:
            return module
    known = ", ".join(sorted(module.ARCHITECTURE.architecture for module in _modules()))
    raise UnsupportedError(f"ggjit does not have the architecture {name!r:.80}; it has {known}")


def architecture_for(config: Settings, pooled: bool = False) -> tuple[Architecture, str]:
    """A checkpoint's architecture and model_type, found by the class that its config names or else by model_type.

    `pooled` means a sentence-transformers folder, which pools the states whatever head its class names.
    """
    classes, model_type = config.get("architectures", []), config.get("model_type")
    if not isinstance(classes, list) or not all(isinstance(name, str) for name in classes):
        raise config.invalid("architectures", classes, "a list of names")
    if not classes and model_type is None:
        raise FormatError(f"{config.origin} has neither architectures nor model_type")
    head = None if pooled else next(filter(_HEAD.search, classes), None)
    both_ways = config.values.get("use_bidirectional_attention")  # all that tells EmbeddingGemma from Gemma 3
    for module in _modules("gemma-embedding" if model_type == "gemma3_text" and both_ways else model_type):
        ours = module.ARCHITECTURE.classes
        named = [kind for name in classes for each, kind in ours.items() if _is_of(name, each)]
        if head and named and head not in ours:
            raise UnsupportedError(
                f"{config.origin} is of a {head!r:.80}: a classifier or tagger whose head ggjit lacks"
            )
        if not classes and model_type in ours.values():
            return module.ARCHITECTURE, model_type
        if named and (model_type in (None, *ours.values()) or config.section("auto_map").get("AutoConfig")):
            found = module.ARCHITECTURE
            if head:
                found = replace(found, map_checkpoint=partial(_map_reranker, module))
            return found, model_type if model_type in ours.values() else named[0]  # as transformers' Auto classes do
        if named:
            raise UnsupportedError(f"{config.origin} has the model_type {model_type!r:.80}, which ggjit lacks")
    known = ", ".join(sorted(name for module in _modules() for name in module.ARCHITECTURE.classes))
    name = classes[0] if classes else model_type
    raise UnsupportedError(f"ggjit does not have the architecture {name!r:.80} of {config.origin}; it has {known}")


def _map_reranker(module: ModuleType, config: Settings) -> CheckpointMapping:
    if (labels := len(config.section("id2label").values) or config.count("num_labels", 2)) != 1:
        raise UnsupportedError(
            f"{config.origin} is of a {config.get('architectures')[0]!r:.80} with {labels} labels; "
            "ggjit runs such a head only for a reranker, which has one"
        )
    mapping: CheckpointMapping = module.map_checkpoint(config, classifier=True)
    return replace(mapping, settings={**mapping.settings, "pooling_type": RANK})


def refuse_custom_code(config: Settings, mapping: Architecture, pooled: bool) -> None:
    """Refuses an auto_map, unless its class has the name of transformers' own, as Phi-3's and DeepSeek's do.

    Embedding models change the attention under the same class name, so they must also set is_causal. nomic-bert's
    mapping reads the keys of its publisher's code.
    """
    pooled = pooled and mapping.architecture != "nomic-bert"
    for auto in ("AutoModel", "AutoModelForCausalLM"):
        if code := config.section("auto_map").get(auto):
            same = any(_is_of(str(code).rpartition(".")[2], each) for each in mapping.classes)
            if not same or (pooled and auto == "AutoModel" and config.get("is_causal") is None):
                raise UnsupportedError(
                    f"auto_map in {config.origin} names code of its own ({code!r:.120}), which ggjit never runs; "
                    "if transformers' own class is right for this model, delete auto_map"
                )


def _is_of(name: str, known: str) -> bool:
    """Whether the class `name` is `known`, or the same layers with no head or one that `_HEAD` finds."""
    family = re.sub(r"(For[A-Z]\w+|LMHeadModel)$", "", known)
    return name == known or _HEAD.sub("Model", name) in (f"{family}Model", f"{family}TextModel")


def _modules(first: object = None) -> Iterator[ModuleType]:
    """Imports the architectures one at a time. `first` is text from a file, so it sets only the order."""
    names = [found.name for found in pkgutil.iter_modules(importlib.import_module("ggjit.models").__path__)]
    names.sort(key=lambda name: name != str(first).replace("-", "_"))
    return (importlib.import_module(f"ggjit.models.{name}") for name in names)
