"""Reading a Hugging Face folder as though it were a GGUF file."""

import fnmatch
import math
import mmap
import os
import re
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

from ggjit import ops
from ggjit.errors import DTypeError, FormatError, NotFoundError, UnsupportedError, quoted
from ggjit.gguf import LazyTensors, TensorInfo, spec
from ggjit.gguf.files import as_path, map_file, unreadable
from ggjit.gguf.header import check_extents, is_addressable
from ggjit.gguf.reader import mapped_tensor
from ggjit.ops import Tensor
from ggjit.system import machine
from ggjit.text import tokenizer_metadata
from ggjit.text.json_files import SETTINGS, parse_json, read_json
from ggjit.text.tokenizers.checkpoint import MAX_VOCABULARY
from ggjit.weights import mxfp4
from ggjit.weights.generation_config import generation_metadata
from ggjit.weights.lora import OUTPUT, Adapter
from ggjit.weights.mapping import Architecture, CheckpointMapping, Config, Weight, text_config
from ggjit.weights.registry import architecture_for, refuse_custom_code
from ggjit.weights.sentence_modules import HADAMARD_MANIFEST, MODULES, read_modules, transformer_prefix

CONFIG = "config.json"
WEIGHTS = "model.safetensors"
INDEX = "model.safetensors.index.json"
SUFFIXES = (".json", ".safetensors", ".jinja", ".model")  # of the files that a checkpoint is read from
PICKLES = (".bin", ".pt", ".pth", ".ckpt", ".pkl", ".pickle")
MAX_HEADERS_BYTES = 1 << 27  # in all shards together
INTEGER_TYPES = ("i8", "i16", "i32", "i64")
MAX_TENSORS = 1 << 18  # more than in GGUF, since each expert is stored apart
_COMPARED_BYTES = 1 << 18  # at a time

HAS_OUTPUT = "has_output"  # a setting, which is false if the model has no output matrix and is not tied

# Settings that some architectures read, each with the values at which it changes nothing. transformers passes over them
# in the others, but the code that wrote such a config did not. Any other key that is unread here is so in transformers.
_FOREIGN: dict[str, tuple[Any, ...]] = {
    **dict.fromkeys(("attn_logit_softcapping", "final_logit_softcapping", "clip_qkv"), (0,)),
    **dict.fromkeys(("embedding_multiplier", "residual_multiplier", "logits_scaling", "logit_scale"), (1,)),
    **dict.fromkeys(("use_bidirectional_attention", "alibi", "is_encoder_decoder"), (False,)),
    **dict.fromkeys(("attention_multiplier", "llama_4_scaling"), (None,)),
    "partial_rotary_factor": (1,),
    "per_layer_config": ({},),
}
_HEAD = re.compile(r"(^|\.)(score|classifier|qa_outputs|v_head|multiple_choice_head)\.")
_FLOAT_BYTES = {"f16": 2, "bf16": 2, "f32": 4, "f64": 8}
_BYTES = {**_FLOAT_BYTES, "u8": 1}


@dataclass(frozen=True)
class ModelFile:
    """A model under GGUF's names and conventions, whatever it was read from. Each tensor is made at its lookup."""

    metadata: dict[str, Any]
    tensors: Mapping[str, Tensor]
    adapters: tuple[Adapter, ...] = ()  # to be applied when it runs
    paths: tuple[Path, ...] = ()  # the files, or the folder, that it is read from


@dataclass(frozen=True)
class _Stored:
    data: mmap.mmap
    info: TensorInfo


