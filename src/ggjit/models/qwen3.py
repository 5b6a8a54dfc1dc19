"""Qwen3: each head of queries and of keys is normalized."""

from functools import partial

from ggjit.models import qwen
from ggjit.models.mapping import CheckpointMapping, Config, Translation
from ggjit.models.network import Network
from ggjit.models.outline import Outline
from ggjit.models.weights import Weights


def load(weights: Weights) -> Network:
    return qwen.network(weights, head_norms=True)


def _translate(config: Config) -> Translation:
    model = Outline.read(config, head=128)
    return qwen.dense_translation(model, partial(qwen.normed_attention, model))


CHECKPOINT = CheckpointMapping("qwen3", {"Qwen3ForCausalLM": "qwen3"}, _translate)
