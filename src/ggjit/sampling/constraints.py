"""JSON Schemas, regular expressions and grammars, which llguidance matches against an answer as it grows."""

from __future__ import annotations

import re
import threading
from collections.abc import Callable, Collection
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from types import ModuleType
from typing import TYPE_CHECKING, Any
from weakref import WeakKeyDictionary

import numpy as np
from numpy.typing import NDArray

from ggjit.errors import ArgumentError, UnsupportedError
from ggjit.sampling.gbnf import to_lark
from ggjit.sampling.grammar_size import TooLargeError, check_lark
from ggjit.sampling.json_schema import LONGEST_SOURCE
from ggjit.sampling.unique_items import UniqueItems, unique_items
from ggjit.system import process
from ggjit.text import Tokenizer

if TYPE_CHECKING:
    from llguidance import LLMatcher

CACHED_GRAMMARS = 32  # for each tokenizer
STEP_ITEMS = 1 << 24  # of the parser, for one mask: recursive GBNF takes a few for each node of the trie
ROW_ITEMS = 20_000  # alternatives that may be open at once
PARTS_PER_MEGABYTE = 128  # of the stack that compiles a grammar
SPECIAL = b"\xff"  # what llguidance knows a special token by; no text holds this byte
LARK = "%llguidance"

# Forcing would narrow a mask to the tokenizer's own way to cut the text, which a check of one token knows nothing of.
NO_FORCING = '\n%llguidance {"no_forcing": true}\n'

_SUBJECTS = {"json_schema": "the JSON schema", "regex": "the regular expression", "grammar": "the grammar"}


def _check_length(kind: str, source: str) -> None:
    if len(source) > LONGEST_SOURCE:
        raise _too_large(kind, f"it has {len(source):,} characters, and {LONGEST_SOURCE:,} fit")


def _too_large(kind: str, reason: object) -> ArgumentError:
    return ArgumentError(f"{_SUBJECTS[kind]} is too large: {reason}; use a simpler one, and check the rest afterwards")


def _llguidance() -> ModuleType:
    try:
        import llguidance
    except ImportError:
        raise UnsupportedError(
            "JSON schemas, regular expressions and grammars need llguidance; "
            'run `pip install ".[server]"` in ggjit\'s folder'
        ) from None
    return llguidance


class _Vocabulary:
    """The tokens as llguidance takes them. It never forces text, so it never has any to encode."""

    bos_token_id = None

    def __init__(self, tokens: list[bytes]) -> None:
        self.tokens, self.eos_token_id = tokens, len(tokens) - 1

    def __call__(self, text: bytes) -> list[int]:
        return []


