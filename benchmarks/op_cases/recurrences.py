"""State-space models and linear attention, for one token and for a prompt."""

from collections.abc import Iterator

import ggjit as gg
from op_cases import Case, random, uniform


def _tokens(count: int) -> str:
    return f"{count} token{'s' * (count > 1)}"


def _conv(tokens: int) -> Case:
    return Case(
        "SSM_CONV",
        f"8192 channels, 4 taps, {_tokens(tokens)}",
        lambda: [random(1, 8192, 3 + tokens), random(8192, 4)],
        gg.ssm_conv,
        lambda g, *xs: g.ssm_conv(*xs),
    )


def _scan(version: int, heads: int, size: int, states: int, tokens: int) -> Case:
    return Case(
        "SSM_SCAN",
        f"Mamba {version}, {heads} heads of {size} x {states}, {_tokens(tokens)}",
        lambda: [
            random(2, heads, size, states),
            random(1, tokens, heads, size),
            random(1, tokens, heads),
            uniform(heads, states if version == 1 else 1, lowest=-1.0, highest=0.0),
            *(random(1, tokens, 1, states) for _ in "BC"),
            gg.tensor([1], "i32"),
        ],
        gg.ssm_scan,
        lambda g, *xs: g.ssm_scan(*xs, 1),
    )


def _delta(gates: int, tokens: int) -> Case:
    return Case(
        "GATED_DELTA_NET",
        f"32 heads of 128, 16 key heads, {'a gate for each channel, ' * (gates > 1)}{_tokens(tokens)}",
        lambda: [
            *(random(1, tokens, 16, 128, deviation=128**-0.5) for _ in "qk"),
            random(1, tokens, 32, 128),
            uniform(1, tokens, 32, gates, lowest=-0.5, highest=0.0),
            uniform(1, tokens, 32, 1),
            random(1, 32, 128, 128),
        ],
        gg.gated_delta_net,
        lambda g, *xs: g.gated_delta_net(*xs, 1),
    )


def _linear(tokens: int) -> Iterator[Case]:
    shape, what = (tokens, 32, 64), f"32 heads of 64, {_tokens(tokens)}"

    def normals(count: int, deviation: float = 1.0) -> list[gg.Tensor]:
        return [random(*shape, deviation=deviation) for _ in range(count)]

    def state() -> gg.Tensor:
        return random(1, 32 * 64 * 64)

    yield Case(
        "GATED_LINEAR_ATTN",
        what,
        lambda: [*normals(3), uniform(*shape), state()],
        lambda *xs: gg.gated_linear_attn(*xs, 0.125),
        lambda g, *xs: g.gated_linear_attn(*xs, 0.125),
    )
    yield Case(
        "RWKV_WKV6",
        what,
        lambda: [*normals(3), random(32, 64), uniform(*shape), state()],
        gg.rwkv_wkv6,
        lambda g, *xs: g.rwkv_wkv6(*xs),
    )
    yield Case(
        "RWKV_WKV7",
        what,
        lambda: [random(*shape), uniform(*shape), *normals(2), *normals(2, 0.1), state()],
        gg.rwkv_wkv7,
        lambda g, *xs: g.rwkv_wkv7(*xs),
    )


def cases() -> Iterator[Case]:
    for tokens in (1, 256):
        yield _conv(tokens)
        yield _scan(2, 48, 64, 128, tokens)
        yield _delta(1, tokens)
        yield from _linear(tokens)
    for tokens in (1, 64):
        yield _scan(1, 3072, 1, 16, tokens)
        yield _delta(128, tokens)
