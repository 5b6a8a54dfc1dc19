import dataclasses
import os
import shutil
import subprocess
import sys
from functools import partial

import numpy as np
import pytest

import ggjit as gg
from ggjit import dtypes, lang
from ggjit.backends import get_device
from ggjit.graph import kernel_keys, lowering
from ggjit.kernels.core import maps
from ggjit.kernels.core.sources import Arg, Formula
from ggjit.lang.fold import evaluate
from ggjit.system import source_version


def ours(source, **captured):
    """A function as though one of ggjit's modules had made it."""
    space = {"__name__": "ggjit.ops.example"}
    exec(f"def make({', '.join(captured)}): return {source}", space)
    return space["make"](**captured)


def test_specs_that_differ_in_anything_have_different_keys():
    values = [
        *(1, 1.0, True, "1", b"1", None, 0.0, -0.0, float("nan"), -float("nan"), (1,), [1], ((1,), 2), ((1, 2),)),
        *(("a b",), ("a", "b"), dtypes.F16, dtypes.BF16, "f16", Arg(1), Arg(1, 32), lang.I32, lang.U32),
        *(frozenset("a"), frozenset("ab"), maps.fill, maps.encode, partial(maps.fill, 1), partial(maps.fill, source=1)),
        *ours("(lambda x: x + 1, lambda x: x + 2, lambda x: x - 1, lambda x: x.a, lambda x: x.b)"),
        *ours("(lambda x=1: x, lambda x=2: x, lambda *, x=1: x, lambda *, x=2: x)"),
    ]
    values += [Formula("f", "element", ours("lambda x: x * c", c=value)) for value in values]
    keys = [kernel_keys.key_of((value,)) for value in values]
    assert None not in keys
    assert len(set(keys)) == len(keys)
    assert kernel_keys.key_of((ours("lambda: c", c=2.5),)) == kernel_keys.key_of((ours("lambda: c", c=2.5),))


def test_nothing_of_a_users_has_a_key():
    class Number(int):
        pass

    loop = []
    loop.append(loop)
    own_type = dataclasses.replace(dtypes.F16, size=4)
    for thing in (lambda x: x, np.tanh, print, Number(1), object(), np.ones(2), own_type, loop, {1.5}):
        assert kernel_keys.key_of((thing,)) is None
        assert kernel_keys.key_of((Formula("f", "element", ours("lambda x: c", c=thing)),)) is None


def test_a_cached_kernel_is_the_traced_one(tmp_path, monkeypatch):
    monkeypatch.setenv("GGJIT_CACHE_DIR", str(tmp_path))
    kernels = []
    monkeypatch.setattr(get_device(), "keeps_plans", False)
    monkeypatch.setattr(lowering, "_build", lambda *a, build=lowering._build.__wrapped__: keep(build(*a)))

    def keep(kernel):
        kernels.append(kernel)
        return kernel

    x = np.arange(15, dtype=np.float32).reshape(3, 5)
    for _ in range(2):
        np.testing.assert_array_equal((gg.tensor(x).T * 2).numpy(), x.T * 2)
    traced, cached = kernels
    assert "traced" not in vars(cached)
    assert isinstance(cached, kernel_keys.CachedKernel)
    sizes = range(3, 40)
    assert evaluate(cached.tasks, sizes) == evaluate(traced.tasks, sizes)
    for field in dataclasses.fields(traced):
        assert field.name in ("body", "tasks") or getattr(cached, field.name) == getattr(traced, field.name)
    assert get_device().source(cached) == get_device().source(traced)


def test_a_users_function_is_read_each_time(tmp_path, monkeypatch):
    monkeypatch.setenv("GGJIT_CACHE_DIR", str(tmp_path))
    for change, expected in ((abs, 2), (lambda x: x * x, 4), (lambda x: -x * x, -4)):
        lowering._build.cache_clear()
        assert gg.map_custom(lambda x: change(x), gg.tensor([-2.0])).item() == expected  # noqa: B023


@pytest.mark.parametrize("while_running", [False, True])
def test_a_change_to_the_source_retires_what_was_traced(tmp_path, while_running):
    package = shutil.copytree(source_version.PACKAGE, tmp_path / "ggjit")
    edit = (
        f"import pathlib; path = pathlib.Path({str(package / 'dtypes' / 'scalars.py')!r}); "
        "path.write_text(path.read_text().replace('return (bits << 16)', 'return (bits << 16 ^ 1 << 31)')); "
    )
    start, show = "import ggjit as gg; ", "print(gg.from_bytes(b'\\0@', 'bf16', [1]).astype('f32').item()); "

    def run(script):
        environment = os.environ | {"PYTHONPATH": str(tmp_path), "GGJIT_CACHE_DIR": str(tmp_path / "cache")}
        return subprocess.run([sys.executable, "-c", script], env=environment, capture_output=True, check=True).stdout

    assert float(run(start + (edit + show if while_running else show + edit))) == 2
    assert float(run(start + show)) == -2
