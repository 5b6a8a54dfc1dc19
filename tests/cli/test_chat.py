import os
import re
import signal
import sys

import pytest
from support import scripted

import ggjit as gg

posix = pytest.mark.skipif(sys.platform == "win32", reason="needs POSIX signals and terminals")


def counts(err):
    """(prompt, cached) tokens for each turn."""
    return [tuple(map(int, found)) for found in re.findall(r"prompt: (\d+) tokens, (\d+) of them cached", err)]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_piped_turns_build_on_one_another_and_on_the_cache(ggjit, paris, encoding):
    typed = "Where?\r\n\r\nSure?\r\n/clear\r\nWhere?\r\n/exit\r\nUnread".encode(encoding)
    result = ggjit("chat", paris, "-v", "--system", "Be brief", stdin=typed)
    assert (result.code, result.out) == (0, "Paris.\n" * 3)

    said = [("system", "Be brief"), ("user", "Where?"), ("assistant", "Paris."), ("user", "Sure?")]
    messages, tokenizer = [{"role": r, "content": c} for r, c in said], gg.load(paris, device="cpu").tokenizer
    first, second = (len(tokenizer.encode_chat(messages[:count])) for count in (2, 4))
    assert counts(result.err) == [(first, 0), (second, first + len("Paris.")), (first, first - 1)]


def test_reasoning_is_set_apart_and_is_no_part_of_the_answer_in_later_prompts(ggjit, tmp_path):
    template = "{# [/THINK] #}{% for m in messages %}{{ m.content }}{% endfor %}[THINK]{{ '\\n' }}"
    model = scripted.build(tmp_path, "m[/THINK]Ok")
    result = ggjit("chat", model, "-v", "--chat-template", template, stdin=b"a\nb\n")
    assert result.out == "<think>\nm\n</think>\n\nOk\n" * 2
    (first, _), (second, _) = counts(result.err)
    assert second - first == len("Okb")


def test_a_piped_chat_ends_with_an_error_at_a_full_context(ggjit, paris):
    result = ggjit("chat", paris, "-c", 30, stdin=b"Where?\nSure?\nReally?\n")
    assert (result.code, result.out) == (1, "Paris.\n")
    assert re.fullmatch(r"ggjit: error: this turn does not fit.* the context holds 30; .*/clear.*\n", result.err)


@posix
def test_at_a_terminal_the_chat_outlives_a_full_context(spawn, paris):
    ours, theirs = os.openpty()
    try:
        process = spawn("chat", paris, "-c", 30, stdin=theirs)
        os.write(ours, b"Where?\nSure?\n/clear\nSure?\n\x04")
        out, err = process.communicate(timeout=60)
    finally:
        os.close(ours)
        os.close(theirs)
    assert (process.returncode, out) == (0, b"Paris.\nParis.\n")
    assert err.count(b"this turn does not fit") == 1


@posix
def test_ctrl_c_stops_the_answer_and_keeps_the_chat(spawn, endless):
    process = spawn("chat", endless, "-v", "-c", 1 << 20, bufsize=0)
    for _ in range(2):
        process.stdin.write(b"Go\n")
        assert process.stdout.read(1) == b"a"
        process.send_signal(signal.SIGINT)
        assert re.fullmatch(rb"[abc]*\n", process.stdout.readline())
        assert process.stderr.readline() == b"ggjit: the answer was stopped\n"
    assert process.communicate(timeout=60) == (b"", b"")
    assert process.returncode == 0
