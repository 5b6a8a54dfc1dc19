"""Tiny models, laid out as Ollama's converters lay them out, against what transformers made of their checkpoints."""

import base64
import fnmatch
import re

import numpy as np
import pytest
from support import raw_gguf, variants
from support.variants import IDS, TOLERANCE

import ggjit as gg
from ggjit import convert
from ggjit.weights.convert import open_model
from ggjit.weights.ollama_layout import from_ollama

VISION = {"v.blk.0.attn_q.weight": np.ones((8, 8), np.float32), "mm.0.bias": np.ones(8, np.float32)}
UNSCALED = {"rope.scaling.type": "", "rope.scaling.factor": 0.0, "rope.scaling.yarn_beta_fast": 0.0}
SECTIONS = {"rope.mrope_section": [3, 3, 2], "rope.dimension_sections": [3, 3, 2], "vision.block_count": 1}
DELTA_NET = {"drop": "attention.recurrent_layers full_attention_interval", "names": {"ssm_dt.bias": "ssm_dt"}}
GPT_OSS_NAMES = {"attn_output": "attn_out", "attn_sinks.weight": "attn_sinks", "post_attention_norm": "ffn_norm"}


def in_ollamas_layout(folder, variant, architecture=None, keys=(), drop="", names=(), extra=()):
    """The metadata and the tensors. `drop` has patterns of keys, and `names` replaces text in the tensors' names."""
    file = open_model(variants.build(folder / "checkpoint", variant))
    ours = file.metadata["general.architecture"]
    own = {key.removeprefix(f"{ours}."): value for key, value in file.metadata.items() if key.startswith(f"{ours}.")}
    own = {key: value for key, value in own.items() if not any(fnmatch.fnmatch(key, each) for each in drop.split())}
    architecture, tensors = architecture or ours, dict(file.tensors)
    for old, new in dict(names).items():
        tensors = {name.replace(old, new): tensor for name, tensor in tensors.items()}
    metadata = {
        "general.architecture": architecture,
        "general.quantization_version": 2,
        **{f"{architecture}.{key}": value for key, value in (own | dict(keys)).items()},
        **{f"tokenizer.ggml.{key}": file.metadata[f"tokenizer.ggml.{key}"] for key in ("model", "tokens", "merges")},
        "tokenizer.ggml.pre": "default",
        "tokenizer.ggml.scores": [0.0] * len(file.metadata["tokenizer.ggml.tokens"]),
    }
    return metadata, tensors | {name: gg.tensor(array) for name, array in dict(extra).items()}


def error(path, variant):
    with gg.load(path, device="cpu", threads=1, context=128) as model:
        return variants.error(variants.sample(model.logits(IDS)), variants.reference(variant)["logits"])


def case(variant, quick=False, **changes):
    marks = () if quick else (pytest.mark.exhaustive, pytest.mark.slow)
    return pytest.param(variant, changes, marks=marks, id=f"{variant} {changes.get('architecture', '')}".strip())


CASES = [
    case(
        "gemma3-nested",
        quick=True,
        drop="rope.* *epsilon *pattern",
        keys={"context_length": 131072, "mm.tokens_per_image": 256},
        extra=VISION,
    ),
    case("gemma3", drop="rope.freq*", keys={"rope.global.freq_base": 5000.0, "rope.local.freq_base": 300.0}),
    case("llama3", keys={"attention.head_dim": 32, "rope.dimension_count": 16}),
    case("qwen2", architecture="qwen25vl", keys=SECTIONS, extra=VISION),
    case("qwen3", architecture="qwen3vl", keys=SECTIONS | UNSCALED, extra=VISION),
    case("qwen3moe", architecture="qwen3vlmoe", drop="expert_feed* expert_weights_norm", extra=VISION),
    case("qwen3moe-unnormalized", drop="expert_feed* expert_weights_norm", keys={"norm_top_k_prob": False}),
    case(
        "qwen35",
        **DELTA_NET,
        keys={"attention.head_count_kv": [0, 0, 2], "ssm.v_head_reordered": True, **SECTIONS},
        extra={**VISION, "mtp.norm.weight": np.ones(64, np.float32)},
    ),
    case("qwen35moe", **DELTA_NET, keys={"attention.head_count_kv": [0, 2, 0], "feed_forward_length": 0}),
    case(
        "deepseek-v3",
        architecture="glm4moelite",
        keys={
            "attention.head_count_kv": 4,
            **{"attention.key_length": 48, "attention.value_length": 24},
            **{"attention.key_length_mla": 80, "attention.value_length_mla": 64},
        },
    ),
    case("qwen3next", names={"ssm_dt.bias": "ssm_dt"}),
    case("qwen3next", architecture="qwen35moe", names={"ssm_dt.bias": "ssm_dt"}),
    case("lfm2", names={"token_embd_norm": "output_norm"}, keys={"feed_forward_length": 12288}),
    case("lfm2moe", names={"token_embd_norm": "output_norm", "exp_probs_b.bias": "exp_probs_b"}),
    case(
        "nemotron-h-moe",
        architecture="nemotron_h_omni",
        drop="moe_latent_size",
        names={"ffn_latent_down": "ffn_latent_in", "ffn_latent_up": "ffn_latent_out"},
        keys={"audio.block_count": 1, "rope.freq_base": 10000.0},
        extra={**VISION, "a.blk.0.attn_q.bias": np.ones(8, np.float32)},
    ),
    case("gemma4", names={"layer_output_scale.weight": "layer_scalar", "post_ffw_norm": "ffn_post_norm"}, extra=VISION),
    case("gemma4-moe", names={"ffn_down_exps.scale": "ffn_gate_inp.per_expert_scale", "pre_ffw": "ffn_pre"}),
    case("gemma2", drop="rope.* *pattern"),
    case("llama4", keys={"attention.head_dim": 32, "rope.dimension_count": 16, **SECTIONS}, extra=VISION),
    case(
        "mistral3",
        drop="*yarn* *temperature_scale",
        keys={"rope.scaling.mscale": 1.0, "rope.scaling.mscale_all_dim": 1.0, "rope.scaling_beta": 0.5}
        | {"rope.scaling.beta_fast": 0.0, "image_token_index": 10, "spatial_merge_size": 2, "mm.projector_bias": False},
        extra=VISION,
    ),
    case("olmo3", architecture="olmo3", drop="*yarn* *_swa", keys={"rope.scaling.attn_factor": 1 + 0.1 * np.log(4)}),
    case("command-r", keys={"max_position_embeddings": 256, "rope.scaling.type": "none"}),
    case("gpt-oss", architecture="gptoss", drop="rope.scaling.type *truncate expert_feed*", names=GPT_OSS_NAMES),
]


