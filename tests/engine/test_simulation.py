"""The engine on a simulated model and clock: random traffic under memory pressure, and who gets each pass."""

import gc
import random
import threading
import types

import pytest
from support.simulated_model import VOCAB, SimulatedModel, alone

import ggjit as gg
from ggjit.backends import get_device
from ggjit.engine import engine as engine_module
from ggjit.engine import speculative
from ggjit.engine.config import SchedulerConfig
from ggjit.engine.disk_cache import DiskCache
from ggjit.engine.engine import Engine
from ggjit.engine.input_processor import InputProcessor
from ggjit.engine.prefill import Prefiller
from ggjit.engine.scheduler import Scheduler
from ggjit.engine.speculative import Speculator
from ggjit.engine.stream import Stream, finish_all
from ggjit.runtime import block_manager
from ggjit.weights.checkpoint import ModelFile

POOLS = [("pages",), ("pages", "window"), ("pages", "slots"), ("window",), ("slots",), ("pages", "window", "slots")]
SEEDS = [
    range(6),
    pytest.param(range(6, 18), marks=[pytest.mark.exhaustive, pytest.mark.slow]),
    pytest.param(range(18, 600), marks=pytest.mark.exhaustive),
]


class World:
    """A pass takes 20 ms, and 2 ms more for each token."""

    def __init__(self, monkeypatch, pools=("pages",), depth=1, drafts=False, **options):
        self.now, self.passes, self.fail = 1.0, [], lambda: None
        clock = types.SimpleNamespace(perf_counter=lambda: self.now, sleep=self.sleep)
        monkeypatch.setattr(speculative, "clock", clock.perf_counter)
        monkeypatch.setattr(engine_module, "time", clock)
        monkeypatch.setattr("ggjit.engine.prefill.time", clock)
        monkeypatch.setattr(block_manager, "SMALL_BYTES", 0)
        self.model, config = SimulatedModel(pools, depth, self.before_pass), SchedulerConfig(**options)
        file = ModelFile({}, {}, paths=(gg.gguf.files.as_path(__file__),))
        disk = DiskCache(config, file, self.model, ()) if config.disk_bytes else None
        self.scheduler = Scheduler(
            self.model, config, Speculator(True, None, "slots" in pools) if drafts else None, disk
        )
        self.engine, self.inputs = Engine(self.scheduler), InputProcessor({}, VOCAB, 1 << 16)

    def sleep(self, seconds):
        self.now += seconds

    def before_pass(self, entries):
        self.fail()
        self.passes.append([len(entry.tokens) for entry in entries])
        self.now += 0.02 + 0.002 * sum(self.passes[-1])

    def stream(self, prompt, count, adapters=(), submit=True):
        request = self.inputs.request(prompt, count, None, True, temperature=0)
        request.adapters = adapters
        stream = Stream(self.engine, request)
        if submit:
            stream._submit()
        return stream


def text(seed, length):
    return random.Random(seed).choices(range(VOCAB), k=length)


