"""Qwen3: Qwen2 with an RMS norm on each head of queries and of keys."""

from ggjit.models import qwen2
from ggjit.runtime.model_loader import Weights
from ggjit.runtime.network import Network
from ggjit.weights.decoder_mapper import DecoderMapper
from ggjit.weights.mapping import (
    Architecture,
    CheckpointMapping,
    Settings,
)


def load(weights: Weights) -> Network:
    return qwen2.load(weights, head_norms=True)


def map_checkpoint(config: Settings) -> CheckpointMapping:
    model, bias = DecoderMapper.read(config, head=128), config.flag("attention_bias")
    return qwen2.map_dense(model, model.attention(bias, bias) + model.head_norms())


ARCHITECTURE = Architecture("qwen3", {"Qwen3ForCausalLM": "qwen3"}, map_checkpoint)
