"""Puts a PEFT adapter's matrices under GGUF's names and layouts, by the rules that map its model's checkpoint.

A rule's transform is written for whole matrices. Run on row and column numbers instead, it tells where each row and
column goes, and that is all that a low-rank pair needs.
"""

from __future__ import annotations

import fnmatch
import functools
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ggjit import ops
from ggjit.dtypes import BlockFormat
from ggjit.errors import Error, FormatError, RangeError, ShapeError, UnsupportedError, quoted
from ggjit.ops import Tensor
from ggjit.ops.core.define import broadcast_to
from ggjit.weights.checkpoint import CONFIG, ModelFile, map_config
from ggjit.weights.lora import MAX_RANK, Adapter, LoraPair, is_finite
from ggjit.weights.mapping import OUTPUT, TABLE, CheckpointMapping, Settings, TensorRule, stacked
from ggjit.weights.peft import PeftAdapter
from ggjit.weights.registry import architecture
from ggjit.weights.sentence_modules import read_modules

Factors = tuple[NDArray[Any], NDArray[Any]]  # whose product is the change to a checkpoint's tensor, as that is stored
Shapes = tuple[tuple[int, ...], ...]
COMPARED_ROWS = 1 << 12  # at a time

# For a GGUF model: the keys of config.json that decide a checkpoint's shapes, each with the GGUF keys that give it.
_CONFIG_KEYS = {
    "hidden_size": "embedding_length",
    "num_attention_heads": "attention.head_count",
    "num_key_value_heads": "attention.head_count_kv",
    "head_dim": "attention.key_length",
    "max_position_embeddings": "context_length",
    "intermediate_size": "feed_forward_length expert_feed_forward_length",
    "n_inner": "feed_forward_length",
    "num_experts num_local_experts n_routed_experts": "expert_count",
    "num_experts_per_tok": "expert_used_count",
    "moe_intermediate_size": "expert_feed_forward_length",
    "shared_expert_intermediate_size": "expert_shared_feed_forward_length",
    "n_shared_experts": "expert_shared_count",
    "first_k_dense_replace": "leading_dense_block_count",
    "n_group": "expert_group_count",
    "topk_group": "expert_group_used_count",
    "kv_lora_rank": "attention.kv_lora_rank",
    "qk_rope_head_dim": "rope.dimension_count",
    "v_head_dim": "attention.value_length_mla attention.value_length",
    "router_hidden_size": "router_hidden_size",
    "full_attention_interval": "full_attention_interval",
    "linear_key_head_dim linear_value_head_dim": "ssm.state_size",
    "linear_num_key_heads": "ssm.group_count",
    "linear_num_value_heads": "ssm.time_step_rank",
}


def map_peft(peft: PeftAdapter, file: ModelFile) -> Adapter:
    errors = []
    for mapping in _mappings(peft, file):
        try:
            pairs, kind = _pairs(peft, mapping(), file), file.metadata["general.architecture"]
            return Adapter(peft.path, peft.source, peft.name, kind, peft.scale, pairs, follows_tie=False)
        except Error as error:
            errors.append(error)
    if _is_checkpoint(file):
        raise errors[0]
    remedy = f"If it is for this model, put the {CONFIG} of the model's checkpoint in the adapter's folder"
    raise type(errors[0])(f"{errors[0]}. {remedy}") from None


def _is_checkpoint(file: ModelFile) -> bool:
    return bool(file.paths) and file.paths[0].is_dir()


def _mappings(peft: PeftAdapter, file: ModelFile) -> Iterator[Callable[[], CheckpointMapping]]:
    """A checkpoint's own. A GGUF file does not say which of its architecture's classes it was, so each is tried."""
    if _is_checkpoint(file):
        modules = read_modules(file.paths[0])
        yield lambda: map_config(modules.transformer, pooled=bool(modules.settings))[1]
        return
    if (peft.path / CONFIG).exists():
        yield lambda: map_config(peft.path)[1]
    own = architecture(file.metadata["general.architecture"]).ARCHITECTURE
    settings = {key.removeprefix(f"{own.architecture}."): value for key, value in file.metadata.items()}

    def mapping(model_type: str) -> CheckpointMapping:
        config = {**_config(Settings(settings, "the model's metadata"), file), "model_type": model_type}
        return own.map_checkpoint(Settings(config, f"the {CONFIG} that the model's metadata implies"))

    yield from (functools.partial(mapping, each) for each in dict.fromkeys(own.classes.values()))


