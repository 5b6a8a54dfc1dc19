"""Ops that are replayed, and programs that are cached, give what the first call gave."""

import gc
import threading
import weakref

import numpy as np
import pytest

import ggjit as gg
from ggjit.graph import plan_cache
from ggjit.ops.core import define

A = np.arange(1, 13, dtype=np.float32).reshape(3, 4)


def count_calls(monkeypatch, owner, name):
    calls, function = [], getattr(owner, name)
    monkeypatch.setattr(owner, name, lambda *args, **named: calls.append(args) or function(*args, **named))
    return calls


def test_a_loop_builds_and_plans_nothing_again(monkeypatch):
    def step(n):
        x, ids = gg.tensor(A + n), gg.tensor(A, "i32")
        found = gg.scale(x * (n + 0.5), n + 0.25).sum(axis=0) @ x.T + (ids + (n + 100)).max(1)
        expected = ((A + n) * (n + 0.5) * (n + 0.25)).sum(0) @ (A + n).T + (A + n + 100).max(1)
        np.testing.assert_allclose(found.numpy(), expected, 1e-6)

    for n in range(2):
        step(n)
    built, planned = count_calls(monkeypatch, define, "apply"), count_calls(monkeypatch, plan_cache, "Program")
    for n in range(2, 6):
        step(n)
    assert (built, planned) == ([], [])


@pytest.mark.parametrize("dtype", ["f32", "f64"])
def test_numbers_are_never_taken_from_an_earlier_call(dtype):
    x = gg.tensor(A, dtype)
    for a, b in [(2, 2), (2, 3), (3, 2), (0.0, -0.0), (-0.0, 0.0), (np.inf, 1), (np.nan, 2), (1e39, 1), (5, 5)] * 2:
        with np.errstate(all="ignore"):
            np.testing.assert_array_equal((x / a + x * b).numpy(), x.numpy() / a + x.numpy() * b)
            assert gg.clamp(x, b, 9).tolist() == A.clip(b, 9).tolist()


def test_checks_hold_on_every_call():
    x, small = gg.tensor(A), gg.tensor([1], "i8")
    for n in range(4):
        assert (x.reshape(4, 3).shape, (small + n).item(), x.sum(gg.tensor(n % 2)).size) == ((4, 3), 1 + n, 4 - n % 2)
        assert gg.get_rows(x, gg.tensor([n % 3])).tolist() == [A[n % 3].tolist()]
        for act in (lambda: x.reshape(4.0, 3), lambda: small + 128, gg.get_rows(x, gg.tensor([3])).numpy):
            with pytest.raises(gg.Error):
                act()


def test_gradients_of_replayed_ops():
    for _ in range(4):
        x, unused = gg.tensor(A), gg.tensor(A)
        found = gg.grad((x * x).mean() + (x @ x.detach().T).sum() + gg.floor(unused).sum(), [x, unused])
        np.testing.assert_allclose(found[0].numpy(), A / 6 + A.sum(0), 1e-6)
        assert not found[1].any()


def test_a_long_chain_is_not_planned_whole(monkeypatch):
    planned, x, expected = count_calls(monkeypatch, plan_cache, "Program"), gg.tensor(A), A
    for n in range(200):
        x, expected = gg.concat([x[1:], x[:1]]) + n, np.roll(expected, -1, 0) + n
    np.testing.assert_array_equal(x.numpy(), expected)
    assert len(planned) <= 6


def test_the_caches_hold_no_tensor():
    for _ in range(3):
        x = gg.tensor(A)
        (y := x * 2).numpy()
        buffers = [weakref.ref(each._ref.node.storage.buffer) for each in (x, y)]
        del x, y
        gc.collect(0)
        assert [each() for each in buffers] == [None, None]


def test_threads_share_the_caches():
    def work(n):
        x = gg.tensor(A + n)
        results[n] = all(np.array_equal((x * (n + k) + x).numpy(), (A + n) * (n + k + 1)) for k in range(300))

    results, threads = {}, [threading.Thread(target=work, args=[n]) for n in range(4)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert results == dict.fromkeys(range(4), True)
