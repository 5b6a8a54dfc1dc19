"""Finds the checkpoint mapping of a PEFT adapter's model. That needs a config.json, which a GGUF file does not have."""

import os
import re
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

from ggjit.errors import FormatError, NotFoundError, quoted
from ggjit.text.json_files import read_json
from ggjit.weights.checkpoint import CONFIG, ModelFile, map_config
from ggjit.weights.mapping import TABLE, Architecture, CheckpointMapping, Settings
from ggjit.weights.peft import PeftAdapter
from ggjit.weights.registry import architecture, architecture_for
from ggjit.weights.sentence_modules import read_modules

# Those whose metadata decides every matrix's layout. Others may fold settings into matrices, and GGUF then drops them.
_IMPLIED = """bert deepseek2 gemma-embedding gemma3 gpt-oss gpt2 granite llama modern-bert phi3 qwen2 qwen3 qwen35
    qwen35moe qwen3moe zaya1"""
# The keys of config.json that decide a checkpoint's shapes, each with the GGUF keys that give it.
_CONFIG_KEYS = {
    "hidden_size": "embedding_length",
    "num_attention_heads": "attention.head_count",
    "num_key_value_heads": "attention.head_count_kv",
    "head_dim": "attention.key_length",
    "max_position_embeddings": "context_length",
    "intermediate_size": "feed_forward_length expert_feed_forward_length",
    "n_inner": "feed_forward_length",
    "num_experts num_local_experts n_routed_experts": "expert_count",
    "num_experts_per_tok": "expert_used_count",
    "moe_intermediate_size": "expert_feed_forward_length",
    "shared_expert_intermediate_size": "expert_shared_feed_forward_length",
    "n_shared_experts": "expert_shared_count",
    "first_k_dense_replace": "leading_dense_block_count",
    "n_group": "expert_group_count",
    "topk_group": "expert_group_used_count",
    "kv_lora_rank": "attention.kv_lora_rank",
    "qk_rope_head_dim": "rope.dimension_count",
    "v_head_dim": "attention.value_length_mla attention.value_length",
    "router_hidden_size": "router_hidden_size",
    "full_attention_interval": "full_attention_interval",
    "linear_key_head_dim linear_value_head_dim": "ssm.state_size",
    "linear_num_key_heads": "ssm.group_count",
    "linear_num_value_heads": "ssm.time_step_rank",
}


def is_checkpoint(file: ModelFile) -> bool:
    return bool(file.paths) and file.paths[0].is_dir()


def base_mappings(peft: PeftAdapter, file: ModelFile) -> Iterator[Callable[[], CheckpointMapping]]:
    """Ways to make the mapping, to be tried in turn."""
    kind = file.metadata["general.architecture"]
    if is_checkpoint(file):
        modules = read_modules(file.paths[0])
        yield lambda: map_config(modules.transformer, pooled=bool(modules.settings))[1]
    elif os.path.lexists(peft.path / CONFIG):
        yield partial(_from_file, peft.path / CONFIG, kind)
    else:
        if kind in _IMPLIED.split():  # GGUF does not say which of an architecture's classes a model was
            classes = architecture(kind).ARCHITECTURE.classes
            yield from (partial(_from_metadata, file, kind, each) for each in dict.fromkeys(classes.values()))
        yield lambda: _from_file(_named_config(peft), kind)


def _named_config(peft: PeftAdapter) -> Path:
    base = peft.config.get("base_model_name_or_path")
    if isinstance(base, str) and base and os.path.isdir(base):
        return Path(base, CONFIG)
    if not isinstance(base, str) or not re.fullmatch(r"\w[\w.-]*/\w[\w.-]*", base, re.ASCII):
        raise NotFoundError(f"{peft.config.origin} names no base model whose {CONFIG} can be read: {base!r:.80}")
    from ggjit.weights import hub_client  # slow to import

    snapshot = hub_client.cached_snapshot(base, "main")
    return snapshot / CONFIG if snapshot and (snapshot / CONFIG).exists() else hub_client.download(base, "main", CONFIG)


def _from_file(path: Path, kind: str) -> CheckpointMapping:
    """Unlike `map_config`, this allows a quantization_config: adapters are often trained on a 4-bit copy."""
    config = Settings(read_json(path), quoted(path))
    found, model_type = architecture_for(config, pooled=True)
    mapping = found.map_checkpoint(Settings({**config.values, "model_type": model_type}, config.origin))
    if (own := mapping.architecture or found.architecture) != kind:
        raise FormatError(f"the adapter is for {config.origin}, a {own!r}, but the model's architecture is {kind!r}")
    return mapping


def _from_metadata(file: ModelFile, kind: str, model_type: str) -> CheckpointMapping:
    settings = Settings({key.removeprefix(f"{kind}."): x for key, x in file.metadata.items()}, "the model's metadata")
    config = Settings({**_config(settings, file), "model_type": model_type}, f"the {CONFIG} that the model implies")
    found: Architecture = architecture(kind).ARCHITECTURE
    return found.map_checkpoint(config)


def _config(settings: Settings, file: ModelFile) -> dict[str, Any]:
    config = {
        "vocab_size": file.tensors[TABLE].shape[0] if TABLE in file.tensors else None,
        "num_hidden_layers": settings.count("block_count") - settings.count("nextn_predict_layers", 0, least=0),
        "q_lora_rank": settings.get("attention.q_lora_rank"),
    }
    for keys, sources in _CONFIG_KEYS.items():
        if value := next(filter(None, map(settings.get, sources.split())), None):
            config |= dict.fromkeys(keys.split(), value)
    if "kv_lora_rank" in config:
        whole = settings.count("attention.key_length_mla", config.get("head_dim"))
        config["qk_nope_head_dim"] = whole - settings.count("rope.dimension_count")
    elif settings.get("rope.dimension_count"):
        head = settings.count("embedding_length") // settings.count("attention.head_count")
        config["partial_rotary_factor"] = settings.count("rope.dimension_count") / config.get("head_dim", head)
    if isinstance(recurrent := settings.get("attention.recurrent_layers"), list):
        kinds = ["linear_attention" if each else "full_attention" for each in recurrent]
        config["layer_types"] = kinds[: config["num_hidden_layers"]]
    return config
