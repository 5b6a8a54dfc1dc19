"""How far each type of KV cache moves a model's predictions: the KL divergence from the same program with an f16 cache.

The text is the start of Python's language reference, which comes with Python.
"""

import argparse
import os
import tempfile
from collections.abc import Callable
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any

import numpy as np
from numpy.typing import NDArray

import ggjit as gg
from ggjit.dtypes.encoding import Run
from ggjit.kernels.attention import quantized_cache
from ggjit.kernels.core.grid import gather

Logits = NDArray[np.float32]


def log_softmax(logits: Logits) -> NDArray[np.float64]:
    shifted = logits.astype(np.float64) - logits.max()
    return np.asarray(shifted - np.log(np.exp(shifted).sum()))


def report(program: str, logits: Callable[[str], Logits]) -> None:
    expected = logits("f16")
    for cache_type in ("q8_0", "q4_0"):
        found = logits(cache_type)
        pairs = zip(map(log_softmax, expected), map(log_softmax, found), strict=True)
        divergence = np.mean([np.exp(p) @ (p - q) for p, q in pairs])
        same = np.mean(expected.argmax(-1) == found.argmax(-1))
        print(f"| {program} | {cache_type} | {divergence:.2g} | {same:.1%} |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", type=Path, help="a GGUF file, best in f16")
    parser.add_argument("--tokens", type=int, default=2048)
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--peer", action="store_true", help="measure llama.cpp instead")
    parser.add_argument("--no-rotation", action="store_true", help="leave out the Hadamard rotation")
    options = parser.parse_args()

    def ours(cache_type: str) -> Logits:
        with gg.load(options.model, device="cpu", threads=options.threads, cache_type=cache_type) as model:
            return model.logits(ids)

    def theirs(cache_type: str) -> Logits:
        import llama_cpp

        kind = getattr(llama_cpp, f"GGML_TYPE_{cache_type.upper()}")
        how: dict[str, Any] = {"n_threads_batch": options.threads, "flash_attn": True, "verbose": False}
        model = llama_cpp.Llama(str(options.model), n_ctx=len(ids), type_k=kind, type_v=kind, logits_all=True, **how)
        model.eval(ids)
        return np.asarray(model.scores[: len(ids)])

    with tempfile.TemporaryDirectory() as scratch:
        if options.no_rotation:  # the patched kernels must stay out of the user's kernel cache
            os.environ.update(GGJIT_CACHE_DIR=scratch, LLAMA_ATTN_ROT_DISABLE="1")
            quantized_cache.rotated = lambda row, first, size: Run(gather(row, first, size), size)
        with gg.load(options.model, device="cpu", threads=options.threads) as model:
            text = " ".join(" ".join(topics[name] for name in ("objects", "execmodel", "types")).split())
            ids = model.tokenizer.encode(text)[: options.tokens]
        print(f"| Program | Cache | KL over {len(ids):,} tokens | Same top token |\n| --- | --- | ---: | ---: |")
        name = ("llama.cpp" if options.peer else "ggjit") + ", not rotated" * options.no_rotation
        report(name, theirs if options.peer else ours)


if __name__ == "__main__":
    main()
