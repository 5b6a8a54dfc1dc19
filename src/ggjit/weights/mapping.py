"""How an architecture maps a Hugging Face checkpoint to GGUF's settings and tensor names."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import numpy.typing as npt

from ggjit.errors import FormatError, UnsupportedError
from ggjit.ops import Tensor, concat

MAX_LAYERS = 1 << 10
MAX_TABLE_ROWS = (1 << 31) - 1  # of PER_LAYER_TABLE, which may be one of n-grams
MAX_HEADS = 1 << 10
MAX_HEAD_SIZE = 1 << 11
TABLE, OUTPUT = "token_embd.weight", "output.weight"
PER_LAYER_TABLE = "per_layer_token_embd.weight"
LONGROPE = ("rope_factors_short.weight", "rope_factors_long.weight")
_YARN_KEYS = {"attention_factor": "attn_factor", "beta_fast": "beta_fast", "beta_slow": "beta_slow"}
_MIN_F32, _MAX_F32 = float(np.finfo(np.float32).tiny), float(np.finfo(np.float32).max)

Transform = Callable[[Tensor], Tensor]
Computed = dict[str, npt.NDArray[np.float32]]


@dataclass(frozen=True)
class Settings:
    """Settings from a config.json or from GGUF metadata, checked as they are read. A null counts as absent."""

    values: Mapping[str, Any]
    origin: str = "config.json"  # how messages name it
    read: set[str] = field(default_factory=set, compare=False)  # the keys that have been looked up
    layer: int | None = None  # in a layer's settings, a list with a value for each layer gives that layer's

    def with_defaults(self, defaults: Mapping[str, Any]) -> Settings:
        """For the keys that are absent, but not for those that are null."""
        return replace(self, values={**defaults, **self.values})

    def unread(self) -> list[str]:
        return [key for key, value in self.values.items() if key not in self.read and value is not None]

    def get(self, key: str, default: Any = None) -> Any:
        self.read.add(key)
        value = self.values.get(key)
        return default if value is None else value

    def of_layer(self, key: str, default: Any = None) -> Any:
        value = self.get(key, default)
        if self.layer is None or not isinstance(value, list):
            return value
        if len(value) != (depth := self.values["block_count"]):
            raise self.invalid(key, value, f"one value, or one for each of the {depth} layers")
        return value[self.layer]

    def count(self, key: str, default: int | None = None, most: int = (1 << 31) - 1, least: int = 1) -> int:
        value = self.of_layer(key, default)
        if isinstance(value, float) and value.is_integer():  # JSON has one kind of number, and some writers give 8192.0
            value = int(value)
        if isinstance(value, list) and len(value) > 1 and all(type(each) is int for each in value):
            raise self.invalid(key, value, "one integer: ggjit lacks such a model in which it differs between layers")
        if isinstance(value, bool) or not isinstance(value, int) or not least <= value <= most:
            raise self.invalid(key, value, f"an integer from {least} to {most:,}")
        return int(value)

    def number(self, key: str, default: float | None = None) -> float:
        value = self.of_layer(key, default)
        if isinstance(value, bool) or not isinstance(value, int | float) or not _MIN_F32 <= value <= _MAX_F32:
            raise self.invalid(key, value, "a positive number that f32 can hold")
        return float(value)

    def optional_number(self, key: str) -> float:
        """A positive number, or 0 where the key is absent or 0."""
        return self.number(key) if self.of_layer(key) else 0.0

    def expect(self, key: str, used: float) -> None:
        """Refuses a value other than the one that the architecture always uses. To llama.cpp, 0 means unset."""
        if not is_unset_or_near(value := self.get(key, 0), used):
            raise UnsupportedError(f"{self.origin} sets {key} to {value!r:.80}, and ggjit supports only {used:g}")

    def flag(self, key: str, default: bool = False) -> bool:
        value = self.of_layer(key, default)
        if value not in (False, True):
            raise self.invalid(key, value, "true or false")
        return bool(value)

    def texts(self, key: str, most: int) -> list[str]:
        value = self.get(key, [])
        values = [value] if isinstance(value, str) else value
        if not isinstance(values, list) or len(values) > most or not all(isinstance(each, str) for each in values):
            raise self.invalid(key, value, f"a list of at most {most:,} texts")
        return values

    def section(self, key: str) -> Settings:
        value = self.get(key, {})
        if not isinstance(value, dict):
            raise self.invalid(key, value, "an object")
        return Settings(value, f"{key} in {self.origin}")

    def choice(self, key: str, *supported: Any) -> Any:
        """An option that changes the arithmetic. Absent, it is the first of `supported`; any other is refused."""
        value = self.get(key, supported[0])
        if value not in supported:
            options = ", ".join(map(repr, supported))
            raise UnsupportedError(f"{self.origin} sets {key} to {value!r:.80}, and ggjit supports only {options}")
        return value

    def invalid(self, key: str, value: object, wanted: str) -> FormatError:
        if value is None:
            return FormatError(f"{self.origin} lacks {key}")
        return FormatError(f"{key} in {self.origin} is {value!r:.80}, but must be {wanted}")


def is_unset_or_near(value: object, wanted: float) -> bool:
    return isinstance(value, int | float) and (not value or math.isclose(value, wanted, rel_tol=1e-6))


@dataclass(frozen=True)
class TensorRule:
    """The rule that makes one GGUF tensor from checkpoint tensors. Rules with one name are alternatives."""

    name: str
    source: str | tuple[str, ...]
    shape: tuple[int, ...]  # that each source must have
    transform: Callable[..., Tensor] | None = None  # from the sources to the GGUF tensor
    optional: bool = False
    mxfp4: bool = False  # its two sources are the codes and the exponents of one tensor of `shape`
    last: tuple[int, ...] | None = None  # the shape of the last source, if it differs
    indices: bool = False  # it holds integers, which GGUF has as I32

    @property
    def sources(self) -> tuple[str, ...]:
        return (self.source,) if isinstance(self.source, str) else self.source

    def shape_of(self, source: str) -> tuple[int, ...]:
        return self.last if self.last and source == self.sources[-1] else self.shape


@dataclass(frozen=True)
class CheckpointMapping:
    """One checkpoint in GGUF's terms. A stored tensor that is neither used nor ignored is an error."""

    settings: Mapping[str, Any]  # metadata, less the architecture's prefix; "vocab_size" is required
    weights: Sequence[TensorRule]
    computed: Computed = field(default_factory=dict)  # tensors that settings give rise to
    ignored: Sequence[str] = ()  # glob patterns
    nextn: CheckpointMapping | None = None  # what a multi-token prediction layer adds, if the checkpoint has all of it
    architecture: str = ""  # GGUF's name, where one class of transformers' has several
    stored_settings: Mapping[str, str] = field(default_factory=dict)  # each with the I64 tensor that gives its list


