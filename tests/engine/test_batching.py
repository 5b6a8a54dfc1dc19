"""Requests that share passes, prefixes or guesses get the very logits that they would get alone."""

import asyncio
import functools
import random
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from support import drafts, tiny, variants

import ggjit as gg
from ggjit.engine.prefix_cache import common_prefix_length
from ggjit.engine.request import BACKLOG

IDS = np.random.RandomState(5).randint(3, tiny.VOCAB, 1000).tolist()
GREEDY = {"temperature": 0, "ignore_eos": True}
KINDS = ["qwen3", "gemma3", "qwen35"]  # pages alone, sliding windows, and a recurrence
pytestmark = pytest.mark.xdist_group("models")


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    return functools.cache(lambda name: variants.build(tmp_path_factory.mktemp(name), name))


@pytest.fixture(params=KINDS)
def load(request, folders):
    return functools.partial(gg.load, folders(request.param), device="cpu", context=1000)


class Spy:
    """A logits processor that records what it is shown."""

    def __init__(self):
        self.seen = {}

    def __call__(self, ids, logits):
        self.seen[tuple(ids)] = logits.copy()
        return logits

    def check(self, model, prompt, answer):
        fresh = model.logits(prompt + answer.tokens)
        for length in range(len(prompt), len(prompt) + len(answer.tokens)):
            assert np.array_equal(self.seen[tuple((prompt + answer.tokens)[:length])], fresh[length - 1])


def test_a_batch_has_the_bits_of_single_passes(load):
    model, spy = load(parallel=5), Spy()
    prompts = [IDS[start : start + size] for start, size in enumerate((1, 2, 31, 32, 33, 64, 150, 600, 7))]
    answers = model.generate_many(prompts, 9, logits_processor=spy, **GREEDY)
    assert model.stats().passes < 45  # of at least 81, one by one
    for prompt, answer in zip(prompts, answers, strict=True):
        assert (len(answer.tokens), answer.prompt_tokens) == (9, len(prompt))
        spy.check(model, prompt, answer)


@pytest.mark.parametrize("draft", [None, "lookup"])
def test_branching_conversations_never_spoil_each_other(load, draft, monkeypatch):
    drafts.fake_clock(monkeypatch)
    model, spy, draw, known = load(parallel=3, draft=draft), Spy(), random.Random(1), [IDS[:45]]
    for _ in range(12):
        stems = [draw.choice(known) for _ in range(draw.randint(1, 4))]
        cuts = [stem[: draw.choice([len(stem), len(stem), draw.randint(1, len(stem))])][:300] for stem in stems]
        prompts = [cut + draw.choices(IDS[:4], k=draw.choice([0, 1, 5, 40])) for cut in cuts]
        options = {"logit_bias": dict.fromkeys(IDS[:2], 20), "seed": 1, "logits_processor": spy}
        answers = model.generate_many(prompts, draw.randint(1, 40), **options, ignore_eos=True)
        for prompt, answer in zip(prompts, answers, strict=True):
            fresh = model.logits(prompt + answer.tokens)[len(prompt) - 1 : -1]
            seen = [spy.seen[tuple(prompt + answer.tokens[:at])] for at in range(len(answer.tokens))]
            unbiased = np.setdiff1d(np.arange(tiny.VOCAB), IDS[:2])
            assert np.array_equal(np.array(seen)[:, unbiased], fresh[:, unbiased])
            known.append(prompt + answer.tokens)
    stats = model.stats()
    assert stats.cached_tokens > stats.prompt_tokens / 2
    assert 0 < stats.accepted_tokens < stats.drafted_tokens if draft else stats.drafted_tokens == 0


def test_conversations_that_take_turns_read_only_what_is_new(load):
    model, talks = load(), [IDS[:50], IDS[100:190], IDS[200:203]]
    known = [0] * len(talks)
    for turn in range(3):
        for number, talk in enumerate(talks):
            answer = model.generate(talk, 6, **GREEDY)
            assert answer.cached_tokens == known[number]
            known[number] = len(talk) + 5
            talk += answer.tokens + IDS[500 + turn :][:11]