def _config(settings: Settings, file: ModelFile) -> dict[str, Any]:
    config = {
        "vocab_size": file.tensors[TABLE].shape[0] if TABLE in file.tensors else None,
        "num_hidden_layers": settings.count("block_count") - settings.count("nextn_predict_layers", 0, least=0),
        "q_lora_rank": settings.get("attention.q_lora_rank"),
    }
    for keys, sources in _CONFIG_KEYS.items():
        if value := next(filter(None, map(settings.get, sources.split())), None):
            config |= dict.fromkeys(keys.split(), value)
    if "kv_lora_rank" in config:
        whole = settings.count("attention.key_length_mla", config.get("head_dim"))
        config["qk_nope_head_dim"] = whole - settings.count("rope.dimension_count")
    elif settings.get("rope.dimension_count"):
        head = settings.count("embedding_length") // settings.count("attention.head_count")
        config["partial_rotary_factor"] = settings.count("rope.dimension_count") / config.get("head_dim", head)
    if isinstance(recurrent := settings.get("attention.recurrent_layers"), list):
        kinds = ["linear_attention" if each else "full_attention" for each in recurrent]
        config["layer_types"] = kinds[: config["num_hidden_layers"]]
    return config


def _pairs(peft: PeftAdapter, mapping: CheckpointMapping, file: ModelFile) -> dict[str, LoraPair]:
    matrices = [each for each in mapping.weights if len(each.shape) > 1 and not each.mxfp4]
    rules = {(each.name, each.sources): each for each in reversed(matrices)}  # of alternatives, the first
    by_source = {source: rule for rule in rules.values() for source in rule.sources}
    tensors: dict[str, list[str]] = defaultdict(list)  # of each module
    for source in by_source:
        tensors[source.rpartition(".")[0].removeprefix("model.")].append(source)

    def sources(module: str) -> list[str]:
        """Each class that the model was wrapped in adds a prefix."""
        parts = module.replace(".base_layer", "").split(".")
        if found := next(filter(None, (tensors.get(".".join(parts[at:])) for at in range(len(parts)))), None):
            return found
        raise FormatError(
            f"the adapter {quoted(peft.path)} changes {quoted(module)}, which the model lacks; "
            "it may have been made for another model"
        )

    layouts, factors = functools.cache(_layout), dict[str, Factors]()
    for module in peft.halves:
        # Such as a vision tower, which changes nothing for text.
        if not any(fnmatch.fnmatchcase(f"{module}.weight", f"*{pattern}") for pattern in mapping.ignored):
            source, both = _factors(peft, module, {each: by_source[each] for each in sources(module)}, layouts)
            if factors.setdefault(source, both) is not both:
                raise FormatError(f"the adapter {quoted(peft.path)} has two pairs for {quoted(source)}")
    if not factors:
        raise UnsupportedError(f"the adapter {quoted(peft.path)} changes only parts of the model that ggjit never runs")
    for module, copy in peft.copies.items():
        _check_copy(peft, module, copy, by_source[sources(module)[0]].name, file.tensors)
    parts: dict[str, list[Factors]] = defaultdict(list)
    for rule in rules.values():
        if not factors.keys().isdisjoint(rule.sources):
            parts[rule.name] += _moved(rule, [factors.get(source) for source in rule.sources], layouts)
    return {
        name: LoraPair(np.concatenate([a for _, a in own], -2), np.concatenate([b for b, _ in own], -1), 1.0, peft.path)
        for name, own in parts.items()
    }


@dataclass(frozen=True)
class _Layout:
    """Where a GGUF tensor's rows and columns come from. The rows of all the sources are numbered in one run."""

    rows: NDArray[Any]  # (*stack, rows)
    columns: NDArray[Any]  # (*stack, columns)
    swapped: bool  # the sources' rows are the tensor's columns


Layouts = Callable[[Callable[..., Tensor] | None, Shapes], _Layout | None]


def _shapes(rule: TensorRule) -> Shapes:
    return tuple(map(rule.shape_of, rule.sources))


def _layout(transform: Callable[..., Tensor] | None, shapes: Shapes) -> _Layout | None:
    """None if the transform does more than move rows and columns."""
    starts = np.cumsum([0, *(np.prod(shape[:-1]) for shape in shapes)])
    rows = [np.arange(*starts[at : at + 2]).reshape(*shape[:-1], 1) for at, shape in enumerate(shapes)]
    if transform is None:
        return _Layout(rows[0][..., 0], np.indices((*shapes[0][:-2], shapes[0][-1]))[-1], False)

    def edges(numbers: Sequence[NDArray[Any]]) -> tuple[NDArray[Any] | None, NDArray[Any] | None]:
        """The result's first column and first row, each only if the last is the same."""
        x = transform(*(broadcast_to(ops.tensor(n + 1.0, "f32"), s) for n, s in zip(numbers, shapes, strict=True)))
        ends = [(x[..., 0], x[..., -1]), (x[..., 0, :], x[..., -1, :])] if x.ndim > 1 else []
        found = [first.numpy() - 1 if np.array_equal(first.numpy(), last.numpy()) else None for first, last in ends]
        return (found[0], found[1]) if found else (None, None)

    if any(each is None or each.any() for each in edges([np.zeros(1)] * len(shapes))):
        return None
    for swapped, (of_rows, of_columns) in enumerate(
        zip(edges(rows), edges([np.arange(shape[-1]) for shape in shapes])[::-1], strict=True)
    ):
        if of_rows is not None and of_columns is not None:
            return _Layout(of_rows.astype(int), of_columns.astype(int), bool(swapped))
    return None


