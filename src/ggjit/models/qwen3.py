"""Qwen3: each head of queries and of keys is normalized."""

from functools import partial

from ggjit.models import qwen
from ggjit.nn.decoder_config import DecoderConfig
from ggjit.runtime.model_loader import Weights
from ggjit.runtime.network import Network
from ggjit.weights.mapping import Architecture, CheckpointMapping, Config


def load(weights: Weights) -> Network:
    return qwen.network(weights, head_norms=True)


def _translate(config: Config) -> CheckpointMapping:
    model = DecoderConfig.read(config, head=128)
    return qwen.dense_translation(model, partial(qwen.normed_attention, model))


CHECKPOINT = Architecture("qwen3", {"Qwen3ForCausalLM": "qwen3"}, _translate)
