"""Rotary positions, as a file's settings describe them."""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from ggjit import ops
from ggjit.ops import Tensor
from ggjit.runtime.model_loader import Weights, original_context
from ggjit.runtime.network import Batch
from ggjit.weights.mapping import LONGROPE, Settings


@dataclass(frozen=True)
class Rotary:
    options: Mapping[str, Any]  # of `ops.rope`
    _placed: dict[str, Mapping[str, Any]] = field(default_factory=dict)  # the options, with tensors on each device
    sections: tuple[int, ...] = ()  # the pairs that each of M-RoPE's positions turns

    @staticmethod
    def load(weights: Weights, head_size: int, mode: str, base: float = 10000.0, truncate: bool = True) -> Rotary:
        """`base` and YaRN's `truncate` are for a file that does not give them."""
        settings = weights.settings
        size = settings.count("rope.dimension_count", head_size, most=head_size)
        if size % 2:
            raise settings.invalid("rope.dimension_count", size, "even")
        options = {"n_dims": size, "mode": mode, "freq_base": settings.number("rope.freq_base", base)}
        if "rope_freqs.weight" in weights:
            options["freq_factors"] = weights.vector("rope_freqs.weight", size // 2)
        elif any(name in weights for name in LONGROPE):
            short, long = (weights.find(name, size // 2).astype("f32").numpy() for name in LONGROPE)
            factors = np.stack([long, short]) if weights.short_context else short  # by `Batch.short`
            options["freq_factors"] = weights.copy(ops.tensor(factors))
        sections = settings.get("rope.dimension_sections", ())
        sections = tuple(sections) if isinstance(sections, list | tuple) else (sections,) * 4
        return Rotary(options | _scaling(settings, truncate), sections=sections)

    @staticmethod
    def sliding(settings: Settings, size: int, base: float) -> Rotary:
        """For sliding layers that have a RoPE of their own, which is never scaled. `size` and `base` are defaults."""
        size = settings.count("rope.dimension_count_swa", size, most=size)
        if size % 2:
            raise settings.invalid("rope.dimension_count_swa", size, "even")
        return Rotary({"n_dims": size, "mode": "neox", "freq_base": settings.number("rope.freq_base_swa", base)})

    def changed(self, **options: Any) -> Rotary:
        return Rotary({**self.options, **options}, sections=self.sections)

    def for_batch(self, batch: Batch) -> Rotary:
        """With LongRoPE, it gives each token the factors of its own sequence."""
        if batch.short is None or "freq_factors" not in self.options:
            return self
        if "rope_factors" not in batch.derived:
            batch.derived["rope_factors"] = ops.get_rows(self._options_for(batch.short)["freq_factors"], batch.short)
        return self.changed(freq_factors=batch.derived["rope_factors"])

    def in_batch(self, x: Tensor, batch: Batch) -> Tensor:
        """Rotates a row for each token. With M-RoPE, an image's tokens have their places in its grid."""
        if not (batch.images and batch.images.mrope and batch.grid_positions is not None):
            return self.for_batch(batch)(x, batch.positions)
        sections, pairs = self.sections, self.options["n_dims"] // 2
        if batch.images.mrope == "imrope" and [type(each) for each in sections[1:3]] == [int, int]:
            # Time turns every pair that the other two leave.
            dealt = [min(count, -(-pairs // 3)) for count in (pairs, *sections[1:3])]
            sections = (*dealt, max(pairs - sum(dealt), 0))
        return self.for_batch(batch).changed(mode=batch.images.mrope, sections=sections)(x, batch.grid_positions)

    def __call__(self, x: Tensor, positions: Tensor) -> Tensor:
        return ops.rope(x, positions, **self._options_for(x))

    def _options_for(self, x: Tensor) -> Mapping[str, Any]:
        if x.device not in self._placed:
            there = {
                name: each.to(x._ref.node.device) for name, each in self.options.items() if isinstance(each, Tensor)
            }
            self._placed[x.device] = {**self.options, **there}
        return self._placed[x.device]


def _scaling(settings: Settings, truncate: bool) -> dict[str, Any]:
    kind = settings.choice("rope.scaling.type", "linear", "none", "yarn", "longrope")
    key = "rope.scaling.factor" if settings.get("rope.scaling.factor") else "rope.scale_linear"
    factor = settings.number(key) if settings.get(key) and kind != "none" else 1.0
    options = {"freq_scale": 1 / factor, "attn_factor": settings.number("rope.scaling.attn_factor", 1.0)}
    if kind != "yarn":
        return options
    usual = 1 + 0.1 * math.log(factor)  # the gain that `rope` applies by itself
    if usual <= 0:
        raise settings.invalid(key, factor, "large enough for YaRN's gain to be positive")
    return {
        **options,
        "attn_factor": options["attn_factor"] * settings.number("rope.scaling.yarn_attn_factor", usual) / usual,
        "ext_factor": 1.0,
        "n_ctx_orig": original_context(settings),
        "beta_fast": settings.number("rope.scaling.yarn_beta_fast", 32.0),
        "beta_slow": settings.number("rope.scaling.yarn_beta_slow", 1.0),
        "truncate": settings.flag("rope.scaling.yarn_truncate", truncate),
    }
