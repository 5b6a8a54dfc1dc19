import stat
import subprocess
import sys

import pytest
from support import devices

import ggjit as gg
from ggjit.backends import cache, get_device


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("GGJIT_CACHE_DIR", str(tmp_path))
    return tmp_path / "kernels"


def test_code_is_made_once_for_each_target_and_kernel(folder):
    assert cache.cached("avx2", "a", lambda: b"first") == b"first"
    assert cache.cached("avx2", "a", lambda: b"second") == b"first"
    assert cache.cached("neon", "a", lambda: b"third") == b"third"
    assert cache.cached("avx2", "b", lambda: b"fourth") == b"fourth"
    assert sys.platform == "win32" or stat.S_IMODE(folder.stat().st_mode) == 0o700


@pytest.mark.parametrize("damage", [lambda data: data[:-1], lambda data: b"", lambda data: data[:-1] + b"?"])
def test_a_damaged_entry_is_made_again(folder, damage):
    cache.cached("avx2", "a", lambda: b"first")
    (entry,) = folder.iterdir()
    entry.write_bytes(damage(entry.read_bytes()))
    assert cache.cached("avx2", "a", lambda: b"again") == b"again"
    assert cache.cached("avx2", "a", lambda: b"third") == b"again"


def test_a_cache_that_cannot_be_written_costs_only_a_compile(folder):
    folder.write_text("a file, where the folder should be")
    assert cache.cached("avx2", "a", lambda: b"code") == b"code"


def test_a_second_process_compiles_nothing(folder):
    script = "import ggjit as gg; print((gg.tensor([1.0, 2.0]) * 3).numpy())"
    forbid = "from ggjit.backends.cpu.target import Target; del Target.assemble; "
    for source in (script, forbid + script):
        assert subprocess.run([sys.executable, "-c", source], capture_output=True, text=True).stdout == "[3. 6.]\n"


def test_opencl_loads_the_binary_that_it_cached(folder, monkeypatch):
    device = get_device(devices.need("opencl"))
    monkeypatch.setattr(device, "_has_own_cache", False)
    for _ in range(2):
        monkeypatch.setattr(device, "_compiled", {})
        assert (gg.tensor([2.0], device=device) * 3).item() == 6
        monkeypatch.setattr(device, "source", None)  # the second run must not need it