@pytest.mark.parametrize(("variant", "changes"), CASES)
def test_a_file_gives_the_logits_of_its_checkpoint(tmp_path, variant, changes):
    metadata, tensors = in_ollamas_layout(tmp_path, variant, **changes)
    gg.save_gguf(tmp_path / "blob", tensors, metadata)
    assert error(tmp_path / "blob", variant) < TOLERANCE


@pytest.mark.slow
@pytest.mark.exhaustive
@pytest.mark.parametrize("repack", [True, False])
def test_the_first_gpt_oss_files(tmp_path, repack):
    """They join QKV, interleave the gate with up, and hold the checkpoint's own bytes under the type number 4."""
    variant, changes = "gpt-oss-mxfp4", {"drop": "rope.scaling.type", "names": GPT_OSS_NAMES}
    (metadata, tensors), arrays = in_ollamas_layout(tmp_path, variant, "gptoss", **changes), variants.arrays(variant)
    tensors = {name: tensor for name, tensor in tensors.items() if "_exps" not in name}
    for layer in range(2):
        for part in ("weight", "bias"):
            tensors[f"blk.{layer}.attn_qkv.{part}"] = gg.concat(
                [tensors.pop(f"blk.{layer}.attn_{x}.{part}") for x in "qkv"]
            )
        for part in ("gate_up", "down"):
            name, source = f"blk.{layer}.ffn_{part}_exps", f"model.layers.{layer}.mlp.experts.{part}_proj"
            raw = np.concatenate([arrays[f"{source}_scales"][..., None], arrays[f"{source}_blocks"]], -1)
            tensors[f"{name}.weight"] = gg.from_bytes(raw.tobytes(), "mxfp4", (*raw.shape[:2], 32 * raw.shape[2]))
            tensors[f"{name}.bias"] = gg.tensor(arrays[f"{source}_bias"])
    gg.save_gguf(path := tmp_path / "blob", tensors, metadata)
    data = path.read_bytes()
    for name in (name for name in tensors if name.endswith("_exps.weight")):
        old, new = (raw_gguf.entry(name.encode(), tensors[name].shape[::-1], kind)[:-8] for kind in (39, 4))
        assert old in data
        data = data.replace(old, new)
    path.write_bytes(data)
    with gg.load(path, device="cpu", threads=1, repack=repack) as model:
        assert variants.error(variants.sample(model.logits(IDS)), variants.reference(variant)["logits"]) < TOLERANCE
    assert error(convert(path, tmp_path / "converted.gguf"), variant) < TOLERANCE