def read_checkpoint(root: Path) -> ModelFile:
    """The model in the folder `root`. Every tensor's presence, shape, type and place is checked now."""
    modules = read_modules(root)
    folder = modules.transformer
    check_listing(_listing(folder), quoted(folder))
    mapping, translation = translate(folder, pooled=bool(modules.settings))
    stored = _without_wrappers(_map_weights(folder), translation)
    _keep_one_of_tied(stored, translation)
    # A checkpoint of the base class has no output matrix. Unless that is tied, it cannot generate.
    output = [each for each in translation.weights if each.name == OUTPUT and not each.optional]
    headless = any(each.source not in stored for each in output)
    weights = [each for each in translation.weights if not (headless and each.name == OUTPUT)]
    makers: dict[str, Callable[[], Tensor]] = {
        name: partial(ops.tensor, array) for name, array in translation.computed.items()
    }
    makers |= _makers(folder, stored, weights, translation.ignored, f"a {mapping.architecture} model")
    for path, own in modules.weights.items():
        check_listing(_listing(path), quoted(path))
        makers |= _makers(path, _map_weights(path), own, (), "a module")

    settings = {**translation.settings, **modules.settings, **({HAS_OUTPUT: False} if headless else {})}
    metadata = {
        "general.architecture": mapping.architecture,
        "general.type": "model",
        "general.name": _model_name(root),
        **{f"{mapping.architecture}.{key}": value for key, value in settings.items()},
        **generation_metadata(folder),
        **tokenizer_metadata(folder, translation.settings["vocab_size"], mapping.gemma4_tokenizer),
    }
    return ModelFile(metadata, LazyTensors(makers), paths=(root,))


def _listing(folder: Path) -> list[str]:
    try:
        return os.listdir(folder)
    except OSError as error:
        raise unreadable(folder, error) from error


def _makers(
    folder: Path, stored: Mapping[str, _Stored], weights: Sequence[Weight], ignored: Sequence[str], owner: str
) -> dict[str, Callable[[], Tensor]]:
    """What makes each GGUF tensor. Every stored one must be used, or match a pattern that is `ignored`."""
    makers: dict[str, Callable[[], Tensor]] = {}
    used: set[str] = set()
    for weight in weights:
        if weight.name not in makers and not stored.keys().isdisjoint(weight.sources):
            for source in weight.sources:
                if source not in stored:
                    raise FormatError(f"{quoted(folder)} lacks the tensor {source!r}")
                _check(weight, source, stored[source].info, folder)
            makers[weight.name] = partial(_weight, weight, [stored[source] for source in weight.sources])
            used.update(weight.sources)
    for weight in weights:
        if weight.name not in makers and not weight.optional:
            choices = " or ".join(repr(each.sources[0]) for each in weights if each.name == weight.name)
            raise FormatError(f"{quoted(folder)} lacks the tensor {choices}")
    for name in sorted(stored.keys() - used):
        if not _matches(name, ignored):
            found = f"{quoted(folder)} has the tensor {quoted(stored[name].info.name)}"
            if _HEAD.search(name):
                raise UnsupportedError(f"{found}: it is a reranker, classifier or tagger, whose head ggjit lacks")
            raise UnsupportedError(f"{found}, for which {owner} with its {CONFIG} has no place")
    return makers


def _matches(name: str, patterns: Sequence[str]) -> bool:
    return any(fnmatch.fnmatchcase(name, pattern) for pattern in patterns)


def own_files(folder: Path) -> list[Path]:
    """The files that the checkpoint in `folder` may be read from."""
    try:
        return [path for path in (*folder.glob("*"), *folder.glob("*/*")) if path.suffix.lower() in SUFFIXES]
    except OSError as error:
        raise unreadable(folder, error) from error


def _keep_one_of_tied(stored: dict[str, _Stored], translation: CheckpointMapping) -> None:
    """Savers keep a tied matrix under either name, or both. As in transformers, two that differ are not tied."""
    ends = {each.name: each for each in translation.weights if each.name in ("token_embd.weight", "output.weight")}
    if len(ends) < 2 or not ends["output.weight"].optional:
        return
    table, output = ends["token_embd.weight"].sources[0], ends["output.weight"].sources[0]
    if output in stored and (table not in stored or _are_equal(stored[table], stored[output])):
        stored.setdefault(table, stored.pop(output))


def _are_equal(one: _Stored, other: _Stored) -> bool:
    if (one.info.type, one.info.shape, one.info.nbytes) != (other.info.type, other.info.shape, other.info.nbytes):
        return False

    def part(each: _Stored, at: int) -> bytes:
        start, size = each.info.offset + at, min(_COMPARED_BYTES, each.info.nbytes - at)
        return each.data[start : start + size]

    equal = all(part(one, at) == part(other, at) for at in range(0, one.info.nbytes, _COMPARED_BYTES))
    for each in (one, other):
        machine.release_pages(each.data, each.info.offset, each.info.nbytes)
    return equal


