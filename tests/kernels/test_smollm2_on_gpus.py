"""The real model in Q4_0, on each backend."""

import numpy as np
import pytest
from support import tiny

import ggjit as gg


def log_softmax(logits):
    shifted = logits.astype(np.float64) - logits.max(-1, keepdims=True)
    return shifted - np.log(np.exp(shifted).sum(-1, keepdims=True))


@pytest.mark.exhaustive
def test_it_is_as_close_to_the_unquantized_model_as_on_the_cpu(gpu):
    with np.load(tiny.REFERENCE / "smollm2.npz") as stored:
        ids = stored["ids"][:24].tolist()

    def run(quant, device):
        with gg.load("HuggingFaceTB/SmolLM2-135M-Instruct", quant, device) as model:
            return log_softmax(model.logits(ids))

    exact, on_cpu, on_gpu = run(None, "cpu"), run("q4_0", "cpu"), run("q4_0", gpu)

    def divergence(p, q):
        return (np.exp(p) * (p - q)).sum(-1).mean()

    assert divergence(exact, on_gpu) <= 1.25 * divergence(exact, on_cpu) + 0.002
    assert divergence(on_cpu, on_gpu) < 0.05 * divergence(exact, on_cpu)
