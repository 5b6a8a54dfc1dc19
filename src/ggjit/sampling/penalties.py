"""The logit bias, and the repetition, presence, frequency and DRY penalties."""

from collections.abc import Container, Mapping, Sequence

import numpy as np
from numpy.typing import NDArray

from ggjit.sampling.dry import Dry
from ggjit.sampling.filters import Logits
from ggjit.sampling.options import Sampling
from ggjit.text import Tokenizer


class Penalties:
    """For one request: the bias, then "penalties" and "dry" if they are among `stages`.

    The presence and frequency penalties cover the answer. The others cover the latest tokens, the prompt's too.
    """

    def __init__(
        self,
        sampling: Sampling,
        stages: Container[str],
        prompt: Sequence[int],
        tokenizer: Tokenizer | None,
        bias: Mapping[int, float],
    ) -> None:
        on, self._window = "penalties" in stages, int(sampling.repeat_last_n)
        self._repeat = np.float32(sampling.repeat_penalty if on and self._window else 1)
        self._presence = presence = float(sampling.presence_penalty) * on
        self._frequency = frequency = float(sampling.frequency_penalty) * on
        self._dry = Dry(sampling, prompt, tokenizer) if "dry" in stages else None
        self._biased = np.fromiter(bias, np.intp, len(bias))
        with np.errstate(over="ignore"):
            self._bias = np.fromiter(bias.values(), np.float32, len(bias))
        self._ids, self._length = np.array(prompt, np.int32), len(prompt)
        # Each token of the answer once, in the order of their first use, and how often it has come.
        self._places: dict[int, int] = {}
        self._used, self._counts = np.zeros(0, np.intp), np.zeros(0, np.float32)
        self.active = bool(bias or self._repeat != 1 or presence or frequency or self._dry)
        self.only_lower = bool(self._repeat >= 1 and presence >= 0 and frequency >= 0 and (self._bias <= 0).all())

    @property
    def ids(self) -> NDArray[np.int32]:
        """The prompt and the answer so far."""
        return self._ids[: self._length]

    def add(self, token: int) -> None:
        if self._length == self._ids.size:
            self._ids = np.pad(self._ids, (0, self._length + 64))
        self._ids[self._length] = token
        self._length += 1
        if self._dry:
            self._dry.add(self.ids)
        if self._presence or self._frequency:
            place = self._places.setdefault(token, len(self._places))
            if place == self._used.size:
                self._used, self._counts = np.pad(self._used, (0, place + 64)), np.pad(self._counts, (0, place + 64))
            self._used[place] = token
            self._counts[place] += 1

    def apply(self, row: Logits) -> None:
        with np.errstate(over="ignore"):
            if self._biased.size:
                row[self._biased] += self._bias
            if self._repeat != 1:
                recent = self.ids[-self._window :] if self._window > 0 else self.ids
                logits = row[recent]
                row[recent] = np.where(logits > 0, logits / self._repeat, logits * self._repeat)
            if count := len(self._places):
                row[self._used[:count]] -= self._counts[:count] * self._frequency + self._presence
            if self._dry:
                self._dry.apply(self.ids, row)
