"""The commands that generate no text."""

import importlib.metadata
import itertools
import json
from dataclasses import replace

import gguf
import numpy as np
import pytest
from support import devices, raw_gguf, scripted, tiny

import ggjit as gg
from ggjit.backends import get_device, registry
from ggjit.bench.perplexity import perplexity


def strict_json(text):
    return json.loads(text, parse_constant=lambda name: pytest.fail(f"{name} is not JSON"))


def test_version(ggjit):
    assert ggjit("--version").out == f"ggjit {importlib.metadata.version('ggjit')}\n"


@pytest.mark.parametrize(
    "command", ["run", "chat", "convert", "inspect", "tokenize", "perplexity", "bench", "devices", "ops"]
)
def test_help(ggjit, command):
    result = ggjit(command, "--help")
    assert result.code == 0
    assert result.out.startswith(f"Usage: ggjit {command} ")


def test_devices(ggjit):
    (cpu,) = (device for device in strict_json(ggjit("devices", "--json").out) if device["name"] == "cpu")
    assert cpu["kind"] == "cpu"
    assert cpu["hardware"] in ggjit("devices").out


def test_devices_says_why_a_backend_is_absent(ggjit, monkeypatch):
    monkeypatch.setitem(registry.BACKENDS, "abacus", "abacus")
    monkeypatch.setitem(registry.STARTING_BYTES, "abacus", 4096)
    rows = {line.split()[0]: line for line in ggjit("devices").out.splitlines()}
    assert set(registry.BACKENDS) <= set(rows)
    assert rows["abacus"].split()[1] == "absent"
    assert 'pip install ".[abacus]"' in rows["abacus"]
    result = ggjit("devices", "--json")
    assert "abacus" not in [device["name"] for device in strict_json(result.out)]
    assert "abacus is absent" in result.err


def test_convert_overwrites_only_when_told(ggjit, folder, tmp_path):
    path = tmp_path / "out.gguf"
    path.write_bytes(b"precious")
    refused = ggjit("convert", folder, "-o", path, "--quant", "q8_0")
    assert (refused.code, path.read_bytes()) == (1, b"precious")
    assert "--overwrite" in refused.err
    done = ggjit("convert", folder, "-o", path, "--quant", "q8_0", "--overwrite")
    assert (done.code, done.out) == (0, "")
    assert {tensor.tensor_type.name for tensor in gguf.GGUFReader(path).tensors} == {"F32", "Q8_0"}


def test_inspect_lists_any_file_and_lets_no_control_code_out(ggjit, tmp_path):
    def fill(writer):
        writer.add_string("note\x1b[2J", "[bold red]\x1b]0;title\x07\u202e")
        writer.add_float32("odd", float("nan"))
        writer.add_array("many", list(range(1000)))

    tensors = {"a\x9b": np.ones((3, 4), "f2"), "b": (np.zeros((2, 66), "u1"), gguf.GGMLQuantizationType.IQ2_XXS)}
    path = raw_gguf.write(tmp_path / "x.gguf", tensors, fill, architecture="unheard-of")
    text = ggjit("inspect", path).out
    assert text.replace("\n", "").isprintable()
    for shown in ("note\\x1b[2J", "[bold red]\\x1b]0;title\\x07\\u202e", "1,000 items: 0, 1,", "iq2_xxs  (2, 256)"):
        assert shown in text
    report = strict_json(ggjit("inspect", path, "--json").out)
    assert (report["parameters"], report["bytes"]) == (12 + 512, 24 + 132)
    assert report["tensors"][0] == {"name": "a\x9b", "type": "f16", "shape": [3, 4], "bytes": 24}
    assert (report["metadata"]["many"], report["metadata"]["odd"]) == (list(range(1000)), None)


def test_inspect_a_checkpoint(ggjit, folder):
    arrays = tiny.weights(tiny.VARIANTS["untied"]).values()
    report = strict_json(ggjit("inspect", folder, "--json").out)
    assert (report["parameters"], report["bytes"]) == (sum(x.size for x in arrays), sum(x.nbytes for x in arrays))


