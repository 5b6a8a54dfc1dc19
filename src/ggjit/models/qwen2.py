"""Qwen1.5, Qwen2, Qwen2.5 and QwQ: queries, keys and values have biases."""

from functools import partial

from ggjit.models import qwen
from ggjit.models.mapping import CheckpointMapping, Config, Translation
from ggjit.models.network import Network
from ggjit.models.outline import Outline
from ggjit.models.weights import Weights


def load(weights: Weights) -> Network:
    return qwen.network(weights, head_norms=False)


def _translate(config: Config) -> Translation:
    model = Outline.read(config)
    return qwen.dense_translation(model, partial(model.attention, bias=True, output_bias=False))


CHECKPOINT = CheckpointMapping("qwen2", {"Qwen2ForCausalLM": "qwen2"}, _translate)
