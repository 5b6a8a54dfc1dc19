"""`ggjit chat` at a terminal: with keys from prompt_toolkit's pipe, and then in a real pseudo-terminal."""

import contextlib
import os
import re
import select
import stat
import subprocess
import sys
from types import SimpleNamespace

import pytest
from prompt_toolkit.application import create_app_session
from prompt_toolkit.completion import CompleteEvent
from prompt_toolkit.document import Document
from prompt_toolkit.input import create_pipe_input
from prompt_toolkit.output import DummyOutput
from support import scripted

import ggjit as gg
from ggjit.cli import chat, line_editor, main

posix = pytest.mark.skipif(sys.platform == "win32", reason="needs POSIX terminals and permissions")
UP, CTRL_C, CTRL_D, ALT_ENTER = "\x1b[A", "\x03", "\x04", "\x1b\r"


def pasted(text):
    return f"\x1b[200~{text}\x1b[201~"


@pytest.fixture
def typed(paris, tmp_path, monkeypatch, capsys):
    """Types keys at a chat. `asked` has the contents of each conversation that the model answered."""
    monkeypatch.setattr("platformdirs.user_state_dir", lambda *_, **__: tmp_path / "state")
    monkeypatch.setattr(line_editor.LineEditor, "typing_ahead", lambda self: contextlib.nullcontext())
    monkeypatch.setattr(sys, "stdin", SimpleNamespace(isatty=lambda: True, encoding="utf-8"))
    opened, asked, original, show = {}, [], gg.Model.chat, chat.show

    def spy(self, messages, **options):
        opened[stream := original(self, messages, **options)] = [each["content"] for each in messages]
        return stream

    monkeypatch.setattr(gg.Model, "chat", spy)
    monkeypatch.setattr(chat, "show", lambda stream, *rest: asked.append(opened[stream]) or show(stream, *rest))

    def run(keys, *flags):
        asked.clear()
        monkeypatch.setattr(sys.stdout, "isatty", lambda: True)
        with create_pipe_input() as keyboard, create_app_session(keyboard, DummyOutput()):
            keyboard.send_text(keys + CTRL_D)
            with pytest.raises(SystemExit, match="0"):
                main(["chat", str(paris), "--device", "cpu", "-t", "1", *map(str, flags)])
        return SimpleNamespace(asked=list(asked), last=[each[-1] for each in asked], err=capsys.readouterr().err)

    return run


def test_a_paste_and_typed_new_lines_are_one_turn(typed):
    keys = pasted("/exit\r\n\r\n\tindented\r") + "more\r" + f"  one{ALT_ENTER}two\r"
    assert typed(keys).last == ["/exit\n\n\tindented\nmore", "  one\ntwo"]


def test_ctrl_c_clears_the_line_and_then_says_how_to_leave(typed):
    result = typed(f"half{CTRL_C}whole\r{CTRL_C}again\r/exit\runread\r")
    assert result.asked == [["whole"], ["whole", "Paris.", "again"]]
    assert result.err.count("/exit or Ctrl-D") == 1


def test_commands_stay_from_the_model_and_paths_reach_it(typed):
    result = typed("/help\r/claer\r/clear now\r/image\r/usr/bin is what?\r /tmp\r/clear\r// why\r")
    assert result.asked == [["/usr/bin is what?"], ["/usr/bin is what?", "Paris.", " /tmp"], ["// why"]]
    for words in (*chat.COMMANDS.values(), "no command /claer", "/clear takes nothing", "needs the path"):
        assert words in result.err


def test_a_full_context_keeps_the_message_and_enter_drops_the_oldest_turns(typed):
    result = typed("".join(f"Question {number}\r\r" for number in range(9)), "-c", 200, "-sys", "Hi")
    assert result.last == [f"Question {number}" for number in range(9)]
    assert result.err.count("press Enter") == result.err.count("left out") > 0
    questions = result.asked[-1][1::2]
    assert result.asked[-1][0] == "Hi"
    assert 1 < len(questions) < 9
    assert questions == result.last[-len(questions) :]


def test_a_message_that_can_never_fit_costs_no_turn(typed):
    result = typed(f"Where?\r{pasted('long ' * 50)}\r\rSure?\r", "-c", 100)
    assert "does not fit even alone" in result.err
    assert result.asked == [["Where?"], ["Where?", "Paris.", "Sure?"]]


