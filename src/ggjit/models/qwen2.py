"""Qwen1.5, Qwen2, Qwen2.5 and QwQ: queries, keys and values have biases."""

from functools import partial

from ggjit.models import qwen
from ggjit.nn.decoder_config import DecoderConfig
from ggjit.runtime.model_loader import Weights
from ggjit.runtime.network import Network
from ggjit.weights.mapping import Architecture, CheckpointMapping, Config


def load(weights: Weights) -> Network:
    return qwen.network(weights, head_norms=False)


def _translate(config: Config) -> CheckpointMapping:
    model = DecoderConfig.read(config)
    return qwen.dense_translation(model, partial(model.attention, bias=True, output_bias=False))


CHECKPOINT = Architecture("qwen2", {"Qwen2ForCausalLM": "qwen2"}, _translate)
