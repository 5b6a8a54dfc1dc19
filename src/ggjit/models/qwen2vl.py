"""The text model of Qwen2-VL and Qwen2.5-VL. It is Qwen2, since a text has one position in all of RoPE's sections."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from ggjit.models import qwen2
from ggjit.weights import mapping
from ggjit.weights.decoder_mapper import DecoderMapper
from ggjit.weights.mapping import Architecture, CheckpointMapping, Settings

load = qwen2.load

_DEFAULTS = {"num_key_value_heads": 8, "rms_norm_eps": 1e-5, "rope_theta": 1e6, "max_window_layers": 80}


def text_model(whole: Settings, defaults: Mapping[str, Any], **changes: Any) -> DecoderMapper:
    """`changes` are made to the config, whatever it says."""
    model = DecoderMapper.of_text(whole, defaults)
    rope = {
        key: "default" if value == "mrope" else value
        for key, value in mapping.rope_section(model.config).values.items()
    }
    tied = any(each.flag("tie_word_embeddings") for each in (whole, mapping.text_config(whole)))
    values = {**model.config.values, **changes, "rope_scaling": rope, "tie_word_embeddings": tied}
    return replace(model, config=replace(model.config, values=values))


def without_vision(model: DecoderMapper, text: CheckpointMapping, sections: list[int]) -> CheckpointMapping:
    """Passes over the vision tower, and adds the sections that llama.cpp needs. `sections` is their default."""
    settings = {**text.settings, **mapping.mrope_sections(model.config, sections)}
    return replace(text, settings=settings, ignored=["visual.*", "*.visual.*"])


def map_checkpoint(whole: Settings) -> CheckpointMapping:
    model = text_model(whole, _DEFAULTS)
    return without_vision(model, qwen2.map_checkpoint(model.config), [16, 24, 24])


_CLASSES = {"Qwen2VLForConditionalGeneration": "qwen2_vl", "Qwen2_5_VLForConditionalGeneration": "qwen2_5_vl"}
ARCHITECTURE = Architecture("qwen2vl", _CLASSES, map_checkpoint)
