"""Tiny models as users save them: from other classes, with other settings, and as sentence-transformers folders.

tests/reference/saved_models.py stores what transformers and sentence-transformers compute for each.
"""

import json
import zlib

import numpy as np

from support import tiny, variants

TEXTS = ["Hello world", "  ΣΟΦΟΣ is IN it, and That  ", "Hello the world of the user and of the assistant " * 3 + "END"]
WIDTH = 64
LONGROPE = {
    "rope_type": "longrope",
    "short_factor": [1 + at / 8 for at in range(16)],
    "long_factor": [2.0 + at for at in range(16)],
    "original_max_position_embeddings": 128,
}
# A variant, and changes to its config that transformers follows.
CONFIGS = {
    "llama both ways": ("llama3", {"is_causal": False}),
    "mistral both ways": ("mistral", {"is_causal": False}),
    "qwen3 both ways": ("qwen3-sliding", {"is_causal": False}),
    "gpt2 both ways": ("gpt2", {"is_causal": False}),
    "gemma3 both ways": ("gemma3", {"is_causal": False}),
    "gemma3 bidirectional": ("gemma3", {"use_bidirectional_attention": True}),
    "bert decoder": ("bert", {"is_decoder": True}),
    "ministral": ("mistral", {"layer_types": ["full_attention", "sliding_attention"]}),
    "gpt2 usual names": ("gpt2", {"num_attention_heads": 1}),
    "llama longrope": ("llama3", {"rope_scaling": LONGROPE}),
}


def dense(inputs, outputs, activation="activation.Tanh", **more):
    config = {"in_features": inputs, "out_features": outputs, "bias": True, **more}
    return "Dense", config | {"activation_function": f"torch.nn.modules.{activation}"}


def old_pooling(*modes):
    flags = ("lasttoken", "weightedmean_tokens", "mean_sqrt_len_tokens", "mean_tokens", "max_tokens", "cls_token")
    return {"word_embedding_dimension": WIDTH, **{f"pooling_mode_{flag}": flag in modes for flag in flags}}


def pooling(mode, **more):
    return {"embedding_dimension": WIDTH, "pooling_mode": mode, **more}


NORMALIZE, ALL = ("Normalize", None), ["weightedmean", "cls", "lasttoken", "max", "mean", "mean_sqrt_len_tokens"]
PROMPTS = {"prompts": {"query": "the user is ", "document": ""}, "default_prompt_name": "query"}
ROUTE = {"method": "forward", "method_output_name": "last_hidden_state"}
CHAT = {
    "modality_config": {"text": ROUTE, "message": {**ROUTE, "format": "flat"}},
    "module_output_name": "token_embeddings",
}
# The arguments of `sentence_folder`.
FOLDERS = {
    "old modes": {"pool": old_pooling("max_tokens", "lasttoken", "cls_token", "weightedmean_tokens")},
    "no modes": {"pool": old_pooling()},
    "new modes": {"pool": pooling(ALL), "tokenizer": {"model_max_length": 12}},
    "prompt": {"model": PROMPTS, "transformer": {"max_seq_length": 16, "do_lower_case": True}},
    "prompt left out": {"pool": pooling(ALL, include_prompt=False), "model": PROMPTS},
    "control tokens": {"model": {"prompts": {"query": "user<|im_end|>"}, "default_prompt_name": "query"}},
    "cut at the start": {"transformer": {"max_seq_length": 9}, "tokenizer": {"truncation_side": "left"}},
    "shortened": {"modules": [NORMALIZE], "model": {"truncate_dim": 24}},
    "dense": {"modules": [dense(64, 96, "linear.Identity"), dense(96, 32, "linear.Identity", bias=False), NORMALIZE]},
    "modules": {
        "pool": pooling(["cls", "mean"]),
        "modules": [
            dense(128, 48),
            NORMALIZE,
            ("Dropout", {"dropout": 0.5}),
            ("LayerNorm", {"dimension": 48}),
            dense(48, 48, "activation.GELU", use_residual=True),
            dense(48, 40, "activation.SiLU", use_residual=True),
            dense(40, 40, "activation.ReLU"),
            dense(40, 16, "activation.Sigmoid"),
        ],
    },
    "subfolder": {"place": "0_Transformer", "transformer": {"max_seq_length": 10}},
    "decoder": {"variant": "qwen3", "pool": pooling("lasttoken"), "tokenizer": {"model_max_length": 12}},
    "chat": {
        "variant": "qwen3",
        "pool": pooling("lasttoken"),
        "model": PROMPTS,
        "transformer": CHAT | {"processing_kwargs": {"chat_template": {"add_generation_prompt": True}}},
        "tokenizer": {"model_max_length": 32},
    },
}


