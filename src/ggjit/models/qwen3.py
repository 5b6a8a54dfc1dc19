"""Qwen3: Qwen2 with an RMS norm on each head of queries and of keys."""

from dataclasses import replace

from ggjit.models import qwen2
from ggjit.runtime.model_loader import Weights
from ggjit.runtime.network import Network
from ggjit.weights.decoder_mapper import DecoderMapper
from ggjit.weights.mapping import Architecture, CheckpointMapping, Settings, linear


def load(weights: Weights) -> Network:
    return qwen2.load(weights, head_norms=True)


def map_checkpoint(config: Settings, classifier: bool = False) -> CheckpointMapping:
    model, bias = DecoderMapper.read(config, head=128), config.flag("attention_bias")
    mapping = qwen2.map_dense(model, model.attention(bias, bias) + model.head_norms())
    head = linear("cls.output", "score", (1, model.width)) * classifier
    return replace(mapping, weights=[*mapping.weights, *head])


_CLASSES = dict.fromkeys(("Qwen3ForCausalLM", "Qwen3ForSequenceClassification"), "qwen3")
ARCHITECTURE = Architecture("qwen3", _CLASSES, map_checkpoint)
