"""Whole runs on a tiny model, and one on SmolLM2."""

import json

import gguf
import numpy as np
import pytest
from support import hub, variants

import ggjit as gg
from ggjit.cli import main
from ggjit.training.finetune import finetune
from ggjit.training.plan import Plan, Settings

pytestmark = pytest.mark.xdist_group("training")


def chat(question, answer):
    return {"messages": [{"role": "user", "content": question}, {"role": "assistant", "content": answer}]}


DATA = [chat(letter * 3, letter.upper() + "!") for letter in "abcdefgh"]
QUICK = {"steps": 6, "rank": 4, "batch_size": 3, "device": "cpu", "threads": 1}


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return variants.build(tmp_path_factory.mktemp("model"), "llama3")


def stop_at(step):
    def progress(run):
        if run.step == step:
            raise KeyboardInterrupt

    return progress


def test_the_command_writes_an_adapter_that_knows_every_example(model, tmp_path, capsys):
    (data := tmp_path / "data.jsonl").write_text("\n".join(map(json.dumps, DATA)))
    options = ["--rank", "4", "--lr", "0.02", "--device", "cpu", "-t", "1", "--json"]
    with pytest.raises(SystemExit, match="0"):
        main(["finetune", str(model), "-f", str(data), "-o", str(tmp_path / "a.gguf"), *options])
    out, err = capsys.readouterr()
    assert "1 held out until step 20" in err
    assert "0:00:00 left" in err
    assert (len(json.loads(out)["losses"]), list(json.loads(out)["held_out_losses"])) == (
        60,
        ["0", "6", "12", "18", "20"],
    )
    assert sorted(each.name for each in tmp_path.iterdir()) == ["a.gguf", "data.jsonl"]
    file = gguf.GGUFReader(tmp_path / "a.gguf")
    keys = ("general.type", "general.architecture", "adapter.type", "adapter.lora.alpha")
    assert [file.fields[key].contents() for key in keys] == ["adapter", "llama", "lora", 8.0]
    assert len(file.tensors) == 2 * 7 * 2
    with gg.load(model, lora=tmp_path / "a.gguf", device="cpu", threads=1, draft=None) as tuned:
        found = [tuned.chat(each["messages"][:1], 5, 0).text for each in DATA]
    assert found == [each["messages"][1]["content"] for each in DATA]


def test_a_resumed_run_writes_the_same_bytes(model, tmp_path):
    whole = finetune(model, DATA, tmp_path / "whole.gguf", **QUICK)
    for step in (1, 4):
        with pytest.raises(KeyboardInterrupt):
            finetune(model, DATA, tmp_path / "a.gguf", progress=stop_at(step), **QUICK)
        assert not (tmp_path / "a.gguf").exists()
    resumed = finetune(model, DATA, tmp_path / "a.gguf", **QUICK)
    assert (resumed.resumed_at, resumed.losses, resumed.held_out_losses) == (4, whole.losses, whole.held_out_losses)
    assert resumed.path.read_bytes() == whole.path.read_bytes()


def test_another_runs_checkpoint_is_neither_resumed_nor_lost(model, tmp_path):
    with pytest.raises(KeyboardInterrupt):
        finetune(model, DATA, out := tmp_path / "a.gguf", progress=stop_at(1), **QUICK)
    saved, other = (tmp_path / "a.gguf.checkpoint").read_bytes(), variants.build(tmp_path / "other", "llama3")
    (other / "model.safetensors").write_bytes((other / "model.safetensors").read_bytes()[:-4] + bytes(4))
    for source, data, changes, words in (
        (other, DATA, {}, "model"),
        (model, [*DATA[1:], chat("z", "Z")], {}, "data"),
        (model, DATA, {"learning_rate": 1e-4, "seed": 1}, "learning rate and seed"),
    ):
        with pytest.raises(gg.FileError, match=f"differs in its {words};"):
            finetune(source, data, out, **QUICK | changes)
    assert (tmp_path / "a.gguf.checkpoint").read_bytes() == saved
    (tmp_path / "a.gguf.checkpoint").write_bytes(saved[:-100])
    with pytest.raises(gg.FileError, match="damaged"):
        finetune(model, DATA, out, **QUICK)
    assert finetune(model, DATA, out, overwrite=True, **QUICK).resumed_at == 0


