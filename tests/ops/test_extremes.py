"""Whatever an op is given, it works or raises a gg.Error, and the process lives."""

import functools
import subprocess
import sys

import numpy as np
import pytest
from support import extremes

import ggjit as gg
from ggjit.system import machine


@pytest.mark.exhaustive
@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="the child's memory is capped through /proc")
def test_a_seeded_share_of_the_sweep():
    count, faults = extremes.faults(extremes.OPS, share=0.02)
    assert count > 300
    assert not faults


def ones(*shape):
    return gg.tensor(np.ones(shape, np.float32))


def everywhere(*shape):
    return gg.view(ones(1), shape, [0] * len(shape))


def repeated(step, times):
    return lambda x: functools.reduce(lambda x, _: step(x), range(times), x)


def varying(function, bound=64):
    return gg.compile(function, dynamic={0: {0: gg.dim("n", bound)}})(ones(2, 4))


ENDLESS = range(10**12)
DEEP = repeated(lambda inner: [inner], 5000)([])
REFUSED = {
    "over 2\\^40": [lambda: gg.sum(everywhere(2**45)), lambda: everywhere(2**29, 1) + everywhere(2**29)],
    "no elements": [lambda: everywhere(2**39, 1, 0) + everywhere(2**39, 0)],
    "over 64 entries": [
        lambda: ones(4).reshape(ENDLESS),
        lambda: ones(4).permute(iter(int, 1)),
        lambda: gg.pad(ones(4), [ENDLESS]),
        lambda: gg.pool_2d(ones(4, 4), "max", ENDLESS),
        lambda: gg.acc(ones(4), ones(2), offset=ENDLESS),
    ],
    "takes tensors, not int": [lambda: gg.concat(ENDLESS), lambda: gg.stack(ENDLESS)],
    "takes tensors, not range": [lambda: gg.grad(ones(1), ENDLESS)],
    "far too large": [lambda: gg.top_k(ones(4), 10**5000)],
    "none of them negative": [lambda: varying(lambda x: gg.arange(0, x.shape[0] * -1))],
    "multiplied by integers": [lambda: varying(lambda x: x.shape[0] * 1.5)],
    "does not fit 64 bits": [lambda: varying(lambda x: x + x.shape[0] * 2**70)],
    "lower their bounds": [lambda: varying(lambda x: gg.view(x @ x.T, x.shape[:1], [x.shape[0] + 1]), 10**9)],
    "must be a str": [lambda: gg.dim([], 4)],
    "nested 64 deep": [lambda: gg.compile(lambda x: 1)(DEEP), lambda: gg.compile(lambda: DEEP)()],
    "missing a required argument": [lambda: gg.compile(lambda x: x)()],
    "up to 256 tensors": [lambda: gg.map_custom(lambda *xs: sum(xs), *[ones(4)] * 3000)],
    "up to 4096 operations": [lambda: gg.map_custom(repeated(lambda x: x * x, 10**5), ones(4))],
    "too many to compile": [lambda: gg.map_custom(repeated(gg.kernel.sin, 3000), ones(40)).numpy()],
    "n_iter up to": [lambda: gg.dsv4_hc_comb(ones(1, 24), ones(3), ones(24), n_iter=2**31 - 2)],
    "True or False": [lambda: gg.swiglu(ones(4), swapped=np.zeros(2))],
    "not gg.Tensor": [lambda: gg.Tensor([1.0])],
}


@pytest.mark.parametrize("words", REFUSED)
def test_refusals(words):
    for call in REFUSED[words]:
        with pytest.raises(gg.Error, match=words):
            call()


GIB = 1 << 28  # in elements of f32
TOO_LARGE = {
    "a result": lambda: gg.cont(everywhere(GIB)).numpy(),
    "temporaries that fit only singly": lambda: gg.sum(gg.cont(gg.cont(everywhere(GIB // 3))[::-1])[::-1]).item(),
    "an array": lambda: gg.tensor(np.broadcast_to(1.0, GIB), "i32"),
    "bytes": lambda: gg.from_bytes(np.broadcast_to(np.float32(1), GIB), "f32", GIB),
    "a range": lambda: gg.tensor(range(GIB)),
    "a filter": lambda: gg.upscale(ones(1, 2), shape=(1, GIB), mode="bicubic"),
    "rates": lambda: gg.rope(everywhere(1, 1, GIB), gg.tensor([0])),
    "taps": lambda: gg.im2col(everywhere(1, 1, GIB), everywhere(1, 1, GIB)),
    "overlaps": lambda: gg.set(everywhere(2**39), everywhere(2**14, 2**14), (2**14 + 1, 2**14 + 3)),
}


@pytest.mark.parametrize("name", TOO_LARGE)
def test_what_the_system_would_grant_and_then_kill_for_is_refused(monkeypatch, name):
    monkeypatch.setattr(machine, "free_memory", lambda: 1 << 29)
    with pytest.raises(gg.OutOfMemoryError, match="no room"):
        TOO_LARGE[name]()


def test_a_long_lazy_chain_and_its_gradient():
    x = gg.tensor([0.0, 1.0])
    y = repeated(lambda x: x + 1, 2000)(x)
    assert gg.grad(gg.sum(y), [x])[0].numpy().tolist() == [1, 1]
    assert y.numpy().tolist() == [2000, 2001]


ON_A_SMALL_STACK = """
import functools, threading
import ggjit as gg

def chain(x):
    return functools.reduce(lambda x, _: x * 1.0 + 1.0, range(500), x)

threading.stack_size(128 << 10)
thread = threading.Thread(target=lambda: print(gg.map_custom(chain, gg.tensor([2.0])).item(), threading.stack_size()))
thread.start()
thread.join()
"""


def test_compiling_from_a_thread_with_a_small_stack():
    child = subprocess.run([sys.executable, "-c", ON_A_SMALL_STACK], capture_output=True, text=True, timeout=300)
    assert (child.returncode, child.stdout) == (0, f"502.0 {128 << 10}\n"), child.stderr


def test_names_never_reach_a_kernels_source(device):
    name = 'marker"\n}; */ \0 @é'

    def named(function):
        function.__name__ = function.__qualname__ = function.__doc__ = name
        return function

    def step(x, text):
        y = gg.map_custom(named(lambda value: value * 2), x)
        return gg.custom(named(lambda at, y: y[at] + y.shape[0]), y.shape, y)

    compiled, x = gg.compile(named(step), dynamic={0: {0: gg.dim(name, 8)}}), gg.tensor([1.0, 2.0], device=device)
    assert compiled(x, name).numpy().tolist() == [4, 6]
    program = compiled.program(x, name)
    assert "custom" in " ".join(program.kernels)
    assert len(program.source()) > 100
    assert "marker" not in program.source()