def simulate(seed, monkeypatch, folder):
    dice = random.Random(seed)
    pools, options = POOLS[seed % len(POOLS)], {"cache_dir": folder, "cache_disk": 2} if seed % 4 == 3 else {}
    options |= {"parallel": dice.choice([3, 8, 16]), "cache_ram": dice.choice([0, 1]), "cache_limit": 1}
    world = World(monkeypatch, pools, dice.choice([1, 1, 3]), dice.random() < 0.5, **options)
    cache, device, calm = world.model.cache, get_device("cpu"), [0]
    allocate, reallocate = type(device).allocate_unpooled, type(device).reallocate

    def sometimes_fail():
        """Never in two steps running, since a request that is alone rightly gives up on a lasting shortage."""
        if len(world.passes) >= calm[0] and dice.random() < 0.1:
            calm[0] = len(world.passes) + 4
            raise gg.OutOfMemoryError("planted")

    world.fail = lambda: dice.random() < 0.2 and sometimes_fail()
    monkeypatch.setattr(device, "allocate_unpooled", lambda nbytes: sometimes_fail() or allocate(device, nbytes))
    monkeypatch.setattr(device, "reallocate", lambda *given: sometimes_fail() or reallocate(device, *given))
    texts, live, ended = [[]], {}, []
    for _ in range(150):
        action = dice.random()
        if action < 0.3:  # an arrival, which may go on from an earlier conversation
            earlier = dice.choice(texts)
            prompt = earlier[: dice.choice([300, dice.randint(0, 300)])] + text(dice.random(), dice.randint(1, 400))
            wanted = prompt, dice.randint(1, 70), dice.choice([(), (), (0.5,)])
            live[world.stream(*wanted)] = expected = alone(pools, *wanted)
            texts.append(prompt + expected)
        elif action < 0.35 and live:  # a cancellation
            (stream := dice.choice(list(live))).close()
            assert stream.completion.tokens == live.pop(stream)[: len(stream.completion.tokens)]
        elif action < 0.38:  # work that is no request's
            prompt = text(dice.random(), dice.randint(1, 200))
            (row,) = Prefiller(world.engine).chunks(prompt, 1)
            assert [row.argmax()] == alone(pools, prompt, 1)
        elif live:  # one reader reads, and the others stall
            deltas = (stream := dice.choice(list(live)[-6:])).deltas()
            if not all(next(deltas, None) for _ in range(dice.randint(1, 12))):
                ended.append((stream, live.pop(stream)))
        assert cache.nbytes <= 1 << 20
    for stream, expected in [*ended, *live.items()]:
        assert stream.finish().tokens == expected
    stats = world.engine.stats()
    assert (stats.running, stats.waiting) == (0, 0)
    world.fail, calm[0] = lambda: None, 1 << 60
    world.scheduler.abandon()
    world.scheduler.free_finished()
    world.scheduler.admission.prefix_cache.entries = []
    assert cache.held_bytes() == 0
    cache.trim(0)
    assert (
        sum(buffer.nbytes for buffer in world.model.memory.buffers) == cache.nbytes <= 44 << 13
    )  # as when new, nearly
    return stats


@pytest.mark.parametrize("seeds", SEEDS, ids=str)
def test_every_request_gets_its_own_tokens_and_every_block_comes_back(seeds, monkeypatch, tmp_path):
    gc.disable()  # a block must come back at once, not when a cycle is collected
    try:
        totals = []
        for seed in seeds:
            print("seed", seed)
            totals.append(simulate(seed, monkeypatch, tmp_path / str(seed)))
    finally:
        gc.enable()
    for name in ("preemptions", "cached_tokens", "disk_tokens", "accepted_tokens"):
        assert sum(getattr(each, name) for each in totals), name


def test_a_request_that_does_not_fit_alone_fails_alone(monkeypatch):
    world = World(monkeypatch, cache_limit=1)
    before, huge, after = (world.stream(text(n, n), 9) for n in (100, 5000, 200))
    with pytest.raises(gg.OutOfMemoryError, match="cache_limit"):
        huge.finish()
    for stream, n in ((before, 100), (after, 200)):
        assert stream.finish().tokens == alone(("pages",), text(n, n), 9)


def test_paused_streams_beyond_the_batch_count_against_the_prefix_cache(monkeypatch):
    world = World(monkeypatch, parallel=4, cache_ram=0)
    streams = [world.stream(text(n, 200), 50, submit=False) for n in range(24)]
    for stream in streams:
        next(stream.deltas())
        assert world.model.cache.held_bytes() <= 5 * 8 << 13
    for n, stream in enumerate(streams):
        assert stream.finish().tokens == alone(("pages",), text(n, 200), 50)


@pytest.mark.parametrize("closed", [True, False], ids=["closed", "dropped"])
def test_ending_the_last_stream_gives_the_memory_back(monkeypatch, closed):
    world = World(monkeypatch, cache_ram=0)
    streams = [world.stream(text(n, 600), 50) for n in range(8)]
    for stream in streams:
        next(stream.deltas())
    peak = world.model.cache.nbytes
    for stream in streams if closed else ():
        stream.close()
    with world.engine._lock, world.scheduler.lock:  # the collector may run anywhere
        del streams, stream
    for thread in threading.enumerate():
        if isinstance(thread, engine_module._EngineThread) and thread.engine() is world.engine:
            thread.join()
    assert world.model.cache.nbytes < peak / 5