def test_an_answer_that_comes_back_changed_keeps_its_prompt(load):
    model = load()
    model.generate(IDS[:50], 120, **GREEDY)
    assert model.generate(IDS[:50] + [1] * 9, 1).cached_tokens == 50


def test_a_template_that_rewrites_the_last_turn_costs_only_that(load):
    model = load()
    model.metadata["tokenizer.chat_template"] = (
        "{% for m in messages %}{{ m.role }}: {{ m.content }}\n{% endfor %}assistant: thinking, "
    )
    system, question = {"role": "system", "content": "Be brief. " * 5}, {"role": "user", "content": "Why so? " * 9}
    first = model.chat([system, question], 90, **GREEDY)
    second = model.chat([system, question, {"role": "assistant", "content": "No."}, question], 1)
    assert first.prompt_tokens - len("thinking, ") - 1 <= second.cached_tokens < first.prompt_tokens
    other = model.chat([system, {"role": "user", "content": "Hello"}], 1)
    assert other.prompt_tokens - other.cached_tokens <= len(" Hello\nassistant: thinking, ")


def test_a_batch_reads_a_common_beginning_once(load):
    answers = load().generate_many([IDS[:203] + IDS[300 + each :][:40] for each in range(6)], 2, **GREEDY)
    assert [answer.cached_tokens for answer in answers] == [0] + [203] * 5


def test_a_saved_state_outlives_the_cache(load):
    model, spy = load(cache_ram=0), Spy()
    first = model.generate(IDS[:70], 5, **GREEDY)
    state, read = model.save_state(), model.save_state(IDS[400:437])
    assert (state.tokens, read.tokens) == (IDS[:70] + first.tokens, IDS[400:437])
    for saved, cached in ((state, 74), (read, 37), (state, 74)):
        model.generate(IDS[600:800], 3)
        model.restore_state(saved)
        prompt = saved.tokens + IDS[cached:][:8]
        answer = model.generate(prompt, 40, logits_processor=spy, **GREEDY)
        assert answer.cached_tokens == cached
        spy.check(model, prompt, answer)
    with pytest.raises(gg.ArgumentError, match="same model"):
        load().restore_state(state)
    with pytest.raises(gg.ArgumentError, match="no state"):
        load().save_state()


@pytest.mark.parametrize("temperature", [0, 0.2])
def test_a_draft_model_changes_no_token(load, folders, temperature):
    prompts, options = [IDS[:40], IDS[50:53], IDS[:600]], {"temperature": temperature, "seed": 3, "ignore_eos": True}
    expected = [answer.tokens for answer in load(draft=None).generate_many(prompts, 30, **options)]
    with pytest.MonkeyPatch.context() as patch:
        drafts.fake_clock(patch)
        patch.setattr("ggjit.engine.drafters.MIN_CONFIDENCE", 0)  # random weights are sure of nothing
        for draft in (load.args[0], folders("qwen35" if load.args[0] != folders("qwen35") else "qwen3")):
            model = load(draft=draft, draft_tokens=4)
            assert [answer.tokens for answer in model.generate_many(prompts, 30, **options)] == expected
            stats = model.stats()
            assert stats.drafted_tokens > (30 if draft == load.args[0] else 0)
            if draft == load.args[0] and not temperature:
                assert stats.accepted_tokens == stats.drafted_tokens


def test_threads_share_passes(model):
    barrier = threading.Barrier(6)

    def ask(number):
        barrier.wait()
        return model.generate(IDS[number:][:10], 300, **GREEDY).tokens

    with ThreadPoolExecutor(6) as workers:
        answers = list(workers.map(ask, range(6)))
    assert model.stats().passes < 1200
    assert answers == [model.generate(IDS[number:][:10], 300, **GREEDY).tokens for number in range(6)]


