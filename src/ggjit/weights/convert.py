"""Opens a model from any source, optionally quantizing it, and converts one to a GGUF file."""

import math
import os
import warnings
from collections import Counter
from collections.abc import Callable, Container, Iterable, Mapping
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Literal

from ggjit.errors import ArgumentError, FileError, FormatError, RangeError, UnsupportedError, quoted
from ggjit.gguf import GGUF, LazyTensors
from ggjit.gguf.files import as_path, check_writable
from ggjit.gguf.writer import write_gguf
from ggjit.ops import Tensor
from ggjit.ops.core.creation import materialize
from ggjit.weights.adapters import Lora, read_adapters
from ggjit.weights.checkpoint import INTEGER_TYPES, SUFFIXES, ModelFile, own_files, read_checkpoint
from ggjit.weights.imatrix import KEYS, Floats, Importance, read_importance
from ggjit.weights.lora import Location, read_lora
from ggjit.weights.merge import merged
from ggjit.weights.mmproj import completed, misfit, read_mmproj
from ggjit.weights.mmproj_choice import TextOnlyError, find_tower, mmproj_path, stamps
from ggjit.weights.ollama_layout import from_ollama
from ggjit.weights.ollama_store import StoredModel
from ggjit.weights.ollama_towers import has_tower, read_ollama_tower
from ggjit.weights.quant_mixes import ALIASES, FILE_TYPES, Choice, choose_types, mix_named
from ggjit.weights.registry import architecture
from ggjit.weights.sources import find

QUANTIZATION_VERSION = 2  # of ggml's block layouts


def open_model(
    source: Location, quant: str | None = None, mmproj: Location | Literal[False] | None = None
) -> ModelFile:
    """The model at `source` (see `find`), to be run. `quant` is a mix, or None to keep the weights' types."""
    mix = None if quant is None else mix_named(quant)
    model = _read(source, mix, to_run=True)
    own, given = model.mmproj, None if mmproj is None or mmproj is False else _given(model, mmproj)
    model = replace(
        model, mmproj=(lambda: _quantized_tower(given or own(), mix)) if own and mmproj is not False else None
    )
    return _quantized(model, mix) if mix else model


def _given(model: ModelFile, path: Location) -> ModelFile:
    tower = read_mmproj(as_path(path))
    if reason := misfit(model.metadata, tower.metadata):
        raise FormatError(f"{quoted(tower.paths[0])} is another model's image encoder: {reason}")
    return completed(tower, lambda: model)


def _quantized_tower(tower: ModelFile, mix: str | None) -> ModelFile:
    """An image encoder loses much in few bits, so any mix of block formats makes its matrices q8_0."""
    floats, checked = mix if mix in ("f32", "f16", "bf16") else "f16", set[str]()

    def converted(name: str) -> Tensor:
        tensor = tower.tensors[name]
        whole = "embd" in name or "input_projection" in name  # Gemma 3's is stored transposed
        if tensor.ndim != 2 or whole or not name.endswith(".weight"):
            return tensor.astype("f32") if tensor.dtype.name == "bf16" else tensor  # ggml has no convolution in bf16
        if not mix or tensor.dtype.block > 1:
            return tensor
        dtype = "q8_0" if mix != floats and tensor.shape[1] % 32 == 0 else floats
        if dtype == "f16" and tensor.dtype.name != "f16" and name not in checked:
            _check_fits_f16(name, tensor)
            checked.add(name)
        return tensor.astype(dtype)

    return replace(tower, tensors=LazyTensors({name: partial(converted, name) for name in tower.tensors}))


def convert_files(
    source: Location,
    output: Location,
    quant: str | None,
    overwrite: bool,
    imatrix: Location | None,
    mmproj: Location | Literal[False] | None,
    quantize: Callable[[ModelFile], ModelFile] | None = None,
    lora: Lora = None,
) -> list[Path]:
    """`quantize` takes the place of plain rounding. It may take long, so all else is checked first."""
    target, mix = as_path(output), None if quant is None else mix_named(quant)
    check_not_source(target, [as_path(each) for each in (source, imatrix) if each is not None])
    check_writable(target, overwrite)  # before a download
    if imatrix is not None and mix is None:
        raise ArgumentError("an importance matrix guides quantizing, so --imatrix needs --quant")
    importance = None if imatrix is None else read_importance(imatrix)
    adapters = read_adapters(lora)
    original = _read(source, mix, to_run=False)
    check_not_source(target, [*original.paths, *(each.path for each in adapters)])
    original = merged(original, adapters, requantized=bool(mix or quantize)) if adapters else original
    files = {target: (original, _quantized(original, mix, importance) if mix and not quantize else original)}
    if mmproj is not False and (tower := _tower_to_write(original, mmproj)):
        check_not_source(beside := mmproj_path(target), [*original.paths, *tower.paths])
        check_not_source(target, tower.paths)
        check_writable(beside, overwrite)
        name = {key: value for key, value in original.metadata.items() if key == "general.name"}  # which pairs the two
        metadata = {key: value for key, value in tower.metadata.items() if key != "general.file_type"} | name
        files[beside] = tower, _quantized_tower(replace(tower, metadata=metadata), mix or (quantize and "q8_0"))
    if quantize:
        files[target] = original, quantize(original)
    for path, each in files.items():
        _write(path, *each, overwrite)
    return list(files)