@dataclass(frozen=True)
class Architecture:
    """What a file in `models/` declares, beside its `load` function."""

    architecture: str  # GGUF's name for it
    classes: Mapping[str, str]  # transformers' class names, each with its model_type
    map_checkpoint: Callable[[Settings], CheckpointMapping]
    quant_methods: tuple[str, ...] = ()  # of a quantization_config, whose tensors `map_checkpoint` accounts for
    gemma4_tokenizer: bool = False  # whether GGUF calls its character-level BPE "gemma4", and not SentencePiece


def text_config(config: Settings) -> Settings:
    """The settings of the language model, which a multimodal checkpoint keeps in a section."""
    return replace(config.section("text_config"), read=config.read) if config.get("text_config") else config


def linear(
    name: str, source: str, shape: tuple[int, int], bias: bool = False, transform: Transform | None = None
) -> list[TensorRule]:
    """The weight of a linear layer, (outputs, inputs), and its bias if it has one."""
    weight = TensorRule(f"{name}.weight", f"{source}.weight", shape, transform)
    return [weight, TensorRule(f"{name}.bias", f"{source}.bias", shape[:1], transform)] if bias else [weight]


def with_norm_biases(weights: Sequence[TensorRule]) -> list[TensorRule]:
    """The rules, and a bias for each norm among them."""
    biases = [
        replace(
            each, name=f"{each.name.removesuffix('weight')}bias", source=f"{each.sources[0].removesuffix('weight')}bias"
        )
        for each in weights
        if each.name.endswith("_norm.weight")
    ]
    return [*weights, *biases]


def in_layer(index: int, weights: Sequence[TensorRule], layers: str = "model.layers") -> list[TensorRule]:
    """Adds one layer's prefixes to rules whose names leave them out. `layers` is the checkpoint's prefix."""
    return [
        replace(each, name=f"blk.{index}.{each.name}", source=tuple(f"{layers}.{index}.{x}" for x in each.sources))
        for each in weights
    ]


def in_every_layer(depth: int, weights: Sequence[TensorRule], layers: str = "model.layers") -> list[TensorRule]:
    return [each for index in range(depth) for each in in_layer(index, weights, layers)]


def to_f32(x: Tensor) -> Tensor:
    return x.astype("f32")


def plus_one(weight: Tensor) -> Tensor:
    """For a norm that multiplies by 1 + weight. GGUF stores the sum."""
    return weight.astype("f32") + 1.0


def stacked(*tensors: Tensor) -> Tensor:
    """Along a new first axis."""
    return concat([each[None] for each in tensors])


