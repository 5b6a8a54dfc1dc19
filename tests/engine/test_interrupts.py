"""Ctrl-C, raised in turn at each place that a request passes through."""

import contextlib
import itertools
import linecache
import sys
import threading
from pathlib import Path

import numpy as np
import pytest
from support import drafts, tiny, variants

import ggjit as gg

IDS = np.random.RandomState(3).randint(3, tiny.VOCAB, 200).tolist()
GREEDY = {"temperature": 0, "ignore_eos": True}
PACKAGE = Path(gg.__file__).parent
BY_LINE = tuple(str(PACKAGE / name) for name in ("engine", "runtime", "models"))
ENGINE = (
    "engine.py",
    "scheduler.py",
    "admission.py",
    "block_manager.py",
    "request.py",
    "stream.py",
    "cache.py",
    "speculative.py",
    "drafters.py",
    "draft_policy.py",
    "contextlib.py",
    "threading.py",
)
BY_CALL = (str(PACKAGE), contextlib.__file__, threading.__file__)
pytestmark = [
    pytest.mark.xdist_group("models"),
    pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning"),  # Ctrl-C in a finalizer is dropped
]


def watched(work, visit):
    """Calls `visit(place)` where Python looks for signals, as a function begins and as a built-in returns, and also
    before each line of the engine. No signal is seen between a `with` or `try` and its block."""

    def on_line(frame, event, _):
        line = linecache.getline(frame.f_code.co_filename, frame.f_lineno).lstrip()
        if event == "line" and not line.startswith(("with ", "try:")):
            visit((frame.f_code.co_filename, frame.f_lineno, "line"))
        return on_line

    def on_call(frame, event, _):
        code = frame.f_code  # Python drops what is raised while it finalizes a generator expression
        if event in ("call", "c_return") and code.co_filename.startswith(BY_CALL) and code.co_name != "<genexpr>":
            visit((code.co_filename, frame.f_lineno, frame.f_lasti))

    before = sys.gettrace(), sys.getprofile()
    sys.settrace(lambda frame, *_: on_line if frame.f_code.co_filename.startswith(BY_LINE) else None)
    sys.setprofile(on_call)
    try:
        work()
    finally:
        sys.setprofile(before[1])
        sys.settrace(before[0])


def interruptions(prepare, thorough, files=(".py",), back=1):
    """Runs what `prepare` returns again and again, and yields after each run that Ctrl-C has stopped.

    Each place in `files` is interrupted at one visit, `back` from its last. If `thorough`, every place is, at its
    first, middle and last. The exception is kept alive, as a REPL keeps it.
    """
    prepare()()
    places = []
    watched(prepare(), places.append)
    assert len(set(places)) > 100
    for target in dict.fromkeys(place for place in places if thorough or place[0].endswith(files)):
        visits = places.count(target)
        for nth in sorted({0, visits // 2, visits - 1}) if thorough else [max(visits - back, 0)]:
            seen = itertools.count()

            def visit(place, target=target, nth=nth, seen=seen):
                if place == target and next(seen) == nth:
                    raise KeyboardInterrupt

            try:
                watched(prepare(), visit)
            except KeyboardInterrupt as error:
                yield target, error


def in_another_thread(work, place):
    """It would wait for ever for a lock that the interrupted thread had kept."""
    results = []
    thread = threading.Thread(target=lambda: results.append(work()), daemon=True)
    thread.start()
    thread.join(120)
    assert results, place
    return results[0]


def greedy(model, prompt, count):
    new = []
    for _ in range(count):
        new.append(int(model.logits(prompt + new)[-1].argmax()))
    return new


@pytest.fixture
def thorough(request):
    return request.config.getoption("exhaustive")


def load(tmp_path, name, **options):
    return gg.load(variants.build(tmp_path, name), device="cpu", threads=1, **options)


def forget(model):
    scheduler = model._engine._open()
    scheduler.free_finished()
    scheduler.admission.prefix_cache.entries = []


@pytest.mark.parametrize(
    ("name", "draft"),
    [
        ("qwen35", "lookup"),
        pytest.param("qwen3", None, marks=pytest.mark.exhaustive),
        pytest.param("gemma3", "lookup", marks=pytest.mark.exhaustive),
    ],
)
def test_generation_leaves_its_tokens_cached_and_the_model_right(tmp_path, name, draft, thorough, monkeypatch):
    drafts.fake_clock(monkeypatch)
    # The answer is all fives, so that the first guess from this prompt is wrong and a later one is right.
    model, prompt = load(tmp_path, name, draft=draft), [1, 2, 3, 4, 5, 5, 9, 1, 2, 3, 4]
    longer = [*prompt, *[5] * 7, 7]
    expected, generated = model.generate(longer, 1, logprobs=1, **GREEDY).logprobs, [0]

    def prepare():
        forget(model)
        generated[0] = model.stats().generated_tokens
        return lambda: model.generate(prompt, 7, logit_bias={5: 100}, **GREEDY)

    for place, _error in interruptions(prepare, thorough, ENGINE):
        stats = model.stats()
        assert stats.running == 0, place
        after = in_another_thread(lambda: model.generate(longer, 1, logprobs=1, **GREEDY), place)
        assert after.logprobs == expected, place
        assert after.cached_tokens >= len(prompt) * (stats.generated_tokens > generated[0]), place
    assert not draft or 0 < model.stats().accepted_tokens < model.stats().drafted_tokens


def test_other_requests_go_on_or_are_told(tmp_path, thorough):
    model, prompts, streams = load(tmp_path, "qwen3"), [IDS[:5], IDS[:6], IDS[50:54]], []
    expected, told = greedy(model, prompts[1], 4), set()

    def prepare():
        forget(model)
        model.generate(prompts[2], 1, **GREEDY)
        streams[:] = [model.stream(prompts[1], 4, **GREEDY)]
        next(streams[0].deltas())
        return lambda: model.generate(prompts[0], 2, **GREEDY)

    for place, _error in interruptions(prepare, thorough, ("scheduler.py", "admission.py", "prefix_cache.py"), back=2):
        try:
            assert streams[0].finish().tokens == expected, place
        except gg.Error as error:
            told.add(str(error))
        assert model.generate(prompts[2], 1, **GREEDY).cached_tokens == 3, place
    assert told == {"the thread that was sampling for this request was interrupted"}


def test_logits_leave_no_lock_held(tmp_path, thorough):
    model = load(tmp_path, "qwen3")
    expected = model.logits(IDS[:3])
    for place, _error in interruptions(lambda: lambda: model.logits(IDS[:3]), thorough):
        np.testing.assert_array_equal(in_another_thread(lambda: model.logits(IDS[:3]), place), expected, str(place))
