"""The real model, by its hub name, against what transformers computed for it."""

import numpy as np
import pytest
from support import hub, tiny


@pytest.fixture(scope="module")
def smollm2():
    with hub.load("HuggingFaceTB/SmolLM2-135M-Instruct") as model:
        yield model


@pytest.fixture(scope="module")
def stored():
    with np.load(tiny.REFERENCE / "smollm2.npz") as file:
        return dict(file)


def test_logits(smollm2, stored):
    ids = smollm2.tokenizer.encode(str(stored["text"]))
    assert ids == stored["ids"].tolist()
    logits = smollm2.logits(ids)
    assert np.linalg.norm(logits[:, stored["columns"]] - stored["logits"]) / np.linalg.norm(stored["logits"]) < 2e-3
    expected = stored["next_logit"] - stored["logsumexp"][:-1]
    assert np.linalg.norm(smollm2.log_probs(ids) - expected) / np.linalg.norm(expected) < 2e-3


def test_a_greedy_answer(smollm2, stored):
    answer = smollm2.chat([{"role": "user", "content": str(stored["question"])}], temperature=0)
    assert answer.prompt_tokens == len(stored["prompt"])
    assert answer.tokens == stored["answer_ids"][:-1].tolist()
    assert (answer.text, answer.finish_reason) == (str(stored["answer"]), "stop")
