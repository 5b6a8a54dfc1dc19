"""Sliding windows in some layers, for architectures in which llama.cpp has none. It ignores these keys there."""

from collections.abc import Sequence
from typing import Any

from ggjit.models.mapping import Config
from ggjit.models.weights import Weights

SIZE, PATTERN = "attention.sliding_window", "attention.sliding_window_pattern"


def sliding_layers(config: Config, default: Sequence[bool], full: str, sliding: str) -> list[bool]:
    """What a checkpoint's `layer_types` say of each layer, given its names for the two kinds."""
    kinds = config.get("layer_types")
    if kinds is None:
        return list(default)
    if not isinstance(kinds, list) or len(kinds) != len(default) or any(kind not in (full, sliding) for kind in kinds):
        raise config.invalid("layer_types", kinds, f"{full!r} or {sliding!r} for each of {len(default)} layers")
    return [kind == sliding for kind in kinds]


def window_settings(config: Config, slides: list[bool], default: int | None = None) -> dict[str, Any]:
    return {SIZE: config.count("sliding_window", default), PATTERN: slides} if any(slides) else {}


def layer_windows(weights: Weights) -> dict[str, int]:
    """By each layer's name; 0 for none."""
    settings = weights.settings
    depth, pattern = settings.count("block_count"), settings.get(PATTERN, False)
    slides = pattern if isinstance(pattern, list) else [pattern] * depth
    if len(slides) != depth or not all(isinstance(each, bool) for each in slides):
        raise settings.invalid(PATTERN, pattern, f"true or false for each of {depth} layers")
    return {f"blk.{number}": settings.count(SIZE) if each else 0 for number, each in enumerate(slides)}
