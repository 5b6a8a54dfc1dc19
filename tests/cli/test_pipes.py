"""Commands in processes of their own, between pipes. The code page is Windows' own, or imitates it."""

import errno
import io
import os
import sys

import pytest
from support import scripted

from ggjit.cli import main

TEXT = "é漢🙂\rx"
CODE_PAGE = {"PYTHONUNBUFFERED": ""} | ({} if sys.platform == "win32" else {"PYTHONIOENCODING": "cp1252"})


@pytest.mark.parametrize("command", ["run", "chat"])
def test_a_pipe_gets_utf8_with_its_line_ends_untouched(spawn, tmp_path, command):
    process = spawn(command, scripted.build(tmp_path, TEXT), env=os.environ | CODE_PAGE)
    assert process.communicate("Où 漢?\r\n".encode(), timeout=300) == (f"{TEXT}\n".encode(), b"")


def test_a_message_in_a_pipe_is_utf8_and_names_the_path_as_it_was_typed(spawn):
    path = r"~nobody\é漢\$PATH*.gguf"
    process = spawn("run", path, "-p", "Hi", env=os.environ | CODE_PAGE)
    assert f"'{path}' does not exist" in process.communicate(timeout=300)[1].decode()


def test_a_closed_pipe_ends_the_run_quietly(spawn, endless):
    process = spawn("run", endless, "-p", "Go", env=os.environ | CODE_PAGE)
    assert process.stdout.read(3) == b"abc"
    process.stdout.close()
    assert (process.wait(300), process.stderr.read()) == (1, b"")


def test_the_answer_outlives_a_closed_stderr(spawn, paris):
    process = spawn("run", paris, "-p", "Go", "-v", env=os.environ | CODE_PAGE)
    process.stderr.close()
    assert (process.stdout.read(), process.wait(300)) == (b"Paris.\n", 0)


def test_windows_says_einval_for_a_closed_pipe(ggjit, monkeypatch):
    class Closed(io.StringIO):
        def write(self, text):
            monkeypatch.setattr(sys, "platform", "win32")
            raise OSError(errno.EINVAL, "Invalid argument")

    monkeypatch.setattr(sys, "stdout", Closed())
    result = ggjit("--version")
    assert (result.code, result.err) == (1, "")


def test_a_terminal_keeps_its_encoding_and_spells_out_what_that_lacks(tmp_path, monkeypatch):
    class Terminal(io.BytesIO):
        def isatty(self):
            return True

    monkeypatch.setattr(sys, "stdout", io.TextIOWrapper(terminal := Terminal(), "latin-1"))
    with pytest.raises(SystemExit, match="0"):
        main(["run", str(scripted.build(tmp_path, "é漢")), "-p", "Hi", "--device", "cpu"])
    assert terminal.getvalue().strip() == b"\xe9\\u6f22"
