"""Maps the checkpoints that are laid out as DeepSeek's, with latent attention and experts, to GGUF's names."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

from ggjit import ops
from ggjit.nn.experts import SIGMOID, SOFTMAX
from ggjit.nn.latent_attention import GAIN, LOG_MULTIPLIER, LatentShape
from ggjit.weights import mapping
from ggjit.weights.decoder_mapper import MAX_EXPERTS, DecoderMapper
from ggjit.weights.mapping import MAX_LAYERS, CheckpointMapping, Settings, TensorRule, in_layer, linear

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


def _routing(config: Settings, sigmoid: bool) -> dict[str, Any]:
    config.choice("scoring_func", "sigmoid" if sigmoid else "softmax")
    method = config.choice("topk_method", *(["noaux_tc"] if sigmoid else ["greedy", "group_limited_greedy"]))
    experts, groups = (
        config.count("n_routed_experts", most=MAX_EXPERTS),
        1 if method == "greedy" else config.count("n_group"),
    )
    return {
        "expert_count": experts,
        "expert_used_count": config.count("num_experts_per_tok", most=experts),
        "expert_shared_count": config.count("n_shared_experts", least=0),
        "expert_feed_forward_length": config.count("moe_intermediate_size"),
        "expert_group_count": groups,
        "expert_group_used_count": config.count("topk_group", most=groups) if groups > 1 else 1,
        "expert_gating_func": SIGMOID if sigmoid else SOFTMAX,
        "expert_weights_norm": config.flag("norm_topk_prob"),
        "expert_weights_scale": config.number("routed_scaling_factor"),
    }


def _dense_layers(model: DecoderMapper) -> int:
    if not (kinds := model.config.texts("mlp_layer_types", MAX_LAYERS)):
        return model.config.count("first_k_dense_replace", least=0)
    dense = kinds.count("dense")
    model.config.choice("mlp_layer_types", ["dense"] * dense + ["sparse"] * (model.depth - dense))
    return dense


def _attention(shape: LatentShape, width: int) -> list[TensorRule]:
    queries, rank = shape.heads * (shape.plain + shape.rope), shape.query_rank
    expansion = (shape.heads * (shape.plain + shape.value), shape.rank)
    weights = [
        *linear("attn_kv_a_mqa", "self_attn.kv_a_proj_with_mqa", (shape.rank + shape.rope, width)),
        TensorRule("attn_kv_a_norm.weight", "self_attn.kv_a_layernorm.weight", (shape.rank,)),
        *linear("attn_k_b", "self_attn.kv_b_proj", expansion, transform=lambda x: ops.cont(shape.split(x)[0])),
        *linear("attn_v_b", "self_attn.kv_b_proj", expansion, transform=lambda x: shape.split(x)[1]),
        *linear("attn_output", "self_attn.o_proj", (width, shape.heads * shape.value)),
    ]
    if not rank:
        return weights + linear("attn_q", "self_attn.q_proj", (queries, width))
    return [
        *weights,
        *linear("attn_q_a", "self_attn.q_a_proj", (rank, width)),
        TensorRule("attn_q_a_norm.weight", "self_attn.q_a_layernorm.weight", (rank,)),
        *linear("attn_q_b", "self_attn.q_b_proj", (queries, rank)),
    ]


def _nextn_weights(model: DecoderMapper) -> list[TensorRule]:
    width, table = model.width, (model.vocab, model.width)
    return [
        *linear("nextn.eh_proj", "eh_proj", (width, 2 * width)),
        *(TensorRule(f"nextn.{name}.weight", f"{name}.weight", (width,)) for name in ("enorm", "hnorm")),
        TensorRule("nextn.shared_head_norm.weight", "shared_head.norm.weight", (width,), optional=True),
        TensorRule("nextn.shared_head_head.weight", "shared_head.head.weight", table, optional=True),
        TensorRule("nextn.embed_tokens.weight", "embed_tokens.weight", table, optional=True),
    ]


def map_layers(
    model: DecoderMapper,
    sigmoid: bool = True,
    more: Callable[[int], list[TensorRule]] = lambda _: [],
    rotated_share: float = 1,
) -> CheckpointMapping:
    """`more` gives a layer's further tensors, and `rotated_share` is what the config must call its partial RoPE."""
    config, hidden = model.config, model.config.count("intermediate_size")
    config.choice("hidden_act", "silu", "swish")
    for key, only in {"attention_bias": False, "mlp_bias": False, "moe_layer_freq": 1, "rope_interleave": True}.items():
        config.choice(key, only)
    shape = LatentShape(
        model.heads,
        config.count("q_lora_rank", 0, least=0),
        config.count("kv_lora_rank"),
        config.count("qk_nope_head_dim"),
        config.count("qk_rope_head_dim", most=mapping.MAX_HEAD_SIZE),
        config.count("v_head_dim"),
    )
    dense = _dense_layers(model)
    settings = {
        **model.settings(),
        "feed_forward_length": hidden,
        "leading_dense_block_count": dense,
        "attention.head_count_kv": 1,
        "attention.q_lora_rank": shape.query_rank,
        "attention.kv_lora_rank": shape.rank,
        "attention.key_length": shape.rank + shape.rope,
        "attention.value_length": shape.rank,
        "attention.key_length_mla": shape.plain + shape.rope,
        "attention.value_length_mla": shape.value,
        **_rope(config, shape.rope, rotated_share),
        **_routing(config, sigmoid),
    }
    experts, narrow, shared = (settings[f"expert_{key}"] for key in ("count", "feed_forward_length", "shared_count"))
    mixture = model.experts(experts, narrow)
    if shared:
        mixture += model.mlp(shared * narrow, "mlp.shared_experts", suffix="_shexp")
    if sigmoid:
        mixture.append(TensorRule("exp_probs_b.bias", "mlp.gate.e_score_correction_bias", (experts,)))
    weights, attention = model.outer_weights(), model.norms() + _attention(shape, model.width)
    for index in range(model.depth):
        weights += in_layer(index, attention + more(index) + (model.mlp(hidden) if index < dense else mixture))
    extra = config.count(
        "num_nextn_predict_layers", config.get("num_mtp_layers", int(sigmoid)), most=MAX_LAYERS, least=0
    )
    predictors = [f"model.layers.{model.depth + number}.*" for number in range(extra)]
    layer = (
        attention + more(model.depth) + (model.mlp(hidden) if model.depth < dense else mixture) + _nextn_weights(model)
    )
    nextn = CheckpointMapping({"block_count": model.depth + 1, "nextn_predict_layers": 1}, in_layer(model.depth, layer))
    return CheckpointMapping(settings, weights, ignored=predictors, nextn=nextn if extra else None)
