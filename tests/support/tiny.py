"""Tiny Llama checkpoints with every parameter random, built from a seed with NumPy alone.

`build(folder, "tied")` writes one, and `reference("tied")` gives what transformers computed for it. After changing
anything that affects the weights, run tests/reference/make.py again.
"""

import json
from dataclasses import dataclass, field, replace
from pathlib import Path

import numpy as np

REFERENCE = Path(__file__).parents[1] / "reference"
VOCAB = 320  # a few more rows than the tokenizer has tokens, as in many real models
CONTEXT = 256
SPECIALS = ["<|endoftext|>", "<|im_start|>", "<|im_end|>"]  # ids 0, 1 and 2
IDS = np.random.RandomState(1).randint(0, VOCAB, 80).tolist()
COLUMNS = list(range(0, VOCAB, 5))  # of the logits that are stored
CHAT_TEMPLATE = (
    "{% for message in messages %}"
    "{{ '<|im_start|>' + message['role'] + '\\n' + message['content'] + '<|im_end|>\\n' }}"
    "{% endfor %}"
    "{% if add_generation_prompt %}{{ '<|im_start|>assistant\\n' }}{% endif %}"
)
_WORDS = " the| and| of| to| is| in| it| that|ing|er|Hello| world|user|assistant|system"


@dataclass(frozen=True)
class Variant:
    seed: int
    width: int = 64
    hidden: int = 160
    layers: int = 2
    heads: int = 4
    kv_heads: int = 2
    head_size: int = 16
    tied: bool = False
    dtype: str = "F32"
    biases: bool = False
    config: dict = field(default_factory=dict)  # laid over the rest of config.json


# Of the 16 frequencies of a head of 32, these settings keep two, blend two and divide the rest.
_LLAMA3 = {
    "rope_type": "llama3",
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 48,
}
VARIANTS = {
    "untied": Variant(1),
    "tied": Variant(2, tied=True, width=96, heads=3, kv_heads=1, head_size=32),
    "bf16": Variant(3, tied=True, dtype="BF16", layers=3),
    "llama3": Variant(4, head_size=32, config={"rope_scaling": _LLAMA3}),  # heads * head_size is not the width
    "linear": Variant(5, config={"rope_scaling": {"type": "linear", "factor": 4.0}}),
    "biases": Variant(6, biases=True),
    "wide": Variant(7, tied=True, dtype="BF16", width=256, hidden=512, head_size=64),  # K-quant blocks divide its rows
}
# Variants, with changes, that between them meet each of the quantizer's rules and fallbacks.
TYPE_CASES = {
    "narrow": ("llama3", {"biases": True}),
    "narrow-tied": ("tied", {}),
    "wide": ("wide", {"tied": False, "hidden": 288}),
    "wide-tied": ("wide", {}),
    "odd": ("untied", {"width": 48, "hidden": 72}),
}


def build(folder, variant="untied", shards=1, **changes):
    """Write a checkpoint into `folder`, and return its path. `changes` replace fields of the variant."""
    folder = Path(folder)
    folder.mkdir(parents=True, exist_ok=True)
    chosen = replace(VARIANTS[variant], **changes)
    write_json(folder / "config.json", config(chosen))
    write_tokenizer(folder)
    arrays = weights(chosen)
    if shards == 1:
        write_safetensors(folder / "model.safetensors", arrays, chosen.dtype)
        return folder
    places = {name: f"model-{at % shards + 1:05}-of-{shards:05}.safetensors" for at, name in enumerate(arrays)}
    for file in set(places.values()):
        write_safetensors(folder / file, {name: arrays[name] for name in arrays if places[name] == file}, chosen.dtype)
    write_json(folder / "model.safetensors.index.json", {"metadata": {}, "weight_map": places})
    return folder


def reference(variant):
    """transformers' f32 results on `IDS`.

    "logits": (len(IDS), len(COLUMNS)). "argmax" and "logsumexp": (len(IDS),), over the whole vocabulary.
    "greedy": the 16 tokens that follow `IDS[:8]` at temperature 0, with end tokens ignored.
    """
    with np.load(REFERENCE / "tiny.npz") as stored:
        return {key: stored[f"{variant}.{key}"] for key in ("logits", "argmax", "logsumexp", "greedy")}


def logits_error(logits, variant):
    """The relative error of `logits`, (len(IDS), VOCAB), against transformers'."""
    expected = reference(variant)["logits"]
    return float(np.linalg.norm(np.asarray(logits)[:, COLUMNS] - expected) / np.linalg.norm(expected))


def config(variant):
    return {
        "architectures": ["LlamaForCausalLM"],
        "model_type": "llama",
        "vocab_size": VOCAB,
        "hidden_size": variant.width,
        "intermediate_size": variant.hidden,
        "num_hidden_layers": variant.layers,
        "num_attention_heads": variant.heads,
        "num_key_value_heads": variant.kv_heads,
        "head_dim": variant.head_size,
        "max_position_embeddings": CONTEXT,
        "hidden_act": "silu",
        "rms_norm_eps": 1e-3,  # large, so that leaving it out shows
        "rope_theta": 5000.0,  # not anyone's default
        "attention_bias": variant.biases,
        "mlp_bias": variant.biases,
        "tie_word_embeddings": variant.tied,
        "bos_token_id": 1,
        "eos_token_id": 2,
        **variant.config,
    }


