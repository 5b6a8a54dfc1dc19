"""The text model of Qwen3-VL, which is Qwen3."""

from dataclasses import replace

from ggjit.models import qwen2vl, qwen3
from ggjit.weights.mapping import Architecture, CheckpointMapping, Settings

load = qwen3.load

SECTIONS = [24, 20, 20]
DEFAULTS = {"max_position_embeddings": 128_000, "rope_theta": 500_000.0}


def map_checkpoint(whole: Settings) -> CheckpointMapping:
    model = qwen2vl.text_model(whole, DEFAULTS | {"num_key_value_heads": 32, "head_dim": 128}, use_sliding_window=False)
    return with_deepstack(whole, qwen2vl.without_vision(model, qwen3.map_checkpoint(model.config), SECTIONS))


def deepstack_layers(whole: Settings) -> list[int]:
    """The tower's blocks whose outputs are added to those of the first layers."""
    vision, key = whole.section("vision_config"), "deepstack_visual_indexes"
    layers = vision.get(key, [8, 16, 24])
    if not isinstance(layers, list) or not all(type(each) is int for each in layers):
        raise vision.invalid(key, layers, "a list of integers")
    return [each for each in layers if 0 <= each < vision.count("depth", 27)]


def with_deepstack(whole: Settings, text: CheckpointMapping) -> CheckpointMapping:
    """llama.cpp sizes its input by this key."""
    return replace(text, settings={**text.settings, "n_deepstack_layers": len(deepstack_layers(whole))})


ARCHITECTURE = Architecture("qwen3vl", {"Qwen3VLForConditionalGeneration": "qwen3_vl"}, map_checkpoint)
