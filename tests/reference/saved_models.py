"""Stores what transformers and sentence-transformers compute for the models of tests/support/saved_models.py.

    python tests/reference/saved_models.py

It then has both libraries save models themselves, each architecture from its base class, and holds ggjit to those.
"""

import sys
import tempfile
from pathlib import Path

import numpy as np
import torch
import transformers
from sentence_transformers import SentenceTransformer

HERE = Path(__file__).parent
sys.path.insert(0, str(HERE.parent))

from support import saved_models, variants  # noqa: E402
from support.saved_models import TEXTS  # noqa: E402

import ggjit as gg  # noqa: E402

BASES = "llama3 mistral mixtral qwen2 qwen3 qwen3moe qwen35 qwen35moe gemma3 gemma3-nested phi3-window gpt-oss gpt2"
BASES += " deepseek-v2 deepseek-v3 bert-masked"


def base_model(folder):
    return transformers.AutoModel.from_pretrained(folder, dtype=torch.float32, attn_implementation="eager")


def states(model):
    with torch.no_grad():
        return model(input_ids=torch.tensor([variants.IDS])).last_hidden_state.numpy()


def check(name, folder, compute, expected):
    try:
        with gg.load(folder, device="cpu", threads=1) as model:
            error = variants.error(compute(model), expected)
    except gg.Error as raised:
        print(f"{name}: {raised}", flush=True)
        return False
    print(f"{name}: {error:.1e}", flush=True)
    return error < variants.TOLERANCE


def main(scratch):
    stored, passed = {}, True
    for name, case in saved_models.CONFIGS.items():
        stored[name] = states(base_model(saved_models.configured(scratch / name, *case)))[variants.STATES]
    for name, case in saved_models.FOLDERS.items():
        model = SentenceTransformer(str(saved_models.sentence_folder(scratch / name, **case)), device="cpu")
        stored[name] = model.encode(TEXTS)
        model.save(str(folder := scratch / f"{name} saved"), create_model_card=False)
        expected = SentenceTransformer(str(folder), device="cpu").encode(TEXTS)
        passed &= check(folder.name, folder, lambda ours: ours.embed(TEXTS, truncate=True), expected)
    np.savez_compressed(HERE / "saved_models.npz", **stored)
    for name in BASES.split():
        model = base_model(variants.build(scratch / name, name))
        model.save_pretrained(folder := scratch / f"{name} base")
        passed &= check(type(model).__name__, folder, lambda ours: ours.hidden_states(variants.IDS, -1), states(model))
    return passed


if __name__ == "__main__":
    transformers.logging.disable_progress_bar()
    transformers.logging.set_verbosity_error()
    with tempfile.TemporaryDirectory() as temporary:
        sys.exit(not main(Path(temporary)))