def _without_wrappers(stored: dict[str, _Stored], translation: CheckpointMapping) -> dict[str, _Stored]:
    """Under the names that `translation` expects. Each class around the layers that were saved adds a prefix."""
    first = next(each.sources[0] for each in translation.weights if each.name.startswith("blk.0."))
    tail = first.removeprefix("model.")
    found = [name for name in stored if f".{name}".endswith(f".{tail}") and not _matches(name, translation.ignored)]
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
    if "adapter_config.json" in names:
        raise UnsupportedError(
            f"{place} holds an adapter, not a model; convert it with llama.cpp's convert_lora_to_gguf.py, "
            "and give the result to its base model with --lora or lora="
        )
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


def translate(folder: Path, pooled: bool | None = None) -> tuple[Architecture, CheckpointMapping]:
    """What the folder's config says, in GGUF's terms. This needs no weights. For `pooled`, see `architecture_for`."""
    config = Config(read_json(folder / CONFIG), quoted(folder / CONFIG))
    pooled = os.path.lexists(folder / MODULES) if pooled is None else pooled
    module, model_type = architecture_for(config, pooled)
    mapping: Architecture = module.CHECKPOINT
    refuse_custom_code(config, mapping, pooled)
    config = replace(config, values={**config.values, "model_type": model_type})
    if os.path.lexists(folder / HADAMARD_MANIFEST):
        raise UnsupportedError(
            f"{quoted(folder / HADAMARD_MANIFEST)} says that the weights are rotated, which ggjit follows only in "
            "GGUF; use llama.cpp's convert_hf_to_gguf.py"
        )
    if config.get("quantization_config"):
        method = config.section("quantization_config").get("quant_method", "an unnamed method")
        if method not in mapping.quant_methods:
            raise UnsupportedError(
                f"{config.origin} has a quantization_config ({method!r:.40}); get the unquantized checkpoint or a GGUF"
            )
    translation = mapping.translate(config)
    text = text_config(config)
    if not (config.flag("is_causal", True) and text.flag("is_causal", True)):
        translation = replace(translation, settings={**translation.settings, "attention.causal": False})
    if translation.settings.get("attention.causal") is False:
        text.get("use_bidirectional_attention")
    for key in text.unread():
        if key in _FOREIGN:
            text.choice(key, *_FOREIGN[key])
    Config(translation.settings, config.origin).count("vocab_size", most=MAX_VOCABULARY)
    return mapping, translation


def weight_files(folder: Path) -> list[str]:
    """The names of the folder's safetensors files: those that its index lists, if it is sharded."""
    if os.path.lexists(folder / WEIGHTS) or not os.path.lexists(folder / INDEX):
        return [WEIGHTS]
    places = read_json(folder / INDEX).get("weight_map")
    if not isinstance(places, dict) or not places:
        raise FormatError(f"{quoted(folder / INDEX)} has no weight_map; download it again")
    for name in places.values():
        if not isinstance(name, str) or not name.endswith(".safetensors") or not is_plain_name(name):
            raise FormatError(f"{quoted(folder / INDEX)} lists {name!r:.80}, which is not a safetensors file beside it")
    names = sorted(set(places.values()))
    if len(names) > spec.MAX_SHARDS:
        raise FormatError(f"{quoted(folder / INDEX)} lists {len(names):,} shards, and the limit is {spec.MAX_SHARDS:,}")
    return names


def is_plain_name(name: str) -> bool:
    """Whether a name from outside can only mean an entry of the folder at hand, on any system, and is safe to show."""
    return name.isprintable() and bool(name.strip(". ")) and not any(mark in name for mark in "/\\:")


