"""Maps the checkpoints that are laid out as DeepSeek's, with latent attention and experts, to GGUF's names."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

from ggjit import ops
from ggjit.nn.latent_attention import GAIN, LOG_MULTIPLIER, LatentShape
from ggjit.weights import deepseek_mapper, mapping
from ggjit.weights.decoder_mapper import DecoderMapper
from ggjit.weights.mapping import CheckpointMapping, Settings, TensorRule, linear

# transformers' defaults for DeepSeek-V3. Its relatives change some.
V3: Mapping[str, Any] = {
    "max_position_embeddings": 4096,
    "q_lora_rank": 1536,
    "kv_lora_rank": 512,
    "qk_nope_head_dim": 128,
    "qk_rope_head_dim": 64,
    "v_head_dim": 128,
    "first_k_dense_replace": 3,
    "n_routed_experts": 256,
    "num_experts_per_tok": 8,
    "n_shared_experts": 1,
    "moe_intermediate_size": 2048,
    "n_group": 8,
    "topk_group": 4,
    "norm_topk_prob": True,
    "routed_scaling_factor": 2.5,
    "num_mtp_layers": 1,
}


def read(whole: Settings, defaults: Mapping[str, Any]) -> DecoderMapper:
    """A null is an absent key, but for the queries' rank, where it means that they have no low-rank form."""
    config = DecoderMapper.of_text(whole, {}).config
    given = {key: value for key, value in config.values.items() if value is not None or key == "q_lora_rank"}
    alias = given.get("num_experts", given.get("num_local_experts", defaults["n_routed_experts"]))
    return DecoderMapper.read(replace(config, values={**defaults, "n_routed_experts": alias, **given}))


def _rope(config: Settings, size: int, share: float) -> dict[str, Any]:
    scaling = mapping.rope_section(config)
    kind = mapping.rope_type(scaling, "linear", "yarn")
    for place in (config, scaling):
        place.choice("partial_rotary_factor", share)
    settings, _ = mapping.rope(config, size)
    if kind != "default" and (whole := scaling.optional_number("mscale_all_dim")):
        settings[LOG_MULTIPLIER] = 0.1 * whole
        if kind == "yarn" and (rotated := scaling.optional_number("mscale")) != whole:
            step = 0.1 * max(math.log(scaling.number("factor")), 0.0)
            settings.setdefault(GAIN, (1 + step * rotated) / (1 + step * whole) if rotated else 1 + step)
    return settings


def _attention(shape: LatentShape, width: int, bias: bool) -> list[TensorRule]:
    queries, rank = shape.heads * (shape.plain + shape.rope), shape.query_rank
    expansion = (shape.heads * (shape.plain + shape.value), shape.rank)
    weights = [
        *linear("attn_kv_a_mqa", "self_attn.kv_a_proj_with_mqa", (shape.rank + shape.rope, width), bias),
        TensorRule("attn_kv_a_norm.weight", "self_attn.kv_a_layernorm.weight", (shape.rank,)),
        *linear("attn_k_b", "self_attn.kv_b_proj", expansion, transform=lambda x: ops.cont(shape.split(x)[0])),
        *linear("attn_v_b", "self_attn.kv_b_proj", expansion, transform=lambda x: shape.split(x)[1]),
        *linear("attn_output", "self_attn.o_proj", (width, shape.heads * shape.value), bias),
    ]
    if not rank:
        return weights + linear("attn_q", "self_attn.q_proj", (queries, width))
    return [
        *weights,
        *linear("attn_q_a", "self_attn.q_a_proj", (rank, width), bias),
        TensorRule("attn_q_a_norm.weight", "self_attn.q_a_layernorm.weight", (rank,)),
        *linear("attn_q_b", "self_attn.q_b_proj", (queries, rank)),
    ]


def map_layers(
    model: DecoderMapper,
    sigmoid: bool = True,
    more: Callable[[int], list[TensorRule]] = lambda _: [],
    rotated_share: float = 1,
) -> CheckpointMapping:
    """`more` gives a layer's further tensors, and `rotated_share` is what the config must call its partial RoPE."""
    config = model.config
    for key, only in {"mlp_bias": False, "moe_layer_freq": 1, "rope_interleave": True}.items():
        config.choice(key, only)
    shape = LatentShape(
        model.heads,
        config.count("q_lora_rank", 0, least=0),
        config.count("kv_lora_rank"),
        config.count("qk_nope_head_dim"),
        config.count("qk_rope_head_dim", most=mapping.MAX_HEAD_SIZE),
        config.count("v_head_dim"),
    )
    settings = {
        **model.settings(),
        "attention.head_count_kv": 1,
        "attention.q_lora_rank": shape.query_rank,
        "attention.kv_lora_rank": shape.rank,
        "attention.key_length": shape.rank + shape.rope,
        "attention.value_length": shape.rank,
        "attention.key_length_mla": shape.plain + shape.rope,
        "attention.value_length_mla": shape.value,
        **_rope(config, shape.rope, rotated_share),
    }
    attention = model.norms() + _attention(shape, model.width, config.flag("attention_bias"))
    return deepseek_mapper.map_layers(model, settings, attention, sigmoid, more)
