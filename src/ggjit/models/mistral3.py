"""Mistral Small 3, Ministral 3 and Devstral 2: Llama, with queries that grow slowly with their position."""

import math
from dataclasses import replace
from typing import Any

from ggjit.models import llama, mistral4
from ggjit.nn.attention import Attention, AttentionShape
from ggjit.nn.decoder import DecoderLayer, decoder
from ggjit.nn.latent_attention import GAIN, LOG_MULTIPLIER
from ggjit.nn.rotary import Rotary
from ggjit.nn.sliding_window import layer_windows
from ggjit.runtime.model_loader import Weights, original_context
from ggjit.runtime.network import Network
from ggjit.weights import mapping
from ggjit.weights.decoder_mapper import DecoderMapper
from ggjit.weights.mapping import Architecture, CheckpointMapping, Settings

_BETA = "attention.temperature_scale"


def load(weights: Weights) -> Network:
    settings, width = weights.settings, weights.width
    shape, windows = AttentionShape.read(settings, width), layer_windows(weights, 0, 0)
    rotary, beta = Rotary.load(weights, shape.size, "normal"), settings.optional_number(_BETA)
    temperature = (beta, original_context(settings), 0) if beta else None
    multiplier = settings.optional_number(LOG_MULTIPLIER)
    if multiplier and "ext_factor" in rotary.options and not settings.get(GAIN):
        divisor = 1 + 0.1 * multiplier * max(-math.log(rotary.options["freq_scale"]), 0)
        rotary = rotary.changed(attn_factor=rotary.options["attn_factor"] / divisor)

    def layer(weights: Weights, name: str) -> DecoderLayer:
        attention = Attention.load(weights, name, width, shape, rotary, window=windows[name], temperature=temperature)
        return DecoderLayer.load(weights, name, attention, llama.load_mlp(weights, name))

    return decoder(weights, layer)


_MINISTRAL3 = {"head_dim": 128, "max_position_embeddings": 262_144, "rms_norm_eps": 1e-5, "sliding_window": None}
_YARN = {
    "rope_type": "yarn",
    "rope_theta": 1e6,
    "factor": 16.0,
    "original_max_position_embeddings": 16384,
    "mscale": 1.0,
    "mscale_all_dim": 1.0,
    "llama_4_scaling_beta": 0.1,
}


def map_checkpoint(whole: Settings) -> CheckpointMapping:
    text = mapping.text_config(whole)
    if text.get("model_type") == "mistral4":
        return mistral4.map_checkpoint(whole)
    kind = text.choice("model_type", "mistral", "ministral3", "ministral", "llama")
    defaults: dict[str, Any] = {"model_type": kind} | ({} if kind == "llama" else {"num_key_value_heads": 8})
    if kind == "ministral3":
        defaults |= _MINISTRAL3 | ({} if mapping.rope_section(text).values else {"rope_scaling": _YARN})
    config = DecoderMapper.of_text(whole, defaults, tied=text is not whole).config
    plain = llama.map_checkpoint(config)
    settings, rope = dict(plain.settings), mapping.rope_section(config)
    if kind == "ministral3" and (beta := rope.optional_number("llama_4_scaling_beta")):
        settings |= {
            _BETA: beta,
            "rope.scaling.original_context_length": rope.count("original_max_position_embeddings"),
        }
    if GAIN in settings and (step := 0.1 * math.log(settings["rope.scaling.factor"])) > 0:
        settings[LOG_MULTIPLIER] = max((1 + step) / settings[GAIN] - 1, 0) / step  # llama.cpp reads only this
    return replace(plain, settings=settings, ignored=["*vision_tower.*", "*multi_modal_projector.*"])


_CLASSES = {"Ministral3ForCausalLM": "ministral3", "Mistral3ForConditionalGeneration": "mistral3"}
ARCHITECTURE = Architecture("mistral3", _CLASSES, map_checkpoint)
