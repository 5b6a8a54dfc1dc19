import itertools

import numpy as np
import pytest

from ggjit.calibration.sizing import knapsack, parse_size
from ggjit.errors import ArgumentError

SIZES = {
    "80MB": 80e6,
    "80M": 80e6,
    " 80 mb ": 80e6,
    "1.5 GiB": 1.5 * 2**30,
    "4Gi": 2**32,
    ".5g": 5e8,
    "4.35MB": 4350000,
}
SIZES |= {"80,000,000": 80e6, "500 bytes": 500, 123456: 123456, 80e6: 80e6}


@pytest.mark.parametrize(("text", "size"), SIZES.items())
def test_sizes_as_people_type_them(text, size):
    assert parse_size(text) == size


@pytest.mark.parametrize("text", ["", "MB", "-80MB", "1,5GB", "1,500GB", "80 parsecs", "nan", True, "9" * 5000])
def test_what_is_no_size_or_is_ambiguous(text):
    with pytest.raises(ArgumentError, match="such as 80MB"):
        parse_size(text)


@pytest.mark.parametrize("spare", [0, 31, 700, 2500, 10**13])
def test_the_knapsack_agrees_with_trying_everything(spare):
    random = np.random.default_rng(0)
    sizes = {name: dict(enumerate((32 * random.integers(1, 40, 4)).tolist())) for name in "abcde"}
    losses = {name: {each: random.random() / size for each, size in own.items()} for name, own in sizes.items()}
    limit = spare + sum(min(own.values()) for own in sizes.values())

    def total(table, picks):
        return sum(table[name][pick] for name, pick in zip(sizes, picks, strict=True))

    fitting = [picks for picks in itertools.product(range(4), repeat=5) if total(sizes, picks) <= limit]
    chosen = knapsack(sizes, losses, spare)
    assert tuple(chosen[name] for name in sizes) == min(fitting, key=lambda picks: total(losses, picks))
