"""Every op again, with the same numbers behind other strides. Faults with views tend to be one op's alone."""

from dataclasses import dataclass, fields, replace

import numpy as np
import pytest

from ggjit import conformance, ops
from ggjit.conformance import Level
from ggjit.conformance.formats import SCALARS
from ggjit.conformance.inputs import Input


def transposed(array):
    return np.ascontiguousarray(array.T), lambda x: x.T


def sliced(array):
    """Every axis is cut out of a longer one, and the last is taken backwards in steps. The rest is all ones in bits."""
    key = (*(slice(1, 1 + size) for size in array.shape[:-1]), slice(2 * array.shape[-1], 0, -2))
    stored = np.empty((*(size + 2 for size in array.shape[:-1]), 2 * array.shape[-1] + 1), array.dtype)
    stored.view(np.uint8)[...] = 255
    stored[key] = array
    return stored, lambda x: x[key]


@dataclass(frozen=True)
class Moved(Input):
    how: object = None

    def make(self, rng, device, any_bits):
        tensor, array = super().make(rng, device, any_bits)
        if self.dtype not in SCALARS or not array.ndim:
            return tensor, array
        stored, look = self.how(array)
        return look(ops.from_bytes(stored.tobytes(), self.dtype, stored.shape, device)), array


def failures(device, op, how):
    def moved(x):
        return Moved(**{field.name: getattr(x, field.name) for field in fields(x)}, how=how)

    cases = [case for case in conformance.select(Level.QUICK, op) if not case.raises and case.inputs]
    # The first case of each op whose operands all have elements, and its last.
    whole = [case for case in cases if all(0 not in x.shape for x in case.inputs)]
    chosen = [replace(case, inputs=tuple(map(moved, case.inputs))) for case in (whole[0], whole[-1])]
    return [f"{each.case}: {each.failure}" for each in conformance.sweep(device, chosen) if each.failure]


OPS = sorted({case.op for case in conformance.select(Level.QUICK) if case.inputs})


@pytest.mark.parametrize("op", OPS)
@pytest.mark.parametrize("how", [transposed, pytest.param(sliced, marks=pytest.mark.exhaustive)])
def test_on_the_cpu(op, how):
    assert not failures("cpu", op, how)


@pytest.mark.exhaustive
@pytest.mark.parametrize("op", OPS)
@pytest.mark.parametrize("how", [transposed, sliced])
def test_on_gpus(gpu, op, how):
    assert not failures(gpu, op, how)
