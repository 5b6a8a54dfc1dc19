"""Drafts are on by default, and change nothing that a caller sees but the speed."""

import functools
import random
from dataclasses import replace

import pytest
from support import drafts, scripted, tiny, variants

import ggjit as gg
from ggjit.cli.loading import ModelOptions
from ggjit.engine.request import BACKLOG

CONTEXT = 200
A, B, C = scripted.byte_ids("abc")
# Random weights repeat nothing, so a bias keeps them to a few tokens. Then some drafts are right and some wrong.
BIAS = {A: 30, B: 28, C: 26}
OPTIONS = [
    {"temperature": 0},
    {"temperature": 0, "max_tokens": None},  # to the context's end
    {"temperature": 1.5, "logprobs": 2},
    {"temperature": 0.7, "repeat_penalty": 1.05, "frequency_penalty": 0.05, "presence_penalty": 0.2},
    {"temperature": 1, "regex": "(aaaaab|aac){9}"},
    {"temperature": 1, "json_schema": {"type": "string", "maxLength": 40}},
    {"temperature": 1, "stop": ["aaaaaaab", "bbbb", "cc"]},
    {"temperature": 1, "logit_bias": {**BIAS, scripted.END: 27.5}, "ignore_eos": False},
]
pytestmark = pytest.mark.xdist_group("models")


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    return functools.cache(lambda name: variants.build(tmp_path_factory.mktemp(name), name))


@pytest.fixture
def repeating(tmp_path):
    return scripted.build(tmp_path, "abcdefg", endless=True)


@pytest.mark.parametrize("name", ["qwen3", "gemma3", "qwen35"])  # pages alone, sliding windows, and a recurrence
def test_answers_and_usage_are_those_without_drafts(folders, name, monkeypatch):
    drafts.fake_clock(monkeypatch)
    load, draw = functools.partial(gg.load, folders(name), device="cpu", threads=1, context=CONTEXT), random.Random(0)
    plain, drafting = load(draft=None), load()
    for seed, options in enumerate(OPTIONS):
        options = {"max_tokens": 40, "seed": seed, "logit_bias": BIAS, "ignore_eos": "regex" not in options, **options}
        for count in (1, 3):
            prompts = [[draw.randrange(3, tiny.VOCAB), *draw.choices([A, A, B, C], k=70)] for _ in range(count)]
            prompts[-1] = prompts[0]  # as the server does for n > 1
            before = drafting.stats().drafted_tokens
            answers = plain.generate_many(prompts, **options)
            assert drafting.generate_many(prompts, **options) == answers, options
            assert drafting.stats().drafted_tokens > before or "stop" in options or not options["ignore_eos"]
            turn = (prompts[0] + answers[0].tokens + [C])[: CONTEXT - 1]
            if options["max_tokens"]:  # the next turn finds as much in the cache
                assert drafting.generate(turn, 1, 0, logprobs=1) == plain.generate(turn, 1, 0, logprobs=1), options
    stats = drafting.stats()
    assert 100 < stats.accepted_tokens < stats.drafted_tokens - 100
    same = {"passes": 0, "cache_bytes": 0}
    assert replace(stats, **same, drafted_tokens=0, accepted_tokens=0) == replace(plain.stats(), **same)


def test_lookup_saves_passes_on_a_text_that_repeats(repeating, monkeypatch):
    drafts.fake_clock(monkeypatch)
    model = gg.load(repeating, device="cpu", threads=1)
    ranking = model._engine._open()._candidates._top_k
    assert model.generate("\n", 140, temperature=0).text == "abcdefg" * 20
    assert model.stats().passes < 30
    assert model.generate("\n", 140, temperature=0, stop="gabcdefgabcdefgab").text == "abcdef"
    assert {each.text for each in model.generate_many(["\n"] * 8, 70, temperature=0)} == {"abcdefg" * 10}
    assert model._engine._open()._candidates._top_k is ranking  # no further program was needed


