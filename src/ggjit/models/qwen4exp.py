"""Qwen4: Qwen 3.5 with several residual streams and sparse attention. With experts, it may embed n-grams too."""

from dataclasses import replace
from functools import partial

from ggjit import ops
from ggjit.models import qwen35, qwen35moe
from ggjit.nn.block_indexer import RATIOS, BlockIndexer
from ggjit.nn.decoder import Map, Mixer, decoder
from ggjit.nn.delta_net import DeltaNet, DeltaShape, delta_weights, sigmoid_gate
from ggjit.nn.experts import or_dense
from ggjit.nn.gated_residual import MAX_STREAMS, GatedResidual, gated_residual_weights
from ggjit.nn.ngram_embedding import NgramEmbedding, map_ngrams
from ggjit.ops import Tensor
from ggjit.runtime.model_loader import Weights
from ggjit.runtime.network import Batch, Layer, Network
from ggjit.weights import mapping
from ggjit.weights.decoder_mapper import DecoderMapper
from ggjit.weights.mapping import Architecture, CheckpointMapping, Settings, TensorRule, in_layer, plus_one

_DEFAULTS = {
    "hidden_size": 2048,
    "num_hidden_layers": 40,
    "num_key_value_heads": 2,
    "num_experts": 512,
    "num_experts_per_tok": 10,
    "partial_rotary_factor": 1.0,
    "indexer_kv_heads": 1,
    "indexer_head_dim": 256,
    "indexer_budget": 2048,
    "indexer_compress_ratio": 4,
}


def load(weights: Weights) -> Network:
    settings, width = weights.settings, weights.width
    delta, recurrent = DeltaShape.read(settings), qwen35.recurrent_layers(weights)
    streams = settings.count("hyper_connection.count", least=2, most=MAX_STREAMS)
    gate = sigmoid_gate if settings.choice("ssm.output_gate", "sigmoid", "silu") == "sigmoid" else ops.swiglu
    with_ngrams = settings.count("ple.layers", -1, least=-1, most=len(weights.split.layers) - 1)
    settings.read.update(key for key in settings.values if key.startswith(("attention.indexer.", "attention.compress")))

    def load_mixer(weights: Weights, name: str) -> Mixer:
        if recurrent[weights.index]:
            return replace(DeltaNet.load(weights, name, delta), gate=gate)
        attention = qwen35.load_attention(weights, name)
        assert attention.rotary
        # With transformers 5.27, llama.cpp's converter writes 0 for every layer. Published models have 4.
        ratio = weights.settings.count("attention.compress_ratios", least=0) or 4
        return replace(attention, pick=BlockIndexer.load(weights, name, attention.rotary, ratio))

    def load_layer(weights: Weights, name: str) -> Layer:
        ngrams = NgramEmbedding.load(weights, name, streams) if weights.index == with_ngrams else None
        around_mixer, around_mlp = (GatedResidual.load(weights, f"{name}.hc_{x}", streams) for x in ("attn", "ffn"))
        mixer, mlp = load_mixer(weights, name), or_dense(qwen35moe.load_mixture)(weights, name)

        def layer(x: Tensor, batch: Batch, last: bool) -> Tensor:  # (tokens, streams * width), or at first one stream
            x = (ops.concat([x] * streams, 1) if x.shape[1] == width else x).reshape(-1, streams, width)
            x = x + ngrams(x, batch) if ngrams else x
            x = batch.wanted(around_mixer(x, lambda y: mixer(y, batch)).reshape(-1, streams * width), last)
            return around_mlp(x.reshape(-1, streams, width), mlp).reshape(x.shape)

        return layer

    def load_last_mix(weights: Weights, _: str) -> Map:
        last = GatedResidual.load(weights, "output_hc", streams, injects=False)
        return lambda x: last.read(x.reshape(-1, streams, width))[0]

    return decoder(weights, load_layer, load_last_mix)