@pytest.mark.slow
@pytest.mark.exhaustive
def test_embeddinggemma(tmp_path):
    """It is a gemma3 with a pooling, and numbers its dense modules from 0."""
    random, path = np.random.RandomState(0), tmp_path / "blob"
    dense = {"dense.0.weight": random.normal(size=(96, 64)), "dense.1.weight": random.normal(size=(64, 96))}
    changes = {"keys": {"pooling_type": 1}, "drop": "attention.causal", "names": {"output_norm": "norm"}}
    extra = {name: array.astype(np.float32) for name, array in dense.items()}
    metadata, tensors = in_ollamas_layout(tmp_path, "gemma-embedding", "gemma3", extra=extra, **changes)
    gg.save_gguf(path, tensors, metadata)
    with gg.load(path, threads=1) as model, gg.load(tmp_path / "checkpoint", threads=1) as plain:
        expected = dense["dense.1.weight"] @ dense["dense.0.weight"] @ plain.embed([IDS], pooling="mean")[0]
        assert variants.error(model.embed([IDS])[0], expected / np.linalg.norm(expected)) < TOLERANCE


def gemma3(depth, context, **keys):
    own = {"block_count": depth, "context_length": context, "attention.layer_norm_rms_epsilon": 1e-6, **keys}
    return {"general.architecture": "gemma3"} | {f"gemma3.{key}": value for key, value in own.items()}


def test_defaults_are_only_for_ollamas_files():
    plain, mark = gemma3(34, 8192), {"tokenizer.ggml.add_padding_token": False}
    assert from_ollama(plain, {})[0] == plain
    assert from_ollama(plain | mark, {})[0]["gemma3.rope.scaling.factor"] == 8
    small = from_ollama(gemma3(26, 32768, final_logit_softcapping=30.0) | mark, {})[0]
    assert not [key for key in small if re.search("scaling|softcapping", key)]


@pytest.mark.exhaustive
@pytest.mark.slow
@pytest.mark.parametrize("variant", variants.everything())
def test_files_of_ours_and_of_llama_cpp_are_left_alone(tmp_path, variant):
    file = open_model(variants.build(tmp_path, variant))
    for metadata in (file.metadata, file.metadata | (variants.reference(variant).get("metadata") or {})):
        translated, tensors = from_ollama(metadata, file.tensors)
        assert (translated, list(tensors)) == (metadata, list(file.tensors))


def test_gemmas_tokenizer_and_chat():
    tokens = ["<pad>", "<eos>", "<bos>", "<unk>", "<start_of_turn>", "<end_of_turn>", "\u2581", "a", "<image>"]
    keys = {"model": "llama", "tokens": tokens, "scores": [0.0] * 9, "token_type": [3, 3, 3, 2, 3, 3, 1, 1, 3]}
    keys |= {"bos_token_id": 2, "eos_token_id": 1, "add_padding_token": False}
    metadata = gemma3(26, 32768) | {f"tokenizer.ggml.{key}": value for key, value in keys.items()}
    tokenizer = gg.Tokenizer(from_ollama(metadata, {"token_embd.weight": gg.tensor(np.ones((8, 4)))})[0])
    assert (len(tokenizer), tokenizer.encode("a"), tokenizer.stop_tokens) == (8, [2, 7], {1, 5})
    turns = {"system": "S", "user": " U ", "assistant": "A"}
    messages = [*({"role": role, "content": text} for role, text in turns.items()), {"role": "user", "content": "V"}]
    assert tokenizer.render_chat(messages) == (
        "<bos><start_of_turn>user\nS\n\nU<end_of_turn>\n<start_of_turn>model\nA<end_of_turn>\n"
        "<start_of_turn>user\nV<end_of_turn>\n<start_of_turn>model\n"
    )


def test_pre_tokenizers_and_the_charsmap():
    keys = {"tokenizer.ggml.model": "gpt2", "tokenizer.ggml.pre": "default", "tokenizer.ggml.add_unknown_token": False}
    for name, pre in {"gptoss": "gpt-4o", "mistral3": "tekken", "qwen3vl": "qwen2", "llama": "default"}.items():
        assert from_ollama(keys | {"general.architecture": name}, {})[0]["tokenizer.ggml.pre"] == pre
    keys |= {"general.architecture": "bert"}
    key = "tokenizer.ggml.precompiled_charsmap"
    assert from_ollama(keys | {key: list(base64.b64encode(b"\0\xffa").decode())}, {})[0][key] == [0, 255, 97]


def test_phi3_without_longrope_has_empty_factors():
    metadata = {"general.architecture": "phi3", "tokenizer.ggml.add_unknown_token": False}
    assert not from_ollama(metadata, {"rope_factors_long.weight": gg.tensor(np.ones(0, np.float32))})[1]


def test_berts_keys_and_gemma4s_tokenizer():
    bert = {"general.architecture": "bert", "bert.normalize_embeddings": False, "tokenizer.ggml.cls_token_id": 7}
    translated = from_ollama(bert, {})[0]
    assert (translated["bert.pooling_normalize"], translated["tokenizer.ggml.bos_token_id"]) == (False, 7)
    gemma4 = {"general.architecture": "gemma4", "tokenizer.ggml.model": "llama", "tokenizer.ggml.pre": "gemma4"}
    assert from_ollama(gemma4 | {"gemma4.audio.block_count": 1}, {})[0]["tokenizer.ggml.model"] == "gemma4"
