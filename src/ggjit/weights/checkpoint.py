"""Reads a Hugging Face folder as though it were a GGUF file."""

import contextlib
import fnmatch
import os
import re
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any, Literal

from ggjit import ops
from ggjit.errors import DTypeError, FormatError, NotFoundError, UnsupportedError, quoted
from ggjit.gguf import LazyTensors, mxfp4
from ggjit.gguf.files import unreadable
from ggjit.gguf.reader import mapped_tensor
from ggjit.gguf.values import Kind, remember
from ggjit.ops import Tensor
from ggjit.text import tokenizer_metadata
from ggjit.text.json_files import read_json
from ggjit.text.tokenizers.checkpoint import MAX_VOCABULARY
from ggjit.weights import fp8
from ggjit.weights.generation_config import generation_metadata
from ggjit.weights.lora import Adapter
from ggjit.weights.mapping import (
    MAX_HEADS,
    OUTPUT,
    TABLE,
    Architecture,
    CheckpointMapping,
    Settings,
    TensorRule,
    text_config,
)
from ggjit.weights.registry import architecture_for, refuse_custom_code
from ggjit.weights.safetensors import INDEX, WEIGHTS, StoredTensor, are_equal, read_safetensors
from ggjit.weights.sentence_modules import HADAMARD_MANIFEST, read_modules, transformer_prefix

CONFIG = "config.json"
PEFT_CONFIG, PEFT_WEIGHTS = "adapter_config.json", "adapter_model.safetensors"
SUFFIXES = (".json", ".safetensors", ".jinja", ".model")  # of the files that a checkpoint is read from
PICKLES = (".bin", ".pt", ".pth", ".ckpt", ".pkl", ".pickle")
INTEGER_TYPES = ("i8", "i16", "i32", "i64")

HAS_OUTPUT = "has_output"  # a setting, which is false if the model has no output matrix and is not tied

# Keys that change the arithmetic in some architectures, each with the values at which it changes nothing. A config that
# sets one for an architecture that does not read it was written by other code than transformers', and is refused.
_NEUTRAL_IF_UNREAD: dict[str, tuple[Any, ...]] = {
    **dict.fromkeys(("attn_logit_softcapping", "final_logit_softcapping", "clip_qkv"), (0,)),
    **dict.fromkeys(("embedding_multiplier", "residual_multiplier", "logits_scaling", "logit_scale"), (1,)),
    **dict.fromkeys(("use_bidirectional_attention", "alibi", "is_encoder_decoder"), (False,)),
    **dict.fromkeys(("attention_multiplier", "llama_4_scaling"), (None,)),
    "partial_rotary_factor": (1,),
    "per_layer_config": ({},),
}
_HEAD = re.compile(r"(^|\.)(score|classifier|qa_outputs|v_head|multiple_choice_head)\.")


@dataclass(frozen=True)
class ModelFile:
    """A model under GGUF's names and conventions, whatever it was read from. Each tensor is made at its lookup."""

    metadata: dict[str, Any]
    tensors: Mapping[str, Tensor]
    adapters: tuple[Adapter, ...] = ()  # to be applied when it runs
    paths: tuple[Path, ...] = ()  # the files, or the folder, that it is read from
    nextn: Literal["never", "on a CPU", "always"] = "never"  # when its multi-token prediction layer is to be run
    mmproj: "Callable[[], ModelFile] | None" = None  # finds and reads its image encoder, or raises if it has none


