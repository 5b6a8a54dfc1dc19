import json
import signal
import sys

import pytest
from support import devices, local_hub, scripted

import ggjit as gg
from ggjit.runtime import device_selection

posix = pytest.mark.skipif(sys.platform == "win32", reason="needs POSIX signals and terminals")


@pytest.mark.parametrize("flag", [[], ["-m"], ["-hf"]])
def test_stdout_holds_only_the_answer(ggjit, paris, flag):
    result = ggjit("run", *flag, paris, "-p", "Where?")
    assert (result.code, result.out, result.err) == (0, "Paris.\n", "")


def test_the_flags_reach_the_model(ggjit, folder):
    model = gg.load(folder, "q8_0", "cpu")
    flags = ["-n", 30, "-s", 5, "--temp", 1.5, "--top-k", 20, "--top-p", 0.8, "--min-p", 0.2, "--quant", "Q8_0"]
    settings = {"max_tokens": 30, "seed": 5, "temperature": 1.5, "top_k": 20, "top_p": 0.8, "min_p": 0.2}
    messages = [{"role": "system", "content": "Be brief"}, {"role": "user", "content": "Hello"}]
    for more, expected in (
        (["--raw"], model.generate("Hello", **settings)),
        (["-sys", "Be brief"], model.chat(messages, **settings)),
    ):
        answer = json.loads(ggjit("run", folder, "-p", "Hello", "-t", 1, "--json", *flags, *more).out)
        assert (answer["tokens"], answer["text"]) == (expected.tokens, expected.text)


def test_llama_cpps_conventions_for_defaults(ggjit, paris):
    flags = ["-n", -1, "-c", 0, "-t", -1, "-s", -1, "-ngl", -1, "--top-k", -1, "--temp", -1, "--device", "none"]
    assert ggjit("run", paris, "-p", "Where?", *flags).out == "Paris.\n"


def test_a_full_context_is_explained_but_a_limit_that_was_asked_for_is_not(ggjit, endless):
    full = ggjit("run", endless, "--raw", "-p", "\n", "-c", 5)
    assert (full.code, full.out) == (0, "abcab\n")
    assert "context of 5 tokens is full" in full.err
    limited = ggjit("run", endless, "--raw", "-p", "\n", "-c", 5, "-n", 4)
    assert (limited.out, limited.err) == ("abca\n", "")
    assert ggjit("run", endless, "-p", "Go", "--stop", "x", "--stop", "ca").out == "ab\n"


def test_a_context_beyond_training_is_warned_of(ggjit, folder):
    assert "warning: the model was trained on 256 tokens" in ggjit("run", folder, "-p", "a", "-n", 1, "-c", 300).err


@pytest.mark.parametrize(
    ("flags", "found", "said"),
    [
        ([], [], ""),
        ([], ["webgpu"], "ggjit: layers 0 to 1 on webgpu\n"),
        (["-ngl", 0], ["webgpu"], ""),
        (["-ngl", 1], ["webgpu"], "ggjit: layer 0 on cpu, layer 1 on webgpu\n"),
        (["-ngl", "ALL"], ["webgpu"], "ggjit: layers 0 to 1 on webgpu\n"),
        (["-ngl", 99], [], "finds none, so the CPU is used"),
        (["-ngl", 99, "--device", "CPU"], ["webgpu"], ""),
        (["--device", "webgpu,cpu"], [], "ggjit: layer 0 on webgpu, layer 1 on cpu\n"),
        (["--device", "webgpu,cpu", "-ts", "0,1", "--cpu-moe", "--no-repack"], [], ""),
    ],
)
@pytest.mark.xdist_group("webgpu")
def test_flags_place_the_layers(ggjit, paris, monkeypatch, flags, found, said):
    devices.need("webgpu")
    monkeypatch.setattr(device_selection, "best_gpus", lambda raced: found)
    result = ggjit("run", paris, "-p", "Where?", *flags)
    assert result.out == "Paris.\n"
    assert said in result.err if said else not result.err


