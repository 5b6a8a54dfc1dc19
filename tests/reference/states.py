"""Stores a sample of each tiny model's hidden states, as transformers gives them. It needs torch and transformers.

python tests/reference/states.py
"""

import sys
import tempfile
from pathlib import Path

import numpy as np
import torch
import transformers
from safetensors.torch import load_file

HERE = Path(__file__).parent
sys.path.insert(0, str(HERE.parent))

from support import variants  # noqa: E402


def states(folder, variant):
    kind = getattr(transformers, variant.config["architectures"][0])
    model = kind.from_pretrained(folder, dtype=torch.float32, attn_implementation="eager")
    with torch.no_grad():
        for name, buffer in model.named_buffers():
            if name.endswith("balancing_biases"):  # transformers resets Zaya's last one to -1 after loading it
                buffer.copy_(load_file(folder / "model.safetensors")[name])
        return torch.cat(model(torch.tensor([variants.IDS]), output_hidden_states=True).hidden_states).numpy()


if __name__ == "__main__":
    transformers.logging.disable_progress_bar()
    stored = {}
    for name, variant in variants.everything().items():
        if "quantization_config" not in variant.config:
            with tempfile.TemporaryDirectory() as folder:
                stored[name] = states(variants.build(folder, name), variant)[variants.STATES]
    np.savez_compressed(HERE / "states.npz", **stored)
