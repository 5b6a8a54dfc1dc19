"""An executor with no network. Its next token is a hash of what it reads back from the cache, so any page that is lost,
shared wrongly or moved wrongly changes the answer."""

import zlib

import numpy as np

from ggjit.backends import get_device
from ggjit.dtypes import F32
from ggjit.kernels.attention.paged_cache import PAGE
from ggjit.runtime.block_manager import BlockManager
from ggjit.runtime.cache_buffers import CacheBuffers
from ggjit.runtime.executor import Executor, Rows
from ggjit.runtime.kv_cache import CacheSpec

VOCAB, WINDOW, WIDTH = 4, 40, 64  # so few tokens that lookup often drafts, and is often right
SPECS = {
    "pages": CacheSpec("blk.0", "pages", (PAGE, WIDTH), F32),
    "window": CacheSpec("blk.1", "window", (PAGE, WIDTH), F32, WINDOW),
    "slots": CacheSpec("blk.2", "slots", (PAGE, WIDTH), F32),
}


def value(token, position, adapters):
    return zlib.crc32(repr((token, position, adapters)).encode()) >> 12


def recur(state, new):
    return (31 * state + new) % 1_000_003


def choose(pools, values, window, state):
    seen = {"pages": values, "window": window, "slots": [state]}
    return zlib.crc32(np.concatenate([np.asarray(seen[pool], np.int32) for pool in pools])) % VOCAB


def alone(pools, prompt, count, adapters=()):
    """The answer, with no cache."""
    tokens, values, state = list(prompt), [], 0
    while len(tokens) < len(prompt) + count:
        values.append(value(tokens[len(values)], len(values), adapters))
        state = recur(state, values[-1])
        if len(values) == len(tokens):
            tokens.append(choose(pools, values, values[-WINDOW:], state))
    return tokens[len(prompt) :]


class SimulatedModel(Executor):
    vocab = columns = VOCAB
    threads, layers, encoder_context, short_context, placement, narrow = 1, 3, 0, 0, "cpu", False
    widen = of_states = report = None

    def __init__(self, pools, depth=1, before_pass=lambda entries: None):
        self.device, self.pools, self.depth, self.before_pass = get_device("cpu"), pools, depth, before_pass
        self.memory = CacheBuffers({SPECS[pool]: self.device for pool in pools})
        self.cache = BlockManager(self.memory.states, self.memory)

    def __call__(self, entries):
        self.before_pass(entries)
        indices, (_, rows, _, width) = self._indices(entries)
        cells = {
            pool: buffer.array.view(np.int32).reshape(-1, PAGE, WIDTH)[:, :, 0]
            for pool, buffer in zip(self.pools, self.memory.buffers, strict=True)
        }
        chosen = []
        for number, entry in enumerate(entries):
            sequence, start = entry.sequence, len(entry.sequence.tokens)
            end, read = start + len(entry.tokens), {}
            new = [value(token, at, sequence.adapters) for at, token in enumerate(entry.tokens, start)]
            for pool in self.cache.paged:
                table, at = np.array(indices[pool][number * width :][:width]), np.arange(end)
                assert table[max(start - WINDOW + 1, 0) // PAGE : -(-end // PAGE)].min() >= 0
                cells[pool][table[at[start:] // PAGE], at[start:] % PAGE] = new
                read[pool] = cells[pool][table[at // PAGE], at % PAGE]
            state = int(cells["slots"][sequence.slot, 0]) if "slots" in cells else 0
            for length, each in enumerate(new, start + 1):
                state = recur(state, each)
                if length > end - entry.wanted:
                    window = read.get("window", [])[:length][-WINDOW:]
                    chosen.append(choose(self.pools, read.get("pages", [])[:length], window, state))
            if "slots" in cells:
                cells["slots"][sequence.next_slot, 0] = state
        for entry in entries:
            entry.sequence.advance(entry.tokens)
        return np.eye(VOCAB, dtype=np.float32)[chosen].reshape(rows, VOCAB)

    def start(self, entries, rank=None):
        logits = self(entries)
        rows = Rows(self.device, self.device.upload(np.append(logits, np.float32(0)).view(np.uint8)), *logits.shape)
        return lambda: rows
