"""DeepSeek's indexer and hyper-connections, for one token and for a prompt."""

from collections.abc import Iterator

import ggjit as gg
from op_cases import Case, random


def _indexer(dtype: str, tokens: int) -> Case:
    return Case(
        "LIGHTNING_INDEXER",
        f"64 heads of 128, 2048 {dtype} keys, {tokens} token{'s' * (tokens > 1)}",
        lambda: [
            random(1, tokens, 64, 128),
            random(1, 2048, 1, 128, dtype=dtype),
            random(1, 1, tokens, 64),
            random(1, 1, tokens, 2048, dtype="f16"),
        ],
        gg.lightning_indexer,
        lambda g, *xs: g.lightning_indexer(*xs),
    )


def _connections(tokens: int) -> Iterator[Case]:
    what = f"4 streams of 4096, {tokens} token{'s' * (tokens > 1)}"
    yield Case(
        "DSV4_HC_PRE",
        what,
        lambda: [random(tokens, 4, 4096), random(tokens, 4)],
        gg.dsv4_hc_pre,
        lambda g, *xs: g.dsv4_hc_pre(*xs),
    )
    yield Case(
        "DSV4_HC_COMB",
        what,
        lambda: [random(tokens, 24), random(3), random(24)],
        lambda *xs: gg.dsv4_hc_comb(*xs, 1e-6, 20),
        lambda g, *xs: g.dsv4_hc_comb(*xs, 1e-6, 20),
    )
    yield Case(
        "DSV4_HC_POST",
        what,
        lambda: [random(tokens, 4096), random(tokens, 4, 4096), random(tokens, 4), random(tokens, 4, 4)],
        gg.dsv4_hc_post,
        lambda g, *xs: g.dsv4_hc_post(*xs),
    )


def cases() -> Iterator[Case]:
    yield from (_indexer("f16", 1), _indexer("q8_0", 1), _indexer("f16", 16))
    for tokens in (1, 128):
        yield from _connections(tokens)
