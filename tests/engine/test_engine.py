import gc
import os
import signal
import sys
import threading
import time
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from support import scripted, tiny

import ggjit as gg
from ggjit.backends import get_device
from ggjit.kernels.attention.paged_cache import PAGE
from ggjit.runtime.executor import LocalExecutor
from ggjit.runtime.kv_cache import FIRST_PAGES

IDS = np.random.RandomState(3).randint(3, tiny.VOCAB, 1500).tolist()
GREEDY = {"temperature": 0, "ignore_eos": True}


def uncached(model, prompt, count):
    """Greedy tokens by `logits`, which reads everything afresh each time."""
    new = []
    for _ in range(count):
        new.append(int(model.logits(prompt + new)[-1].argmax()))
    return new


@pytest.fixture
def passes(monkeypatch):
    """The number of tokens in each forward pass."""
    sizes, call = [], LocalExecutor._run

    def counted(self, parts, *rest):
        logits = call(self, parts, *rest)
        sizes.append(sum(len(part.tokens) for part in parts))
        return logits

    monkeypatch.setattr(LocalExecutor, "_run", counted)
    return sizes


def test_only_what_is_new_in_a_prompt_is_read(model, passes):
    first = model.generate(IDS[:100], 5, **GREEDY)
    for prompt, cached in (
        (IDS[:100] + first.tokens + IDS[200:210], 104),
        (IDS[:70] + IDS[300:340], 70),
        (IDS[:64], 63),
        (IDS[500:520], 0),
    ):
        expected = uncached(model, prompt, 4)  # which must not disturb the cache
        passes.clear()
        answer = model.generate(prompt, 4, **GREEDY)
        assert (answer.tokens, answer.cached_tokens, sum(passes)) == (expected, cached, len(prompt) - cached + 3)


def test_a_second_turn_reuses_the_first(saying):
    model, messages = saying("Paris."), [{"role": "user", "content": "Hello"}]
    first = model.chat(messages)
    second = model.chat([*messages, {"role": "assistant", "content": first.text}, *messages])
    assert second.cached_tokens == first.prompt_tokens + len(first.tokens)


def test_interleaved_streams_keep_their_own_sequences(model):
    prompts = [IDS[:40], IDS[:41], IDS[100:105]]
    streams = running = [model.stream(prompt, 40, **GREEDY) for prompt in prompts]
    while running := [stream for stream in running if next(stream, None) is not None]:
        model.logits(IDS[:3])
    assert [stream.completion.tokens for stream in streams] == [uncached(model, prompt, 40) for prompt in prompts]


def test_threads_share_a_model(model):
    prompts = [IDS[start % 3 : 30 + 25 * start] for start in range(12)]
    with ThreadPoolExecutor(4) as workers:
        answers = list(workers.map(lambda prompt: model.generate(prompt, 12, **GREEDY).tokens, prompts))
    assert answers == [uncached(model, prompt, 12) for prompt in prompts]


def test_abandoned_streams_give_their_pages_back(folder):
    model = gg.load(folder, device="cpu", cache_ram=0)
    for start in range(30):
        streams = [model.stream(IDS[start + shift :][:100], **GREEDY) for shift in (0, 50)]
        for stream in streams:
            next(stream)
        streams[0].close()
        assert list(streams[0]) == []
        del streams, stream
    assert model._engine.get_executor().cache.sizes["pages"] == FIRST_PAGES


def test_a_full_prefix_cache_is_not_resized_for_each_request(folder, monkeypatch):
    monkeypatch.setattr("ggjit.runtime.block_manager.SMALL_BYTES", 0)
    model = gg.load(folder, device="cpu", cache_ram=1)
    cache, sizes = model._engine.get_executor().cache, []
    resize, length = cache.store.resize, int(0.2 * PAGE * 2**20 / cache.unit_bytes["pages"])  # a fifth of cache_ram
    monkeypatch.setattr(
        cache.store, "resize", lambda pool, size, *rest: sizes.append(size) or resize(pool, size, *rest)
    )
    for start in range(12):
        model.generate(IDS[start:][: length - PAGE], 1, **GREEDY)
    assert cache.nbytes > 2**20
    assert sizes == sorted(sizes)


