"""DeepSeek-V2, V2-Lite and V3: latent attention, and routed experts beside shared ones after a few dense layers."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Any

from ggjit import ops
from ggjit.nn.decoder import DecoderLayer, Map, decoder
from ggjit.nn.decoder_config import DecoderConfig
from ggjit.nn.experts import MAX_EXPERTS, Experts, ExpertShape, Mixture
from ggjit.nn.latent_attention import LatentAttention, LatentShape
from ggjit.nn.linear import GatedMlp, Linear, Norm
from ggjit.nn.rotary import Rotary
from ggjit.ops import Tensor
from ggjit.ops.expert_groups import within_best_groups
from ggjit.ops.routing import picked
from ggjit.runtime.model_loader import Weights
from ggjit.runtime.network import Network
from ggjit.weights import mapping
from ggjit.weights.mapping import MAX_LAYERS, Architecture, CheckpointMapping, Config, Weight

UNSET, SOFTMAX, SIGMOID = range(3)  # GGUF's numbers for gating functions
LOG_MULTIPLIER, GAIN = "rope.scaling.yarn_log_multiplier", "rope.scaling.yarn_attn_factor"


@dataclass(frozen=True)
class GroupRouter:
    """V2 takes a softmax and judges a group by its best expert; V3 takes sigmoids and judges by the best two."""

    scores: Linear
    bias: Tensor | None  # sways the choice, but not the shares
    sigmoid: bool
    groups: int
    groups_used: int
    used: int
    normalized: bool
    scale: float

    @staticmethod
    def load(weights: Weights, layer: str, width: int, shape: ExpertShape) -> GroupRouter:
        settings, name = weights.settings, f"{layer}.exp_probs_b.bias"
        bias = weights.vector(name, shape.count) if name in weights else None
        gating = settings.choice("expert_gating_func", UNSET, SOFTMAX, SIGMOID)
        sigmoid = gating == SIGMOID or (gating == UNSET and bias is not None)  # only such models have the bias
        groups = settings.count("expert_group_count", 1, least=0) or 1
        if shape.count % groups or (sigmoid and 1 < groups == shape.count):
            raise settings.invalid("expert_group_count", groups, f"a count of equal groups of {shape.count} experts")
        fewest = -(-shape.used * groups // shape.count)
        return GroupRouter(
            Linear.load(weights, f"{layer}.ffn_gate_inp", shape.count, width),
            bias,
            sigmoid,
            groups,
            settings.count("expert_group_used_count", most=groups, least=fewest) if groups > 1 else 1,
            shape.used,
            settings.flag("expert_weights_norm"),
            _optional(settings, "expert_weights_scale") or 1.0,
        )

    def __call__(self, x: Tensor) -> tuple[Tensor, Tensor]:
        scores = (ops.sigmoid if self.sigmoid else ops.soft_max)(self.scores(x))  # (tokens, experts)
        choice = scores if self.bias is None else scores + self.bias
        if self.groups_used < self.groups:
            choice = within_best_groups(choice, self.groups, self.groups_used, best_two=self.sigmoid)
        ids = ops.top_k(choice, self.used)
        shares = picked(scores, ids)
        return ids, (shares / (ops.sum_rows(shares) + 1e-20) if self.normalized else shares) * self.scale


def load(weights: Weights) -> Network:
    settings = weights.settings
    width, eps = settings.count("embedding_length"), settings.number("attention.layer_norm_rms_epsilon")
    shape, dense = LatentShape.read(settings), settings.count("leading_dense_block_count", 0, least=0)
    rotary, multiplier = Rotary.load(weights, shape.rope, "normal"), _optional(settings, LOG_MULTIPLIER)
    # With a multiplier, YaRN's gain moves from the rotated elements to the whole score.
    stretch = max(-math.log(rotary.options["freq_scale"]), 0.0)
    if multiplier and rotary.options.get("ext_factor") and not settings.get(GAIN):
        rotary = rotary.changed(attn_factor=rotary.options["attn_factor"] / (1 + 0.1 * stretch))
    scale = (1 + multiplier * stretch) ** 2 / math.sqrt(shape.plain + shape.rope)

    def mixture(name: str) -> Map:
        experts = ExpertShape.read(settings)
        routed = Mixture(GroupRouter.load(weights, name, width, experts), Experts.load(weights, name, width, experts))
        if not (count := settings.count("expert_shared_count", least=0)):
            return routed
        shared = GatedMlp.load(weights, name, width, count * experts.hidden, suffix="_shexp")
        return lambda x: routed(x) + shared(x)

    def layer(number: int, name: str) -> DecoderLayer:
        return DecoderLayer(
            Norm.load(weights, f"{name}.attn_norm", width, eps),
            LatentAttention.load(weights, name, width, shape, rotary, scale),
            Norm.load(weights, f"{name}.ffn_norm", width, eps),
            GatedMlp.load(weights, name, width, settings.count("feed_forward_length"))
            if number < dense
            else mixture(name),
        )

    return decoder(weights, width, eps, [layer(*each) for each in enumerate(weights.layer_names())])


def _optional(config: Config, key: str) -> float:
    return config.number(key) if config.get(key) else 0.0


def _rope(config: Config, size: int) -> dict[str, Any]:
    scaling = mapping.rope_section(config)
    kind = scaling.choice("rope_type" if scaling.get("rope_type") else "type", "default", "linear", "yarn")
    scaling.choice("partial_rotary_factor", 1)
    settings, _ = mapping.rope(config, size)
    if kind != "default" and (whole := _optional(scaling, "mscale_all_dim")):
        settings[LOG_MULTIPLIER] = 0.1 * whole
        if kind == "yarn" and (rotated := _optional(scaling, "mscale")) != whole:
            step = 0.1 * max(math.log(scaling.number("factor")), 0.0)
            settings.setdefault(GAIN, (1 + step * rotated) / (1 + step * whole) if rotated else 1 + step)
    return settings


def _routing(config: Config, v3: bool) -> dict[str, Any]:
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


def _attention(shape: LatentShape, width: int, name: str, source: str) -> list[Weight]:
    queries, expansion = shape.heads * (shape.plain + shape.rope), shape.heads * (shape.plain + shape.value)
    weights = [
        Weight(f"{name}_kv_a_mqa.weight", f"{source}.kv_a_proj_with_mqa.weight", (shape.rank + shape.rope, width)),
        Weight(f"{name}_kv_a_norm.weight", f"{source}.kv_a_layernorm.weight", (shape.rank,)),
        Weight(
            f"{name}_k_b.weight",
            f"{source}.kv_b_proj.weight",
            (expansion, shape.rank),
            lambda x: ops.cont(shape.split(x)[0]),
        ),
        Weight(
            f"{name}_v_b.weight", f"{source}.kv_b_proj.weight", (expansion, shape.rank), lambda x: shape.split(x)[1]
        ),
        Weight(f"{name}_output.weight", f"{source}.o_proj.weight", (width, shape.heads * shape.value)),
    ]
    if not (rank := shape.query_rank):
        return [*weights, Weight(f"{name}_q.weight", f"{source}.q_proj.weight", (queries, width))]
    return [
        *weights,
        Weight(f"{name}_q_a.weight", f"{source}.q_a_proj.weight", (rank, width)),
        Weight(f"{name}_q_a_norm.weight", f"{source}.q_a_layernorm.weight", (rank,)),
        Weight(f"{name}_q_b.weight", f"{source}.q_b_proj.weight", (queries, rank)),
    ]


def _translate(config: Config) -> CheckpointMapping:
    model, hidden = DecoderConfig.read(config), config.count("intermediate_size")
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
    weights = model.ends()
    for number, (block, layer) in enumerate(model.layers()):
        mlp = f"{layer}.mlp"
        weights += [*model.norms(block, layer), *_attention(shape, model.width, f"{block}.attn", f"{layer}.self_attn")]
        if number < dense:
            weights += model.mlp(block, mlp, hidden)
            continue
        weights.append(Weight(f"{block}.ffn_gate_inp.weight", f"{mlp}.gate.weight", (experts, model.width)))
        weights += model.experts(block, f"{mlp}.experts", experts, narrow)
        if shared:
            weights += model.mlp(block, f"{mlp}.shared_experts", shared * narrow, suffix="_shexp")
        if v3:
            weights.append(Weight(f"{block}.exp_probs_b.bias", f"{mlp}.gate.e_score_correction_bias", (experts,)))
    extra = config.count("num_nextn_predict_layers", config.get("num_mtp_layers", int(v3)), most=MAX_LAYERS, least=0)
    predictors = [f"model.layers.{model.depth + number}.*" for number in range(extra)]
    return CheckpointMapping(settings, weights, ignored=["*.rotary_emb.inv_freq", *predictors])


_CLASSES = {"DeepseekV2ForCausalLM": "deepseek_v2", "DeepseekV3ForCausalLM": "deepseek_v3"}
CHECKPOINT = Architecture("deepseek2", _CLASSES, _translate)
