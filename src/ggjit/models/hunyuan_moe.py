"""Hunyuan-A13B: Hunyuan with experts, and beside them a shared one."""

from dataclasses import replace
from functools import partial

from ggjit.models import hunyuan_dense
from ggjit.nn.experts import Mixture
from ggjit.runtime.model_loader import Weights
from ggjit.runtime.network import Network
from ggjit.weights.decoder_mapper import MAX_EXPERTS, DecoderMapper
from ggjit.weights.mapping import Architecture, CheckpointMapping, Settings


def load(weights: Weights) -> Network:
    shared = weights.settings.count("expert_shared_feed_forward_length", weights.settings.get("feed_forward_length"))
    return hunyuan_dense.load(weights, partial(Mixture.load, shared=shared))


def _in_all_layers(config: Settings, key: str, default: int, most: int = MAX_EXPERTS) -> int:
    """A count that the config may list for each layer."""
    value = config.get(key, default)
    agrees = isinstance(value, list) and value and value.count(value[0]) == len(value)
    return Settings({key: value[0] if agrees else value}, config.origin).count(key, most=most)


def map_checkpoint(config: Settings) -> CheckpointMapping:
    model, hidden = DecoderMapper.read(config), config.count("intermediate_size")
    experts = _in_all_layers(config, "num_experts", config.get("num_local_experts", 1))
    settings = {
        "expert_count": experts,
        "expert_used_count": _in_all_layers(config, "moe_topk", config.get("num_experts_per_tok", 1), experts),
        "expert_feed_forward_length": hidden,
        "expert_shared_feed_forward_length": hidden,
    }
    router, *routed = model.experts(experts, hidden)
    mlp = [replace(router, source="mlp.gate.wg.weight"), *routed, *model.mlp(hidden, "mlp.shared_mlp", suffix="_shexp")]
    return hunyuan_dense.map_layers(model, settings, mlp)


_CLASSES = {"HunYuanMoEV1ForCausalLM": "hunyuan_v1_moe"}
ARCHITECTURE = Architecture("hunyuan-moe", _CLASSES, map_checkpoint)
