"""Which layers have a sliding window, and which RoPE, in models where only some do."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from ggjit.errors import UnsupportedError
from ggjit.runtime.model_loader import Weights
from ggjit.weights import mapping
from ggjit.weights.mapping import Settings

SIZE, PATTERN = "attention.sliding_window", "attention.sliding_window_pattern"


def periodic(period: int, depth: int) -> list[bool]:
    """Whether each layer slides: all but the last of each period do. With a period of 0, all do."""
    return [not period or (number + 1) % period > 0 for number in range(depth)]


def sliding_layers(
    config: Settings, default: Sequence[bool], full: str = "full_attention", sliding: str = "sliding_attention"
) -> list[bool]:
    """What a checkpoint's `layer_types` say of each layer, given its names for the two kinds."""
    kinds = config.get("layer_types")
    if kinds is None:
        return list(default)
    if not isinstance(kinds, list) or len(kinds) != len(default) or any(kind not in (full, sliding) for kind in kinds):
        raise config.invalid("layer_types", kinds, f"{full!r} or {sliding!r} for each of {len(default)} layers")
    return [kind == sliding for kind in kinds]


def window_settings(config: Settings, slides: list[bool], default: int | None = None) -> dict[str, Any]:
    return {SIZE: config.count("sliding_window", default), PATTERN: slides} if any(slides) else {}


def periodic_settings(config: Settings, depth: int, period: int) -> dict[str, Any]:
    """For an architecture with a default period. The pattern is written even if no layer slides."""
    return {SIZE: config.count("sliding_window"), PATTERN: sliding_layers(config, periodic(period, depth))}


def rope_of_each_kind(config: Settings, head: int, full_base: float, sliding_base: float) -> dict[str, Any]:
    """Newer configs have a section for each kind of layer. In older ones, the usual keys are for the full layers."""
    sections = config.section("rope_parameters")
    for key in sections.values.keys() - {"full_attention", "sliding_attention"}:
        if sections.get(key) is not None:
            raise UnsupportedError(f"{sections.origin} has {key!r:.80}, not full_attention or sliding_attention")
    sliding = sections.section("sliding_attention")
    mapping.rope_type(sliding)
    full = {**sections.section("full_attention").values, **config.section("rope_scaling").values}
    if config.section("rope_scaling").get("type"):
        full["rope_type"] = config.section("rope_scaling").get("rope_type", full["type"])
    Settings(full, config.origin).choice("rope_type", "default", "linear", "yarn")
    for section in (sliding, Settings(full, config.origin)):
        section.choice("partial_rotary_factor", 1)
    of_full = replace(config, values={**config.values, "rope_scaling": full, "rope_parameters": None})
    base = sliding.number("rope_theta", sliding_base)
    return {**mapping.rope(of_full, head, full_base)[0], "rope.freq_base_swa": base}


def layer_windows(weights: Weights, period: int = 1, window: int | None = None) -> dict[str, int]:
    """Each layer's window by name, or 0. A file has a flag for each layer or a period; the arguments are defaults."""
    settings = weights.settings
    depth, slides = settings.count("block_count"), settings.get(PATTERN)
    if isinstance(slides, bool):  # the flags all agree
        slides = [slides] * depth
    elif not isinstance(slides, list):
        slides = periodic(settings.count(PATTERN, period, least=0), depth)
    if len(slides) != depth or any(each not in (False, True) for each in slides):
        raise settings.invalid(PATTERN, slides, f"a period, or a flag for each of the {depth} layers")
    size = settings.count(SIZE, window, least=int(window != 0)) if any(slides) else 0
    return {f"blk.{number}": size if each else 0 for number, each in enumerate(slides)}