def weights(variant):
    """The checkpoint's tensors as f32 arrays, already rounded to the variant's type."""
    random = np.random.RandomState(variant.seed)  # NumPy keeps this generator's stream the same in every version
    width, queries, keys = variant.width, variant.heads * variant.head_size, variant.kv_heads * variant.head_size
    projections = {
        "self_attn.q_proj": (queries, width),
        "self_attn.k_proj": (keys, width),
        "self_attn.v_proj": (keys, width),
        "self_attn.o_proj": (width, queries),
        "mlp.gate_proj": (variant.hidden, width),
        "mlp.up_proj": (variant.hidden, width),
        "mlp.down_proj": (width, variant.hidden),
    }
    arrays = {"model.embed_tokens.weight": random.normal(0, 0.15, (VOCAB, width))}
    for layer in range(variant.layers):
        for name in ("input_layernorm", "post_attention_layernorm"):
            arrays[f"model.layers.{layer}.{name}.weight"] = random.uniform(0.5, 1.5, width)
        for name, (rows, columns) in projections.items():
            arrays[f"model.layers.{layer}.{name}.weight"] = random.normal(0, columns**-0.5, (rows, columns))
            if variant.biases:
                arrays[f"model.layers.{layer}.{name}.bias"] = random.normal(0, 0.3, rows)
    arrays["model.norm.weight"] = random.uniform(0.5, 1.5, width)
    if not variant.tied:
        arrays["lm_head.weight"] = random.normal(0, 0.15, (VOCAB, width))
    return {name: _rounded(array.astype(np.float32), variant.dtype) for name, array in arrays.items()}


def _rounded(array, dtype):
    if dtype == "BF16":  # the top half of an f32
        return (array.view(np.uint32) & 0xFFFF0000).view(np.float32)
    return array.astype(np.float16).astype(np.float32) if dtype == "F16" else array


def write_safetensors(path, arrays, dtype="F32"):
    entries, data = {"__metadata__": {"format": "pt"}}, b""
    for name, array in arrays.items():
        kind = {"uint8": "U8", "int64": "I64"}.get(array.dtype.name, dtype)
        if kind in ("U8", "I64"):
            raw = array.tobytes()
        elif kind == "BF16":
            raw = (array.view(np.uint32) >> 16).astype("<u2").tobytes()
        else:
            raw = array.astype({"F16": "<f2", "F32": "<f4", "F64": "<f8", "I8": "i1"}[dtype]).tobytes()
        entries[name] = {"dtype": kind, "shape": array.shape, "data_offsets": [len(data), len(data) + len(raw)]}
        data += raw
    header = json.dumps(entries).encode()
    header += b" " * (-len(header) % 8)
    Path(path).write_bytes(len(header).to_bytes(8, "little") + header + data)


def write_tokenizer(folder):
    """A byte-level BPE with GPT-2's splitting, a few merges, and ChatML."""
    hidden = [*range(33), *range(127, 161), 173]  # bytes that byte-level BPE spells with letters from U+0100 up
    letters = [chr(256 + hidden.index(byte)) if byte in hidden else chr(byte) for byte in range(256)]
    tokens, merges = [*SPECIALS, *letters], []
    for word in _WORDS.split("|"):
        spelt = "".join(letters[byte] for byte in word.encode())
        for end in range(2, len(spelt) + 1):
            if spelt[:end] not in tokens:
                tokens.append(spelt[:end])
                merges.append([spelt[: end - 1], spelt[end - 1]])
    assert len(tokens) < VOCAB
    byte_level = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": True, "use_regex": True}
    flags = {"single_word": False, "lstrip": False, "rstrip": False, "normalized": False, "special": True}
    tokenizer = {
        "version": "1.0",
        "added_tokens": [{"id": token, "content": text, **flags} for token, text in enumerate(SPECIALS)],
        "normalizer": None,
        "pre_tokenizer": byte_level,
        "post_processor": None,
        "decoder": byte_level,
        "model": {"type": "BPE", "vocab": {text: token for token, text in enumerate(tokens)}, "merges": merges},
    }
    settings = {
        "tokenizer_class": "PreTrainedTokenizerFast",
        "bos_token": "<|im_start|>",
        "eos_token": "<|im_end|>",
        "add_bos_token": False,
        "chat_template": CHAT_TEMPLATE,
    }
    write_json(Path(folder) / "tokenizer.json", tokenizer)
    write_json(Path(folder) / "tokenizer_config.json", settings)


def add_bos(folder):
    """Gives the folder's tokenizer a post-processor that puts BOS before each text."""
    path, bos = Path(folder) / "tokenizer.json", SPECIALS[1]
    single = [{"SpecialToken": {"id": bos, "type_id": 0}}, {"Sequence": {"id": "A", "type_id": 0}}]
    named = {bos: {"id": bos, "ids": [1], "tokens": [bos]}}
    processor = {"type": "TemplateProcessing", "single": single, "pair": single, "special_tokens": named}
    write_json(path, json.loads(path.read_text("utf-8")) | {"post_processor": processor})


def write_json(path, value):
    Path(path).write_text(json.dumps(value, indent=1), encoding="utf-8")
