from hypothesis import given, settings
from hypothesis import strategies as st

from ggjit.text import Tokenizer
from ggjit.text.tokenizers.bpe import merge


def merge_by_definition(word, ranks):
    symbols = list(word)
    while ranked := [
        (ranks[pair], at) for at in range(len(symbols) - 1) if (pair := "".join(symbols[at : at + 2])) in ranks
    ]:
        _, at = min(ranked)
        symbols[at : at + 2] = ["".join(symbols[at : at + 2])]
    return symbols


@settings(derandomize=True, database=None, deadline=None, max_examples=300)
@given(
    st.text("ab", max_size=30),
    st.dictionaries(st.text("ab", min_size=2, max_size=4), st.integers(0, 5), min_size=8),
)
def test_merge_follows_its_definition(word, ranks):
    assert merge(word, ranks.get, "") == merge_by_definition(word, ranks)


def test_the_cache_is_bounded(bpe):
    model, words = Tokenizer(bpe())._model, [*map(str, range(70_000)), "x" * 1000]
    assert model.encode(words) == [*"".join(words).encode()]
    assert len(model._cache) < 70_000
    assert words[-1] not in model._cache
