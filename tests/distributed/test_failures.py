"""Stages that die, freeze or fail."""

import contextlib
import os
import signal
import threading
from types import SimpleNamespace

import numpy as np
import pytest
from support import cluster, tiny

import ggjit as gg
from ggjit.distributed import actors

IDS = np.random.RandomState(6).randint(3, tiny.VOCAB, 700).tolist()
PROMPTS = [IDS[:40], IDS[:45], IDS[50:53]]
OPTIONS = {"max_tokens": 20, "temperature": 0, "ignore_eos": True, "logprobs": 1}
pytestmark = pytest.mark.xdist_group("ray")


def outline(answers):
    return [(each.tokens, each.logprobs) for each in answers]


def check_whole(staged, whole):
    assert outline(staged.generate_many(PROMPTS, **OPTIONS)) == outline(whole.generate_many(PROMPTS, **OPTIONS))


@pytest.mark.parametrize(
    ("name", "stage"), [("qwen", 0), pytest.param("llama", 1, marks=[pytest.mark.exhaustive, pytest.mark.slow])]
)
def test_requests_outlive_a_stage_that_is_killed_under_them(pair, name, stage, capsys):
    staged, whole = pair(name)
    streams = [staged.stream(each, **OPTIONS) for each in PROMPTS]
    for each in streams:
        next(each.deltas())
    pid = cluster.kill(staged, stage, signal.SIGSTOP)  # so that passes are surely waiting on it
    threading.Timer(0.3, os.kill, (pid, signal.SIGKILL)).start()
    assert outline([each.finish() for each in streams]) == outline(whole.generate_many(PROMPTS, **OPTIONS))
    assert cluster.stages(staged)[stage].pid != pid
    check_whole(staged, whole)
    assert capsys.readouterr().out == ""  # which is the answer's


def test_a_stage_that_restarted_while_idle_is_noticed_by_each_kind_of_pass(pair):
    import ray

    staged, whole = pair("llama")
    state, states = staged.save_state(PROMPTS[0]), staged.hidden_states(IDS[:9])
    cluster.kill(staged, 1)
    ray.get(cluster.actors(staged)[1].host.options(max_task_retries=-1).remote(), timeout=120)  # it is back, and empty
    np.testing.assert_array_equal(staged.hidden_states(IDS[:9]), states)  # which loads it, but leaves the other cache
    np.testing.assert_array_equal(staged.logits(IDS), whole.logits(IDS))
    staged.restore_state(state)
    check_whole(staged, whole)


@pytest.mark.parametrize("fault", [gg.OutOfMemoryError, ZeroDivisionError])
def test_a_pass_that_fails_in_a_stage_leaves_nothing_stale(pair, fault):
    staged, whole = pair("qwen")

    def fail_once(actor):
        def run(*_):
            del actor._stages[None].run
            raise fault("planted")

        actor._stages[None].run = run

    check_whole(staged, whole)
    cluster.inside(cluster.actors(staged)[0], fail_once)
    if fault is gg.OutOfMemoryError:  # which is tried again
        assert [each.logprobs for each in staged.generate_many(PROMPTS, **OPTIONS)] == [
            each.logprobs for each in whole.generate_many(PROMPTS, **OPTIONS)
        ]
    else:
        with pytest.raises(gg.DeviceError, match="planted"):
            staged.generate_many(PROMPTS, **OPTIONS)
    check_whole(staged, whole)


def test_a_pass_that_reaches_only_some_stages_leaves_nothing_stale(pair, monkeypatch):
    staged, whole = pair("qwen")

    def interrupted(*_):
        raise KeyboardInterrupt

    with monkeypatch.context() as patch:
        actors = [cluster.actors(staged)[0], SimpleNamespace(run=SimpleNamespace(remote=interrupted))]
        patch.setattr(staged._engine.get_executor()._group, "actors", actors)
        with pytest.raises(KeyboardInterrupt):
            staged.generate(IDS[300:303], **OPTIONS)
    check_whole(staged, whole)


def test_a_stage_with_no_room_for_more_cache_spoils_nothing(pair):
    staged, whole = pair("llama")

    def fill(actor):
        def grow(*_):
            raise gg.OutOfMemoryError("planted")

        actor._stages[None].memory.resize = grow

    cluster.inside(last := cluster.actors(staged)[1], fill)
    with pytest.raises(gg.OutOfMemoryError, match=r"the cache cannot grow.*planted"):
        staged.generate_many([IDS[start:] for start in range(16)], **OPTIONS)
    cluster.inside(last, lambda actor: delattr(actor._stages[None].memory, "resize"))
    check_whole(staged, whole)


@pytest.mark.exhaustive
@pytest.mark.slow
def test_a_frozen_stage_is_replaced(pair, monkeypatch):
    staged, whole = pair("llama")
    monkeypatch.setattr(actors, "PASS_SECONDS", 3)
    pid = cluster.kill(staged, 1, signal.SIGSTOP)
    check_whole(staged, whole)
    assert cluster.stages(staged)[1].pid != pid


@pytest.mark.exhaustive
@pytest.mark.slow
def test_a_stage_moves_when_its_node_leaves(nodes, pair):
    staged, whole = pair("llama")
    stream = staged.stream(PROMPTS[0], **OPTIONS)
    next(stream.deltas())
    leaving = next(iter(nodes.worker_nodes))
    (doomed,) = [each.pid for each in cluster.stages(staged) if each.node == leaving.node_id]
    nodes.remove_node(leaving, allow_graceful=False)
    with contextlib.suppress(ProcessLookupError):  # as a machine's would; on this one it outlives its node for a moment
        os.kill(doomed, signal.SIGKILL)
    try:
        assert outline([stream.finish()]) == outline([whole.generate(PROMPTS[0], **OPTIONS)])
        assert len({each.node for each in cluster.stages(staged)}) == 1
    finally:
        cluster.add_node(nodes)
        for name in ("llama", "qwen"):  # later tests expect theirs on two nodes
            pair(name, forget=True)
