"""Kimi Linear: DeepSeek-V3 with no positions, and with Kimi's delta attention in most layers."""

from dataclasses import replace

from ggjit.nn import latent_mapper
from ggjit.nn.decoder import DecoderLayer, Mixer, decoder
from ggjit.nn.experts import SIGMOID, Mixture, or_dense
from ggjit.nn.kimi_delta import KimiDelta, kimi_delta_weights
from ggjit.nn.latent_attention import LatentAttention
from ggjit.nn.short_conv import tap_count
from ggjit.nn.sliding_window import sliding_layers
from ggjit.runtime.model_loader import Weights
from ggjit.runtime.network import Network
from ggjit.weights.mapping import Architecture, CheckpointMapping, Settings, TensorRule, in_layer

_DEFAULTS = {
    **latent_mapper.V3,
    "max_position_embeddings": 1048576,
    "rms_norm_eps": 1e-5,
    "q_lora_rank": None,
    "first_k_dense_replace": 1,
    "moe_intermediate_size": 1024,
    "n_group": 1,
    "topk_group": 1,
    "routed_scaling_factor": 2.446,
}
_DEEPSEEK_KEYS = {
    "model_max_length": "max_position_embeddings",
    "moe_renormalize": "norm_topk_prob",
    "num_expert_group": "n_group",
    "num_experts_per_token": "num_experts_per_tok",
    "num_shared_experts": "n_shared_experts",
}


def load(weights: Weights) -> Network:
    settings, mlp = weights.settings, or_dense(Mixture.load_grouped, gating=SIGMOID, normalized=True)
    settings.read.update(key for key in settings.values if key.startswith(("kda.", "ssm.")))  # even with no such layer

    def mixer(weights: Weights, name: str) -> Mixer:
        if weights.settings.count("attention.head_count_kv", least=0):
            return replace(LatentAttention.load(weights, name), rotary=None)
        return KimiDelta.load(weights, name)

    def layer(weights: Weights, name: str) -> DecoderLayer:
        return DecoderLayer.load(weights, name, mixer(weights, name), mlp(weights, name))

    return decoder(weights, layer)


def _recurrent_layers(config: Settings, depth: int) -> list[bool]:
    attending = config.section("linear_attn_config").get("full_attn_layers", list(range(5, depth + 1, 4)))  # from 1
    if not isinstance(attending, list):
        raise config.invalid("full_attn_layers", attending, "a list of layers")
    return sliding_layers(config, [n + 1 not in attending for n in range(depth)], sliding="linear_attention")


def _as_published(rule: TensorRule) -> TensorRule:
    sources = [each.replace(".mlp.", ".block_sparse_moe.") for each in rule.sources]
    for usual, own in (("gate_proj", "w1"), ("up_proj", "w3"), ("down_proj", "w2")) if "_exps" in rule.name else ():
        sources = [each.replace(f".{usual}.", f".{own}.") for each in sources]
    return replace(rule, source=tuple(sources))


def map_checkpoint(config: Settings) -> CheckpointMapping:
    config.choice("moe_router_activation_func", "sigmoid")
    config.choice("mla_use_nope", True)
    renamed = {usual: config.get(own) for own, usual in _DEEPSEEK_KEYS.items() if config.get(own) is not None}
    model = latent_mapper.read(replace(config, values={**config.values, **renamed}), _DEFAULTS)
    base, recurrent = latent_mapper.map_layers(model), _recurrent_layers(config, model.depth)
    section = config.section("linear_attn_config")
    heads = section.count("num_heads", config.count("linear_num_heads", 32))
    size = section.count("head_dim", config.count("linear_head_dim", 128))
    taps = tap_count(section, "short_conv_kernel_size", config.count("linear_conv_kernel_dim", 4))
    settings = {
        **base.settings,
        "attention.head_count_kv": [int(not each) for each in recurrent],
        "kda.head_dim": size,
        "ssm.conv_kernel": taps,
        **({} if heads == model.heads else {"kda.head_count": heads}),  # llama.cpp has one count for both kinds
    }
    replaced = tuple(f"model.layers.{index}.self_attn." for index, recurs in enumerate(recurrent) if recurs)
    weights = [each for each in base.weights if not each.sources[0].startswith(replaced)]
    weights += [_as_published(each) for each in weights if ".mlp." in each.sources[0]]
    for index in (index for index, recurs in enumerate(recurrent) if recurs):
        weights += in_layer(index, kimi_delta_weights(model.width, heads, size, taps))
    return CheckpointMapping(settings, weights)


ARCHITECTURE = Architecture("kimi-linear", {"KimiLinearForCausalLM": "kimi_linear"}, map_checkpoint)
