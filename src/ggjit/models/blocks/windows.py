"""Which layers have a sliding window, in models where only some do."""

from typing import Any

from ggjit.models.mapping import Config

_PATTERN = "attention.sliding_window_pattern"
_KINDS = ("full_attention", "sliding_attention")


def _periodic(period: int, depth: int) -> list[bool]:
    """The last layer of each period sees everything. With a period of 0, none does."""
    return [not period or (number + 1) % period > 0 for number in range(depth)]


def layer_windows(settings: Config, window: int, period: int) -> list[int]:
    """Each layer's window, or 0. A file gives a flag for each layer, or a period, or leaves it at `period`."""
    depth, pattern = settings.count("block_count"), settings.get(_PATTERN)
    if isinstance(pattern, bool):  # the flags all agree
        pattern = [pattern] * depth
    elif not isinstance(pattern, list):
        pattern = _periodic(settings.count(_PATTERN, period, least=0), depth)
    if len(pattern) != depth or any(each not in (False, True) for each in pattern):
        raise settings.invalid(_PATTERN, pattern, f"a period, or a flag for each of the {depth} layers")
    return [window if slides else 0 for slides in pattern]


def window_settings(config: Config, depth: int, period: int) -> dict[str, Any]:
    """A checkpoint's `sliding_window` and `layer_types` in GGUF's terms. `period` is for one without the latter."""
    kinds = config.get("layer_types", [_KINDS[slides] for slides in _periodic(period, depth)])
    if not isinstance(kinds, list) or len(kinds) != depth or any(kind not in _KINDS for kind in kinds):
        raise config.invalid("layer_types", kinds, f"{' or '.join(_KINDS)} for each of the {depth} layers")
    return {"attention.sliding_window": config.count("sliding_window"), _PATTERN: [kind == _KINDS[1] for kind in kinds]}