@pytest.mark.parametrize(
    ("arguments", "code", "message"),
    [
        (["absent.gguf", "-p", "a"], 1, "'absent.gguf' does not exist"),
        (["MODEL", "-f", "absent.txt"], 1, "'absent.txt' does not exist"),
        (["MODEL", "-f", "MODEL"], 1, "cannot read"),
        (["MODEL", "-p", "x" * 30, "-c", 16], 1, "the context holds 16"),
        (["MODEL", "-p", "a", "--device", "cpu,auto"], 1, "a list of names"),
        (["MODEL", "-p", "a", "--device", "cpu", "-ts", "1,2"], 1, "2 shares, but 1 devices"),
        (["MODEL", "-p", "a", "-ts", "half"], 2, "such as 3,1"),
        (["MODEL", "-p", "a", "--device", "abacus"], 1, "abacus"),
        (["MODEL", "-p", "a", "--quant", "q9"], 1, "'q9'"),
        (["MODEL", "-p", "a", "--cache-type", "q5_0"], 1, "the cache type must be"),
        (["MODEL", "-p", "a", "--temp", "nan"], 1, "temperature"),
        (["MODEL", "-p", "caf\ud800"], 1, "U+D800"),
        (["MODEL", "--raw", "-p", ""], 1, "prompt is empty"),
        (["MODEL"], 2, "prompt is empty"),
        (["-p", "a"], 2, "name one model"),
        (["MODEL", "-m", "MODEL", "-p", "a"], 2, "name one model"),
        (["MODEL", "-p", "a", "-f", "b"], 2, "not both"),
        (["MODEL", "-p", "a", "-ngl", "most"], 2, "-ngl takes"),
        (["MODEL", "-p", "a", "-n", "many"], 2, "'-n'"),
        (["MODEL", "-p", "a", "--raw", "-sys", "b"], 2, "--raw"),
    ],
)
def test_an_error_is_one_message(ggjit, paris, arguments, code, message):
    result = ggjit("run", *(paris if each == "MODEL" else each for each in arguments))
    assert (result.code, result.out) == (code, "")
    assert message in result.err.splitlines()[-1]
    assert code == 2 or result.err.count("\n") == 1


def test_control_codes_reach_a_pipe_but_never_a_terminal(ggjit, tmp_path, monkeypatch):
    model = scripted.build(tmp_path, "\x1b[2J\x9b\r\tx")
    assert ggjit("run", model, "-p", "a").out == "\x1b[2J\x9b\r\tx\n"
    monkeypatch.setattr(sys.stdout, "isatty", lambda: True)
    assert ggjit("run", model, "-p", "a").out == "\\x1b[2J\\x9b\\r\tx\n"


@posix
def test_ctrl_c_ends_the_run_quietly(spawn, endless):
    process = spawn("run", endless, "-p", "Go")
    assert process.stdout.read(3) == b"abc"
    process.send_signal(signal.SIGINT)
    _, err = process.communicate(timeout=60)
    assert (process.returncode, err) == (130, b"")


def test_hf_file_takes_the_place_of_a_tag(ggjit, tmp_path, monkeypatch):
    with local_hub.serving(tmp_path / "remote", monkeypatch) as hub:
        hub.add("m-Q4_K_M.gguf", "m-Q8_0.gguf", "sub/m.gguf")
        ggjit("run", "-hf", "hf.co/owner/name:Q8_0", "-hff", "sub/m.gguf", "-p", "a")
        assert hub.fetched == {"sub/m.gguf"}
    assert ggjit("run", "model.gguf", "-hff", "m.gguf", "-p", "a").code == 2


def test_reasoning_is_set_apart_and_stays_out_of_a_constrained_answer(ggjit, tmp_path):
    template = "{# [/THINK] #}{% for m in messages %}{{ m.content }}{% endfor %}[THINK]{{ '\\n' }}"
    asked = "run", scripted.build(tmp_path, "m[/THINK]7"), "-p", "a", "--chat-template", template
    assert ggjit(*asked).out == "<think>\nm\n</think>\n\n7\n"
    constrained = ggjit(*asked, "-j", '{"const": 7}')
    assert (constrained.out, constrained.err) == ("7\n", "<think>\nm\n</think>\n\n")