def test_the_history_is_private_and_optional(typed, tmp_path):
    typed("secret\r", "--no-history")
    assert not (tmp_path / "state").exists()
    typed("kept é\r")
    history = tmp_path / "state/chat/history"
    assert "kept é" in history.read_text("utf-8")
    if sys.platform != "win32":
        assert [stat.S_IMODE(each.stat().st_mode) for each in (history, history.parent)] == [0o600, 0o700]


def test_a_history_that_cannot_be_saved_does_not_stop_the_chat(typed, tmp_path):
    (tmp_path / "state").touch()
    result = typed("Where?\r")
    assert result.last == ["Where?"]
    assert "history is not saved" in result.err


def test_commands_and_paths_complete(tmp_path):
    def completions(text):
        found = line_editor._CommandCompleter(chat.COMMANDS).get_completions(Document(text), CompleteEvent())
        return [text[: len(text) + each.start_position] + each.text for each in found]

    (tmp_path / "my cat.png").touch()
    assert completions("/") == list(chat.COMMANDS)
    assert completions("/c") == ["/clear"]
    assert completions(f"/image {tmp_path / 'my'}") == [f"/image {tmp_path / 'my cat.png'}"]
    assert completions("") == completions("a /c") == []


@contextlib.contextmanager
def terminal(home, *arguments, **streams):
    """A chat with a controlling terminal, so that Ctrl-C is a signal. Yields a function that types, and then waits."""
    import termios

    ours, theirs = os.openpty()
    termios.tcsetwinsize(theirs, (24, 100))
    settings = termios.tcgetattr(theirs)
    code = """import fcntl, signal, termios; fcntl.ioctl(0, termios.TIOCSCTTY, 0)
signal.signal(signal.SIGINT, signal.default_int_handler)
import platformdirs, sys; home = sys.argv.pop(1); platformdirs.user_state_dir = lambda *_, **__: home
from ggjit.cli import main; main()"""
    command = [sys.executable, "-c", code, home, "chat", *arguments, "--device", "cpu", "-t", "1"]
    streams = dict.fromkeys(("stdin", "stdout", "stderr"), theirs) | streams
    environment = os.environ | {"TERM": "xterm", "PROMPT_TOOLKIT_NO_CPR": "1"}
    unread = b""

    def send(keys, pattern):
        nonlocal unread
        os.write(ours, keys.encode())
        while not (found := re.search(pattern.encode(), unread, re.DOTALL)):
            assert select.select([ours], [], [], 120)[0], unread
            unread += os.read(ours, 1 << 16)
        shown, unread = unread[: found.end()], unread[found.end() :]
        return shown

    with subprocess.Popen(list(map(str, command)), start_new_session=True, env=environment, **streams) as process:
        try:
            yield send
            send(CTRL_D, r"\x1b\[\?2004l")
            assert process.wait(120) == 0
            assert termios.tcgetattr(theirs) == settings
        finally:
            process.kill()
            os.close(ours)
            os.close(theirs)


PROMPT = r"\x1b\[\?7l.*?>"


@posix
def test_in_a_terminal_ctrl_c_stops_an_answer_whose_control_codes_are_inert(tmp_path):
    model = scripted.build(tmp_path / "model", "\x1b]0;x\x07\r", endless=True)
    with terminal(tmp_path, model, "-c", 1 << 20) as send:
        send("", PROMPT)
        assert b"\x1b]" not in send("Go\r", r"(\\x1b\]0;x\\x07\\r){2}")
        send(CTRL_C, "was stopped.*?" + PROMPT)
        send("/he", "List the commands")
        send("\t", "lp")
        send("\r", "Ctrl-R.*?" + PROMPT)


@posix
def test_in_a_terminal_history_lasts_and_a_redirected_stdout_gets_only_answers(tmp_path, paris):
    with (tmp_path / "answers").open("wb") as answers, terminal(tmp_path, paris, "-v", stdout=answers) as send:
        send("", r"\x1b\[\?2004h")  # the model is still loading
        first = send(pasted("one\rtwo\r" + "three " * 1000) + "\r", r"prompt: \d+.*?" + PROMPT)
        assert b"200~" not in first
    assert (tmp_path / "answers").read_bytes() == b"Paris.\n"
    with terminal(tmp_path, paris, "-v") as send:
        send("", PROMPT)
        send(UP, "three")
        send(CTRL_C, PROMPT)
        send("\x12thr", "-search")  # Ctrl-R
        again = send("\r\r", r"Paris.*?prompt: \d+.*?" + PROMPT)
    assert re.findall(rb"prompt: \d+", again) == re.findall(rb"prompt: \d+", first)
