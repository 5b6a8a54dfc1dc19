import hashlib
import os
import stat
import subprocess
import sys
import time

import pytest
from support import devices

import ggjit as gg
from ggjit.backends import get_device
from ggjit.system import file_cache, kernel_cache


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("GGJIT_CACHE_DIR", str(tmp_path))
    return tmp_path / "kernels"


def test_code_is_made_once_for_each_target_and_kernel(folder):
    assert kernel_cache.cached("avx2", "a", lambda: b"first") == b"first"
    assert kernel_cache.cached("avx2", "a", lambda: b"second") == b"first"
    assert kernel_cache.cached("neon", "a", lambda: b"third") == b"third"
    assert kernel_cache.cached("avx2", "b", lambda: b"fourth") == b"fourth"
    assert sys.platform == "win32" or stat.S_IMODE(folder.stat().st_mode) == 0o700


@pytest.mark.parametrize("damage", [lambda data: data[:-1], lambda data: b"", lambda data: data[:-1] + b"?"])
def test_a_damaged_entry_is_made_again(folder, damage):
    kernel_cache.cached("avx2", "a", lambda: b"first")
    (entry,) = folder.iterdir()
    entry.write_bytes(damage(entry.read_bytes()))
    assert kernel_cache.cached("avx2", "a", lambda: b"again") == b"again"
    assert kernel_cache.cached("avx2", "a", lambda: b"third") == b"again"


def test_a_cache_that_cannot_be_written_costs_only_a_compile(folder):
    folder.write_text("a file, where the folder should be")
    assert kernel_cache.cached("avx2", "a", lambda: b"code") == b"code"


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


def test_opencl_compiles_again_what_the_driver_refuses(folder, monkeypatch):
    device = get_device(devices.need("opencl"))
    monkeypatch.setattr(device, "_has_own_cache", False)
    monkeypatch.setattr(device, "_compiled", {})
    monkeypatch.setattr(
        kernel_cache,
        "fetch",
        lambda key: b"no binary" if key.startswith(kernel_cache._renderers()) and "trial" not in key else None,
    )
    assert (gg.tensor([2.0], device=device) * 3).item() == 6


def link_to_a_copy(path):
    path.symlink_to(path.rename(path.with_name("copy")))


def fifo(path):
    path.unlink()
    os.mkfifo(path)


def give_away(path):
    if os.geteuid():
        pytest.skip("only root can give a file to another user")
    os.lchown(path, 12345, 12345)


posix = pytest.mark.skipif(sys.platform == "win32", reason="needs owners, modes and links")


@posix
@pytest.mark.parametrize("plant", [link_to_a_copy, fifo, give_away, lambda path: path.chmod(0o666)])
def test_an_entry_that_another_could_have_made_is_replaced_unread(folder, plant):
    kernel_cache.store("key", b"theirs")
    plant(*folder.iterdir())
    assert kernel_cache.fetch("key") is None
    kernel_cache.store("key", b"ours")
    assert kernel_cache.fetch("key") == b"ours"
    assert not (folder / "copy").exists() or (folder / "copy").read_bytes().endswith(b"theirs")


@posix
@pytest.mark.parametrize(
    "expose",
    [give_away, lambda f: f.chmod(0o770), lambda f: f.chmod(0o1777), lambda f: (link_to_a_copy(f), give_away(f))],
)
def test_a_folder_that_is_open_to_others_is_neither_read_nor_written(folder, expose):
    kernel_cache.store("key", b"theirs")
    expose(folder)
    kernel_cache.store("other", b"ours")
    assert kernel_cache.fetch("key") is None
    assert len(list(folder.iterdir())) == 1


@posix
def test_the_users_own_link_to_the_folder_is_followed(folder):
    kernel_cache.store("key", b"ours")
    link_to_a_copy(folder)
    assert kernel_cache.fetch("key") == b"ours"


