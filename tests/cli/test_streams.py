import io
import os
import sys

import pytest
from support import tiny

from ggjit.cli import text_input
from ggjit.cli.output import printable

HOSTILE = "\x1b[2J\x07\x7f\x9b\u061c\u200f\u2028\u202e\u2066"


def test_no_control_code_or_direction_mark_is_printed():
    assert printable(f"é{HOSTILE}") == "é" + ascii(HOSTILE)[1:-1]


@pytest.mark.skipif(sys.platform == "win32", reason="such names cannot be made")
def test_names_from_outside_never_act_on_the_terminal(ggjit, tmp_path, monkeypatch):
    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.setattr(sys.stderr, "isatty", lambda: True)
    folder, output = tiny.build(tmp_path / HOSTILE), tmp_path / f"{HOSTILE}.gguf"
    for arguments in (["convert", folder, "-o", output], ["inspect", output], ["inspect", folder / "absent"]):
        result = ggjit(*arguments)
        assert "\\x1b[2J\\x07" in result.out + result.err
        assert not any(code in result.out + result.err for code in ("\x1b[2J", *HOSTILE[4:]))


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be"])
def test_a_pipe_that_gives_a_byte_at_a_time(monkeypatch, encoding):
    class Trickle(io.BytesIO):
        def readinto(self, buffer):
            return super().readinto(memoryview(buffer)[:1])

    stream = io.BufferedReader(Trickle("café\r\nb\rc\n".encode(encoding)))
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(stream))
    assert text_input.read_text("-") == "café\nb\nc\n"


@pytest.mark.skipif(not os.path.exists("/dev/zero"), reason="needs a file with no end")
def test_text_with_no_end_is_refused(ggjit, folder):
    assert "limit of 67,108,864 bytes" in ggjit("tokenize", folder, "-f", "/dev/zero").err
    with pytest.raises(ValueError, match="holds a zero byte"):
        next(text_input.read_lines("/dev/zero"))


def test_a_line_past_the_limit_is_named(tmp_path, monkeypatch):
    monkeypatch.setattr("ggjit.text.text_files.MAX_LINE", 8)
    (path := tmp_path / "lines.txt").write_text("short\nfar too long\n")
    with pytest.raises(ValueError, match=r"line 2 of .* is longer than the limit of 8"):
        list(text_input.read_lines(str(path)))


def test_stdin_cannot_give_two_texts(ggjit, folder):
    result = ggjit("run", folder, "--grammar-file", "-", stdin=b"Hello")
    assert (result.code, "only once" in result.err) == (2, True)
