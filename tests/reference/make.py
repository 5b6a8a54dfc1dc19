"""Store what transformers and llama.cpp compute, so that the tests need neither.

Run by hand, with torch, transformers, llama-cpp-python, Pillow and ggjit installed:

    python tests/reference/make.py [tiny] [smollm2] [gpt2] [minilm] [types] [mixes] [resnet] [encoders] [imatrix]

tiny.npz      see `support.tiny.reference`
smollm2.npz   "text" and its "ids"; "logits" at every position for the token ids in "columns"; "argmax", "logsumexp"
              and "next_logit" (that of the following id) at each position; "question", its "prompt" ids through the
              chat template, and the greedy "answer" with its "answer_ids", end token included
gpt2.npz      "text", "ids", "columns" and "logits" likewise; "prompt", and the greedy "answer" with its "answer_ids"
minilm.npz    "texts", all their "ids" end to end, and their "embeddings": the mean state, at unit length
types.npz     "<variant>.<quant>": rows of a tensor's name and the type that llama.cpp's quantizer gave it
mixes.npz     "<model>" of `support.mixes`: each tensor's type by mix, and by whether there was an importance matrix;
              empty where llama.cpp refuses
encoders.npz  "<type>": digests of ggml's bytes for `support.encoders.exacting`, and of the values that it reads back;
              "<type>.<weighted>": its error on each of `support.encoders.distributions`
imatrix.npz   "<variant>/<tensor>": the sums and counts that llama-imatrix, which must be on the PATH, writes
resnet.npz    the "logits" for the picture that examples/resnet.py draws
"""

import ctypes
import runpy
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np

HERE = Path(__file__).parent
sys.path.insert(0, str(HERE.parent))

from support import tiny  # noqa: E402

SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"
GPT2 = "openai-community/gpt2"
MINILM = "sentence-transformers/all-MiniLM-L6-v2"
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


def make_gpt2(_):
    from transformers import AutoTokenizer

    tokenizer, logits, prompt = AutoTokenizer.from_pretrained(GPT2), load(GPT2), "The lighthouse keeper said that"
    ids, answer = tokenizer.encode(TEXT), greedy(logits, tokenizer.encode(prompt), 12)
    columns = np.arange(0, len(tokenizer), 512, dtype=np.int32)
    return {
        "text": TEXT,
        "ids": np.array(ids, np.int32),
        "columns": columns,
        "logits": logits(ids)[:, columns],
        "prompt": prompt,
        "answer_ids": answer,
        "answer": tokenizer.decode(answer),
    }


def make_minilm(_):
    import torch
    from transformers import AutoModel, AutoTokenizer

    tokenizer, model = AutoTokenizer.from_pretrained(MINILM), AutoModel.from_pretrained(MINILM, dtype=torch.float32)
    texts = [QUESTION, TEXT, "", "Naïve RÉSUMÉS, 你好 and 🙂 unaffable!"]
    lists = [tokenizer.encode(text) for text in texts]
    with torch.no_grad():
        means = torch.stack([model(torch.tensor([ids])).last_hidden_state[0].mean(0) for ids in lists])
    return {"texts": texts, "ids": np.concatenate(lists), "embeddings": torch.nn.functional.normalize(means).numpy()}


def make_types(scratch):
    import llama_cpp

    from ggjit import convert
    from ggjit.gguf import GGUF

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


def make_mixes(scratch):
    import llama_cpp
    from support import mixes

    from ggjit.gguf import GGUF
    from ggjit.weights.quant_mixes import FILE_TYPES

    def types(source, shapes, mix, has_importance):
        params, output = llama_cpp.llama_model_quantize_default_params(), scratch / "out.gguf"
        params.ftype, ones = FILE_TYPES[mix], (ctypes.c_float * 4096)(*[1.0] * 4096)
        entries = [(name.encode(), ones, int(np.prod(shape[:-2])) * shape[-1]) for name, shape in shapes.items()]
        if has_importance:
            params.imatrix = (llama_cpp.llama_model_imatrix_data * (len(entries) + 1))(*entries)
        if llama_cpp.llama_model_quantize(bytes(source), bytes(output), ctypes.byref(params)):
            return [""] * len(shapes)
        infos = GGUF(output).infos
        return [infos[name].type for name in shapes]

    stored = {}
    for model in mixes.MODELS:
        source, shapes = mixes.write(model, scratch / f"{model}.gguf"), mixes.shapes(model)
        stored[model] = np.array([[types(source, shapes, mix, has) for has in (0, 1)] for mix in mixes.MIXES], "S")
    return stored


def make_encoders(_):
    sys.path.insert(0, str(HERE.parents[1] / "benchmarks"))
    from quantize import their_bytes, their_values
    from support import encoders

    stored, x = {}, encoders.exacting()
    for name in encoders.ROUNDED:
        raw = their_bytes(x, name, None)
        stored[name] = [encoders.digest(raw), encoders.digest(their_values(raw, name, x.shape).tobytes())]
    x = encoders.distributions()
    for name, weighted in encoders.SEARCHES:
        importance = encoders.IMPORTANCE if weighted else None
        values = their_values(their_bytes(x.reshape(-1, x.shape[-1]), name, importance), name, x.shape)
        stored[f"{name}.{weighted}"] = encoders.errors(x, values, importance)
    return stored


def make_imatrix(scratch):
    from support import imatrices

    from ggjit.gguf import GGUF

    stored = {}
    for name in imatrices.VARIANTS:
        (model, text), output = imatrices.build(scratch / name, name), scratch / f"{name}.gguf"
        options = f"-c {imatrices.CONTEXT} -t 1 -fa off -ctk f32 -ctv f32 --no-ppl --process-output".split()
        subprocess.run(["llama-imatrix", "-m", model, "-f", text, "-o", output, *options], check=True)
        tensors = GGUF(output).tensors
        stored |= {f"{name}/{key}": x.numpy() for key, x in tensors.items() if key.endswith(("in_sum2", "counts"))}
    return stored


def make_resnet(scratch):
    import torch
    from transformers import ConvNextImageProcessorPil, ResNetForImageClassification

    example = runpy.run_path(str(HERE.parents[1] / "examples" / "resnet.py"))
    pixels = ConvNextImageProcessorPil.from_pretrained(example["MODEL"])(example["clock"](), return_tensors="pt")
    model, report = ResNetForImageClassification.from_pretrained(example["MODEL"], output_loading_info=True)
    assert not any(report.values()), report
    with torch.no_grad():
        return {"logits": model(**pixels).logits[0].numpy()}


if __name__ == "__main__":
    makers = {
        "tiny": make_tiny,
        "smollm2": make_smollm2,
        "gpt2": make_gpt2,
        "minilm": make_minilm,
        "types": make_types,
        "mixes": make_mixes,
        "resnet": make_resnet,
        "encoders": make_encoders,
        "imatrix": make_imatrix,
    }
    for part in sys.argv[1:] or makers:
        with tempfile.TemporaryDirectory() as folder:
            np.savez_compressed(HERE / f"{part}.npz", **makers[part](Path(folder)))
