"""Granite 4: Mamba 2 layers among layers of attention, which usually has no positions, with or without experts."""

from dataclasses import replace

from ggjit.models import granite, granitemoe
from ggjit.models.granite import load as load
from ggjit.nn.mamba import MambaShape
from ggjit.weights.decoder_mapper import MAX_EXPERTS, DecoderMapper
from ggjit.weights.mapping import Architecture, CheckpointMapping, Settings

_MAMBA, _ATTENTION = ("mamba", "linear_attention"), ("attention", "full_attention")


def map_checkpoint(config: Settings) -> CheckpointMapping:
    model, count = DecoderMapper.read(config), config.count("num_local_experts", 8, least=0, most=MAX_EXPERTS)
    kinds = config.get("layer_types", config.get("layers_block_type", ["mamba"] * model.depth))
    if not isinstance(kinds, list) or len(kinds) != model.depth or any(x not in _MAMBA + _ATTENTION for x in kinds):
        raise config.invalid("layer_types", kinds, f"'mamba' or 'attention' for each of {model.depth} layers")
    uses_rope = config.choice("position_embedding_type", "nope", "rope") == "rope"
    settings, mlp = granitemoe.map_mlp(model, count, config.count("shared_intermediate_size", 1024))
    if all(kind in _ATTENTION for kind in kinds):
        plain = granite.map_layers(model, settings, mlp, uses_rope=uses_rope)
        return replace(plain, architecture="granitemoe" if count else "granite")

    inner, bias = config.count("mamba_expand", 2) * model.width, config.flag("mamba_proj_bias")
    shape = MambaShape.named(config, inner, mamba_n_heads=128, mamba_n_groups=1, mamba_d_state=256, mamba_d_conv=4)
    config.choice("mamba_d_head", "auto", inner // shape.heads)
    mamba = shape.weights(model.width, "mamba", config.flag("mamba_conv_bias", True), bias, bias)
    mixers = [mamba if kind in _MAMBA else None for kind in kinds]
    settings |= {**shape.settings(config), "attention.head_count_kv": [0 if x else model.kv_heads for x in mixers]}
    return granite.map_layers(model, settings, mlp, mixers, uses_rope)


ARCHITECTURE = Architecture("granitehybrid", {"GraniteMoeHybridForCausalLM": "granitemoehybrid"}, map_checkpoint)
