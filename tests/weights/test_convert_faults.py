"""Whatever ends a conversion, it leaves no half-written file, and its source as it was."""

import errno
import os
import signal
import subprocess
import sys

import numpy as np
import pytest
from support import tiny

import ggjit as gg
from ggjit import convert
from ggjit.gguf import files, writer

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="needs Linux's signals, limits and links")


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


@pytest.fixture
def source(tmp_path):
    return tiny.build(tmp_path / "model", shards=2)


@pytest.fixture(params=["nameless", "named", "no links"])
def system(request, monkeypatch):
    def refuse(*_, **__):
        raise OSError(errno.EPERM, "no links here")

    if request.param == "named":
        monkeypatch.setattr(files, "_open_nameless", lambda folder: None)
    if request.param == "no links":
        monkeypatch.setattr(os, "link", refuse)


def part_way(monkeypatch, action):
    data = writer._data
    monkeypatch.setattr(writer, "_data", lambda value: (action(), data(value))[1])


@pytest.mark.parametrize(
    ("number", "nameless", "code"),
    [(signal.SIGKILL, True, -9), (signal.SIGTERM, False, 143), (signal.SIGINT, False, 130)],
)
def test_a_signal_part_way_leaves_nothing(tmp_path, source, number, nameless, code):
    if nameless:
        if (probe := files._open_nameless(tmp_path)) is None:
            pytest.skip("this file system has no O_TMPFILE")
        probe.close()
    (tmp_path / "out.gguf").write_bytes(b"old")
    before = contents(tmp_path)
    script = f"""
import signal
from ggjit.cli import main
from ggjit.gguf import files, writer
signal.signal(signal.SIGINT, signal.default_int_handler)
writer._data = lambda value: signal.raise_signal({int(number)})
if not {nameless}:
    files._open_nameless = lambda folder: None
main()
"""
    command = [sys.executable, "-c", script, "convert", source, "-o", tmp_path / "out.gguf", "--overwrite"]
    ended = subprocess.run(command, capture_output=True, timeout=60, check=False)
    assert (ended.returncode, ended.stderr.strip()) == (code, b"")
    assert contents(tmp_path) == before


@pytest.mark.usefixtures("system")
def test_a_full_disk_leaves_nothing(tmp_path):
    import resource

    (tmp_path / "out.gguf").write_bytes(b"old")
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (1 << 22, limits[1]))  # above what pytest's own files hold
    try:
        with pytest.raises(gg.FileError, match="make room"):
            gg.save_gguf(tmp_path / "out.gguf", {"w": np.ones(1 << 21, np.float32)}, {})
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert contents(tmp_path) == {tmp_path / "out.gguf": b"old"}


@pytest.mark.usefixtures("system")
def test_a_file_that_appears_meanwhile_is_kept(tmp_path, source, monkeypatch):
    output, before = tmp_path / "out.gguf", contents(tmp_path)
    part_way(monkeypatch, lambda: output.write_bytes(b"theirs"))
    with pytest.raises(gg.FileError, match="exists already"):
        convert(source, output)
    assert contents(tmp_path) == {**before, output: b"theirs"}


@pytest.mark.usefixtures("system")
def test_only_the_whole_file_is_left_and_it_keeps_its_mode(tmp_path, source):
    output, before = source / "out.gguf", contents(tmp_path)
    whole = convert(source, output).read_bytes()
    output.chmod(0o600)
    convert(source, output, overwrite=True)
    assert len(gg.GGUF(output).tensors) == len(tiny.weights(tiny.VARIANTS["untied"]))
    assert (contents(tmp_path), output.stat().st_mode & 0o777) == ({**before, output: whole}, 0o600)


@pytest.mark.parametrize("link", [None, os.symlink, os.link])
@pytest.mark.parametrize("name", ["config.json", "model-00002-of-00002.safetensors", "m-00002-of-00002.gguf"])
def test_no_part_of_the_source_is_ever_replaced(tmp_path, source, name, link):
    given = output = source / name
    if name.endswith(".gguf"):
        given = source / "m-00001-of-00002.gguf"
        for number, path in enumerate((given, output)):
            gg.save_gguf(path, {}, {"general.architecture": "llama", "split.no": number, "split.count": 2})
    if link:
        link(output, output := tmp_path / "link.gguf")
    before = contents(tmp_path)
    for each in (given, output) if name.endswith(".gguf") else (source,):
        with pytest.raises(gg.FileError, match="would change the source"):
            convert(each, output, overwrite=True)
    assert contents(tmp_path) == before


def test_nor_what_its_links_lead_to_nor_a_name_that_it_would_read(tmp_path, source):
    (source / "config.json").rename(tmp_path / "blob")
    (source / "config.json").symlink_to("../blob")
    for output in (tmp_path / "blob", source / "model.safetensors"):
        with pytest.raises(gg.FileError, match="would change the source"):
            convert(source, output, overwrite=True)


@pytest.mark.parametrize(
    ("make", "overwrite", "message"),
    [
        (os.mkdir, True, "a folder"),
        (getattr(os, "mkfifo", None), True, "not a regular file"),
        (lambda path: path.symlink_to(path), True, "symbolic links"),
        (lambda path: path.symlink_to("absent"), False, "exists already"),
    ],
)
def test_an_unfit_output_is_refused_before_the_source_is_looked_for(tmp_path, make, overwrite, message):
    make(tmp_path / "out")
    with pytest.raises(gg.FileError, match=message):
        convert(tmp_path / "absent", tmp_path / "out", overwrite=overwrite)
