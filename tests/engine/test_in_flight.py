"""The engine with several passes in flight, as it has for a pipeline, and with passes that lose the cache."""

import functools

import numpy as np
import pytest
from support import tiny, variants

import ggjit as gg
from ggjit.backends import get_device
from ggjit.runtime import placement
from ggjit.runtime.cache_buffers import CacheBuffers
from ggjit.runtime.executor import CacheLostError, LocalExecutor, Rows

IDS = np.random.RandomState(5).randint(3, tiny.VOCAB, 700).tolist()
PROMPTS = [IDS[start : start + size] for start, size in ((0, 1), (0, 70), (0, 90), (1, 33), (2, 600), (3, 7))]
OPTIONS = {"max_tokens": 9, "temperature": 0, "ignore_eos": True, "logprobs": 1}
pytestmark = pytest.mark.xdist_group("models")


class Deep(LocalExecutor):
    depth, in_flight, most, failing = 3, 0, 0, ()

    def start(self, parts, rank=None):
        logits = self(parts)
        self.in_flight += 1
        self.most = max(self.most, self.in_flight)

        def rows():
            self.in_flight -= 1
            if next(iter(self.failing), False):
                vars(self.runner.memory).update(vars(CacheBuffers(self.runner.memory.states)))
                self.cache.clear()
                raise CacheLostError("a stage died")
            return Rows(self.device, get_device().upload(logits.reshape(-1).view(np.uint8)), *logits.shape)

        return rows


@pytest.fixture(scope="module", params=["qwen3", "gemma3", "qwen35"])
def load(request, tmp_path_factory):
    folder = variants.build(tmp_path_factory.mktemp("model"), request.param)
    return functools.partial(gg.load, folder, device="cpu", context=700)


@pytest.fixture(scope="module")
def expected(load):
    return summary(load().generate_many(PROMPTS, **OPTIONS))


def summary(answers):
    return [(each.tokens, each.logprobs) for each in answers]


@pytest.mark.parametrize("draft", [None, "lookup"])
def test_passes_in_flight_change_no_bit(load, expected, monkeypatch, draft):
    monkeypatch.setattr(placement, "LocalExecutor", Deep)
    model = load(draft=draft)
    for _ in range(2):  # the second from kept prefixes
        assert summary(model.generate_many(PROMPTS, **OPTIONS)) == expected
    assert model._engine.get_executor().most == 3


@pytest.mark.parametrize("at", [0, 4, 17])
def test_requests_outlive_a_lost_cache(load, expected, monkeypatch, at):
    monkeypatch.setattr(placement, "LocalExecutor", Deep)
    model = load()
    failing = model._engine.get_executor().failing = iter([False] * at + [True])
    assert summary(model.generate_many(PROMPTS, **OPTIONS)) == expected
    assert list(failing) == []


def test_a_request_that_keeps_losing_the_cache_ends_and_the_next_succeeds(load, expected, monkeypatch):
    monkeypatch.setattr(placement, "LocalExecutor", Deep)
    model = load()
    model._engine.get_executor().failing = iter([True] * 3)
    with pytest.raises(gg.DeviceError, match="a stage died"):
        model.generate(PROMPTS[1], **OPTIONS)
    assert summary([model.generate(PROMPTS[1], **OPTIONS)]) == expected[1:2]
