"""A tiny reranker of each kind. tests/reference/rerankers.py stores their shapes, and CrossEncoder's scores."""

import json
import zlib
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

from support import tiny
from support.variants import SIZES, bert

STORED = tiny.REFERENCE / "rerankers.json"
LENGTH = 60  # the tokenizer's model_max_length
# Pairs that fit, and that are cut on one side or on both, with the longer text first and second.
QUERIES = ["Hello world", "is it that" * 9, ""]
DOCUMENTS = ["the user and the system", "", "é 世界 {query}", "of that system, " * 30, "going to it " * 5]
INSTRUCTION = "Find the user"
YES, NO = tiny.VOCAB - 1, tiny.VOCAB - 2
PAIR_TEMPLATE = (
    "{% set text = {'system': 'Judge'} %}{% for role in ['system', 'query', 'document'] %}<|im_start|>{{ role }}\n"
    "{{ messages | selectattr('role', 'eq', role) | map(attribute='content') | first | default(text[role]) | trim }}"
    "<|im_end|>{% endfor %}<|im_start|>assistant"
)
CLS, SEP = ["<|im_start|>", 1], ["<|im_end|>", 2]
BERT_PAIRS = {"type": "BertProcessing", "cls": CLS, "sep": SEP}
ROBERTA_PAIRS = {**BERT_PAIRS, "type": "RobertaProcessing", "trim_offsets": True, "add_prefix_space": False}
TYPED = {"model_input_names": ["input_ids", "token_type_ids", "attention_mask"]}
QWEN3 = {**SIZES, "architectures": ["Qwen3ForCausalLM"], "model_type": "qwen3", "max_position_embeddings": 512}
MODERN_HEAD = {"classifier_pooling": "mean", "classifier_activation": "silu", "hidden_activation": "silu"}
BIASES = {f"{part}_bias": True for part in ("norm", "attention", "mlp", "classifier")}


def template(single, pair):
    def items(names):
        kinds = [("Sequence" if name in "AB" else "SpecialToken", name, int(kind)) for name, kind in names.split()]
        return [{key: {"id": name, "type_id": kind}} for key, name, kind in kinds]

    tokens = {name: {"id": name, "ids": [token], "tokens": [text]} for name, (text, token) in (("c", CLS), ("s", SEP))}
    return {"type": "TemplateProcessing", "single": items(single), "pair": items(pair), "special_tokens": tokens}


def classifier(config, family, **changes):
    return {**config, "architectures": [f"{family}ForSequenceClassification"], "id2label": {"0": "LABEL_0"}, **changes}


def modules(*kinds):
    paths = ["", *(f"{number}_{kind}" for number, kind in enumerate(kinds, 1))]
    homes = {"LogitScore": "cross_encoder.modules"}
    types = [f"sentence_transformers.{homes.get(kind, 'models')}.{kind}" for kind in ("Transformer", *kinds)]
    listed = [{"idx": at, "name": str(at), "path": path, "type": types[at]} for at, path in enumerate(paths)]
    model = {"model_type": "CrossEncoder", "prompts": {"find": INSTRUCTION}, "default_prompt_name": None}
    return {"modules.json": listed, "config_sentence_transformers.json": model}


@dataclass(frozen=True)
class Kind:
    config: dict
    post_processor: dict | None = None
    tokenizer: dict = field(default_factory=dict)  # added to tokenizer_config.json
    files: dict = field(default_factory=dict)  # sentence-transformers' own


LOGITS = {"method": "forward", "method_output_name": "logits"}
KINDS = {
    "bert": Kind(classifier(bert.BERT, "Bert"), template("c0 A0 s0", "c0 A0 s0 B1 s1"), TYPED),
    "bert-untyped": Kind(classifier(bert.BERT, "Bert"), BERT_PAIRS, {"truncation_side": "left"}),
    "xlm-roberta": Kind(classifier(bert.ROBERTA, "XLMRoberta", pad_token_id=0), ROBERTA_PAIRS),
    "distilbert": Kind(classifier(bert.DISTILBERT, "DistilBert"), BERT_PAIRS),
    "mpnet": Kind(classifier(bert.MPNET, "MPNet"), ROBERTA_PAIRS),
    "modern-bert": Kind(classifier(bert.MODERN, "ModernBert"), BERT_PAIRS),
    "modern-bert-mean": Kind(classifier(bert.MODERN, "ModernBert", **MODERN_HEAD, **BIASES), BERT_PAIRS),
    "nomic-bert": Kind(classifier(bert.NOMIC, "NomicBert"), BERT_PAIRS, TYPED),
    "dense-score": Kind(
        bert.BERT,
        BERT_PAIRS,
        TYPED,
        {
            **modules("Pooling", "Dense"),
            "1_Pooling/config.json": {"word_embedding_dimension": 64, "pooling_mode": "cls"},
            "2_Dense/config.json": {"in_features": 64, "out_features": 1, "module_output_name": "scores"},
        },
    ),
    "qwen3-classifier": Kind(classifier(QWEN3, "Qwen3"), tokenizer={"chat_template": PAIR_TEMPLATE}),
    "qwen3-logit-score": Kind(
        QWEN3,
        tokenizer={"chat_template": PAIR_TEMPLATE},
        files={
            **modules("LogitScore"),
            "1_LogitScore/config.json": {"true_token_id": 7, "false_token_id": 0},
            "sentence_bert_config.json": {
                "transformer_task": "text-generation",
                "modality_config": {"text": LOGITS, "message": {**LOGITS, "format": "flat"}},
                "module_output_name": "causal_logits",
            },
        },
    ),
    "qwen3-first": Kind(QWEN3, tokenizer={"chat_template": tiny.CHAT_TEMPLATE}),  # as Qwen first published it
}


def stored(name):
    """The "shapes", and the "scores" of each query with each document; last, of the first with the instruction."""
    return json.loads(STORED.read_text())[name]


def _random(name, shape):
    random = np.random.RandomState(zlib.crc32(name.encode()))
    if len(shape) > 1:
        return random.normal(0, 0.3 if "embed" in name else shape[-1] ** -0.5, shape).astype(np.float32)
    return random.normal(0 if name.endswith("bias") else 1, 0.2, shape).astype(np.float32)


def build(folder, name, shapes=None):
    folder, kind = Path(folder), KINDS[name]
    for path, content in {"config.json": kind.config, **kind.files}.items():
        (folder / path).parent.mkdir(parents=True, exist_ok=True)
        tiny.write_json(folder / path, content)
    arrays = {key: _random(key, shape) for key, shape in (shapes or stored(name)["shapes"]).items()}
    tiny.write_safetensors(folder / "model.safetensors", arrays)
    if "2_Dense/config.json" in kind.files:
        dense = {key: _random(key, shape) for key, shape in (("linear.weight", (1, 64)), ("linear.bias", (1,)))}
        tiny.write_safetensors(folder / "2_Dense" / "model.safetensors", dense)
    tiny.write_tokenizer(folder)
    tokenizer = json.loads((folder / "tokenizer.json").read_text())
    tokens = tokenizer["model"]["vocab"]
    tokens |= {f"spare{number}": number for number in range(len(tokens), NO)} | {"no": NO, "yes": YES}
    tokenizer["model"]["ignore_merges"] = True
    tiny.write_json(folder / "tokenizer.json", {**tokenizer, "post_processor": kind.post_processor})
    settings = {"tokenizer_class": "PreTrainedTokenizerFast", "pad_token": "<|endoftext|>", "model_max_length": LENGTH}
    tiny.write_json(folder / "tokenizer_config.json", settings | kind.tokenizer)
    return folder
