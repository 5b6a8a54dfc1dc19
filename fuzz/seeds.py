"""The headers that fuzzing starts from, made from the tests' tiny models."""

from mutations import lay_out, pack, parse
from support import adapters, tiny, variants

import ggjit as gg
from ggjit import convert
from ggjit.weights.convert import open_model

BASE = "base.gguf"  # the model that adapters are applied to
_PIECES = ["<unk>", "<s>", "</s>", *(f"<0x{byte:02X}>" for byte in range(256)), "\u2581", "H", "i", "Hi", "\u2581Hi"]
_TYPES = [2, 3, 3, *[6] * 256, *[1] * 5]
_VOCABULARIES = {
    "llama": {"tokens": _PIECES, "token_type": _TYPES, "scores": [-float(at) for at in range(len(_PIECES))]},
    "gemma4": {"tokens": _PIECES, "token_type": _TYPES, "merges": ["H i", "\u2581 Hi"]},
    "bert": {"tokens": [f"[{at}]" for at in range(103)] + ["\u2581h", "i"], "token_type": [3] * 103 + [1, 1]},
}


def _files(folder):
    for name in variants.everything():
        yield convert(variants.build(folder / name, name), folder / f"{name}.gguf", overwrite=True)
    checkpoint = tiny.build(folder / "tiny", "biases")
    yield convert(checkpoint, folder / "q4_0.gguf", "q4_0", overwrite=True)
    model = open_model(convert(checkpoint, folder / BASE, overwrite=True))
    yield adapters.write(folder / "adapter.gguf", "llama", adapters.random_tensors(adapters.matrices(model)))
    others = {key: value for key, value in model.metadata.items() if not key.startswith("tokenizer.ggml.")}
    for kind, keys in _VOCABULARIES.items():
        own = {f"tokenizer.ggml.{key}": value for key, value in {"model": kind, **keys}.items()}
        gg.save_gguf(path := folder / f"{kind}-tokens.gguf", model.tensors, others | own)
        yield path
    gg.save_gguf(folder / "input-00002-of-00002.gguf", {}, {"split.no": 1, "split.count": 2})
    gg.save_gguf(path := folder / "shard.gguf", model.tensors, model.metadata | {"split.no": 0, "split.count": 2})
    yield path


def write_seeds(folder, corpus):
    corpus.mkdir(parents=True)
    for path in _files(folder):
        header, _ = parse(path.read_bytes())
        lay_out(header)
        (corpus / path.stem).write_bytes(pack(header))