def _map_weights(folder: Path) -> dict[str, _Stored]:
    stored: dict[str, _Stored] = {}
    paths, header_bytes = [folder / as_path(f"./{name}") for name in weight_files(folder)], 0
    if len(paths) > 1 and (missing := [path for path in paths if not os.path.lexists(path)]):
        raise NotFoundError(
            f"{quoted(folder)} is missing {len(missing)} of its {len(paths)} shards: "
            f"download {quoted(missing[0].name)}{' and the rest' * (len(missing) > 1)} too"
        )
    for path in paths:
        data = map_file(path)
        size = _header_size(data, path)
        entries = parse_json(data, 8, size, path)
        entries.pop("__metadata__", None)
        header_bytes += size
        if header_bytes > MAX_HEADERS_BYTES or len(stored) + len(entries) > MAX_TENSORS:
            raise FormatError(
                f"{quoted(path)} takes the checkpoint past the limit of {MAX_TENSORS:,} tensors, "
                f"or of {MAX_HEADERS_BYTES:,} bytes of headers"
            )
        infos = {name: _info(name, entry, 8 + size, path) for name, entry in entries.items()}
        check_extents(infos, len(data), path)
        for name, info in infos.items():
            if name in stored:
                raise FormatError(f"{quoted(path)} repeats the tensor {quoted(name)} of an earlier shard")
            stored[name] = _Stored(data, info)
    return stored


def _header_size(data: mmap.mmap, path: Path) -> int:
    size = int.from_bytes(data[:8], "little")
    if data[:4] == b"PK\x03\x04" or data[:4] == b"\x80\x02\x8a\x0a":  # what torch.save writes, and once wrote
        raise UnsupportedError(
            f"{quoted(path)} is a pickle under another name, which can run code and is never loaded; "
            "get a safetensors or GGUF version"
        )
    if data[8:9].strip() not in (b"{", b""):
        raise FormatError(f"{quoted(path)} is not a safetensors file: it starts with {data[:16]!r}; download it again")
    if size <= SETTINGS.size and (missing := 8 + size - len(data)) > 0:
        raise FormatError(
            f"{quoted(path)} is cut off in its header, with at least {missing:,} bytes missing; download it again"
        )
    return size


def _info(name: str, entry: object, start: int, path: Path) -> TensorInfo:
    damaged = f"{quoted(path)} is damaged: the tensor {quoted(name)}"
    match entry:
        case {"dtype": str(kind), "shape": list(shape), "data_offsets": [begin, end]} if (
            len(shape) <= spec.MAX_AXES
            and all(type(size) is int and size >= 0 for size in (*shape, begin, end))
            and is_addressable(tuple(shape))
            and begin <= end < 1 << 63
        ):
            info = TensorInfo(name, tuple(shape), kind.lower(), end - begin, start + begin)
        case _:
            raise FormatError(f"{damaged} has an invalid type, shape or place")
    if info.type in _BYTES and info.nbytes != math.prod(info.shape) * _BYTES[info.type]:
        raise FormatError(f"{damaged} takes {info.nbytes:,} bytes, which is not {info.type} of shape {info.shape}")
    return info


def _check(weight: Weight, source: str, info: TensorInfo, folder: Path) -> None:
    subject = f"the tensor {quoted(info.name)} in {quoted(folder)}"
    if not (info.type == "u8" if weight.mxfp4 else info.type in _FLOAT_BYTES):
        wanted = "MXFP4 as U8" if weight.mxfp4 else "F16, BF16, F32 and F64"
        raise DTypeError(f"{subject} is stored as {quoted(info.type.upper())}; ggjit reads {wanted}")
    shape = mxfp4.stored_shapes(weight.shape)[weight.sources.index(source)] if weight.mxfp4 else weight.shape_of(source)
    if info.shape != shape:
        raise FormatError(f"{subject} has shape {info.shape}, but its {CONFIG} calls for {shape}")


def _weight(weight: Weight, stored: list[_Stored]) -> Tensor:
    if weight.mxfp4:  # whose transform picks the same rows of both sources
        parts = [mapped_tensor(each.data, replace(each.info, type="i8")) for each in stored]
        return mxfp4.joined(*(map(weight.transform, parts) if weight.transform else parts))
    sources = [mapped_tensor(each.data, each.info) for each in stored]
    tensor = weight.transform(*sources) if weight.transform else sources[0]
    # ggml adds and multiplies by norms and biases only in f32, and has no products in f64.
    return tensor.astype("f32") if len(tensor.shape) < 2 or tensor.dtype == "f64" else tensor


def _model_name(folder: Path) -> str:
    """The folder's name; but in the hub's cache that is a commit, under "models--owner--name/snapshots"."""
    folder = folder.resolve()
    name = folder.parents[1].name.rpartition("--")[2] if folder.parent.name == "snapshots" else folder.name
    return os.fsencode(name).decode(errors="replace")  # other readers take only UTF-8
