"""The text model of Qwen3-VL, which is Qwen3."""

from ggjit.models import qwen2vl, qwen3
from ggjit.weights.mapping import Architecture, CheckpointMapping, Settings

load = qwen3.load

SECTIONS = [24, 20, 20]
DEFAULTS = {"max_position_embeddings": 128_000, "rope_theta": 500_000.0}


def map_checkpoint(whole: Settings) -> CheckpointMapping:
    model = qwen2vl.text_model(whole, DEFAULTS | {"num_key_value_heads": 32, "head_dim": 128}, use_sliding_window=False)
    return qwen2vl.without_vision(model, qwen3.map_checkpoint(model.config), SECTIONS)


ARCHITECTURE = Architecture("qwen3vl", {"Qwen3VLForConditionalGeneration": "qwen3_vl"}, map_checkpoint)