def test_an_unread_stream_gets_no_further_ahead(repeating, monkeypatch):
    drafts.fake_clock(monkeypatch)
    model = gg.load(repeating, device="cpu", threads=1)
    unread = model.stream("\n", None, temperature=0)
    next(unread.deltas())
    model.generate("\n", 200, temperature=0)
    assert model.stats().generated_tokens == 1 + BACKLOG + 200


def test_a_callback_that_shares_state_is_called_in_step(repeating, monkeypatch):
    drafts.fake_clock(monkeypatch)
    model, lengths = gg.load(repeating, device="cpu", threads=1), []
    options = {"temperature": 0, "logits_processor": lambda ids, _: lengths.append(len(ids))}
    assert [len(lengths) for _ in model.stream([A], 30, **options).deltas()] == list(range(1, 31))
    lengths.clear()
    model.generate_many([[A], [B]], 30, **options)
    assert lengths == sorted(lengths)
    model.generate([A], 30, **options)
    assert model.stats().drafted_tokens


@pytest.mark.parametrize("most", [24, 99])  # it ends ahead of its reader, or is closed
def test_a_saved_state_ends_where_its_stream_was_left(repeating, monkeypatch, most):
    drafts.fake_clock(monkeypatch)
    model = gg.load(repeating, device="cpu", threads=1)
    with model.stream([A], most, temperature=0) as stream:
        while model.stats().generated_tokens < 24:
            next(stream)
    assert model.stats().generated_tokens > len(stream.completion.tokens)
    assert model.save_state().tokens == [A, *stream.completion.tokens]


def test_a_draft_that_finds_no_memory_is_left_out(repeating, monkeypatch):
    drafts.fake_clock(monkeypatch)
    model = gg.load(repeating, device="cpu", threads=1)
    cache = model._engine.get_executor().cache

    def reserve(sequence, tokens, *rest, reserve=cache.reserve):
        if tokens > len(sequence.tokens) + 1:
            raise gg.OutOfMemoryError("no room")
        reserve(sequence, tokens, *rest)

    monkeypatch.setattr(cache, "reserve", reserve)
    assert model.generate(scripted.byte_ids("\n"), 28, temperature=0).text == "abcdefg" * 4


@pytest.mark.parametrize(("cost", "least"), [(0.1, 2), (1.2, 0.95)])
def test_a_draft_model_is_used_only_while_it_wins(repeating, monkeypatch, cost, least):
    model = gg.load(repeating, device="cpu", threads=1, draft=repeating)
    main = model._engine.get_executor()
    clock = drafts.fake_clock(monkeypatch, lambda which, tokens: 1 + 0.1 * (tokens - 1) if which is main else cost)
    drafted = []
    for _ in range(4):
        assert model.generate("\n", 280, temperature=0).text == "abcdefg" * 40
        drafted.append(model.stats().drafted_tokens)
    assert 4 * 280 / clock() > least
    assert drafted[-1] > drafted[0] > 0  # it is tried again


@pytest.mark.parametrize(("options", "drafting"), [({}, True), ({"draft": "none"}, False)])
def test_the_commands_draft_unless_told_not_to(repeating, monkeypatch, options, drafting):
    drafts.fake_clock(monkeypatch)
    model = ModelOptions(str(repeating), device="cpu", threads=1, **options).load()
    model.generate("\n", 30, temperature=0)
    assert bool(model.stats().drafted_tokens) == drafting


@pytest.mark.exhaustive
@pytest.mark.slow
def test_a_gpu_drafts_only_when_asked(repeating, gpu, monkeypatch):
    drafts.fake_clock(monkeypatch)
    for options in ({}, {"draft": "lookup"}):
        model = gg.load(repeating, device=gpu, cache_type="f16", **options)
        assert model.generate("\n", 21, temperature=0).text == "abcdefg" * 3
        assert bool(model.stats().drafted_tokens) == bool(options)