def test_a_short_prompt_overtakes_long_ones_which_still_advance(monkeypatch):
    world = World(monkeypatch)
    first, second = world.stream(text(1, 4000), 1), world.stream(text(2, 3000), 1)
    for _ in range(3):
        world.engine._step()
    for n in range(10, 20):
        passes, left = len(world.passes), first._request.uncached_tokens
        world.stream(text(n, 20), 1).finish()
        assert len(world.passes) == passes + 1
        assert first._request.uncached_tokens < left
    assert not second._request.done


def test_a_short_prompt_does_not_wait_for_a_long_one_that_begins_like_it(monkeypatch):
    world, system = World(monkeypatch), text(0, 100)
    long = [world.stream(text(1, 4000), 1), world.stream(system + text(2, 6000), 1)]
    for _ in range(3):
        world.engine._step()
    answer = world.stream(system + text(3, 10), 1).finish()
    assert len(world.passes) <= 6
    assert answer.cached_tokens >= 96
    assert not any(each._request.done for each in long)


def test_a_prompt_beyond_the_limit_is_refused_at_once_and_evicts_nothing(monkeypatch):
    world = World(monkeypatch, cache_limit=1)
    world.stream(text(1, 500), 1).finish()
    chat, _ = seconds_for_a_chat(world)
    with pytest.raises(gg.OutOfMemoryError, match="cache_limit"):
        world.stream(text(2, 5000), 1).finish()
    assert not chat._request.done
    assert world.stream(text(1, 500), 1).finish().cached_tokens == 499


def seconds_for_a_chat(world):
    chat, began = world.stream(text(0, 10), 100), world.now
    chat._request.final_only, chat._request.reader = True, 0  # as if another thread were waiting for it
    return chat, lambda: world.now - began


def test_a_chat_and_a_long_prompt_each_get_half_of_the_time(monkeypatch):
    world = World(monkeypatch)
    long = world.stream(text(1, 20000), 1)
    chat, seconds = seconds_for_a_chat(world)
    chat.finish()
    assert 1.6 < seconds() / (100 * 0.022) < 2.2
    assert 20000 - long._request.uncached_tokens > 0.4 * seconds() / 0.002


def test_a_chat_and_bulk_embeddings_each_get_half_of_the_time(monkeypatch):
    world = World(monkeypatch)
    chat, seconds = seconds_for_a_chat(world)
    for count, _ in enumerate(Prefiller(world.engine).each([text(n, 20) for n in range(2000)], lambda _: 1)):
        if chat._request.done:
            assert 1.6 < seconds() / (100 * 0.022) < 2.4
            assert 20 * count > 0.35 * seconds() / 0.002
            return
    pytest.fail("the chat has not ended")


def test_a_request_does_not_wait_for_all_of_a_bulk_call(monkeypatch):
    world = World(monkeypatch, parallel=4)
    bulk, late = [world.stream(text(n, 10), 5, submit=False) for n in range(100)], []

    def arrive():
        if len(world.passes) == 3:
            late.append(world.stream(text(0, 5), 1))
        assert len(world.passes) < 10 or late[0]._request.done

    world.fail = arrive
    finish_all(bulk)
    assert late[0].finish().tokens


def test_a_request_waits_for_the_memory_of_a_text_that_is_being_scored(monkeypatch):
    world = World(monkeypatch, cache_limit=1)
    chunks, rows = Prefiller(world.engine).chunks(text(1, 3900), 3900), 0
    while rows < 3000:
        rows += len(next(chunks))
    chat = world.stream(text(0, 2000), 5)
    chat._request.final_only, chat._request.reader = True, 0
    assert rows + sum(map(len, chunks)) == 3900
    assert chat.finish().tokens == alone(("pages",), text(0, 2000), 5)


