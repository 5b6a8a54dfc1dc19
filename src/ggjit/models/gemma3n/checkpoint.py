"""Maps a Gemma 3n checkpoint to GGUF."""

import math
from dataclasses import replace
from statistics import NormalDist

from ggjit import ops
from ggjit.models.gemma4.checkpoint import TOWERS, per_layer_rules, shared_layers, sharing
from ggjit.nn.altup import MAX_STREAMS
from ggjit.nn.sliding_window import periodic, rope_of_each_kind, sliding_layers
from ggjit.ops import Tensor
from ggjit.weights.decoder_mapper import DecoderMapper
from ggjit.weights.mapping import CheckpointMapping, Settings, TensorRule, in_layer, linear, stacked

PERIOD = 5
FULL_BASE, SLIDING_BASE = 1e6, 1e4
SPARSITY = "activation_sparsity_scale"
_DEFAULTS = {"num_key_value_heads": 2, "head_dim": 256, "num_kv_shared_layers": 15}


def map_checkpoint(whole: Settings) -> CheckpointMapping:
    model = DecoderMapper.of_text(whole, _DEFAULTS, tied=True)
    config, width, depth, vocab = model.config, model.width, model.depth, model.vocab
    config.choice("hidden_activation", "gelu_pytorch_tanh", "gelu_new")
    config.choice("altup_correct_scale", True)
    slides, bias = sliding_layers(config, periodic(PERIOD, depth)), config.flag("attention_bias")
    shared, size = shared_layers(config, slides), config.count("hidden_size_per_layer_input", 256)
    count, rank = config.count("altup_num_inputs", 4, least=2, most=MAX_STREAMS), config.count("laurel_rank", 64)
    layers = [replace(config, values={**config.values, "block_count": depth}, layer=index) for index in range(depth)]
    hiddens = [each.count("intermediate_size") for each in layers]
    settings = {
        **model.settings(32768),
        **rope_of_each_kind(config, model.head, FULL_BASE, config.number("rope_local_base_freq", SLIDING_BASE)),
        "feed_forward_length": hiddens,
        "attention.sliding_window": config.count("sliding_window", 512),
        "attention.sliding_window_pattern": slides,
        "attention.shared_kv_layers": shared,
        "embedding_length_per_layer_input": size,
        "altup.num_inputs": count,
        "altup.active_idx": int(config.choice("altup_active_idx", 0)),
        SPARSITY: [_deviations(each, 0.95 * (depth > 10 and index < 10)) for index, each in enumerate(layers)],
        "final_logit_softcapping": config.number("final_logit_softcapping", 30.0),
    }

    def padded(table: Tensor) -> Tensor:
        """Tokens for images and sound take the first row. llama.cpp needs a row for each."""
        return ops.concat([table, ops.repeat(table[:1], (vocab - table.shape[0], table.shape[1]))])

    rows = config.count("vocab_size_per_layer_input", 262_144)
    (table, *outer), common = per_layer_rules(model, size, rows)
    weights = [*model.outer_weights(), replace(table, transform=padded if rows < vocab else None), *outer]
    for ours, theirs in (("altup_proj", "altup_projections"), ("altup_unembd_proj", "altup_unembed_projections")):
        sources = tuple(f"model.{theirs}.{number}.weight" for number in range(count - 1))
        weights.append(TensorRule(f"{ours}.weight", sources, (width, width), stacked))
    common += [
        *model.norms_on_both_sides(),
        *linear("altup_router", "altup.modality_router", (count, width)),
        *linear("altup_predict_coef", "altup.prediction_coefs", (count * count, count)),
        *linear("altup_correct_coef", "altup.correction_coefs", (count, count)),
        TensorRule("altup_correct_scale.weight", "altup.correct_output_scale", (width,)),
        TensorRule("altup_router_norm.weight", "altup.router_norm.weight", (width,)),
        *linear("laurel_l", "laurel.linear_left", (rank, width)),
        *linear("laurel_r", "laurel.linear_right", (width, rank)),
        TensorRule("laurel_post_norm.weight", "laurel.post_laurel_norm.weight", (width,)),
    ]
    attention = model.attention(bias, bias) + model.head_norms()
    for index, hidden in enumerate(hiddens):
        own = sharing(attention) if index >= depth - shared else attention
        weights += in_layer(index, common + own + model.mlp(hidden))
    return CheckpointMapping(settings, weights, ignored=TOWERS)


def _deviations(layer: Settings, default: float) -> float:
    """How far above their mean a share of normal values ends."""
    share = layer.of_layer("activation_sparsity_pattern", default)
    if not isinstance(share, int | float) or not 0 <= share < 1:
        raise layer.invalid("activation_sparsity_pattern", share, "from 0 to below 1 for each layer")
    return NormalDist().inv_cdf(share) if share else -math.inf