def read_checkpoint(root: Path, decoded: str = "f16") -> ModelFile:
    """The model in the folder `root`. Every tensor's presence, shape, type and place is checked now.

    Matrices in FP8 become the type `decoded`.
    """
    modules = read_modules(root)
    folder = modules.transformer
    check_listing(_listing(folder), quoted(folder))
    architecture, mapping = map_config(folder, modules.pooled)
    stored = fp8.with_scales(read_safetensors(folder), read_config(folder), decoded)
    stored = _without_wrappers(stored, mapping)
    _keep_one_of_tied(stored, mapping)
    lists = {key: _take_integers(stored, name, folder) for key, name in mapping.stored_settings.items()}
    # A checkpoint of the base class has no output matrix. Unless that is tied, it cannot generate.
    output = [each for each in mapping.weights if each.name == OUTPUT and not each.optional]
    headless = any(each.source not in stored for each in output)
    weights = [each for each in mapping.weights if not (headless and each.name == OUTPUT)]
    loaders: dict[str, Callable[[], Tensor]] = {
        name: partial(ops.tensor, array) for name, array in mapping.computed.items()
    }
    ignored = [*mapping.ignored, "*.rotary_emb.inv_freq"]  # older checkpoints store what RoPE's settings give
    ignored += fp8.UNUSED if any(isinstance(each, fp8.ScaledTensor) for each in stored.values()) else ()
    loaders |= tensor_loaders(folder, stored, weights, ignored, f"a {architecture.architecture} model")
    for path, own in modules.weights.items():
        check_listing(_listing(path), quoted(path))
        loaders |= tensor_loaders(path, read_safetensors(path), own, (), "a module")
    if nextn := mapping.nextn:
        # Fine-tuning and pruning often drop this layer or leave it unchanged, and the model runs without it.
        with contextlib.suppress(FormatError, DTypeError):
            loaders |= tensor_loaders(folder, stored, nextn.weights, ["*"], "")
            mapping = replace(mapping, settings={**mapping.settings, **nextn.settings})

    settings = {**mapping.settings, **lists, **modules.settings, **({HAS_OUTPUT: False} if headless else {})}
    metadata = {
        "general.architecture": architecture.architecture,
        "general.type": "model",
        "general.name": model_name(root),
        **{f"{architecture.architecture}.{key}": value for key, value in settings.items()},
        **generation_metadata(folder),
        **tokenizer_metadata(folder, mapping.settings["vocab_size"], architecture.gemma4_tokenizer),
    }
    return ModelFile(metadata, LazyTensors(loaders), paths=(root,))


def _take_integers(stored: dict[str, StoredTensor], name: str, folder: Path) -> Any:
    found = stored.pop(name, None)
    if not found or found.info.type != "i64" or len(found.info.shape) != 1 or found.info.shape[0] > MAX_HEADS:
        raise FormatError(f"{quoted(folder)} lacks the tensor {name!r}, a short list of I64")
    return remember(found.load().numpy().astype("u8").tolist(), Kind.UINT64)


def read_config(folder: Path) -> Settings:
    return Settings(read_json(folder / CONFIG), quoted(folder / CONFIG))


def _listing(folder: Path) -> list[str]:
    try:
        return os.listdir(folder)
    except OSError as error:
        raise unreadable(folder, error) from error


def tensor_loaders(
    folder: Path, stored: Mapping[str, StoredTensor], weights: Sequence[TensorRule], ignored: Sequence[str], owner: str
) -> dict[str, Callable[[], Tensor]]:
    """A function that makes each GGUF tensor. Every stored tensor must be used, or match a pattern in `ignored`."""
    loaders: dict[str, Callable[[], Tensor]] = {}
    used: set[str] = set()

    def fits(rule: TensorRule) -> bool:
        return all(each in stored and stored[each].info.shape == rule.shape_of(each) for each in rule.sources)

    fitted = {each.name for each in weights if fits(each)}  # alternatives may differ in their shapes alone
    for weight in (each for each in weights if each.name not in fitted or fits(each)):
        if weight.name not in loaders and not stored.keys().isdisjoint(weight.sources):
            for source in weight.sources:
                if source not in stored:
                    raise FormatError(f"{quoted(folder)} lacks the tensor {source!r}")
                _check(weight, source, stored[source], folder)
            loaders[weight.name] = partial(_weight, weight, [stored[source] for source in weight.sources])
            used.update(weight.sources)
    for weight in weights:
        if weight.name not in loaders and not weight.optional:
            choices = " or ".join(repr(each.sources[0]) for each in weights if each.name == weight.name)
            raise FormatError(f"{quoted(folder)} lacks the tensor {choices}")
    for name in sorted(stored.keys() - used):
        if not _matches(name, ignored):
            found = f"{quoted(folder)} has the tensor {quoted(stored[name].info.name)}"
            if _HEAD.search(name):
                raise UnsupportedError(f"{found}: it has a classifier's head, which its {CONFIG} does not name")
            raise UnsupportedError(f"{found}, for which {owner} with its {CONFIG} has no place")
    return loaders