def age(path, seconds):
    os.utime(path, (time.time() - seconds,) * 2)


def test_the_least_recently_used_go_and_only_ours(folder, monkeypatch):
    monkeypatch.setattr(kernel_cache, "MAX_BYTES", 20 * 4096)
    kernel_cache.store("0", b"code")
    others = [folder / name for name in ("notes.txt", "download.part", hashlib.sha256(b"blob").hexdigest())]
    for each in others:
        each.write_bytes(b"blob")
        age(each, 1e6)
    for number in range(1, 60):
        kernel_cache.store(str(number), b"code")
        age(folder / file_cache.name_of(str(number)), 1e5 - number)
        age(folder / file_cache.name_of("0"), 2e5)
        assert kernel_cache.fetch("0") == b"code"
        assert len(list(folder.iterdir())) <= 20 + len(others)
    kept = [number for number in range(1, 60) if kernel_cache.fetch(str(number))]
    assert kept == list(range(60 - len(kept), 60))
    assert len(kept) >= 15
    assert all(each.exists() for each in others)


@posix
def test_a_killed_writer_leaves_no_entry_and_its_part_file_is_removed(folder):
    script = (
        "import os; from ggjit.system import file_cache, kernel_cache; os.replace = lambda *a, **k: os._exit(9)\n"
        "kernel_cache.store('a', b'x')"
    )
    assert subprocess.run([sys.executable, "-c", script]).returncode == 9
    (draft,) = folder.iterdir()
    assert kernel_cache.fetch("a") is None
    age(draft, 100)
    kernel_cache.store("b", b"code")
    assert [each.name for each in folder.iterdir()] == [file_cache.name_of("b")]


@posix
def test_a_full_disk_leaves_nothing(folder):
    script = """
import resource
from ggjit.system import file_cache, kernel_cache as cache
resource.setrlimit(resource.RLIMIT_FSIZE, (100, 100))
print(len(cache.cached("avx2", "a", lambda: bytes(9000))))
"""
    assert subprocess.run([sys.executable, "-B", "-c", script], capture_output=True, text=True).stdout == "9000\n"
    assert list(folder.iterdir()) == []


def test_reading_lists_no_folder(folder, monkeypatch):
    kernel_cache.store("key", b"code")
    monkeypatch.delattr(os, "scandir")
    assert kernel_cache.fetch("key") == b"code"


@posix
def test_without_a_home_nothing_is_written(tmp_path, monkeypatch):
    for name in ("GGJIT_CACHE_DIR", "XDG_CACHE_HOME", "HOME"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setattr("pwd.getpwuid", {}.__getitem__)
    monkeypatch.chdir(tmp_path)
    assert kernel_cache.cached("avx2", "a", lambda: b"code") == b"code"
    assert list(tmp_path.iterdir()) == []


@pytest.mark.exhaustive
@posix
def test_opencl_works_where_no_cache_can_be_written(tmp_path):
    script = f"import ggjit as gg; print((gg.tensor([1.0], device={devices.need('opencl')!r}) * 3).item())"
    environment = {name: value for name, value in os.environ.items() if "CACHE" not in name}
    environment |= {"HOME": os.devnull, "TMPDIR": str(tmp_path)}
    assert subprocess.run([sys.executable, "-c", script], capture_output=True, env=environment).stdout == b"3.0\n"
    assert list(tmp_path.iterdir()) == []


def test_processes_that_write_and_trim_at_once_read_only_whole_entries(folder):
    script = """
from ggjit.system import file_cache, kernel_cache as cache
cache.MAX_BYTES = 10 * 8192
for turn in range(400):
    content = bytes([turn % 13]) * 8000
    assert cache.cached("avx2", str(turn % 13), lambda: content) == content
"""
    assert [each.wait() for each in [subprocess.Popen([sys.executable, "-c", script]) for _ in range(3)]] == [0] * 3
    assert 0 < len(list(folder.iterdir())) <= 12
