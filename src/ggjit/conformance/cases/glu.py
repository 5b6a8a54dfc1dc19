"""The gated activations."""

from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from ggjit import ops
from ggjit.conformance.case import FULL, QUICK, TINY, Case, Near, computed
from ggjit.conformance.cases.unary import EXTREMES, gelu, gelu_erf, near, sigmoid
from ggjit.conformance.formats import Array
from ggjit.conformance.gradients import differentiated
from ggjit.conformance.inputs import ODD, Input, normal


def _swiglu_oai(gate: Array, up: Array, alpha: float = 1.702, limit: float = 7.0) -> Near:
    gate = np.minimum(gate, limit)
    return near(gate * sigmoid(alpha * gate) * (np.clip(up, -limit, limit) + 1), -alpha * gate)


def _swiglu_clamp(gate: Array, up: Array, limit: float = 7.0) -> Near:
    gate = np.minimum(gate, limit)
    return near(gate * sigmoid(gate) * np.clip(up, -limit, limit))


GATED: dict[str, Callable[..., Near]] = {
    "REGLU": lambda gate, up: near(np.maximum(gate, 0) * up),
    "GEGLU": gelu,
    "GEGLU_ERF": gelu_erf,
    "GEGLU_QUICK": lambda gate, up: near(gate * sigmoid(1.702 * gate) * up, -1.702 * gate),
    "SWIGLU": lambda gate, up: near(gate * sigmoid(gate) * up),
    "SWIGLU_OAI": _swiglu_oai,
    "SWIGLU_CLAMP": _swiglu_clamp,
}
OPTIONS: dict[str, dict[str, Any]] = {"SWIGLU_OAI": {"alpha": 0.5, "limit": 2.0}, "SWIGLU_CLAMP": {"limit": 2.5}}


def _halved(split: Callable[..., Near]) -> Callable[..., Near]:
    def fused(x: Array, swapped: bool = False, **options: float) -> Near:
        return split(*np.split(x, 2, -1)[:: -1 if swapped else 1], **options)

    return fused


def cases() -> Iterator[Case]:
    wide = normal(4)
    for name, split in GATED.items():
        op, fused, options = getattr(ops, name.lower()), _halved(split), OPTIONS.get(name, {})
        for swapped in (False, True):
            yield computed(name, TINY, op, fused, Input((3, 74), fill=wide), swapped=swapped, **options)
        yield computed(name, TINY, op, fused, Input((0, 8)))
        yield computed(name, QUICK, op, fused, Input((5, 8198), fill=wide))
        # Sliced, these are the same kernel as the halves of one tensor.
        yield computed(name, TINY, op, split, Input(ODD, view="sliced", fill=wide), Input(ODD, fill=wide), **options)
        yield computed(name, TINY, op, split, Input((3, 13), fill=EXTREMES), Input((3, 13), view="sliced"))
        yield computed(name, FULL, op, split, Input(ODD, "f16", "transposed", wide), Input(ODD, "f16"), gives="f16")
        yield computed(name, FULL, op, fused, Input((2, 3, 74), "bf16", fill=wide), gives="bf16", swapped=True)
    yield computed("SWIGLU", FULL, ops.swiglu, GATED["SWIGLU"], Input(ODD, "f16"), Input(ODD))
    yield differentiated("SWIGLU", FULL, ops.swiglu, _halved(GATED["SWIGLU"]), Input((3, 10), fill=wide), swapped=True)
