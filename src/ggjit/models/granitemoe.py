"""Granite with a mixture of experts, and perhaps a shared expert."""

from dataclasses import replace
from typing import Any

from ggjit.models import granite
from ggjit.models.granite import load as load
from ggjit.weights.decoder_mapper import MAX_EXPERTS, DecoderMapper
from ggjit.weights.mapping import Architecture, CheckpointMapping, Settings, TensorRule


def _joined_mlp(ending: str, source: str, width: int, hidden: int, *count: int) -> list[TensorRule]:
    """The rules for an MLP, or for `count` of them, whose gate and up are one matrix."""
    both, shape = f"{source}.input_linear.weight", (*count, 2 * hidden, width)
    return [
        TensorRule(f"ffn_gate{ending}.weight", both, shape, lambda x: x[..., :hidden, :]),
        TensorRule(f"ffn_up{ending}.weight", both, shape, lambda x: x[..., hidden:, :]),
        TensorRule(f"ffn_down{ending}.weight", f"{source}.output_linear.weight", (*count, width, hidden)),
    ]


def map_mlp(model: DecoderMapper, count: int, shared: int) -> tuple[dict[str, Any], list[TensorRule]]:
    """The settings and rules for `count` experts and a shared one of that size, which with no others is the MLP."""
    config, width = model.config, model.width
    if not count:
        return {"feed_forward_length": shared}, _joined_mlp("", "shared_mlp", width, shared)
    hidden = config.count("intermediate_size", 11008)
    settings = {
        "feed_forward_length": hidden,
        "expert_count": count,
        "expert_used_count": config.count("num_experts_per_tok", 2, most=count),
        "expert_shared_feed_forward_length": shared,
    }
    router, *newer = model.experts(count, hidden, "block_sparse_moe")
    rules = [replace(router, source=f"block_sparse_moe.{name}.weight") for name in ("router.layer", "router")]
    rules += _joined_mlp("_exps", "block_sparse_moe", width, hidden, count) + newer
    return settings, rules + (_joined_mlp("_shexp", "shared_mlp", width, shared) if shared else [])


def map_checkpoint(config: Settings) -> CheckpointMapping:
    model, count = DecoderMapper.read(config), config.count("num_local_experts", 8, most=MAX_EXPERTS)
    shares = config.get("model_type") == "granitemoeshared"
    shared = config.count("shared_intermediate_size", 0, least=0) if shares else 0
    return granite.map_layers(model, *map_mlp(model, count, shared))


_CLASSES = {"GraniteMoeForCausalLM": "granitemoe", "GraniteMoeSharedForCausalLM": "granitemoeshared"}
ARCHITECTURE = Architecture("granitemoe", _CLASSES, map_checkpoint)