def test_tokenize(ggjit, folder):
    ids = [*scripted.byte_ids("é\x1b"), 2]
    arguments = ("tokenize", folder, "-p", "é\x1b<|im_end|>")
    assert strict_json(ggjit(*arguments, "--json").out)["ids"] == strict_json(ggjit(*arguments, "--ids").out) == ids
    assert ggjit(*arguments).out.split() == ["198", "'\\xc3'", "172", "'\\xa9'", "30", "'\\x1b'", "2", "'<|im_end|>'"]
    assert 2 not in strict_json(ggjit(*arguments, "--ids", "--no-parse-special").out)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-be", "utf-16-le", "utf-32"])
@pytest.mark.parametrize("end", ["\n", "\r\n", "\r"])
def test_text_files_read_the_same_however_they_were_saved(ggjit, folder, tmp_path, encoding, end):
    content = f"1é{end}{end}2😀{end}".encode(encoding)
    (tmp_path / "a b.txt").write_bytes(content)
    for result in (
        ggjit("tokenize", folder, "--ids", "-f", tmp_path / "a b.txt"),
        ggjit("tokenize", folder, "--ids", stdin=content),
    ):
        assert strict_json(result.out) == scripted.byte_ids("1é\n\n2😀")


@pytest.mark.parametrize(
    ("content", "message"), [(b"a caf\xe9 menu", r"not UTF-8 near b'a caf\xe9 menu'"), (b"GGUF\3\0\0\0", "not text")]
)
def test_other_files_are_refused_and_not_guessed_at(ggjit, folder, content, message):
    result = ggjit("tokenize", folder, stdin=content)
    assert (result.code, result.out) == (1, "")
    assert message in result.err


def test_perplexity(ggjit, folder):
    text, model = "0123456789" * 60, gg.load(folder, device="cpu")
    report = strict_json(ggjit("perplexity", folder, "-p", text, "-c", 100, "--chunks", 3, "--json").out)
    assert (report["windows"], report["scored_tokens"]) == (3, 3 * 49)
    assert report["perplexity"] == perplexity(model, text, 100, 3).perplexity
    assert "2 of 256 tokens" in ggjit("perplexity", folder, "-p", text).out  # the trained length is under 512


def test_perplexity_against_a_reference_that_keeps_its_own_weights(ggjit, folder):
    text, models = "0123456789" * 30, [gg.load(folder, quant, device="cpu") for quant in ("q4_0", None)]
    arguments = "perplexity", folder, "--quant", "q4_0", "-p", text, "-c", 100, "--against", folder
    expected = perplexity(models[0], text, 100, reference=models[1]).divergence
    assert strict_json(ggjit(*arguments, "--json").out)["kl_divergence"] == expected.kl_divergence > 0
    assert f"{expected.kl_divergence:.6f} +/- {expected.kl_divergence_error:.6f}" in ggjit(*arguments).out


def test_bench_times_generate_with_nothing_cached(ggjit, folder, monkeypatch):
    done, clock, generate = [], [0.0], gg.Model.generate
    durations = iter([100, 100, 1, 8, 4, 2, 2, 1])  # a prompt and a generation for the warm-up, then for three turns

    def timed(*arguments, **options):
        done.append(generate(*arguments, **options))
        clock[0] += next(durations)

    monkeypatch.setattr(gg.Model, "generate", timed)
    monkeypatch.setattr("ggjit.bench.speed.perf_counter", lambda: clock[0])
    report = strict_json(ggjit("bench", folder, "-p", 40, "-n", 6, "-r", 3, "-t", 1, "--json").out)
    assert [(each.prompt_tokens, each.cached_tokens, len(each.tokens)) for each in done] == [(40, 0, 1), (1, 0, 6)] * 4
    assert (report["prompt_tokens_per_second"], report["generation_tokens_per_second"]) == (20, 3)
    assert report["launches_per_token"] > 2 * report["launches_per_layer"] > 0
    assert report["host_seconds_per_token"] > 0
    assert (report["device"], report["threads"], report["warning"]) == ("cpu", 1, None)