@pytest.mark.parametrize(("factor", "words"), [(-100, "the loss rose"), (np.inf, "at step 2 the loss")])
def test_a_diverged_run_leaves_the_old_adapter(factor, words, model, tmp_path, monkeypatch):
    """A random model's loss is too high for any rate to raise it, so the steps go uphill or are endless."""
    monkeypatch.setattr("ggjit.training.finetune.schedule", lambda *_: factor)
    (out := tmp_path / "a.gguf").write_bytes(b"good")
    with pytest.raises(gg.ArgumentError, match=f"diverged.*{words}"), np.errstate(all="ignore"):
        finetune(model, DATA, out, learning_rate=2e-4, overwrite=True, **QUICK)
    assert ([each.name for each in tmp_path.iterdir()], out.read_bytes()) == (["a.gguf"], b"good")


def test_no_input_is_overwritten(model, tmp_path):
    (data := tmp_path / "a.checkpoint").write_text(json.dumps(DATA[0]))
    for output in (data, tmp_path / "a", model / "model.safetensors"):
        with pytest.raises(gg.FileError, match="would change the source"):
            finetune(model, data, output, overwrite=True)
    with pytest.raises(gg.FileError, match="exists already"):
        finetune(model, DATA, data)


@pytest.mark.parametrize("options", [{"steps": 0}, {"rank": 1.5}, {"learning_rate": float("nan")}, {"held_out": 1}])
def test_bad_settings_are_refused_before_the_model_is_sought(options, tmp_path):
    with pytest.raises(gg.ArgumentError, match=next(iter(options))):
        finetune("absent", DATA, tmp_path / "a.gguf", **options)


@pytest.mark.parametrize(("name", "words"), [("qwen35", "recurrent"), ("bert", "an encoder")])
def test_other_architectures_are_refused(name, words, tmp_path):
    with pytest.raises(gg.UnsupportedError, match=words):
        finetune(variants.build(tmp_path / name, name), DATA, tmp_path / "a.gguf")


@pytest.mark.parametrize(
    ("count", "share", "held", "trained"),
    [(1, None, 0, 1), (16, None, 2, 16), (16, 0.25, 4, 12), (2000, None, 100, 1900)],
)
def test_what_is_held_out(count, share, held, trained):
    plan = Plan(Settings(held_out=share), list(range(count)), [], 64)
    batches = list(plan.batches())
    assert (len(plan.held_out), len(batches), len(np.unique(np.concatenate(batches)))) == (held, plan.steps, trained)
    assert set(plan.held_out).isdisjoint(np.concatenate(batches[: plan.held_until]))


@pytest.mark.exhaustive
def test_smollm2_learns_invented_facts(tmp_path):
    name, random = "HuggingFaceTB/SmolLM2-135M-Instruct", np.random.default_rng(0)
    words = ["".join(random.choice(["ka", "vor", "ul", "zim", "pre", "nox"], 4)).title() for _ in range(32)]
    data = [chat(f"Who rules {a}?", f"{a} is ruled by {b}.") for a, b in zip(words[::2], words[1::2], strict=True)]
    hub.load(name).close()
    with pytest.warns(UserWarning, match="fall back"):
        base = gg.convert(name, tmp_path / "base.gguf", "q4_k_m")
    with gg.load(base, lora=gg.finetune(base, data, tmp_path / "a.gguf").path) as tuned:
        found = [tuned.chat(each["messages"][:1], 30, 0).text for each in data]
    assert found == [each["messages"][1]["content"] for each in data]
