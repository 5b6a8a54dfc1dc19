"""Stores sentence-transformers' results for the tiny rerankers and for published retrieval models.

python tests/reference/rerankers.py
"""

import json
import sys
import tempfile
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[1]))

import torch
import transformers
from safetensors import safe_open
from sentence_transformers import CrossEncoder
from support import rerankers, tiny
from support.rerankers import DOCUMENTS, INSTRUCTION, NO, QUERIES, YES

PUBLISHED = "cross-encoder/ms-marco-MiniLM-L6-v2"
QUERY = "Where is the café?"
PASSAGES = ["The café is by the harbour.", "今天天气很好", "مرحبا بالعالم", "Привет, мир! 🎉", "", "Tides turn. " * 300]


def shapes_of(folder, config):
    tiny.write_json(folder / "config.json", config)
    model = getattr(transformers, config["architectures"][0])(transformers.AutoConfig.from_pretrained(folder))
    model.save_pretrained(folder)
    with safe_open(folder / "model.safetensors", "np") as file:
        return {name: file.get_slice(name).get_shape() for name in file.keys()}  # noqa: SIM118


def cross_encoder(source):
    model = CrossEncoder(str(source), device="cpu", activation_fn=torch.nn.Identity())
    return lambda query, document, prompt=None: float(model.predict((query, document), prompt=prompt))


def first_qwen3(folder):
    """As its model card does, which cuts the end of the text between the prompt's two fixed parts."""
    model = transformers.AutoModelForCausalLM.from_pretrained(folder)
    encode = transformers.AutoTokenizer.from_pretrained(folder).encode
    start = encode(
        "<|im_start|>system\nJudge whether the Document meets the requirements based on the Query and the Instruct "
        'provided. Note that the answer can only be "yes" or "no".<|im_end|>\n<|im_start|>user\n'
    )
    end = encode("<|im_end|>\n<|im_start|>assistant\n<think>\n\n</think>\n\n")

    def score(query, document, prompt="Given a web search query, retrieve relevant passages that answer the query"):
        pair = encode(f"<Instruct>: {prompt}\n<Query>: {query}\n<Document>: {document}")
        ids = start + pair[: model.config.max_position_embeddings - len(start) - len(end)] + end
        logits = model(torch.tensor([ids])).logits[0, -1].detach()
        return float(logits[YES] - logits[NO])

    return score


if __name__ == "__main__":
    score = cross_encoder(PUBLISHED)
    results = {PUBLISHED: {"query": QUERY, "documents": PASSAGES, "scores": [score(QUERY, each) for each in PASSAGES]}}
    for name, kind in rerankers.KINDS.items():
        with tempfile.TemporaryDirectory() as saved, tempfile.TemporaryDirectory() as folder:
            shapes = shapes_of(Path(saved), kind.config)
            score = (first_qwen3 if name == "qwen3-first" else cross_encoder)(rerankers.build(folder, name, shapes))
            scores = [[score(query, each) for each in DOCUMENTS] for query in QUERIES]
            scores.append([score(QUERIES[0], each, INSTRUCTION) for each in DOCUMENTS])
        results[name] = {"shapes": shapes, "scores": [[round(each, 6) for each in row] for row in scores]}
    lines = (f"{json.dumps(name)}: {json.dumps(result, separators=(',', ':'))}" for name, result in results.items())
    rerankers.STORED.write_text("{\n" + ",\n".join(lines) + "\n}\n")
