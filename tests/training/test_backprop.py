"""The loss and the adapter's gradients, against what transformers and peft computed for the same weights and batch."""

import pkgutil

import numpy as np
import pytest
from support import devices, finetuning, tiny, variants

import ggjit as gg
import ggjit.models
from ggjit.training import backprop
from ggjit.training.finetune import longest_trainable, targets
from ggjit.weights.checkpoint import ModelFile
from ggjit.weights.convert import open_model

SLOW = [pytest.mark.exhaustive, pytest.mark.slow]
MARKS = {"llama3": [], "gemma4-moe": SLOW, "deepseek-v3": SLOW}
REFUSED = {"deepseek4", "falcon-h1", "granitehybrid", "kimi-linear", "lfm2", "lfm2moe", "mamba2", "nemotron_h"}
REFUSED |= {"nemotron_h_moe", "qwen35", "qwen35moe", "qwen3next", "qwen4exp", "zaya1"}


def check(name, folder, device="cpu", **options):
    file, expected = open_model(variants.build(folder / "model", name)), finetuning.references()[name]
    halves, direction = (
        finetuning.in_gguf(file, folder / f"{seed}", finetuning.random_halves(expected["shapes"], seed))
        for seed in (0, 1)
    )
    loss, gradients = finetuning.ours(file, halves, finetuning.samples(expected["longest"]), device, **options)
    in_int8 = any(each.dtype.block > 1 for each in file.tensors.values())  # as the activations then are
    assert loss == pytest.approx(expected["loss"], rel=1e-3 if in_int8 else 1e-5)
    assert variants.error(finetuning.slopes(gradients, direction), expected["slopes"]) < (0.05 if in_int8 else 1e-4)
    trained = {key.removesuffix(".weight") for key in file.tensors if targets(file)(key.removesuffix(".weight"))}
    assert {key.rpartition(".weight")[0] for key in gradients} <= trained


@pytest.mark.parametrize(
    "name", [pytest.param(each, marks=MARKS.get(each, pytest.mark.exhaustive)) for each in finetuning.references()]
)
def test_against_peft(name, tmp_path):
    check(name, tmp_path)


def test_in_several_passes_and_chunks(tmp_path, monkeypatch):
    monkeypatch.setattr(backprop, "LOGITS_BYTES", 1)
    check("llama3", tmp_path, most_tokens=70)


@pytest.mark.exhaustive
@pytest.mark.slow
def test_on_webgpu(tmp_path):
    devices.need("webgpu")
    check("llama3", tmp_path, "webgpu")


@pytest.mark.exhaustive
@pytest.mark.parametrize("name", ["gemma2", "gemma4-moe", "gpt-oss", "deepseek-v3", "llama4"])
def test_on_gpus(name, tmp_path, gpu):
    check(name, tmp_path, gpu)


@pytest.mark.exhaustive
@pytest.mark.parametrize("name", ["llama3", "mixtral"])
def test_quantized_weights_give_the_gradients_of_what_they_stand_for(name, tmp_path, device):
    file = open_model(variants.build(tmp_path / "model", name), "q8_0")
    widened = ModelFile(file.metadata, {key: gg.tensor(each.numpy(), "f32") for key, each in file.tensors.items()})
    shapes = finetuning.references()[name]["shapes"]
    halves = finetuning.in_gguf(open_model(tmp_path / "model"), tmp_path / "a", finetuning.random_halves(shapes, 0))
    (loss, found), (exact, expected) = (
        finetuning.ours(each, halves, finetuning.samples(), where) for each, where in ((file, device), (widened, "cpu"))
    )
    assert loss == pytest.approx(exact, rel=5e-3)
    assert np.median([variants.error(found[key], expected[key]) for key in found]) < 0.1


@pytest.mark.exhaustive
@pytest.mark.slow
def test_every_architecture_is_held_to_peft_or_refused(tmp_path):
    seen = set()
    for name, variant in variants.everything().items():
        file = open_model(variants.build(tmp_path / name, name))
        seen.add(kind := file.metadata["general.architecture"])
        if variant.encoder or kind in REFUSED:
            with pytest.raises(gg.UnsupportedError, match="only attention-only decoders"):
                longest_trainable(file)
        else:
            assert min(longest_trainable(file), 70) == finetuning.references()[name]["longest"] <= tiny.CONTEXT
    modules = {each.name for each in pkgutil.iter_modules(ggjit.models.__path__)}
    assert modules - {kind.replace("-", "_") for kind in seen} == {"nomic_bert_moe", "whisper"}
