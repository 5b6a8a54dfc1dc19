"""Whole models through the GPU schedules."""

import numpy as np
from support import numpy_llama, tiny

import ggjit as gg
from ggjit.weights.convert import open_model


def test_float_weights_match_transformers(gpu, tmp_path):
    with gg.load(tiny.build(tmp_path, "bf16"), device=gpu) as model:
        assert model.device == gpu
        assert tiny.logits_error(model.logits(tiny.IDS), "bf16") < 2e-3
        greedy = model.generate(tiny.IDS[:8], max_tokens=16, temperature=0, ignore_eos=True)
        assert greedy.tokens == tiny.reference("bf16")["greedy"].tolist()


def test_quantized_weights_are_as_accurate_as_on_the_cpu(gpu, tmp_path):
    folder = tiny.build(tmp_path, "wide")  # Q4_0, with a Q6_K table that is also the output matrix
    file = open_model(folder, "q4_0")
    expected = numpy_llama.logits(file.metadata, {name: x.numpy() for name, x in file.tensors.items()}, tiny.IDS)
    with gg.load(folder, "q4_0", gpu) as model, gg.load(folder, "q4_0", "cpu") as cpu:
        for count in (len(tiny.IDS), 3):  # the schedules for many tokens, and for few
            ours, theirs = (np.linalg.norm(each.logits(tiny.IDS[:count]) - expected[:count]) for each in (model, cpu))
            assert ours < 1.25 * theirs


def test_a_layer_takes_at_most_ten_launches(device, tmp_path):
    def launches(layers):
        with gg.load(tiny.build(tmp_path / str(layers), "wide", layers=layers), "q4_0", device) as model:
            model.generate([1], max_tokens=1)
            return model.last_pass()

    two, three = launches(2), launches(3)
    assert 0 < three.launches - two.launches == three.launches_per_layer <= 10
