"""The text model of Qwen3-VL with experts, which is Qwen3-MoE."""

from dataclasses import replace

from ggjit.models import qwen2vl, qwen3moe, qwen3vl
from ggjit.weights.mapping import Architecture, CheckpointMapping, Settings, TensorRule

load = qwen3moe.load

_DEFAULTS = {
    **qwen3vl.DEFAULTS,
    "num_key_value_heads": 16,
    "intermediate_size": 5632,
    "moe_intermediate_size": 1408,
    "num_experts": 60,
    "num_experts_per_tok": 4,
}


def map_checkpoint(whole: Settings) -> CheckpointMapping:
    model = qwen2vl.text_model(whole, _DEFAULTS, use_sliding_window=False, norm_topk_prob=True)
    text = qwen3moe.map_checkpoint(model.config)
    joined = [each for each in text.weights if each.sources[0].endswith(("experts.gate_up_proj", "experts.down_proj"))]
    text = replace(text, weights=[*text.weights, *map(_transposed, joined)])
    return qwen3vl.with_deepstack(whole, qwen2vl.without_vision(model, text, qwen3vl.SECTIONS))


def _transposed(rule: TensorRule) -> TensorRule:
    """The published checkpoints store each expert as (inputs, outputs)."""
    (count, rows, columns), pick = rule.shape, rule.transform or (lambda x: x)
    return replace(rule, shape=(count, columns, rows), transform=lambda x: pick(x.permute(0, 2, 1)))


ARCHITECTURE = Architecture("qwen3vlmoe", {"Qwen3VLMoeForConditionalGeneration": "qwen3_vl_moe"}, map_checkpoint)
