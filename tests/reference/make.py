"""Store what transformers and llama.cpp compute, so that the tests need neither.

Run by hand, with torch, transformers, llama-cpp-python and ggjit installed:

    python tests/reference/make.py [tiny] [smollm2] [types]

tiny.npz      see `support.tiny.reference`
smollm2.npz   "text" and its "ids"; "logits" at every position for the token ids in "columns"; "argmax", "logsumexp"
              and "next_logit" (that of the following id) at each position; "question", its "prompt" ids through the
              chat template, and the greedy "answer" with its "answer_ids", end token included
types.npz     "<variant>.<quant>": rows of a tensor's name and the type that llama.cpp's quantizer gave it
"""

import ctypes
import sys
import tempfile
from pathlib import Path

import numpy as np

HERE = Path(__file__).parent
sys.path.insert(0, str(HERE.parent))

from support import tiny  # noqa: E402

SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"
QUESTION = "What is the capital of France?"
TEXT = (
    "A lighthouse keeper climbed 214 steps every evening to light the lamp. In winter the sea froze near the shore, "
    "and no ship came for weeks. She kept a notebook of the weather, mended her nets, and taught herself to read "
    "French from a café menu.\n\ndef area(radius):\n    return 3.14159 * radius ** 2\n"
)


def load(source):
    import torch
    from transformers import AutoModelForCausalLM

    torch.set_grad_enabled(False)
    model, report = AutoModelForCausalLM.from_pretrained(source, dtype=torch.float32, output_loading_info=True)
    assert not any(report.values()), report  # a weight that was not loaded would be random

    def logits(ids):
        return model(torch.tensor([ids])).logits[0].numpy()

    return logits


def summary(logits, columns):
    return {
        "logits": logits[:, columns],
        "argmax": logits.argmax(-1).astype(np.int32),
        "logsumexp": np.logaddexp.reduce(logits.astype(np.float64), -1).astype(np.float32),
    }


def greedy(logits, prompt, most, end=None):
    new = []
    while len(new) < most and end not in new:
        new.append(int(logits(prompt + new)[-1].argmax()))
    return np.array(new, np.int32)


def make_tiny(scratch):
    stored = {}
    for name in tiny.VARIANTS:
        logits = load(tiny.build(scratch / name, name))
        results = {**summary(logits(tiny.IDS), tiny.COLUMNS), "greedy": greedy(logits, tiny.IDS[:8], 16)}
        stored |= {f"{name}.{key}": value for key, value in results.items()}
    return stored


def make_smollm2(scratch):
    from transformers import AutoTokenizer

    tokenizer, logits = AutoTokenizer.from_pretrained(SMOLLM2), load(SMOLLM2)
    ids = tokenizer.encode(TEXT)
    full = logits(ids)
    columns = np.union1d(np.arange(0, full.shape[1], 256), full.argmax(-1))
    chat = [{"role": "user", "content": QUESTION}]
    prompt = tokenizer.encode(tokenizer.apply_chat_template(chat, add_generation_prompt=True, tokenize=False))
    answer = greedy(logits, prompt, 64, tokenizer.eos_token_id)
    return {
        "text": TEXT,
        "ids": np.array(ids, np.int32),
        "columns": columns.astype(np.int32),
        **summary(full, columns),
        "next_logit": full[np.arange(len(ids) - 1), ids[1:]],
        "question": QUESTION,
        "prompt": np.array(prompt, np.int32),
        "answer_ids": answer,
        "answer": tokenizer.decode(answer, skip_special_tokens=True),
    }


def make_types(scratch):
    import llama_cpp

    from ggjit.gguf import GGUF
    from ggjit.models.convert import convert

    stored = {}
    for name in tiny.TYPE_CASES:
        variant, changes = tiny.TYPE_CASES[name]
        source = convert(tiny.build(scratch / name, variant, **changes), scratch / f"{name}.gguf", "f32")
        for quant in ("f16", "bf16", "q8_0", "q4_0", "q4_1", "q6_k"):
            output = scratch / f"{name}-{quant}.gguf"
            params = llama_cpp.llama_model_quantize_default_params()
            params.ftype = getattr(llama_cpp, f"LLAMA_FTYPE_MOSTLY_{quant.upper()}")
            assert llama_cpp.llama_model_quantize(bytes(source), bytes(output), ctypes.byref(params)) == 0
            stored[f"{name}.{quant}"] = np.array([(info.name, info.type) for info in GGUF(output).infos.values()], "S")
    return stored


if __name__ == "__main__":
    makers = {"tiny": make_tiny, "smollm2": make_smollm2, "types": make_types}
    for part in sys.argv[1:] or makers:
        with tempfile.TemporaryDirectory() as folder:
            np.savez_compressed(HERE / f"{part}.npz", **makers[part](Path(folder)))