def _factors(peft: PeftAdapter, module: str, rules: Mapping[str, TensorRule], layouts: Layouts) -> tuple[str, Factors]:
    """Which of a module's tensors its pair changes, and how. A module of experts has several, told apart by shape."""
    (a, b), found = peft.halves[module], []
    for source, rule in rules.items():
        *stack, rows, columns = rule.shape_of(source)
        # A table is stored as (inputs, outputs), and so is a matrix that its rule only transposes.
        layout = None if rule.transform is stacked else layouts(rule.transform, _shapes(rule))
        flipped = module in peft.tables or bool(layout and layout.swapped and layout.rows.ndim == len(stack) + 1)
        count, sides = int(np.prod(stack)), (columns, rows) if flipped else (rows, columns)
        if (len(b), a.shape[1]) == sides and len(a) == b.shape[1] and not len(a) % count:
            found.append((source, stack, len(a) // count, flipped))
    if len(found) != 1:
        shapes = " or ".join(str(rule.shape_of(source)) for source, rule in rules.items())
        raise ShapeError(
            f"the adapter {quoted(peft.path)} changes {quoted(module)} by a product of {b.shape} and {a.shape}, "
            f"but the model has {shapes} there; it may have been made for another model"
        )
    ((source, stack, rank, flipped),) = found
    if rank > MAX_RANK:
        raise UnsupportedError(f"{quoted(module)} in {quoted(peft.path)} has rank {rank:,}; the limit is {MAX_RANK:,}")
    target = module.replace(".base_layer", "")
    parameter, listed = f"{target}.{source.rpartition('.')[2]}", peft.config.texts("target_parameters", 1 << 16)
    gain = peft.gain(parameter if stack or f".{parameter}".endswith(tuple(f".{x}" for x in listed)) else target, rank)
    if not is_finite(peft.scale * gain * float(np.abs(b).max())):
        raise RangeError(f"the scale of {quoted(peft.path)} times its alpha is too large for f32")
    b = b.astype(np.float32) * np.float32(gain)
    if stack:  # peft keeps the experts' halves in one matrix each: A by expert and then rank, and B the other way
        a, b = a.reshape(*stack, rank, -1), np.moveaxis(b.reshape(len(b), rank, *stack), (0, 1), (-2, -1))
    return source, (a.swapaxes(-1, -2), b.swapaxes(-1, -2)) if flipped else (b, a)


def _moved(rule: TensorRule, factors: Sequence[Factors | None], layouts: Layouts) -> list[Factors]:
    """The factors of the GGUF tensor's change, given those of each source that has one."""
    if rule.transform is stacked:
        rank, (rows, columns) = max(len(each[1]) for each in factors if each), rule.shape
        left, right = (np.zeros((len(factors), *shape), np.float32) for shape in ((rows, rank), (rank, columns)))
        for number, each in enumerate(factors):
            if each:
                left[number, :, : len(each[1])], right[number, : len(each[1])] = each
        return [(left, right)]
    if (layout := layouts(rule.transform, _shapes(rule))) is None:
        raise UnsupportedError(f"the adapter changes {quoted(rule.sources[0])}, which ggjit cannot adapt")
    moved, start = [], 0
    for shape, each in zip(_shapes(rule), factors, strict=True):
        count, own = int(np.prod(shape[:-1])), layout.rows - start
        start += count
        if each:
            inside, own = (own >= 0) & (own < count), own.clip(0, count - 1)
            left = np.where(inside[..., None], each[0].reshape(count, -1)[own], each[0].dtype.type(0))
            right = each[1].reshape(-1, *each[1].shape[-2:])[own[..., 0] // shape[-2]]
            right = np.take_along_axis(right, layout.columns[..., None, :], -1)
            moved.append((right.swapaxes(-1, -2), left.swapaxes(-1, -2)) if layout.swapped else (left, right))
    return moved


def _check_copy(peft: PeftAdapter, module: str, copy: Tensor, name: str, tensors: Mapping[str, Tensor]) -> None:
    """peft would put this in place of the model's matrix, so it must be the model's, but for rounding."""
    own = tensors.get(name, tensors.get(TABLE)) if name in (TABLE, OUTPUT) else None

    def is_near(own: Tensor, first: int) -> bool:
        ours, theirs = (each[first : first + COMPARED_ROWS].astype("f32").numpy() for each in (own, copy))
        share = 0.5 if isinstance(own.dtype, BlockFormat) else 0.01  # two bits a weight err by a third
        return bool((np.linalg.norm(ours - theirs, axis=1) <= share * np.linalg.norm(theirs, axis=1) + 1e-5).all())

    if own is None or own.shape != copy.shape or not all(is_near(own, at) for at in range(0, len(own), COMPARED_ROWS)):
        raise UnsupportedError(
            f"the adapter {quoted(peft.path)} replaces the whole of {quoted(module)}, which ggjit does not do; "
            "merge the adapter into its model with peft, and load that"
        )
