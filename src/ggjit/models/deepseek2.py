"""DeepSeek-V2, V2-Lite and V3: latent attention, and routed experts beside shared ones after a few dense layers."""

from __future__ import annotations

import math
from typing import Any

from ggjit import ops
from ggjit.nn.decoder import DecoderLayer, decoder
from ggjit.nn.experts import SIGMOID, SOFTMAX, Mixture
from ggjit.nn.latent_attention import LatentAttention, LatentShape
from ggjit.nn.linear import GatedMlp
from ggjit.nn.rotary import Rotary
from ggjit.runtime.model_loader import Weights
from ggjit.runtime.network import Network
from ggjit.weights import mapping
from ggjit.weights.decoder_mapper import MAX_EXPERTS, DecoderMapper
from ggjit.weights.mapping import (
    MAX_LAYERS,
    Architecture,
    CheckpointMapping,
    Settings,
    TensorRule,
    in_layer,
    linear,
)

LOG_MULTIPLIER, GAIN = "rope.scaling.yarn_log_multiplier", "rope.scaling.yarn_attn_factor"


def load(weights: Weights) -> Network:
    settings = weights.settings
    shape, dense = LatentShape.read(settings), settings.count("leading_dense_block_count", 0, least=0)
    rotary, multiplier = Rotary.load(weights, shape.rope, "normal"), settings.optional_number(LOG_MULTIPLIER)
    # With a multiplier, YaRN's gain moves from the rotated elements to the whole score.
    stretch = max(-math.log(rotary.options["freq_scale"]), 0.0)
    if multiplier and rotary.options.get("ext_factor") and not settings.get(GAIN):
        rotary = rotary.changed(attn_factor=rotary.options["attn_factor"] / (1 + 0.1 * stretch))
    scale = (1 + multiplier * stretch) ** 2 / math.sqrt(shape.plain + shape.rope)
    settings.expect("attention.scale", scale)

    def layer(weights: Weights, name: str) -> DecoderLayer:
        attention = LatentAttention.load(weights, name, weights.width, shape, rotary, scale)
        mlp = GatedMlp.load(weights, name) if weights.index < dense else Mixture.load_grouped(weights, name)
        return DecoderLayer.load(weights, name, attention, mlp)

    return decoder(weights, layer, nextn=True)


def _rope(config: Settings, size: int) -> dict[str, Any]:
    scaling = mapping.rope_section(config)
    kind = mapping.rope_type(scaling, "linear", "yarn")
    scaling.choice("partial_rotary_factor", 1)
    settings, _ = mapping.rope(config, size)
    if kind != "default" and (whole := scaling.optional_number("mscale_all_dim")):
        settings[LOG_MULTIPLIER] = 0.1 * whole
        if kind == "yarn" and (rotated := scaling.optional_number("mscale")) != whole:
            step = 0.1 * max(math.log(scaling.number("factor")), 0.0)
            settings.setdefault(GAIN, (1 + step * rotated) / (1 + step * whole) if rotated else 1 + step)
    return settings


def _routing(config: Settings, v3: bool) -> dict[str, Any]:
    config.choice("scoring_func", "sigmoid" if v3 else "softmax")
    method = config.choice("topk_method", *(["noaux_tc"] if v3 else ["greedy", "group_limited_greedy"]))
    if not v3:  # DeepSeek's code, transformers and llama.cpp each do something different with it
        config.choice("norm_topk_prob", False)
    experts = config.count("n_routed_experts", 256 if v3 else 64, most=MAX_EXPERTS)
    groups = 1 if method == "greedy" else config.count("n_group", 8 if v3 else None)
    return {
        "expert_count": experts,
        "expert_used_count": config.count("num_experts_per_tok", 8 if v3 else None, most=experts),
        "expert_shared_count": config.count("n_shared_experts", 1 if v3 else 2, least=0),
        "expert_feed_forward_length": config.count("moe_intermediate_size", 2048 if v3 else 1407),
        "expert_group_count": groups,
        "expert_group_used_count": config.count("topk_group", 4 if v3 else None, most=groups) if groups > 1 else 1,
        "expert_gating_func": SIGMOID if v3 else SOFTMAX,
        "expert_weights_norm": config.flag("norm_topk_prob", v3),
        "expert_weights_scale": config.number("routed_scaling_factor", 2.5 if v3 else 1.0),
    }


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


def map_checkpoint(config: Settings) -> CheckpointMapping:
    model, hidden = DecoderMapper.read(config), config.count("intermediate_size")
    v3 = config.get("model_type") == "deepseek_v3"
    config.choice("hidden_act", "silu", "swish")
    for key, only in {"attention_bias": False, "mlp_bias": False, "moe_layer_freq": 1, "rope_interleave": True}.items():
        config.choice(key, only)
    shape = LatentShape(
        model.heads,
        config.count("q_lora_rank", 0 if "q_lora_rank" in config.values else 1536, least=0),  # a null means none
        config.count("kv_lora_rank", 512),
        config.count("qk_nope_head_dim", 128),
        config.count("qk_rope_head_dim", 64, most=mapping.MAX_HEAD_SIZE),
        config.count("v_head_dim", 128),
    )
    dense = config.count("first_k_dense_replace", 3 if v3 else 0, least=0)
    settings = {
        **model.settings(context=4096 if v3 else 2048),
        "feed_forward_length": hidden,
        "leading_dense_block_count": dense,
        "attention.head_count_kv": 1,
        "attention.q_lora_rank": shape.query_rank,
        "attention.kv_lora_rank": shape.rank,
        "attention.key_length": shape.rank + shape.rope,
        "attention.value_length": shape.rank,
        "attention.key_length_mla": shape.plain + shape.rope,
        "attention.value_length_mla": shape.value,
        **_rope(config, shape.rope),
        **_routing(config, v3),
    }
    experts, narrow, shared = (settings[f"expert_{key}"] for key in ("count", "feed_forward_length", "shared_count"))
    mixture = model.experts(experts, narrow)
    if shared:
        mixture += model.mlp(shared * narrow, "mlp.shared_experts", suffix="_shexp")
    if v3:
        mixture.append(TensorRule("exp_probs_b.bias", "mlp.gate.e_score_correction_bias", (experts,)))
    weights, attention = model.outer_weights(), model.norms() + _attention(shape, model.width)
    for index in range(model.depth):
        weights += in_layer(index, attention + (model.mlp(hidden) if index < dense else mixture))
    extra = config.count("num_nextn_predict_layers", config.get("num_mtp_layers", int(v3)), most=MAX_LAYERS, least=0)
    predictors = [f"model.layers.{model.depth + number}.*" for number in range(extra)]
    layer = attention + (model.mlp(hidden) if model.depth < dense else mixture) + _nextn_weights(model)
    nextn = CheckpointMapping({"block_count": model.depth + 1, "nextn_predict_layers": 1}, in_layer(model.depth, layer))
    return CheckpointMapping(settings, weights, ignored=predictors, nextn=nextn if extra else None)


_CLASSES = {"DeepseekV2ForCausalLM": "deepseek_v2", "DeepseekV3ForCausalLM": "deepseek_v3"}
ARCHITECTURE = Architecture("deepseek2", _CLASSES, map_checkpoint)