class _Trie:
    """A tokenizer's trie, and the grammars that were compiled for it.

    Its first entries are the tokens. Then come second spellings of some: a marker such as `<think>` as plain text, and
    a word without the space that decoding drops from the start of a reply. The last is an end that no model has.
    """

    def __init__(self, tokenizer: Tokenizer) -> None:
        library, vocabulary, self.size = _llguidance(), tokenizer._vocabulary, len(tokenizer)
        pieces = [tokenizer.piece(token) for token in range(self.size)]
        entries = [b"" if SPECIAL in piece else piece for piece in pieces]
        controls = {*vocabulary.controls.values(), *tokenizer.stop_tokens}
        markers = {token for text, token in vocabulary.user_defined.items() if re.fullmatch("<.+>", text)}
        for token in controls | markers:
            entries[token] = SPECIAL + pieces[token]
        self.specials = controls | markers
        self.plain = np.arange(self.size)  # each token's entry, if markers are text
        for token in markers - controls:
            self.plain[token] = len(entries)
            entries.append(pieces[token])
        spaced = range(self.size) if tokenizer.drops_first_space else ()
        self.spaced = [token for token in spaced if entries[token].startswith(b" ")]
        self.spaces = [token for token in self.spaced if entries[token] == b" "]
        self.bare = np.arange(len(self.spaced)) + len(entries)
        entries += [entries[token][1:] for token in self.spaced]
        self.empty = np.array([not entry for entry in entries])
        wrapper = library.TokenizerWrapper(_Vocabulary([*entries, SPECIAL + b"<[end]>"]))
        self._tokenizer = library.LLTokenizer(wrapper, slices=library.LLTokenizer.json_slices())
        self._grammars: dict[tuple[str, str], tuple[LLMatcher, bool]] = {}

    def matcher(self, kind: str, source: str, tokenizer: Tokenizer) -> tuple[LLMatcher, bool]:
        """A matcher at the start of the grammar, and whether markers are text to it."""
        with _lock:
            found = self._grammars.get((kind, source))
        found = found or self._compile(kind, source, tokenizer)
        with _lock:
            self._grammars.pop((kind, source), None)
            self._grammars[kind, source] = found
            if len(self._grammars) > CACHED_GRAMMARS:
                del self._grammars[next(iter(self._grammars))]
            return found[0].deep_copy(), found[1]

    def _compile(self, kind: str, source: str, tokenizer: Tokenizer) -> tuple[LLMatcher, bool]:
        library, subject = _llguidance(), _SUBJECTS[kind]
        lark, strict = lark_of(kind, source, tokenizer)
        _check_length(kind, lark)
        try:
            parts = check_lark(lark)
        except TooLargeError as reason:
            raise _too_large(kind, reason) from None
        limits = library.LLParserLimits(max_items_in_row=ROW_ITEMS, step_max_items=STEP_ITEMS, verbose_errors=False)
        build = partial(library.LLMatcher, self._tokenizer, lark + NO_FORCING, log_level=0, limits=limits)
        matcher = _on_deep_stack(build, parts)
        if matcher.is_error():
            problem = _problem(matcher, located=lark is source)
            lacking = re.search("Unimplemented|Unknown format|not supported", problem)
            raise (UnsupportedError if lacking else ArgumentError)(f"{subject} cannot be used: {problem}")
        probe = matcher.deep_copy()
        probe.compute_bitmask()
        if probe.is_error() and not matcher.is_accepting():
            raise ArgumentError(f"{subject} cannot be used: {_problem(probe)}")
        return matcher, not strict


def lark_of(kind: str, source: str, tokenizer: Tokenizer) -> tuple[str, bool]:
    """A constraint in Lark, and whether markers such as `<think>` are tokens to it, and not text."""

    def token_of(text: str) -> int:
        ids = tokenizer.encode(text, add_special=False, parse_special=True)
        if len(ids) != 1:
            raise ArgumentError(f"the grammar names {text:.60} as a token, but the model has no such token")
        return ids[0]

    library, subject = _llguidance(), _SUBJECTS[kind]
    _check_length(kind, source)
    if re.search("[\ud800-\udfff]", source):
        raise ArgumentError(f"{subject} holds half of a surrogate pair")
    if kind == "json_schema":
        lark, strict = f"start: %json {source}", True
    elif kind == "regex":
        if (len(source) - len(source.rstrip("\\"))) % 2:
            raise ArgumentError(f"{subject} ends in a backslash that escapes nothing")
        lark, strict = f"start: /{library.regex_to_lark(source or '()', 'dw')}/", False
    elif source.lstrip().startswith(LARK):
        lark, strict = source, True
    else:
        lark, strict = to_lark(source, token_of)
    return lark, strict


