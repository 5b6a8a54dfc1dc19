"""The prompt cache on disk: a second load stands for a restart."""

import errno
import os
import stat
import subprocess
import sys
import threading

import numpy as np
import pytest
from support import tiny, variants

import ggjit as gg
from ggjit import convert
from ggjit.system import file_cache

IDS = np.random.RandomState(3).randint(3, tiny.VOCAB, 230).tolist()
GREEDY = {"temperature": 0, "ignore_eos": True, "logprobs": 3}
pytestmark = pytest.mark.xdist_group("models")


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    folder = tmp_path_factory.mktemp("disk")
    return convert(variants.build(folder / "model", "qwen3"), folder / "model.gguf")


@pytest.fixture(scope="module")
def expected(source):
    return gg.load(source, device="cpu").generate(IDS, 4, **GREEDY).logprobs


def ask(source, folder, prompt=IDS, request=None, **options):
    with gg.load(source, **{"device": "cpu", "threads": 1, "cache_dir": folder} | options) as model:
        return model.generate(prompt, 4, **GREEDY, **request or {})


def entries(folder):
    return sorted((folder / "prompt-cache").iterdir(), key=lambda each: each.stat().st_mtime_ns)


@pytest.mark.parametrize(
    "name",
    [
        pytest.param(name, marks=[] if name in ("qwen3", "gemma3", "qwen35") else pytest.mark.exhaustive)
        for name, variant in variants.everything().items()
        if not variant.encoder
    ],
)
def test_a_restart_reads_the_prompt_back_with_the_same_bits(tmp_path, name):
    source = variants.build(tmp_path / "model", name)
    first = ask(source, tmp_path)
    with gg.load(source, device="cpu", threads=1, cache_dir=tmp_path) as model:
        again = model.generate(IDS, 4, **GREEDY)
        assert (first.cached_tokens, again.logprobs) == (0, first.logprobs)
        assert again.cached_tokens == model.stats().disk_tokens >= 224
    further = [*IDS, *first.tokens, 7, 8]
    turn = ask(source, tmp_path, further)
    assert turn.cached_tokens == len(IDS) + 3
    assert turn.logprobs == ask(source, None, further).logprobs


def test_it_is_off_unless_asked_for(source, tmp_path, monkeypatch):
    monkeypatch.setattr(file_cache, "root", lambda real=file_cache.root: real() if caller() else tmp_path)
    ask(source, None)
    assert not (tmp_path / "prompt-cache").exists()
    ask(source, None, cache_disk=8)
    assert len(entries(tmp_path)) > 7


def caller():
    """Kernels stay where they are, or they would all be compiled again."""
    return sys._getframe(2).f_code.co_filename.endswith("kernel_cache.py")