def _indexer_weights(width: int, heads: int, size: int) -> list[TensorRule]:
    both, shape = "self_attn.indexer.index_qk_proj.weight", ((heads + 1) * size, width)
    return [
        TensorRule("indexer.q_proj.weight", both, shape, lambda x: x[:-size]),
        TensorRule("indexer.k_proj.weight", both, shape, lambda x: x[-size:]),
        *(
            TensorRule(f"indexer.{x}_norm.weight", f"self_attn.indexer.{x}_layernorm.weight", (size,), plus_one)
            for x in "qk"
        ),
    ]


def _with_plain_layer_types(model: DecoderMapper) -> DecoderMapper:
    kinds = model.config.texts("layer_types", mapping.MAX_LAYERS)
    plain = ["full_attention" if each in ("indexed_attention", "qwen_sparse_attention") else each for each in kinds]
    return replace(model, config=replace(model.config, values={**model.config.values, "layer_types": plain or None}))


def map_checkpoint(whole: Settings) -> CheckpointMapping:
    model = _with_plain_layer_types(qwen35.text_model(whole, _DEFAULTS))
    config, width, dense = model.config, model.width, whole.get("model_type") in ("qwen4", "qwen4_text")
    hidden = config.count("intermediate_size", 12288)
    own, mlp = ({"feed_forward_length": hidden}, model.mlp(hidden)) if dense else qwen35moe.map_mixture(model)
    base = qwen35.map_layers(model, own, mlp, partial(delta_weights, joined=True))
    recurrent = base.settings["attention.recurrent_layers"]
    streams, rank = config.count("hc_count", 4, least=2, most=MAX_STREAMS), config.count("hc_lowrank", 320)
    heads, size = config.count("indexer_n_heads", 16 if dense else 4), config.count("indexer_head_dim")
    config.choice("indexer_kv_heads", 1)
    config.choice("indexer_compress_ratio", *RATIOS)
    settings = {
        **base.settings,
        "expert_weights_norm": config.flag("norm_topk_prob", True),
        "ssm.output_gate": config.choice("output_gate_type", "silu", "sigmoid"),
        "hyper_connection.count": streams,
        "hyper_connection.low_rank": rank,
        "attention.indexer.head_count": heads,
        "attention.indexer.key_length": size,
        "attention.indexer.top_k": config.count("indexer_budget"),
        "attention.compress_ratios": [0 if each else config.count("indexer_compress_ratio") for each in recurrent],
    }
    residual = partial(gated_residual_weights, width=width, streams=streams, rank=rank)
    replaced = "attn_norm.weight", "post_attention_norm.weight", "output_norm.weight"
    weights = [each for each in base.weights if not each.name.endswith(replaced)]
    weights += residual("output_hc", "model.hyper_connection_mixer", injects=False)
    around = residual("hc_attn", "attn_hyper_connection") + residual("hc_ffn", "mlp_hyper_connection")
    for index, recurs in enumerate(recurrent):
        weights += in_layer(index, around + ([] if recurs else _indexer_weights(width, heads, size)))
    listed = [] if dense else config.get("ple_layer_ids", [])
    if listed not in [[], *([index + 1] for index, recurs in enumerate(recurrent) if recurs)]:
        raise config.invalid("ple_layer_ids", listed, "at most one DeltaNet layer, counted from 1, as in GGUF")
    ngrams = map_ngrams(config, int(listed[0]) - 1, width, streams) if listed else CheckpointMapping({}, [])
    settings, weights = {**settings, **ngrams.settings}, [*weights, *ngrams.weights]
    return CheckpointMapping(settings, weights, base.computed, base.ignored, stored_settings=ngrams.stored_settings)


_CLASSES = {
    "Qwen4ForConditionalGeneration": "qwen4",
    "Qwen4ForCausalLM": "qwen4_text",
    "Qwen4MoeForConditionalGeneration": "qwen4_moe",
    "Qwen4MoeForCausalLM": "qwen4_moe_text",
    "Qwen4ExpForConditionalGeneration": "qwen4_exp",
    "Qwen4ExpForCausalLM": "qwen4_exp_text",
}
ARCHITECTURE = Architecture("qwen4exp", _CLASSES, map_checkpoint)