def test_two_texts_that_each_fit_alone_are_both_scored(monkeypatch):
    world, found = World(monkeypatch, cache_limit=1), []
    first, rows = Prefiller(world.engine).chunks(text(1, 3000), 3000), 0
    while rows < 2000:
        rows += len(next(first))
    monkeypatch.setattr(engine_module.time, "sleep", lambda _: found.extend(first))  # as its own thread would
    (row,) = Prefiller(world.engine).chunks(text(2, 3000), 1)
    assert [found[-1][-1].argmax(), row.argmax()] == [alone(("pages",), text(n, 3000), 1)[0] for n in (1, 2)]


def test_short_texts_are_embedded_in_groups_that_fit(monkeypatch):
    world, other = World(monkeypatch), SimulatedModel(("pages",))
    other.cache.limit = 20 << 13
    rows = Prefiller(world.engine, other).each([[n % VOCAB] for n in range(99)], lambda _: 1)
    assert [row.argmax() for row in rows] == [alone(("pages",), [n % VOCAB], 1)[0] for n in range(99)]


def test_an_embedding_that_fails_gives_its_memory_back(monkeypatch):
    world = World(monkeypatch)

    def fail(entries):
        if len(entries[0].sequence.tokens) > 1000:
            raise gg.OutOfMemoryError("planted")

    other = SimulatedModel(("pages",), before_pass=lambda entries: world.before_pass(entries) or fail(entries))
    with pytest.raises(gg.OutOfMemoryError):
        list(Prefiller(world.engine, other).chunks(text(1, 2000), 1))
    assert other.cache.nbytes <= 16 << 13


def test_the_last_of_two_embeddings_gives_the_memory_back(monkeypatch):
    world = World(monkeypatch)
    prefiller = Prefiller(world.engine, other := SimulatedModel(("pages",), before_pass=world.before_pass))
    long = prefiller.chunks(text(1, 2000), 2000)
    next(long)
    list(prefiller.chunks(text(2, 10), 1))
    list(long)
    assert other.cache.nbytes <= 16 << 13


def test_requests_get_as_much_time_as_the_batches_of_all_threads(monkeypatch):
    world = World(monkeypatch)
    chat, seconds = seconds_for_a_chat(world)
    between_steps = world.engine._between_steps

    def work(shared):
        world.now += 0.5

    def overtaken(run):
        monkeypatch.setattr(world.engine, "_between_steps", between_steps)
        world.engine.beside(work)  # as another thread might, whose turn came at the same time
        return between_steps(run)

    monkeypatch.setattr(world.engine, "_between_steps", overtaken)
    world.engine.beside(work)
    assert world.engine.beside(lambda shared: seconds()) == pytest.approx(2, abs=0.05)
    chat.close()


def test_the_error_of_a_callback_holds_no_pages(monkeypatch):
    world = World(monkeypatch, cache_limit=1)
    failed = world.stream(text(1, 3000), 5)
    failed._request.append = lambda choice: 1 / 0
    with pytest.raises(ZeroDivisionError):
        failed.finish()
    assert world.stream(text(2, 3000), 5).finish().tokens == alone(("pages",), text(2, 3000), 5)


def test_snapshots_give_way_to_a_request_that_fits_without_them(monkeypatch):
    world, prompt = World(monkeypatch, pools := ("pages", "slots"), cache_limit=1), text(1, 3898)
    for end in range(300, 2000, 300):
        world.stream(prompt[:end], 1).finish()
    assert world.stream(prompt, 3).finish().tokens == alone(pools, prompt, 3)


def test_a_text_gets_the_memory_of_a_request_that_is_being_sampled(monkeypatch):
    world, rows = World(monkeypatch, cache_limit=1), []
    stream = world.stream(text(1, 3000), 3)
    append = stream._request.append

    def meanwhile(choice):
        if not rows:
            rows.extend(Prefiller(world.engine).chunks(text(2, 3000), 1))
        append(choice)

    stream._request.append = meanwhile
    assert stream.finish().tokens == alone(("pages",), text(1, 3000), 3)
    assert [rows[0].argmax()] == alone(("pages",), text(2, 3000), 1)