def _on_deep_stack(build: Callable[[], LLMatcher], parts: int) -> LLMatcher:
    """llguidance recurses along chains of rules or of `$ref`s, and running out of stack would end the process."""
    pool = ThreadPoolExecutor(1, "ggjit-grammar")
    with _lock:
        usual = threading.stack_size((8 + parts // PARTS_PER_MEGABYTE) << 20)
        try:
            built = pool.submit(build)
        except RuntimeError:
            raise process.no_memory("start the thread that compiles a grammar") from None
        finally:
            threading.stack_size(usual)
    pool.shutdown(wait=False)
    return built.result()


def _problem(matcher: LLMatcher, located: bool = False) -> str:
    """llguidance's message, without the lines that it quotes. Its places help only those who wrote the Lark."""
    message = re.split(r"\n +\d+ \||\n<non-verbose|; following special", matcher.get_error())[0]
    if not located:
        message = re.sub(r"^at \d+\(\d+\): (failed to compile JSON schema: )?", "", message)
    if "is not present in a registry" in message:
        return "a $ref names another document, and none is ever read; copy that schema into $defs"
    if message.startswith("panic"):
        return "llguidance cannot handle it; use a simpler one"
    return "no text can satisfy it" if message.startswith("NoExtension") else f"{' '.join(message.split()):.400}"


_tries: WeakKeyDictionary[Tokenizer, _Trie] = WeakKeyDictionary()
_lock, _building = process.lock(), process.lock()


class Constraint:
    """One answer's position in its grammar. A token in `ends` is allowed wherever the text so far is complete.

    `kind` is the name of the option. `continuation` says that a space in front of the answer is part of its text.
    """

    def __init__(
        self, kind: str, source: str, tokenizer: Tokenizer, ends: Collection[int], continuation: bool = True
    ) -> None:
        with _building:
            if tokenizer not in _tries:
                _tries[tokenizer] = _Trie(tokenizer)
            self._trie = trie = _tries[tokenizer]
        self._subject, self._ends = _SUBJECTS[kind], frozenset(ends)
        self._matcher, plain = trie.matcher(kind, source, tokenizer)
        self._later: NDArray[Any] = trie.plain if plain else np.arange(trie.size)
        self._entries, self._free = self._later, list[int]()  # free tokens add nothing to the text
        if trie.spaced and not continuation:
            self._entries, self._free = self._later.copy(), trie.spaces
            self._entries[trie.spaced] = trie.bare
        self._piece, self._unique = tokenizer.piece, unique_items(kind, source)
        self.done = False
        self._update_done()

    def allows(self, token: int) -> bool:
        if token in self._free or (token in self._ends and self._matcher.is_accepting()):
            return True
        if token >= self._trie.size or (token in self._ends and token not in self._trie.specials):
            return False
        entry = self._entries.item(token)
        if self._trie.empty[entry] or self._matcher.validate_tokens([entry]) != 1:
            return False
        return not self._unique or token in self._trie.specials or bool(self._unique.after(self._piece(token)))

    def allowed(self) -> NDArray[np.intp]:
        """Every token that `allows` is true of, in order, and those that only `uniqueItems` forbids."""
        complete, trie = self._matcher.is_accepting(), self._trie
        bits = np.frombuffer(self._matcher.compute_bitmask(), np.uint8)
        if not complete:
            self._check()
        entries = np.unpackbits(bits, count=trie.empty.size, bitorder="little").view(bool) & ~trie.empty
        # Without second spellings an entry is a token, which saves gathering them.
        mask = entries if entries.size == trie.size else entries.take(self._entries)
        for token in self._ends:
            if token < trie.size:
                mask[token] = complete or (mask[token] and token in trie.specials)
        if self._free:
            mask[self._free] = True
        return np.flatnonzero(mask)

    def advance(self, token: int) -> None:
        if token in self._ends:
            self.done = True
            return
        if token not in self._free:
            self._matcher.consume_token(self._entries.item(token))
            self._check()
        if isinstance(self._unique, UniqueItems) and token in self._trie.specials:
            self._unique = UniqueItems(self._unique.root)  # the token ends the reasoning, which was no JSON
        elif self._unique:
            self._unique = self._unique.after(self._piece(token))
        self._entries, self._free = self._later, []
        self._update_done()

    def _update_done(self) -> None:
        self.done = self._matcher.is_stopped()
        # Some grammars are known to be over only once their mask is empty. An end token would be drawn then.
        if not self.done and not self._ends and self._matcher.is_accepting():
            self.done = not self.allowed().size

    def _check(self) -> None:
        if self._matcher.is_error():
            raise ArgumentError(f"{self._subject} cannot be followed further: {_problem(self._matcher)}")
