"""GPT-2 and a sentence-transformers model, by their hub names, against what transformers computed for them."""

import numpy as np
from support import hub, tiny
from support.variants import error


def test_gpt2():
    with hub.load("openai-community/gpt2") as model, np.load(tiny.REFERENCE / "gpt2.npz") as stored:
        ids = model.tokenizer.encode(str(stored["text"]))
        assert ids == stored["ids"].tolist()
        # Each row is far from zero as a whole, which would hide an error.
        ours, theirs = (
            x - x.mean(1, keepdims=True) for x in (model.logits(ids)[:, stored["columns"]], stored["logits"])
        )
        assert error(ours, theirs) < 2e-3
        answer = model.generate(str(stored["prompt"]), len(stored["answer_ids"]), temperature=0)
        assert (answer.tokens, answer.text) == (stored["answer_ids"].tolist(), str(stored["answer"]))


def test_minilm():
    with hub.load("sentence-transformers/all-MiniLM-L6-v2") as model, np.load(tiny.REFERENCE / "minilm.npz") as stored:
        texts = stored["texts"].tolist()
        assert [token for text in texts for token in model.tokenizer.encode(text)] == stored["ids"].tolist()
        assert error(model.embed(texts), stored["embeddings"]) < 2e-3
