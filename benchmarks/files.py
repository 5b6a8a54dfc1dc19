"""The model files that the benchmarks run, made once and kept in the user's cache folder."""

import math
import sys
import tempfile
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import peer
import synthetic
from synthetic import FOLDER, SMOLLM2

import ggjit as gg
from ggjit import dtypes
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
    "mixture": "4 layers of 128 experts",
}
FORMATS = ["f16", "bf16", *(name for name in BLOCKS if name not in ("q8_1", "q8_k"))]  # ggml has no weights in those
_SYNTHETIC = {"qwen35-2b": synthetic.QWEN35_2B, "mixture": synthetic.MIXTURE}

_LLAMA_1B = {
    "vocab_size": 128256,
    "hidden_size": 2048,
    "intermediate_size": 8192,
    "num_hidden_layers": 16,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "max_position_embeddings": 131072,
    "rms_norm_eps": 1e-5,
    "rope_parameters": {"rope_type": "llama3", "rope_theta": 500000.0, "factor": 32.0},
    "tie_word_embeddings": True,
}


def prepare(model: str, quants: Sequence[str], folder: Path = FOLDER) -> dict[str, Path]:
    """A file for each of `quants`: written directly, or by llama.cpp's quantizer from a temporary f16 file."""
    paths = {quant: folder / f"{model}-{quant}.gguf" for quant in quants}
    missing = [quant for quant in quants if not paths[quant].exists()]
    if model in _SYNTHETIC:
        for quant in missing:
            synthetic.write(paths[quant], _SYNTHETIC[model], quant)
    elif missing:
        print(f"Making {model} as {', '.join(missing)} in {folder}", file=sys.stderr)
        folder.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=folder) as scratch:
            source = Path(scratch) / "f16.gguf"
            (_write_smollm2 if model == "smollm2" else _write_llama_1b)(source)
            for quant in missing:
                peer.quantize(source, paths[quant], quant)
    return paths


def _write_smollm2(path: Path) -> None:
    from ggjit.weights.convert import convert

    convert(SMOLLM2, path, "f16")


def _write_llama_1b(path: Path) -> None:
    """Random weights, since speed does not depend on their values."""
    # Drawing 1.2 billion numbers is slow, so each matrix is a window on one repeating run. Its length is a prime,
    # which keeps the rows of a matrix distinct.
    period = 4_000_037
    random = np.random.default_rng(0)
    run = (0.02 * random.standard_normal(period, np.float32)).astype(np.float16)
    pool = np.resize(run, period + _LLAMA_1B["vocab_size"] * _LLAMA_1B["hidden_size"])
    _write_llama(path, _LLAMA_1B, lambda shape: pool[random.integers(period) :][: math.prod(shape)].reshape(shape), 1)


def write_one_format(path: Path, format: str) -> Path:
    """Two layers of the 1B shapes, with every matrix in one format. Its blocks are random: not all can be encoded."""
    random, count = np.random.default_rng(0), 256 * synthetic.PERIOD
    if format in BLOCKS:
        run = np.frombuffer(BLOCKS[format].random(random, count), np.uint8)
    else:
        run = np.frombuffer(gg.tensor(random.uniform(-1, 1, count), format).tobytes(), np.uint8)

    def matrix(shape: tuple[int, ...]) -> gg.Tensor:
        return gg.from_bytes(np.resize(run, dtypes.dtype(format).nbytes(math.prod(shape))), format, shape)

    # These weights are near 1, so small norms keep activations at their usual size.
    _write_llama(path, _LLAMA_1B | {"num_hidden_layers": 2, "vocab_size": 49152}, matrix, 0.04)
    return path


def _write_llama(path: Path, config: dict[str, Any], matrix: Callable[[tuple[int, ...]], Any], norm: float) -> None:
    """With SmolLM2's tokenizer, padded to size."""
    model = llama.ARCHITECTURE.map_checkpoint(Settings(config))
    tensors = dict(model.computed)
    for name, shape in ((weight.name, weight.shape) for weight in model.weights if not weight.optional):
        tensors[name] = matrix(shape) if len(shape) > 1 else np.full(shape, norm, np.float32)
    metadata = {
        "general.architecture": "llama",
        "general.name": TITLES["llama-1b"],
        **{f"llama.{key}": value for key, value in model.settings.items()},
        **tokenizer_metadata(resolve(SMOLLM2), model.settings["vocab_size"]),
    }
    save_gguf(path, tensors, metadata, progress=True)