def _matches(name: str, patterns: Sequence[str]) -> bool:
    return any(fnmatch.fnmatchcase(name, pattern) for pattern in patterns)


def own_files(folder: Path) -> list[Path]:
    """The files that the checkpoint in `folder` may be read from."""
    try:
        return [path for path in (*folder.glob("*"), *folder.glob("*/*")) if path.suffix.lower() in SUFFIXES]
    except OSError as error:
        raise unreadable(folder, error) from error


def _keep_one_of_tied(stored: dict[str, StoredTensor], mapping: CheckpointMapping) -> None:
    """A tied matrix may be saved under either name, or both. As in transformers, two that differ are not tied."""
    ends = {each.name: each for each in mapping.weights if each.name in (TABLE, OUTPUT)}
    if len(ends) < 2 or not ends[OUTPUT].optional:
        return
    table, output = ends[TABLE].sources[0], ends[OUTPUT].sources[0]
    if output in stored and (table not in stored or are_equal(stored[table], stored[output])):
        stored.setdefault(table, stored.pop(output))


def _without_wrappers(stored: dict[str, StoredTensor], mapping: CheckpointMapping) -> dict[str, StoredTensor]:
    """Renames tensors to what `mapping` expects. Each wrapper class that the model was saved in adds a prefix."""
    first = next(each.sources[0] for each in mapping.weights if each.name.startswith("blk.0."))
    tail = first.removeprefix("model.")
    found = [name for name in stored if f".{name}".endswith(f".{tail}") and not _matches(name, mapping.ignored)]
    if first in stored or len(found) != 1:
        return stored
    old, new, renamed = found[0].removesuffix(tail), first.removesuffix(tail), {}
    for name, each in stored.items():
        usual = new + name.removeprefix(old) if name.startswith(old) else name
        usual = "lm_head.weight" if f".{name}".endswith(".lm_head.weight") else usual
        renamed[usual if usual not in stored and usual not in renamed else name] = each
    return renamed


def check_listing(names: Collection[str], place: str) -> None:
    """Refuse a folder or repository whose file names show that it holds no checkpoint that we can read."""
    if transformer_prefix(names) or (CONFIG in names and (WEIGHTS in names or INDEX in names)):
        return
    if PEFT_CONFIG in names:
        raise UnsupportedError(f"{place} holds an adapter, not a model; give it to its base model with --lora or lora=")
    if safe := sorted(name for name in names if name.endswith((".safetensors", INDEX))):
        if CONFIG not in names:
            raise NotFoundError(f"{place} has weights ({quoted(safe[0])}) but no {CONFIG}; download that too")
        raise NotFoundError(
            f"{place} has {quoted(safe[0])} but no {INDEX}; download that too, or name a lone file {WEIGHTS}"
        )
    if pickles := sorted(name for name in names if name.lower().endswith(PICKLES) and name != "training_args.bin"):
        raise UnsupportedError(
            f"{place} has its weights as a pickle ({quoted(pickles[0])}), which can run code and is never loaded; "
            "get a safetensors or GGUF version"
        )
    if CONFIG not in names:
        raise NotFoundError(f"{place} holds no model: it has neither a {CONFIG} nor a .gguf file")
    raise NotFoundError(f"{place} has no weights: it lacks both {WEIGHTS} and {INDEX}; download them")


def check_peft_listing(names: Collection[str], place: str) -> None:
    if PEFT_WEIGHTS not in names and "adapter_model.bin" in names:
        raise UnsupportedError(
            f"{place} has its adapter as a pickle (adapter_model.bin), which can run code and is never loaded; "
            "have peft save it as safetensors"
        )
    if missing := [name for name in (PEFT_CONFIG, PEFT_WEIGHTS) if name not in names]:
        raise NotFoundError(f"{place} is not a PEFT adapter: it lacks {' and '.join(missing)}")


