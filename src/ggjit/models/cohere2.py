"""Command R7B and Command A: Command R with sliding layers, and without RoPE in the others."""

from ggjit.models import command_r
from ggjit.nn.sliding_window import layer_windows, periodic_settings
from ggjit.runtime.model_loader import Weights
from ggjit.runtime.network import Network
from ggjit.weights.decoder_mapper import DecoderMapper
from ggjit.weights.mapping import Architecture, CheckpointMapping, Settings

_PERIOD = 4


def load(weights: Weights) -> Network:
    return command_r.load(weights, layer_windows(weights, _PERIOD))


def map_checkpoint(whole: Settings) -> CheckpointMapping:
    model = DecoderMapper.of_text(whole, {"sliding_window": 4096}, tied=True)
    windows = periodic_settings(model.config, model.depth, model.config.count("sliding_window_pattern", _PERIOD))
    return command_r.map_layers(model, 10_000.0, windows, [])


ARCHITECTURE = Architecture("cohere2", {"Cohere2ForCausalLM": "cohere2"}, map_checkpoint)
