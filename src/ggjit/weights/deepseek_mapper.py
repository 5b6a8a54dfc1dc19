"""Maps the layers that DeepSeek's checkpoints and GLM's have in common: a few dense MLPs, then experts, then MTP."""

from collections.abc import Callable, Mapping
from typing import Any

from ggjit.weights.decoder_mapper import MAX_EXPERTS, DecoderMapper
from ggjit.weights.mapping import MAX_LAYERS, CheckpointMapping, Settings, TensorRule, in_layer, linear

UNSET, SOFTMAX, SIGMOID = range(3)  # GGUF's numbers for gating functions


def _routing(config: Settings, sigmoid: bool) -> dict[str, Any]:
    config.choice("scoring_func", "sigmoid" if sigmoid else "softmax")
    method = config.choice("topk_method", *(["noaux_tc"] if sigmoid else ["greedy", "group_limited_greedy"]))
    experts = config.count("n_routed_experts", most=MAX_EXPERTS)
    groups = 1 if method == "greedy" else config.count("n_group")
    return {
        "expert_count": experts,
        "expert_used_count": config.count("num_experts_per_tok", most=experts),
        "expert_shared_count": config.count("n_shared_experts", least=0),
        "expert_feed_forward_length": config.count("moe_intermediate_size"),
        "expert_group_count": groups,
        "expert_group_used_count": config.count("topk_group", most=groups) if groups > 1 else 1,
        "expert_gating_func": SIGMOID if sigmoid else SOFTMAX,
        "expert_weights_norm": config.flag("norm_topk_prob", sigmoid),
        "expert_weights_scale": config.number("routed_scaling_factor", 1.0),
    }


def _dense_layers(model: DecoderMapper) -> list[bool]:
    """Whether each layer has a plain MLP. The prediction layer comes last."""
    config = model.config
    if not (kinds := config.texts("mlp_layer_types", MAX_LAYERS)):
        first = config.count("first_k_dense_replace", 0, least=0)
        return [index < first for index in range(model.depth + 1)]
    if len(kinds) != model.depth or not set(kinds) <= {"dense", "sparse"}:
        raise config.invalid("mlp_layer_types", kinds, f"'dense' or 'sparse' for each of {model.depth} layers")
    return [*(kind == "dense" for kind in kinds), False]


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
    own: Mapping[str, Any],
    attention: list[TensorRule],
    sigmoid: bool = True,
    more: Callable[[int], list[TensorRule]] = lambda _: [],
) -> CheckpointMapping:
    """Adds the MLPs to a model's `own` settings, and its rules for attention and norms. Its config has its defaults.

    `more` gives the rules that only some layers have.
    """
    config = model.config
    config.choice("hidden_act", "silu", "swish")
    hidden, dense = config.count("intermediate_size"), _dense_layers(model)
    settings = {**own, "feed_forward_length": hidden, **_routing(config, sigmoid)}
    settings["leading_dense_block_count"] = [*dense, False].index(False)
    experts, narrow, shared = (settings[f"expert_{key}"] for key in ("count", "feed_forward_length", "shared_count"))
    mixture = model.experts(experts, narrow)
    if shared:
        mixture += model.mlp(shared * narrow, "mlp.shared_experts", suffix="_shexp")
    if sigmoid:
        mixture.append(TensorRule("exp_probs_b.bias", "mlp.gate.e_score_correction_bias", (experts,)))

    def layer(index: int, *last: TensorRule) -> list[TensorRule]:
        return in_layer(index, [*attention, *more(index), *(model.mlp(hidden) if dense[index] else mixture), *last])

    weights = model.outer_weights() + [rule for index in range(model.depth) for rule in layer(index)]
    extra = config.count("num_nextn_predict_layers", config.get("num_mtp_layers", 0), most=MAX_LAYERS, least=0)
    predictors = [f"model.layers.{model.depth + number}.*" for number in range(extra)]
    keys = {"block_count": model.depth + 1, "nextn_predict_layers": 1}
    nextn = CheckpointMapping(keys, layer(model.depth, *_nextn_weights(model))) if extra else None
    return CheckpointMapping(settings, weights, ignored=predictors, nextn=nextn)
