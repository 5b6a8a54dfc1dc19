"""A model's own sampling settings, which apply wherever the caller gives none."""

import math
import warnings
from collections.abc import Iterable, Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from ggjit.errors import ArgumentError, FormatError
from ggjit.sampling.options import Sampling, read_order
from ggjit.text.tokenizers.vocabulary import read_list
from ggjit.weights.generation_config import PREFIX, SAME_NAMES, SUPPRESSED, SUPPRESSED_FIRST

_OPTIONS = {
    "temp": "temperature",
    "sequence": "samplers",
    "penalty_repeat": "repeat_penalty",
    "penalty_last_n": "repeat_last_n",
    "penalty_present": "presence_penalty",
    "penalty_freq": "frequency_penalty",
} | {name: name for name in SAME_NAMES}
_OFF_AT_ONE = ("num_beams", "guidance_scale")  # any other setting is off at 0
# A temperature of 0 is greedy, whatever else the model recommends.
_GREEDY: dict[str, Any] = {"typical_p": 1.0, "xtc_probability": 0.0, "dynatemp_range": 0.0, "samplers": None}


class ModelDefaults:
    def __init__(self, metadata: Mapping[str, Any], vocab_size: int) -> None:
        def listed(key: str, kind: type) -> list[Any]:
            return read_list(metadata, key, kind) if key in metadata else []

        settings = {key.removeprefix(PREFIX): value for key, value in metadata.items() if key.startswith(PREFIX)}
        self._sampling, lacking = Sampling(), list[str]()
        for name in settings.keys() & _OPTIONS.keys():
            value = settings[name]
            if isinstance(value, float):  # 0.6 is stored as an f32, and should sample as the caller's 0.6 does
                value = int(value) if value.is_integer() else float(str(np.float32(value)))
            if name == "temp" and isinstance(value, int | float):
                value = max(value, 0)  # llama.cpp is greedy at 0 or less
            try:
                if name == "sequence":
                    value, lacking = read_order(value)
                    value = value or None
                self._sampling = replace(self._sampling, **{_OPTIONS[name]: value})
            except ArgumentError as error:
                raise FormatError(f"the model's {PREFIX}{name} cannot be used: {error}") from None
        self._stop = [text for text in listed(PREFIX + "stop_strings", str) if text]
        self._banned = {token: -math.inf for token in listed(SUPPRESSED, int) if 0 <= token < vocab_size}
        self.banned_first = [token for token in listed(SUPPRESSED_FIRST, int) if 0 <= token < vocab_size]
        others = sorted(settings.keys() - {*_OPTIONS, "stop_strings"})
        if lacking := lacking + [name for name in others if settings[name] != (name in _OFF_AT_ONE)]:
            names = ", ".join(map(repr, lacking[:20]))
            warnings.warn(f"the model recommends sampling with {names:.400}, which ggjit lacks", stacklevel=2)

    def sampling(self, **given: Any) -> Sampling:
        """An option that is None is left to the model. A bias of the caller's lifts the model's ban on its token."""
        given = {name: value for name, value in given.items() if value is not None}
        sampling = replace(self._sampling, **given)
        if not sampling.temperature:
            sampling = replace(sampling, **{name: off for name, off in _GREEDY.items() if name not in given})
        return replace(sampling, logit_bias=self._banned | sampling.bias()) if self._banned else sampling

    def stop(self, given: str | Iterable[str] | None) -> str | Iterable[str]:
        return self._stop if given is None else given
