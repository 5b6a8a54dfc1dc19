"""Qwen3-Next: Qwen 3.5 with experts, but for the order of the rows in DeltaNet's matrices."""

from ggjit.models import qwen35, qwen35moe
from ggjit.nn.delta_net import grouped_delta_weights
from ggjit.nn.experts import or_dense
from ggjit.runtime.model_loader import Weights
from ggjit.runtime.network import Network
from ggjit.weights.mapping import Architecture, CheckpointMapping, Settings

_DEFAULTS = {"vocab_size": 151936, "hidden_size": 2048, "num_hidden_layers": 48, "num_key_value_heads": 2}


def load(weights: Weights) -> Network:
    return qwen35.load(weights, or_dense(qwen35moe.load_mixture), grouped=True)


def map_checkpoint(config: Settings) -> CheckpointMapping:
    model = qwen35.text_model(config, {**_DEFAULTS, "num_experts": 512, "num_experts_per_tok": 10})
    settings, mlp = qwen35moe.map_mixture(model)
    settings["expert_weights_norm"] = config.flag("norm_topk_prob", True)
    return model.with_dense_layers(qwen35.map_layers(model, settings, mlp, grouped_delta_weights), 5632)


ARCHITECTURE = Architecture("qwen3next", {"Qwen3NextForCausalLM": "qwen3_next"}, map_checkpoint)
