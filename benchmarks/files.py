"""The model files that the benchmarks run, made once and kept in the user's cache folder."""

import math
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import peer
import synthetic
from synthetic import FOLDER, SMOLLM2

import ggjit as gg
from ggjit import convert, dtypes
from ggjit.conformance.formats import BLOCKS
from ggjit.gguf import save_gguf
from ggjit.models import llama
from ggjit.text import tokenizer_metadata
from ggjit.weights.mapping import Settings
from ggjit.weights.sources import resolve

TITLES = {
    "smollm2": "SmolLM2-135M",
    "llama-1b": "Llama 3.2 1B shapes",
    "qwen35-2b": "Qwen3.5-2B shapes",
    "gemma4-e2b": "Gemma 4 E2B shapes",
    "granite-h-1b": "granite-4.0-h-1b shapes",
    "mixture": "4 layers of 128 experts",
}
FORMATS = ["f16", "bf16", *(name for name in BLOCKS if name not in ("q8_1", "q8_k"))]  # ggml has no weights in those
_SYNTHETIC = {
    "llama-1b": synthetic.LLAMA_1B,
    "qwen35-2b": synthetic.QWEN35_2B,
    "gemma4-e2b": synthetic.GEMMA4_E2B,
    "granite-h-1b": synthetic.GRANITE_H_1B,
    "mixture": synthetic.MIXTURE,
}


def prepare(model: str, quants: Sequence[str], folder: Path = FOLDER) -> dict[str, Path]:
    """A file for each of `quants`: written directly or, for SmolLM2's real weights, by llama.cpp's quantizer."""
    paths = {quant: folder / f"{model}-{quant}.gguf" for quant in quants}
    missing = [quant for quant in quants if not paths[quant].exists()]
    if model in _SYNTHETIC:
        for quant in missing:
            synthetic.write(paths[quant], _SYNTHETIC[model], quant)
    elif missing:
        print(f"Making {model} as {', '.join(missing)} in {folder}", file=sys.stderr)
        folder.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=folder) as scratch:
            source = convert(SMOLLM2, Path(scratch) / "f16.gguf", "f16")
            for quant in missing:
                peer.quantize(source, paths[quant], quant)
    return paths


def one_format(format: str, folder: Path = FOLDER) -> Path:
    """Two layers of the 1B shapes, with every matrix in one format. Its blocks are random."""
    if (path := folder / f"two-layers-{format}.gguf").exists():
        return path
    random, count = np.random.default_rng(0), 256 * synthetic.PERIOD
    if format in BLOCKS:
        run = np.frombuffer(BLOCKS[format].random(random, count), np.uint8)
    else:
        run = np.frombuffer(gg.tensor(random.uniform(-1, 1, count), format).tobytes(), np.uint8)

    def matrix(shape: tuple[int, ...]) -> gg.Tensor:
        return gg.from_bytes(np.resize(run, dtypes.dtype(format).nbytes(math.prod(shape))), format, shape)

    model = llama.ARCHITECTURE.map_checkpoint(
        Settings(synthetic.LLAMA_1B | {"num_hidden_layers": 2, "vocab_size": 49152})
    )
    tensors = dict(model.computed)
    for name, shape in ((weight.name, weight.shape) for weight in model.weights if not weight.optional):
        # These weights are near 1, so small norms keep activations at their usual size.
        tensors[name] = matrix(shape) if len(shape) > 1 else np.full(shape, 0.04, np.float32)
    metadata = {
        "general.architecture": "llama",
        "general.name": TITLES["llama-1b"],
        **{f"llama.{key}": value for key, value in model.settings.items()},
        **tokenizer_metadata(resolve(SMOLLM2), model.settings["vocab_size"]),
    }
    folder.mkdir(parents=True, exist_ok=True)
    save_gguf(path, tensors, metadata, progress=True)
    return path
