"""The pre-tokenizers of the `tokenizers` package, which split text into the words that a model encodes."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from itertools import chain

from ggjit.text.tokenizers.oniguruma import WORD, Pattern, literal
from ggjit.text.tokenizers.pretokenizers import DIGIT, DIGITS, GPT2
from ggjit.text.tokenizers.steps import Json, pattern_of, prepend_scheme, setting, unsupported
from ggjit.text.tokenizers.vocabulary import SPACE_MARK, spell_bytes

Split = Callable[[str], list[str]]

_PUNCTUATION = r"\p{P}!-/:-@\[-`{-~"  # as the inside of a set
_BEHAVIORS = ("Isolated", "Removed", "Contiguous", "MergedWithPrevious", "MergedWithNext")


class Splitter:
    """Applies each pre-tokenizer in turn to the words from the one before.

    If `byte_level`, the model maps the words to GPT-2's byte alphabet, so that cached words skip that work.
    """

    def __init__(self, steps: Sequence[Json]) -> None:
        if sum(step["type"] == "ByteLevel" for step in steps) > 1:
            raise unsupported("second pre-tokenizer", {"type": "ByteLevel"})
        self.byte_level = bool(steps) and steps[-1]["type"] == "ByteLevel"
        self.marks_first = any(it["type"] == "Metaspace" and prepend_scheme(it) == "first" for it in steps)
        self._splits: list[tuple[Split, Split]] = []  # for the word that starts the whole text, and for any other
        for step in steps:
            if step["type"] == "Metaspace":
                scheme = prepend_scheme(step)
                self._splits.append((_metaspace(step, scheme != "never"), _metaspace(step, scheme == "always")))
            else:
                self._splits += [(cut, cut) for cut in _splits(step, spell=not self.byte_level)]

    def __call__(self, text: str, lead: int = 1) -> list[str]:
        """The first `lead` characters come from the first character of the whole text, before it was normalized."""
        words, leads = [text] if text else [], [lead] if lead else []
        for first, other in self._splits:
            heads = [first(word) for word in words[: len(leads)]]
            leads = [left for it in zip(words, leads, heads, strict=False) for left in _leads(*it)]
            words = [*chain(*heads), *chain.from_iterable(map(other, words[len(heads) :]))]
        return words


def _leads(word: str, lead: int, parts: list[str]) -> Iterator[int]:
    """How much of the lead is left for each of the parts of `word` that begin within it."""
    start = 0
    for part in parts:
        start = max(start, word.find(part, start))
        if start >= lead:
            return
        yield lead - start
        start += len(part)


def _splits(step: Json, spell: bool) -> list[Split]:
    match step["type"]:
        case "ByteLevel":
            splits: list[Split] = []
            if setting(step, "add_prefix_space", False):
                splits.append(lambda word: [word if word[0] == " " else " " + word])
            if setting(step, "use_regex", True):
                splits.append(partial(_isolated, Pattern(GPT2)))
            return [*splits, lambda word: [spell_bytes(word)]] if spell else splits
        case "Split":
            return [_with_behavior(pattern_of(step), step)]
        case "Punctuation":
            return [_with_behavior(Pattern(f"[{_PUNCTUATION}]"), step)]
        case "Digits":
            return [partial(_isolated, Pattern(DIGIT if setting(step, "individual_digits", False) else DIGITS))]
        case "BertPreTokenizer":
            return [partial(_matches, Pattern(rf"[^\s{_PUNCTUATION}]+|\S"))]
        case "Whitespace":
            return [partial(_matches, Pattern(rf"[{WORD}]+|[^{WORD}\s]+"))]
        case "WhitespaceSplit":
            return [partial(_matches, Pattern(r"\S+"))]
        case "CharDelimiterSplit" if len(delimiter := setting(step, "delimiter", "")) == 1:
            return [partial(_matches, Pattern(f"[^{literal(delimiter)}]+"))]
        case "FixedLength" if (length := setting(step, "length", 5)) > 0:
            return [lambda word: [word[at : at + length] for at in range(0, len(word), length)]]
    raise unsupported("pre-tokenizer", step)


def _metaspace(step: Json, prepend: bool) -> Split:
    mark, split = setting(step, "replacement", SPACE_MARK), setting(step, "split", True)
    if len(mark) != 1:
        raise unsupported("pre-tokenizer", step)

    def cut(word: str) -> list[str]:
        word = word.replace(" ", mark)
        word = mark + word if prepend and word[0] != mark else word
        head, *rest = word.split(mark) if split else [word]
        return [head] * bool(head) + [mark + part for part in rest]

    return cut


def _isolated(pattern: Pattern, word: str) -> list[str]:
    return list(filter(None, pattern.split(word)))


def _matches(pattern: Pattern, word: str) -> list[str]:
    return pattern.split(word)[1::2]


def _with_behavior(pattern: Pattern, step: Json) -> Split:
    """Splits as `behavior` says. The delimiters are the matches or, with `invert`, the text between them."""
    behavior, invert = setting(step, "behavior", "Isolated"), setting(step, "invert", False)
    if behavior not in _BEHAVIORS:
        raise unsupported("behavior", step)
    if behavior == "Isolated":
        return partial(_isolated, pattern)
    if behavior == "Removed":
        return lambda word: list(filter(None, pattern.split(word)[invert::2]))
    # Whether each of two neighbours is a delimiter, for those that are joined.
    joined = {"MergedWithPrevious": [(False, True)], "MergedWithNext": [(True, False)]}.get(
        behavior, [(False, False), (True, True)]
    )

    def cut(word: str) -> list[str]:
        groups: list[list[str]] = []
        before = None
        for index, piece in enumerate(pattern.split(word)):
            if piece or index % 2:
                delimiter = index % 2 != invert
                if (before, delimiter) not in joined:
                    groups.append([])
                groups[-1].append(piece)
                before = delimiter
        return list(filter(None, map("".join, groups)))

    return cut