def _tower_to_write(model: ModelFile, given: Location | None) -> ModelFile | None:
    if given is not None:
        return _given(model, given)
    try:
        return model.mmproj() if model.mmproj else None
    except TextOnlyError:
        return None
    except (FileError, FormatError, UnsupportedError) as error:
        warnings.warn(f"no mmproj file is written, since {error}", stacklevel=4)
        return None


def _write(target: Path, original: ModelFile, model: ModelFile, overwrite: bool) -> None:
    metadata = {**model.metadata, "general.quantization_version": QUANTIZATION_VERSION}
    if "general.file_type" not in metadata and (main := _main_type(model.tensors)) in FILE_TYPES | ALIASES:
        metadata["general.file_type"] = FILE_TYPES[mix_named(main)]

    def content(name: str) -> Tensor:
        tensor = model.tensors[name]
        if tensor.dtype is original.tensors[name].dtype:
            return tensor
        try:
            return materialize(tensor, lasting=False)  # which lets go of the source's pages
        except RangeError as error:
            raise RangeError(f"the tensor {quoted(name)} cannot be stored as {tensor.dtype}: {error}") from None

    write_gguf(target, model.tensors, metadata, content, progress=True, overwrite=overwrite)


def check_not_source(target: Path, sources: Iterable[Path]) -> None:
    """Refuse to write over a source under any of its names, or to add a file that its checkpoint would then read."""
    real = Path(os.path.realpath(target))
    for source in sources:
        if os.path.isdir(source):
            inside = Path(os.path.realpath(source)) in real.parents[:2] and real.suffix.lower() in SUFFIXES
            clashes = inside or any(_is_same(target, each) for each in own_files(source))
        else:
            clashes = _is_same(target, source)
        if clashes:
            raise FileError(
                f"writing {quoted(target)} would change the source {quoted(source)}, "
                "which even --overwrite does not allow; choose another name"
            )


def _is_same(one: Path, other: Path) -> bool:
    try:
        return one.samefile(other)
    except OSError:
        return False


def _quantized(model: ModelFile, mix: str, importance: Importance | None = None) -> ModelFile:
    """The model with the types of `mix`. Each tensor is converted when it is looked up."""
    shapes = float_shapes(model)
    choices = choose_types(mix, model.metadata, shapes, importance is not None)
    metadata = {**model.metadata, "general.file_type": FILE_TYPES[mix]}
    weights: dict[str, Floats | None] = {}
    if importance:
        weights = {name: importance.of(name, shapes[name]) for name in choices}
        _check_coverage(importance.path, weights)
        metadata = {key: value for key, value in metadata.items() if not key.startswith(KEYS)} | importance.metadata
    return with_types(replace(model, metadata=metadata), choices, weights, shapes if mix == "f32" else ())


def float_shapes(model: ModelFile) -> dict[str, tuple[int, ...]]:
    return {name: x.shape for name, x in model.tensors.items() if x.dtype.name not in INTEGER_TYPES}


def with_types(
    model: ModelFile,
    choices: Mapping[str, Choice],
    weights: Mapping[str, Floats | None] = {},
    widened: Container[str] = (),
) -> ModelFile:
    """`weights` are the tensors' importances. Those that have no choice but are `widened` become f32."""
    _report_fallbacks(choices)
    checked: set[str] = set()

    def converted(name: str) -> Tensor:
        tensor = model.tensors[name]
        if name in choices:
            if choices[name].dtype == "f16" and tensor.dtype.name != "f16" and name not in checked:
                _check_fits_f16(name, tensor)
                checked.add(name)
            return tensor.astype(choices[name].dtype, weights.get(name))
        return tensor.astype("f32") if name in widened else tensor

    tensors = LazyTensors({name: partial(converted, name) for name in model.tensors})
    return replace(model, tensors=tensors)


