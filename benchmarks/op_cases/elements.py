"""Arithmetic, unary ops and gated activations, at the width of a feed-forward layer."""

from collections.abc import Callable, Iterator
from typing import Any

import ggml

import ggjit as gg
from op_cases import Case, random, uniform

WIDTH = 14336
UNARY = (
    "sqr sqrt log sin cos abs sgn neg step tanh elu relu sigmoid gelu gelu_quick gelu_erf silu hardswish hardsigmoid "
    "exp expm1 softplus floor ceil round trunc"
)
NUMBERS = {"scale": (0.3,), "clamp": (-1.0, 0.5), "leaky_relu": (0.1,), "xielu": (0.8, 0.8, 0.5, -1e-6)}
GATED = {"reglu": (), "geglu": (), "geglu_erf": (), "geglu_quick": (), "swiglu": ()}
LIMITED = {"swiglu_oai": (1.702, 2.0), "swiglu_clamp": (2.0,)}


def _what(tokens: int, dtype: str = "f32") -> str:
    return f"{dtype} {tokens} x {WIDTH}"


def _tolerance(name: str, dtype: str = "f32") -> float:
    """ggml looks these up in tables of f16."""
    return 2e-3 if name in ("gelu", "gelu_quick", "geglu", "geglu_quick") or dtype != "f32" else 1e-5


def _unary(name: str, tokens: int, dtype: str = "f32") -> Case:
    numbers, make = NUMBERS.get(name, ()), uniform if name in ("sqrt", "log") else random
    in_place = [False] if name == "leaky_relu" else []
    return Case(
        name.upper(),
        _what(tokens, dtype),
        lambda: [make(tokens, WIDTH, dtype=dtype)],
        lambda x: getattr(gg, name)(x, *numbers),
        lambda g, x: getattr(g, name)(x, *numbers, *in_place),
        _tolerance(name, dtype),
    )


def _paired(name: str, tokens: int, other: tuple[int, ...], theirs: str, *numbers: float) -> Case:
    return Case(
        name.upper(),
        f"{_what(tokens)} with {' x '.join(map(str, other))}",
        lambda: [random(tokens, WIDTH), random(*other)],
        lambda a, b: getattr(gg, name)(a, b, *numbers),
        lambda g, a, b: getattr(g, theirs)(a, b, *numbers),
        _tolerance(name),
    )


def _backwards(name: str, theirs: Callable[..., Any]) -> Case:
    return Case(
        f"{name.upper()}_BACK",
        _what(64),
        lambda: [random(64, WIDTH), random(64, WIDTH)],
        lambda dy, x: gg.grad(gg.sum(getattr(gg, name)(x) * dy), [x])[0],
        theirs,
    )


def cases() -> Iterator[Case]:
    for name in (*UNARY.split(), *NUMBERS):
        yield _unary(name, 64)
    yield from (_unary(name, 1) for name in ("scale", "silu", "gelu", "relu"))
    yield _unary("gelu", 64, "f16")
    for name in ("add", "sub", "mul", "div"):
        yield _paired(name, 1, (1, WIDTH), name)
        yield _paired(name, 64, (WIDTH,), name)
    for name, numbers in (GATED | LIMITED).items():
        theirs = name if numbers else f"{name}_split"
        yield from (_paired(name, tokens, (tokens, WIDTH), theirs, *numbers) for tokens in (1, 64))
    yield Case(
        "ADD",
        "q8_0 256 x 4096 with f32, to q8_0",
        lambda: [random(256, 4096).astype("q8_0"), random(256, 4096)],
        lambda a, b: gg.add(a, b, "q8_0"),
        lambda g, a, b: g.add_cast(a, b, ggml.type_id("q8_0")),
        tolerance=1e-3,  # a tie may be rounded either way
    )
    for tokens in (1, 64):
        yield Case(
            "ADD_ID",
            f"f32 {tokens} x 4 x 2880, 32 experts",
            lambda n=tokens: [random(n, 4, 2880), random(32, 2880), uniform(n, 4, highest=32, dtype="i32")],
            gg.add_id,
            lambda g, *xs: g.add_id(*xs),
        )
    yield _backwards("silu", lambda g, dy, x: g.silu_back(dy, x))
    yield _backwards("sigmoid", lambda g, dy, x: g.sigmoid_back(dy, x))