def pair_halves(heads: int) -> Transform:
    """Reorder each head's rows for RoPE: checkpoints rotate row i with row i + half, and GGUF rotates neighbours."""

    def transform(rows: Tensor) -> Tensor:
        halves = rows.reshape(heads, 2, rows.shape[0] // heads // 2, math.prod(rows.shape[1:]))
        return halves.permute(0, 2, 1, 3).reshape(*rows.shape)

    return transform


def rope(config: Settings, size: int, base: float = 10000.0) -> tuple[dict[str, Any], Computed]:
    """The settings and computed tensors for RoPE in a head of `size` elements.

    Older configs have `rope_theta` beside a `rope_scaling` object, whose kind the oldest call `type`. Newer ones keep
    everything in `rope_parameters`.
    """
    scaling = rope_section(config)
    for key, value in scaling.values.items():
        if isinstance(value, dict):
            raise UnsupportedError(f"{scaling.origin} has settings for {key!r:.80} layers alone, which ggjit lacks")
    if size % 2:
        raise config.invalid("the head size", size, "even")
    base = scaling.number("rope_theta", config.number("rope_theta", base))
    if (kind := rope_type(scaling, "linear", "llama3", "yarn", "longrope")) == "longrope":
        key = "original_max_position_embeddings"
        original = config.count(key, scaling.get(key, config.get("max_position_embeddings")), least=2)
        long, computed = longrope(config, size, original)
        return {**long, "rope.freq_base": base, "rope.scaling.original_context_length": original}, computed

    settings: dict[str, Any] = {"rope.dimension_count": size, "rope.freq_base": base}
    if kind in ("linear", "yarn"):
        settings |= {"rope.scaling.type": kind, "rope.scaling.factor": scaling.number("factor")}
    if kind == "yarn":
        trained = scaling.count("original_max_position_embeddings", config.get("max_position_embeddings"))
        settings["rope.scaling.original_context_length"] = trained
        for theirs, ours in _YARN_KEYS.items():
            if scaling.get(theirs) is not None:
                settings[f"rope.scaling.yarn_{ours}"] = scaling.number(theirs)
        if scaling.number("factor") < 1:  # ggml's gain would be below 1
            settings.setdefault("rope.scaling.yarn_attn_factor", 1.0)
        elif scaling.get("mscale") and scaling.get("mscale_all_dim"):
            step = 0.1 * math.log(scaling.number("factor"))
            gain = (1 + step * scaling.number("mscale")) / (1 + step * scaling.number("mscale_all_dim"))
            settings.setdefault("rope.scaling.yarn_attn_factor", gain)
        if scaling.get("truncate") is not None:
            settings["rope.scaling.yarn_truncate"] = scaling.flag("truncate")
    return settings, {"rope_freqs.weight": _llama3_divisors(scaling, base, size)} if kind == "llama3" else {}


def longrope(config: Settings, size: int, original: int) -> tuple[dict[str, Any], Computed]:
    """`rope` for a config with two divisors of each frequency: for contexts up to `original`, and for longer ones."""
    scaling = rope_section(config)
    plain = Settings({"rope_theta": scaling.get("rope_theta", config.get("rope_theta"))}, config.origin)
    factor = scaling.number("factor", config.count("max_position_embeddings", original) / original)
    gain = math.sqrt(1 + math.log(max(factor, 1), original))
    settings = {**rope(plain, size)[0], "rope.scaling.attn_factor": scaling.number("attention_factor", gain)}

    def divisors(key: str) -> npt.NDArray[np.float32]:
        values = scaling.get(key)
        if not isinstance(values, list) or len(values) != size // 2:
            raise scaling.invalid(key, values, f"a list of {size // 2} numbers")
        return np.array([Settings({key: value}, scaling.origin).number(key) for value in values], np.float32)

    return settings, dict(zip(LONGROPE, map(divisors, ("short_factor", "long_factor")), strict=True))


def rope_type(section: Settings, *supported: str) -> Any:
    return section.choice("rope_type" if section.get("rope_type") else "type", "default", *supported)


def rope_section(config: Settings) -> Settings:
    """The config's RoPE section, with the original context and YaRN's factor filled in as transformers does."""
    section = config.section("rope_scaling" if config.get("rope_scaling") else "rope_parameters")
    kind, key = section.get("rope_type", section.get("type")), "original_max_position_embeddings"
    if kind not in ("llama3", "yarn") or config.get("max_position_embeddings") is None:
        return section
    context = config.count("max_position_embeddings")
    original = config.count(key, section.count(key, context))
    factor = section.get("factor", context / original if kind == "yarn" else None)
    return Settings({**section.values, key: original, "factor": factor}, section.origin)


def mrope_sections(config: Settings, default: list[int]) -> dict[str, Any]:
    """The setting for how many pairs each of M-RoPE's positions turns."""
    rope = rope_section(config)
    sections = rope.get("mrope_section", default)
    if not isinstance(sections, list) or len(sections) > 4 or not all(type(n) is int and n >= 0 for n in sections):
        raise rope.invalid("mrope_section", sections, "a list of up to four counts")
    return {"rope.dimension_sections": [*sections, 0, 0, 0, 0][:4]}


def _llama3_divisors(scaling: Settings, base: float, size: int) -> npt.NDArray[np.float32]:
    """What each frequency is divided by: 1 if it turned often in the original context, `factor` if seldom."""
    few, many = scaling.number("low_freq_factor", 1.0), scaling.number("high_freq_factor", 4.0)
    if many < few:
        raise scaling.invalid("high_freq_factor", many, "at least low_freq_factor")
    frequencies = base ** -(np.arange(0, size, 2) / size)  # radians a token
    turns = frequencies * scaling.count("original_max_position_embeddings", 8192) / (2 * math.pi)
    kept = np.interp(turns, [few, many], [0.0, 1.0])
    return np.asarray(1 / (kept + (1 - kept) / scaling.number("factor", 8.0)), np.float32)
