import io
import signal
import subprocess
import sys
from types import SimpleNamespace

import pytest
from support import scripted, tiny

from ggjit.cli import main
from ggjit.runtime import device_selection


@pytest.fixture
def ggjit(capsys, monkeypatch):
    """Runs a command in this process, on a machine with no GPU. Any exception but an exit fails the test."""
    monkeypatch.setattr(device_selection, "gpus", list)

    def run(*arguments, stdin=b""):
        monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BufferedReader(io.BytesIO(stdin))))
        with pytest.raises(SystemExit) as ended:
            main(list(map(str, arguments)))
        out, err = capsys.readouterr()
        return SimpleNamespace(code=ended.value.code, out=out, err=err)

    return run


@pytest.fixture
def spawn():
    """Starts a command on the CPU in a process of its own, with pipes unless told otherwise."""
    started = []

    def start(*arguments, **options):
        pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
        before = signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job would hand on SIG_IGN
        try:
            command = [sys.executable, "-m", "ggjit", *map(str, arguments), "--device", "cpu"]
            started.append(subprocess.Popen(command, **pipes | options))
        finally:
            signal.signal(signal.SIGINT, before)
        return started[-1]

    yield start
    for process in started:
        with process:
            process.kill()


@pytest.fixture(scope="session")
def folder(tmp_path_factory):
    return tiny.build(tmp_path_factory.mktemp("models") / "my modèl")


@pytest.fixture(scope="session")
def paris(tmp_path_factory):
    return scripted.build(tmp_path_factory.mktemp("paris"), "Paris.")


@pytest.fixture(scope="session")
def endless(tmp_path_factory):
    return scripted.build(tmp_path_factory.mktemp("endless"), "abc", endless=True)