def map_config(folder: Path, pooled: bool = False) -> tuple[Architecture, CheckpointMapping]:
    """Maps the folder's config.json to GGUF's terms, without reading weights. For `pooled`, see `architecture_for`."""
    config = read_config(folder)
    architecture, model_type = architecture_for(config, pooled)
    refuse_custom_code(config, architecture, pooled)
    config = replace(config, values={**config.values, "model_type": model_type})
    if os.path.lexists(folder / HADAMARD_MANIFEST):
        raise UnsupportedError(
            f"{quoted(folder / HADAMARD_MANIFEST)} says that the weights are rotated, which ggjit follows only in "
            "GGUF; use llama.cpp's convert_hf_to_gguf.py"
        )
    if config.get("quantization_config"):
        section = config.section("quantization_config")
        method = section.get("quant_method", "modelopt" if section.get("quant_algo") else "an unnamed method")
        if method in fp8.METHODS:
            fp8.declared_blocks(section)
        elif method not in architecture.quant_methods:
            raise UnsupportedError(
                f"{config.origin} has a quantization_config ({method!r:.40}); get the unquantized checkpoint or a GGUF"
            )
    mapping = architecture.map_checkpoint(config)
    text = text_config(config)
    if not (config.flag("is_causal", True) and text.flag("is_causal", True)):
        mapping = replace(mapping, settings={**mapping.settings, "attention.causal": False})
    if mapping.settings.get("attention.causal") is False:
        text.get("use_bidirectional_attention")
    for key in text.unread():
        if key in _NEUTRAL_IF_UNREAD:
            text.choice(key, *_NEUTRAL_IF_UNREAD[key])
    Settings(mapping.settings, config.origin).count("vocab_size", most=MAX_VOCABULARY)
    return replace(architecture, architecture=mapping.architecture or architecture.architecture), mapping


def _check(weight: TensorRule, source: str, stored: StoredTensor, folder: Path) -> None:
    info = stored.info
    subject = f"the tensor {quoted(info.name)} in {quoted(folder)}"
    if weight.indices:
        if info.type not in ("i32", "i64"):
            raise DTypeError(f"{subject} is stored as {quoted(info.type.upper())}, but must hold I32 or I64")
    elif not weight.mxfp4:
        stored.check(subject)
    elif info.type != "u8":
        raise DTypeError(f"{subject} is stored as {quoted(info.type.upper())}; ggjit reads MXFP4 as U8")
    shape = mxfp4.stored_shapes(weight.shape)[weight.sources.index(source)] if weight.mxfp4 else weight.shape_of(source)
    if info.shape != shape:
        raise FormatError(f"{subject} has shape {info.shape}, but its {CONFIG} calls for {shape}")


def _weight(weight: TensorRule, stored: list[StoredTensor]) -> Tensor:
    if weight.mxfp4:  # whose transform picks the same rows of both sources
        parts = [mapped_tensor(each.data, replace(each.info, type="i8")) for each in stored]
        return mxfp4.joined(*(map(weight.transform, parts) if weight.transform else parts))
    sources = [each.load() for each in stored]
    if weight.indices:
        return sources[0].astype("i32")
    tensor = weight.transform(*sources) if weight.transform else sources[0]
    # ggml adds and multiplies by norms and biases only in f32, and has no products in f64.
    return tensor.astype("f32") if len(tensor.shape) < 2 or tensor.dtype == "f64" else tensor


def model_name(folder: Path) -> str:
    """The folder's name; but in the hub's cache that is a commit, under "models--owner--name/snapshots"."""
    folder = folder.resolve()
    name = folder.parents[1].name.rpartition("--")[2] if folder.parent.name == "snapshots" else folder.name
    return os.fsencode(name).decode(errors="replace")  # other readers take only UTF-8