def test_a_new_prompt_length_compiles_nothing(model, monkeypatch):
    for method in ("compile", "record"):
        monkeypatch.setattr(get_device("cpu"), method, lambda *_: pytest.fail("something was built after loading"))
    for length in (1, 2, 31, 33, 513, 1500):
        assert len(model.generate(IDS[-length:], 2, **GREEDY).tokens) == 2
        assert len(model.logits(IDS[:length])) == length


@pytest.mark.skipif(sys.platform == "win32", reason="os.kill cannot send SIGINT on Windows")
@pytest.mark.parametrize("stage", ["prompt", "generation"])
def test_ctrl_c_stops_the_work_and_leaves_the_model_usable(model, passes, stage):
    prompt, count = (IDS * 40, 1) if stage == "prompt" else (IDS[:20], 60_000)
    expected, at_signal = uncached(model, IDS[:50], 5), []
    passes.clear()

    def interrupt():
        while len(passes) < 3:
            time.sleep(0.001)
        os.kill(os.getpid(), signal.SIGINT)
        at_signal.append(len(passes))

    before = signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job starts with it ignored
    sender = threading.Thread(target=interrupt, daemon=True)
    try:
        sender.start()
        with pytest.raises(KeyboardInterrupt):
            model.generate(prompt, count, **GREEDY)
        sender.join()
    finally:
        signal.signal(signal.SIGINT, before)
    assert len(passes) <= at_signal[0] + 1
    assert sum(passes) < 60_000
    answer = model.generate(IDS[:50], 5, **GREEDY)
    assert answer.tokens == expected
    assert answer.cached_tokens >= 20


def test_other_threads_run_during_a_pass(folder, monkeypatch):
    model = gg.load(folder, device="cpu", threads=1)
    recording = model._engine.get_executor().runner.program.recording
    ticks, gained, done, run = [], [], threading.Event(), recording.run

    def watched(*arguments):
        run(*arguments)  # sets the run up, so that the one below is little but the native call
        before = len(ticks)
        run(*arguments)
        gained.append(len(ticks) - before)

    def tick():
        while not done.wait(0.0002):
            ticks.append(None)

    monkeypatch.setattr(recording, "run", watched)
    interval, ticker = sys.getswitchinterval(), threading.Thread(target=tick)
    sys.setswitchinterval(60)  # no thread gets the GIL unless its holder lets go
    try:
        ticker.start()
        model.generate(IDS * 3, 1)
    finally:
        done.set()
        sys.setswitchinterval(interval)
        ticker.join()
    assert max(gained) >= 3


def test_a_closed_model_raises_at_once(model):
    begun = model.stream(IDS[:5], **GREEDY)
    next(begun)
    model.close()
    model.close()
    for use in (
        begun.finish,
        lambda: model.logits([]),
        lambda: model.stream("Hello"),
        lambda: model.generate([1], 0),
        lambda: model.chat([{"role": "user", "content": "Hello"}], stream=True),
    ):
        with pytest.raises(gg.ArgumentError, match="the model is closed"):
            use()


def test_closing_from_another_thread_ends_a_generation(tmp_path, passes):
    model = gg.load(scripted.build(tmp_path, "ab", endless=True), device="cpu")
    with ThreadPoolExecutor(1) as worker:
        answer = worker.submit(model.generate, "\n", 60_000)
        while not passes and not answer.done():
            time.sleep(0.001)
        model.close()
        with pytest.raises(gg.ArgumentError, match="closed"):
            answer.result()


@pytest.mark.parametrize("quant", [None, "q4_0"])
def test_closing_frees_the_memory_without_the_collector(folder, monkeypatch, quant):
    gg.load(folder, quant, "cpu").close()  # makes the constants that models share
    made, original = weakref.WeakSet(), get_device("cpu").allocate

    def allocate(*arguments, **options):
        made.add(buffer := original(*arguments, **options))
        return buffer

    monkeypatch.setattr(get_device("cpu"), "allocate", allocate)
    gc.disable()
    try:
        with gg.load(folder, quant, "cpu") as model:
            unfinished = model.stream(IDS[:600], **GREEDY)
            next(unfinished)
            assert len(made) > 10
        assert [buffer.nbytes for buffer in made] == []
    finally:
        gc.enable()