def _report_fallbacks(choices: Mapping[str, Choice]) -> None:
    if counts := Counter(choice for choice in choices.values() if choice.instead_of):
        changes = ", ".join(f"{count} as {each.dtype} instead of {each.instead_of}" for each, count in counts.items())
        warnings.warn(f"tensors whose rows a block does not divide fall back: {changes}", stacklevel=6)


def _check_coverage(path: Path, weights: Mapping[str, Floats | None]) -> None:
    missing = [name for name, each in weights.items() if each is None]
    if len(missing) == len(weights):
        raise FormatError(f"{quoted(path)} names none of this model's matrices; it was made for another model")
    # llama-imatrix leaves out the first and last matrices, unless it is asked for them.
    if missing := [name for name in missing if name.startswith("blk.")]:
        message = f"{quoted(path)} has no importance for {len(missing)} tensors, such as {quoted(missing[0])}"
        warnings.warn(f"{message}; they are quantized without", stacklevel=4)


def _check_fits_f16(name: str, tensor: Tensor) -> None:
    """Block formats report what they cannot hold, but a cast to f16 gives an infinity."""
    bits = materialize(tensor.astype("f16"), lasting=False).numpy().view("i2")  # NumPy is slow on 16-bit floats
    if bits.max(initial=0) >= 0x7C00 or bits.view("u2").max(initial=0) >= 0xFC00:  # infinity and NaN, of each sign
        raise RangeError(f"the tensor {quoted(name)} holds a NaN or a number too large for f16; choose bf16 or f32")


def _main_type(tensors: Mapping[str, Tensor]) -> str:
    elements: Counter[str] = Counter()
    for tensor in tensors.values():
        elements[tensor.dtype.name] += math.prod(tensor.shape)
    return max(elements, key=elements.__getitem__, default="f32")


def _read(source: Location, mix: str | None, to_run: bool) -> ModelFile:
    found = find(source)
    model = _read_found(found, mix, to_run)
    found = found if isinstance(found, StoredModel) else found.absolute()
    metadata, paths, own = model.metadata, tuple(each.absolute() for each in model.paths), model.mmproj
    as_loaded = stamps(paths)

    def tower() -> ModelFile:  # it does not refer to `model`, which would keep the file mapped
        if stamps(paths) != as_loaded:
            raise TextOnlyError(f"this model takes only text: {quoted(paths[0].name)} has changed since it was loaded")
        stored = found.layers.get("projector") if isinstance(found, StoredModel) else None
        file = read_mmproj(stored[-1]) if stored else own() if own else find_tower(metadata, paths[0])
        return completed(file, partial(_read_found, found, mix, to_run))

    return replace(model, mmproj=tower)


def _read_found(found: Path | StoredModel, mix: str | None, to_run: bool) -> ModelFile:
    path = found.path if isinstance(found, StoredModel) else found
    if os.path.isdir(path):
        return read_checkpoint(path, mix if mix in ("f32", "bf16") else "f16")
    file = GGUF(path)
    name, role = file.metadata.get("general.architecture"), file.metadata.get("general.type")
    if role == "adapter":
        remedy = "load its base model, and give this with --lora or lora=" if to_run else "it is used as it is"
        raise UnsupportedError(f"{quoted(path)} is an adapter, not a model; {remedy}")
    if to_run and (role == "mmproj" or name == "clip"):
        raise UnsupportedError(f"{quoted(path)} is an image or audio projector; give the language model's own file")
    if not isinstance(name, str):
        raise FormatError(f"{quoted(path)} is not a model: it has no general.architecture")
    metadata, tensors = from_ollama(file.metadata, file.tensors) if to_run else (file.metadata, file.tensors)
    if to_run:
        architecture(metadata["general.architecture"])
    whole = path.absolute()
    own = (lambda: read_ollama_tower(GGUF(whole))) if to_run and has_tower(file) else None
    if not isinstance(found, StoredModel):
        return ModelFile(metadata, tensors, paths=file.paths, mmproj=own)
    if found.adapters and not to_run:
        raise UnsupportedError(
            f"this model has an adapter, which a converted file would lack; convert {quoted(path)} by that path, "
            f"and load the result with --lora {quoted(found.adapters[0])}"
        )
    adapters = tuple(read_lora(path, str(path), path.stem, 1.0) for path in found.adapters)
    return ModelFile(found.metadata(metadata), tensors, adapters, file.paths, mmproj=own)
