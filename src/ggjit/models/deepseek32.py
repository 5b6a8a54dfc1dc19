"""DeepSeek-V3.2: V3 with sparse attention, in which an indexer picks the keys that each token reads."""

from collections.abc import Sequence
from dataclasses import replace

from ggjit.models import deepseek2
from ggjit.nn import latent_mapper
from ggjit.nn.decoder import DecoderLayer, decoder
from ggjit.nn.indexer import Indexer, earlier_picks
from ggjit.nn.latent_attention import LatentAttention, Picker
from ggjit.runtime.model_loader import Weights
from ggjit.runtime.network import Network
from ggjit.weights.decoder_mapper import DecoderMapper
from ggjit.weights.mapping import MAX_LAYERS, Architecture, CheckpointMapping, Settings, TensorRule, linear


def load(weights: Weights, rope_mode: str = "neox", shares: Sequence[int] = ()) -> Network:
    """`rope_mode` is the indexer's. The layers in `shares` have no indexer, and use the picks of the layer before."""

    def layer(weights: Weights, name: str) -> DecoderLayer:
        attention, rank = LatentAttention.load(weights, name), weights.settings.count("attention.q_lora_rank")
        pick: Picker | None = None
        if weights.index in shares:
            pick = earlier_picks
            weights.pass_over(f"{name}.indexer.")
        elif f"{name}.nextn.eh_proj.weight" not in weights or f"{name}.indexer.attn_k.weight" in weights:
            assert attention.rotary
            pick = Indexer.load(
                weights, name, rank, attention.rotary.changed(mode=rope_mode), weights.index + 1 in shares
            )
        return deepseek2.load_layer(weights, name, replace(attention, pick=pick))

    return decoder(weights, layer, nextn=True)


def map_sparse(model: DecoderMapper, shares: Sequence[int] = ()) -> CheckpointMapping:
    config, source = model.config, "self_attn.indexer"
    heads, size = config.count("index_n_heads"), config.count("index_head_dim", 128)
    if set(kinds := config.texts("layer_types", MAX_LAYERS)) - {"indexed_attention", "deepseek_sparse_attention"}:
        raise config.invalid("layer_types", kinds, "indexed_attention for every layer")
    indexer = [
        *linear("indexer.attn_q_b", f"{source}.wq_b", (heads * size, config.count("q_lora_rank"))),
        *linear("indexer.attn_k", f"{source}.wk", (size, model.width)),
        *linear("indexer.proj", f"{source}.weights_proj", (heads, model.width)),
        *(TensorRule(f"indexer.k_norm.{part}", f"{source}.k_norm.{part}", (size,)) for part in ("weight", "bias")),
    ]

    def of_layer(index: int) -> list[TensorRule]:
        """A prediction layer without an indexer reads every key."""
        return [replace(each, optional=index == model.depth) for each in indexer if index not in shares]

    plain = latent_mapper.map_layers(model, more=of_layer)
    own = {"head_count": heads, "key_length": size, "top_k": config.count("index_topk", 2048)}
    settings = {**plain.settings, **{f"attention.indexer.{key}": value for key, value in own.items()}}
    return replace(
        plain, settings=settings, ignored=[*plain.ignored, *(f"model.layers.{n}.{source}.*" for n in shares)]
    )


def map_checkpoint(config: Settings) -> CheckpointMapping:
    config.choice("indexer_rope_interleave", False)
    defaults = {**latent_mapper.V3, "max_position_embeddings": 163_840, "index_n_heads": 64}
    return map_sparse(latent_mapper.read(config, defaults))


ARCHITECTURE = Architecture("deepseek32", {"DeepseekV32ForCausalLM": "deepseek_v32"}, map_checkpoint)
