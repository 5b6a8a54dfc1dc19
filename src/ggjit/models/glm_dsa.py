"""GLM-5: DeepSeek-V3.2, where the indexer rotates neighbours and a layer may share the picks of the layer before."""

from dataclasses import replace

from ggjit.models import deepseek2, deepseek32
from ggjit.nn import latent_mapper
from ggjit.runtime.model_loader import Weights
from ggjit.runtime.network import Network
from ggjit.weights.mapping import MAX_LAYERS, Architecture, CheckpointMapping, Settings

_TYPES = "attention.indexer.types"  # for each layer, whether it has an indexer


def _periodic(depth: int, period: int, offset: int) -> list[bool]:
    return [max(index - offset + 1, 0) % period == 0 for index in range(depth)]


def _sharing(settings: Settings, key: str, own: object, depth: int) -> list[int]:
    if not isinstance(own, list) or len(own) != depth or not own[0] or any(each not in (0, 1) for each in own):
        raise settings.invalid(key, settings.get(key), f"a type for each of {depth} layers, of which the first is full")
    return [index for index, each in enumerate(own) if not each]


def load(weights: Weights) -> Network:
    settings, depth = weights.settings, len(weights.split.layers)
    # Early files lack the key. As in llama.cpp, GLM-5.2 is known by its context.
    own = settings.get(_TYPES, _periodic(depth, 4 if weights.trained_context >= 1 << 20 else 1, 3))
    own = own if isinstance(own, list) else [own] * depth
    return deepseek32.load(weights, "normal", _sharing(settings, _TYPES, own, depth))


def map_checkpoint(whole: Settings) -> CheckpointMapping:
    whole.choice("indexer_rope_interleave", True)
    model = latent_mapper.read(whole, {**deepseek2.GLM, "q_lora_rank": 2048, "index_n_heads": 32})
    config, key = model.config, "indexer_types" if whole.get("indexer_types") else "index_topk_pattern"
    if kinds := config.texts(key, MAX_LAYERS):
        names = {"full": True, "F": True, "shared": False, "S": False}
        own: list[bool | None] = [names.get(each) for each in (kinds[0] if isinstance(config.get(key), str) else kinds)]
    else:
        key, period = "index_skip_topk_offset", max(config.count("index_topk_freq", 1, least=0), 1)
        own = [*_periodic(model.depth, period, config.count(key, 2, least=0))]
    sparse = deepseek32.map_sparse(model, _sharing(config, key, own, model.depth))
    return replace(sparse, settings={**sparse.settings, _TYPES: own})


ARCHITECTURE = Architecture("glm-dsa", {"GlmMoeDsaForCausalLM": "glm_moe_dsa"}, map_checkpoint)