def test_one_failing_callback_disturbs_no_other_request(model):
    def fail(ids, logits):
        return logits if len(ids) < 14 else 1 / 0

    expected = model.generate(IDS[:10], 20, **GREEDY).tokens
    bad = model.stream(IDS[:10], 20, logits_processor=fail, **GREEDY).deltas()
    next(bad)
    assert model.generate(IDS[:10], 20, **GREEDY).tokens == expected
    with pytest.raises(ZeroDivisionError):
        list(bad)
    with pytest.raises(gg.ArgumentError, match="callback cannot generate"):
        model.generate([1], logits_processor=lambda ids, logits: model.generate(ids))
    again = model.generate(IDS[:10], 20, logits_processor=lambda ids, _: model.logits(ids)[-1], **GREEDY)
    assert again.tokens == expected


def test_a_request_that_finds_no_memory_fails_alone(model, monkeypatch):
    def refuse(*_):
        raise gg.OutOfMemoryError("no room")

    expected = model.generate(IDS[:10], 20, **GREEDY).tokens
    monkeypatch.setattr(model._engine.get_executor().cache, "_grow", refuse)
    small = model.stream(IDS[:10], 20, **GREEDY)
    next(small.deltas())
    with pytest.raises(gg.OutOfMemoryError):
        model.generate(IDS[100:], 1)
    assert small.finish().tokens == expected


def test_an_unread_stream_waits_and_holds_up_nobody(folder):
    model = gg.load(folder, device="cpu", parallel=1)
    unread = model.stream(IDS[:5], None, **GREEDY)
    next(unread.deltas())
    assert len(model.generate(IDS[5:9], 10, **GREEDY).tokens) == 10
    assert model.stats().generated_tokens == 1 + BACKLOG + 10
    unread.close()
    assert (model.stats().running, model.stats().waiting) == (0, 0)


def test_tasks_share_passes_and_can_be_cancelled(model):
    async def ask(number, count):
        stream = model.stream(IDS[number:][:10], count, **GREEDY)
        return "".join([text async for text in stream])

    async def main():
        endless = asyncio.create_task(ask(9, None))
        answers = await asyncio.gather(*(ask(number, 100) for number in range(8)))
        endless.cancel()
        await asyncio.wait([endless])
        return answers

    answers = asyncio.run(main())
    assert (model.stats().running, model.stats().waiting) == (0, 0)
    assert model.stats().generated_tokens > 2 * model.stats().passes
    assert answers == [model.generate(IDS[number:][:10], 100, **GREEDY).text for number in range(8)]


def test_closing_the_model_ends_a_task(model):
    async def main():
        async for _ in model.stream(IDS[:5], None, **GREEDY).deltas():
            model.close()

    with pytest.raises(gg.ArgumentError, match="closed"):
        asyncio.run(main())


def test_cached_conversations_stay_within_their_budget(folder):
    model = gg.load(folder, device="cpu", cache_ram=1)
    for start in range(60):
        model.generate(IDS[start:][:400], 1)
    assert model.stats().cache_bytes < 2 << 20
    assert [model.generate(IDS[start:][:400], 1).cached_tokens for start in (58, 0)] == [399, 0]


def test_bad_arguments_are_named(model, folder):
    for call, message in (
        (lambda: model.generate_many("Hello"), "a list of texts"),
        (lambda: model.generate_many([[1], []]), "prompt 1: the prompt is empty"),
        (lambda: model.generate_many([[1]], top_p=2), "^top_p"),
        (lambda: model.generate([1], temprature=0), "no option 'temprature'"),
        (lambda: gg.load(folder, parallel=0), "parallel"),
        (lambda: gg.load(folder, draft_tokens=99), "draft_tokens"),
        (lambda: gg.load(folder, cache_ram=-1), "cache_ram"),
    ):
        with pytest.raises(gg.ArgumentError, match=message):
            call()
    assert model.generate_many([]) == []


def test_shared_finds_the_first_difference():
    for size in range(20):
        assert common_prefix_length(IDS[:size], IDS) == common_prefix_length([*IDS[:size], 0, 5], IDS) == size
