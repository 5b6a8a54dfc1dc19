"""A variant as settings and arrays that a test can change, write as a GGUF file, and compute with in NumPy."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np

import ggjit as gg
from ggjit.weights.convert import open_model
from support import numpy_llama, variants


@dataclass
class Edited:
    folder: Path
    metadata: dict
    arrays: dict

    @staticmethod
    def of(folder, name="llama3", **settings):
        file = open_model(variants.build(folder, name))
        own = {f"{file.metadata['general.architecture']}.{key}": value for key, value in settings.items()}
        return Edited(folder, {**file.metadata, **own}, {key: x.numpy().copy() for key, x in file.tensors.items()})

    def load(self, matrices="f32", **options):
        if not (path := self.folder / f"{matrices}.gguf").exists():
            tensors = {key: gg.tensor(x, matrices if x.ndim > 1 else "f32") for key, x in self.arrays.items()}
            gg.save_gguf(path, tensors, self.metadata)
        return gg.load(path, **{"device": "cpu", "threads": 1, "cache_type": "f16", **options})

    def logits(self, ids, **options):
        return numpy_llama.logits(self.metadata, self.arrays, ids, **options)


def assert_follows(answer, prompt, logits, tolerance):
    """Each token of an answer has the log-probability that `logits(ids)` gives it, from all the ids before it."""
    assert answer.logprobs
    for count, chosen in enumerate(answer.logprobs):
        row = logits(prompt + answer.tokens[:count])[-1]
        assert abs(chosen.logprob - (row[chosen.token] - np.logaddexp.reduce(row))) < tolerance, count