def edit(path, changes):
    tiny.write_json(path, json.loads(path.read_text()) | changes)


def configured(folder, variant, changes):
    edit(variants.build(folder, variant) / "config.json", changes)
    return folder


def resave(folder, variant, rename, **changes):
    """The variant with each tensor under the name that `rename` gives it, or left out if that is None."""
    configured(folder, variant, changes)
    arrays = {rename(name): array for name, array in variants.arrays(variant).items() if rename(name)}
    tiny.write_safetensors(folder / "model.safetensors", arrays)
    return folder


def sentence_folder(folder, variant="bert", pool=None, modules=(), model=(), transformer=(), tokenizer=(), place=""):
    """Its tokenizer puts <|im_start|> before a text, and <|im_end|> after it."""
    inner = variants.build(folder / place, variant)
    ends = [{"SpecialToken": {"id": text, "type_id": 0}} for text in tiny.SPECIALS[1:]]
    single = [ends[0], {"Sequence": {"id": "A", "type_id": 0}}, ends[1]]
    specials = {text: {"id": text, "ids": [at], "tokens": [text]} for at, text in enumerate(tiny.SPECIALS)}
    template = {
        "single": single,
        "pair": [*single, {"Sequence": {"id": "B", "type_id": 1}}],
        "special_tokens": specials,
    }
    edit(inner / "tokenizer.json", {"post_processor": {"type": "TemplateProcessing", **template}})
    settings = {"tokenizer_class": "PreTrainedTokenizerFast", "chat_template": tiny.CHAT_TEMPLATE, **dict(tokenizer)}
    settings |= dict(zip(("pad_token", "bos_token", "eos_token"), tiny.SPECIALS, strict=True))
    tiny.write_json(inner / "tokenizer_config.json", settings)
    tiny.write_json(inner / "sentence_bert_config.json", dict(transformer))
    tiny.write_json(folder / "config_sentence_transformers.json", dict(model))
    listed = [("Transformer", place)]
    for number, (kind, config) in enumerate([("Pooling", pool or pooling("mean")), *modules], 1):
        listed.append((kind, f"{number}_{kind}"))
        if config:
            (path := folder / f"{number}_{kind}").mkdir()
            tiny.write_json(path / "config.json", config)
            if shapes := _shapes(kind, config):
                random = np.random.RandomState(zlib.crc32(path.name.encode()))
                arrays = {name: random.normal(0, shape[-1] ** -0.5, shape) for name, shape in shapes.items()}
                tiny.write_safetensors(path / "model.safetensors", arrays)
    entries = [
        {"idx": at, "name": str(at), "path": path, "type": f"sentence_transformers.models.{kind}"}
        for at, (kind, path) in enumerate(listed)
    ]
    tiny.write_json(folder / "modules.json", entries)
    return folder


def _shapes(kind, config):
    if kind != "Dense":
        return dict.fromkeys(("norm.weight", "norm.bias"), (config["dimension"],)) if kind == "LayerNorm" else {}
    shape = config["out_features"], config["in_features"]
    shapes = {"linear.weight": shape} | ({"linear.bias": shape[:1]} if config["bias"] else {})
    return shapes | ({"residual.weight": shape} if config.get("use_residual") and len(set(shape)) > 1 else {})


def reference(name):
    with np.load(tiny.REFERENCE / "saved_models.npz") as stored:
        return stored[name]