def test_bench_says_when_a_device_is_an_emulator(ggjit, folder, monkeypatch):
    arguments, cpu = ("bench", folder, "-p", 0, "-n", 2, "-r", 1), get_device("cpu")
    assert "emulator" not in ggjit(*arguments).out
    pretended = replace(cpu.info(), kind="software")
    monkeypatch.setattr(cpu, "info", lambda: pretended)
    assert "the emulator's, and no GPU's" in ggjit(*arguments).out
    assert "emulator" in strict_json(ggjit(*arguments, "--json").out)["warning"]


def test_bench_takes_a_split_model_but_does_not_profile_it(ggjit, folder):
    arguments = ("bench", folder, "-p", 0, "-n", 2, "-r", 1, "--device", f"cpu,{devices.need('webgpu')}")
    assert strict_json(ggjit(*arguments, "--json").out)["device"] == "cpu,webgpu"
    assert "a profile is of one device's kernels" in ggjit(*arguments, "--profile").err


def test_bench_refuses_a_test_longer_than_the_context(ggjit, folder):
    assert "300 tokens does not fit the context of 256" in ggjit("bench", folder, "-n", 300).err


def test_bench_at_a_depth_reads_only_the_tokens_that_follow(ggjit, folder, monkeypatch):
    done, generate = [], gg.Model.generate
    monkeypatch.setattr(
        gg.Model, "generate", lambda *arguments, **options: done.append(generate(*arguments, **options))
    )
    report = strict_json(ggjit("bench", folder, "-p", 9, "-n", 3, "-r", 2, "-d", 70, "--json").out)
    tests = [(each.prompt_tokens, each.cached_tokens, len(each.tokens)) for each in done]
    assert tests == [(70, 0, 1)] + [(79, 70, 1), (71, 70, 3)] * 3
    assert report["depth"] == 70
    assert "profile" not in report
    assert "at a depth of 250 does not fit" in ggjit("bench", folder, "-p", 7, "-n", 0, "--depth", 250).err


def test_bench_gives_speeds_as_shares_of_the_limits_and_does_not_draft(ggjit, folder, monkeypatch):
    drafts, load = [], gg.load
    monkeypatch.setattr("ggjit.cli.loading.load", lambda *a, **k: drafts.append(k["draft"]) or load(*a, **k))
    monkeypatch.setattr("ggjit.bench.profile.read_bandwidth", lambda *_: 1e6)
    monkeypatch.setattr("ggjit.bench.profile.peak_products", lambda *_: 1e7)
    monkeypatch.setattr("ggjit.bench.speed.perf_counter", itertools.count().__next__)  # each test takes a second
    arguments = "bench", folder, "--quant", "q8_0", "-p", 8, "-n", 2, "-r", 1, "--profile"
    profile, text = strict_json(ggjit(*arguments, "--json").out)["profile"], ggjit(*arguments).out
    of_peak, of_limit = profile["prompt"]["total"]["products"] / 1e7, 2 * profile["generation"]["total"]["bytes"] / 1e6
    assert (profile["prompt_share_of_peak"], profile["generation_share_of_limit"]) == pytest.approx((of_peak, of_limit))
    assert f"{of_peak:.1%} for the prompt" in text
    assert f"{of_limit:.1%} for generation" in text
    assert drafts == [None, None]
    assert "variant matmuls with repacked q8_0 matrices by gemv" in " ".join(text.split())


def test_bench_lists_each_kernel_against_the_limit(ggjit, folder, monkeypatch):
    monkeypatch.setattr("ggjit.bench.profile.read_bandwidth", lambda *_: 25e9)
    monkeypatch.setattr("ggjit.bench.profile.peak_products", lambda *_: None)
    arguments = "bench", folder, "-p", 0, "-n", 2, "-r", 1, "--profile"
    report, text = strict_json(ggjit(*arguments, "--json").out), ggjit(*arguments).out
    assert (report["profile"]["prompt"], report["profile"]["read_bytes_per_second"]) == (None, 25e9)
    assert report["profile"]["generation"]["total"]["launches"] == report["launches_per_token"]
    lines = [" ".join(line.split()) for line in text.splitlines()]
    assert "limit 25.0 GB/s, the measured read bandwidth" in lines
    assert "kernel type shape launches ms of pass MB GB/s of limit of peak" in lines
    for each in report["profile"]["generation"]["kernels"]:
        assert any(line.startswith("{name} {type} {shape} {launches} ".format(**each)) for line in lines)