def test_other_weights_types_and_adapters_miss(source, tmp_path, expected):
    copy = tmp_path / "copy.gguf"
    copy.write_bytes(content := bytearray(source.read_bytes()))
    ask(source, tmp_path)
    assert ask(copy, tmp_path).cached_tokens == len(IDS) - 1
    before = copy.stat()
    content[len(content) * 2 // 3 // 4 * 4] ^= 1  # the last bit of one weight, with the size and the time as they were
    copy.write_bytes(content)
    os.utime(copy, ns=(before.st_atime_ns, before.st_mtime_ns))
    if sys.platform != "win32":  # which keeps no time of change that a program cannot set
        assert ask(copy, tmp_path).cached_tokens == 0
    assert ask(source, tmp_path, cache_type="f16").cached_tokens == 0
    assert ask(source, tmp_path, quant="bf16").cached_tokens == 0
    for seed in (1, 2):
        vector = {"direction.1": gg.tensor(np.random.RandomState(seed).normal(size=64), "f32")}
        steer = tmp_path / "steer.gguf"
        steer.unlink(missing_ok=True)
        gg.save_gguf(steer, vector, {"general.architecture": "controlvector"})
        assert ask(source, tmp_path, control_vectors=steer).cached_tokens == 0
    steer = steer.rename(tmp_path / "moved.gguf")
    assert ask(source, tmp_path, control_vectors=steer).cached_tokens == len(IDS) - 1
    off = ask(source, tmp_path, request={"control_vectors": {}}, control_vectors=steer)
    assert (off.cached_tokens, off.logprobs) == (0, expected)


def test_a_damaged_or_missing_entry_costs_a_miss_and_is_replaced(source, tmp_path, expected):
    ask(source, tmp_path)
    harms = (lambda each: each.write_bytes(each.read_bytes()[:-1] + b"?"), lambda each: os.truncate(each, 9), os.unlink)
    for page, harm in enumerate(harms, 2):
        harm([each for each in entries(tmp_path) if each.stat().st_size > 100][-1 - page])
        hurt = ask(source, tmp_path)
        assert (hurt.cached_tokens, hurt.logprobs) == (32 * page, expected)
    assert ask(source, tmp_path).cached_tokens == len(IDS) - 1


def test_a_full_disk_costs_a_miss_and_leaves_no_part(source, tmp_path, expected, monkeypatch):
    def full(*_, **__):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(os, "replace", full)
    assert ask(source, tmp_path).logprobs == expected
    assert entries(tmp_path) == []


def test_it_stays_within_its_size_and_keeps_the_latest(source, tmp_path):
    with gg.load(source, device="cpu", cache_dir=tmp_path, cache_disk=1) as model:
        for start in range(12):
            model.generate(IDS[start:], 1)
            assert sum(each.stat().st_size for each in entries(tmp_path)) <= 1 << 20
            for each in entries(tmp_path) if start < 6 else ():  # damaged entries are evicted too
                each.write_bytes(bytes(each.stat().st_size))
    assert ask(source, tmp_path, IDS[11:]).cached_tokens == len(IDS) - 12
    assert ask(source, tmp_path).cached_tokens == 0


@pytest.mark.skipif(sys.platform == "win32", reason="Windows has no such permissions")
def test_its_files_are_private(source, tmp_path):
    (tmp_path / "prompt-cache").mkdir(mode=0o755)
    ask(source, tmp_path)
    assert {stat.S_IMODE(each.stat().st_mode) for each in [tmp_path / "prompt-cache", *entries(tmp_path)]} == {
        0o700,
        0o600,
    }
    (tmp_path / "prompt-cache").chmod(0o777)
    with pytest.raises(gg.Error, match="others can write"):
        ask(source, tmp_path)


def test_a_folder_that_cannot_be_made_is_named(source):
    with pytest.raises(gg.Error, match=r"cannot keep prompts in .*model\.gguf"):
        ask(source, source)


def test_two_models_share_a_folder_that_is_too_small(source, tmp_path):
    alone, wrong = gg.load(source, device="cpu"), []
    answers = [alone.generate(IDS[start:], 4, **GREEDY).logprobs for start in range(8)]

    def work(model):
        for start in [*range(8)] * 2:
            wrong.append(model.generate(IDS[start:], 4, **GREEDY).logprobs != answers[start])

    models = [gg.load(source, device="cpu", threads=1, cache_dir=tmp_path, cache_disk=1, cache_ram=0) for _ in "ab"]
    for thread in (threads := [threading.Thread(target=work, args=[each]) for each in models]):
        thread.start()
    for thread in threads:
        thread.join()
    assert wrong == [False] * 32


def test_a_kill_in_the_middle_of_a_prompt_keeps_what_was_written(source, tmp_path, expected):
    script = f"""
import os, ggjit as gg
model, replace, left = gg.load({str(source)!r}, device="cpu", cache_dir={str(tmp_path)!r}), os.replace, [0] * 3
model.generate([1], 1)
os.replace = lambda *a, **k: (left.pop(), replace(*a, **k)) if left else os._exit(9)
model.generate({IDS}, 1)
"""
    assert subprocess.run([sys.executable, "-c", script], check=False).returncode == 9
    after = ask(source, tmp_path)
    assert (after.cached_tokens, after.logprobs) == (96, expected)
