"""DeepSeek-V4's checkpoints, under DeepSeek's own names for the tensors, which transformers also saves."""

import math
from dataclasses import replace
from typing import Any

from ggjit.weights import mapping
from ggjit.weights.decoder_mapper import MAX_EXPERTS, DecoderMapper
from ggjit.weights.mapping import MAX_LAYERS, OUTPUT, TABLE, CheckpointMapping, Settings, TensorRule, in_layer, linear

SQRT_SOFTPLUS = 4  # GGUF's number for this gating function
_SLIDING, _INDEXED, _DENSE = "sliding_attention", "compressed_sparse_attention", "heavily_compressed_attention"
_PUBLISHED = {0: _SLIDING, 4: _INDEXED, 128: _DENSE}
# GGUF's keys, each with the config's key and transformers' default.
_COUNTS = {
    "attention.q_lora_rank": ("q_lora_rank", 1024),
    "attention.sliding_window": ("sliding_window", 128),
    "attention.output_group_count": ("o_groups", 8),
    "attention.output_lora_rank": ("o_lora_rank", 1024),
    "attention.indexer.head_count": ("index_n_heads", 64),
    "attention.indexer.key_length": ("index_head_dim", 128),
    "attention.indexer.top_k": ("index_topk", 512),
    "hyper_connection.count": ("hc_mult", 4),
    "hyper_connection.sinkhorn_iterations": ("hc_sinkhorn_iters", 20),
    "expert_used_count": ("num_experts_per_tok", 6),
}
_ONLY = {"hidden_act": "silu", "scoring_func": "sqrtsoftplus", "norm_topk_prob": True, "n_shared_experts": 1}
_ONLY |= {"num_key_value_heads": 1, "attention_bias": False, "mlp_bias": False}


def _layer_types(config: Settings, depth: int) -> list[str]:
    usual = [128 if index < 2 or index % 2 == 0 else 4 for index in range(depth)]
    key, kinds = "layer_types", config.texts("layer_types", MAX_LAYERS)
    if not kinds and isinstance(ratios := config.get(key := "compress_ratios", usual), list):
        kinds = [_PUBLISHED.get(each, "") if isinstance(each, int) else "" for each in ratios]
    if len(kinds) < depth or not set(kinds[:depth]) <= set(_PUBLISHED.values()):
        raise config.invalid(key, config.get(key), f"a list of {depth} of {_PUBLISHED}")
    return kinds[:depth]


def _hashed_layers(config: Settings, depth: int) -> list[bool]:
    usual = ["hash_moe"] * min(config.count("num_hash_layers", 3, least=0), depth) + ["moe"] * depth
    kinds = (config.texts("mlp_layer_types", MAX_LAYERS) or usual)[:depth]
    if len(kinds) < depth or not set(kinds) <= {"hash_moe", "moe"}:
        raise config.invalid("mlp_layer_types", kinds, f"'hash_moe' or 'moe' for each of {depth} layers")
    return [kind == "hash_moe" for kind in kinds]


def _rope(config: Settings, head: int) -> dict[str, Any]:
    """Layers with compressed entries have a base of their own, and only they are scaled."""
    given = config.section("rope_scaling" if config.get("rope_scaling") else "rope_parameters")
    share = config.number("partial_rotary_factor", config.count("qk_rope_head_dim", max(head // 8, 1)) / head)
    if given.get("main") and given.get("compress"):
        main, scaled = given.section("main"), dict(given.section("compress").values)
        mapping.rope_type(main)
        share = main.number("partial_rotary_factor", share)
        given.section("compress").choice("partial_rotary_factor", share)
    else:
        main = config
        scaled = {"attention_factor": 1, **given.values, "rope_theta": config.number("compress_rope_theta", 160_000)}
    alone = Settings(
        {"rope_scaling": scaled, "max_position_embeddings": config.get("max_position_embeddings")}, config.origin
    )
    kind = mapping.rope_type(mapping.rope_section(alone), "linear", "yarn")
    settings, _ = mapping.rope(alone, int(head * share))
    if kind == "yarn":
        settings.setdefault(
            "rope.scaling.yarn_attn_factor", 1 + 0.1 * math.log(max(settings["rope.scaling.factor"], 1))
        )
    bases = {
        "attention.compress_rope_freq_base": settings["rope.freq_base"],
        "rope.freq_base": main.number("rope_theta", 1e4),
    }
    return settings | bases


def _vector(name: str, source: str, *shape: int) -> TensorRule:
    return TensorRule(f"{name}.weight", source, shape)


def _mixing(name: str, source: str, rows: int, columns: int, scales: int) -> list[TensorRule]:
    shapes = {"fn": (rows, columns), "base": (rows,), "scale": (scales,)}
    return [_vector(f"{name}_{part}", f"{source}{part}", *shape) for part, shape in shapes.items()]


def _compressor(name: str, source: str, width: int, size: int, ratio: int, groups: int) -> list[TensorRule]:
    name, source = f"{name}_compressor", f"{source}.compressor"
    return [
        *linear(f"{name}_kv", f"{source}.wkv", (groups * size, width)),
        *linear(f"{name}_gate", f"{source}.wgate", (groups * size, width)),
        _vector(f"{name}_ape", f"{source}.ape", ratio, groups * size),
        _vector(f"{name}_norm", f"{source}.norm.weight", size),
    ]


def _attention(model: DecoderMapper, own: dict[str, Any], kind: str, ratio: int) -> list[TensorRule]:
    width, size, rank = model.width, model.head, own["attention.q_lora_rank"]
    groups = own["attention.output_group_count"]
    narrow = groups * own["attention.output_lora_rank"]
    heads, key = own["attention.indexer.head_count"], own["attention.indexer.key_length"]
    rules = [
        *linear("attn_q_a", "attn.wq_a", (rank, width)),
        _vector("attn_q_a_norm", "attn.q_norm.weight", rank),
        *linear("attn_q_b", "attn.wq_b", (model.heads * size, rank)),
        *linear("attn_kv", "attn.wkv", (size, width)),
        *(_vector("attn_kv_a_norm", f"attn.{name}.weight", size) for name in ("kv_norm", "norm")),
        _vector("attn_sinks", "attn.attn_sink", model.heads),
        *linear("attn_output_a", "attn.wo_a", (narrow, model.heads * size // groups)),
        *linear("attn_output_b", "attn.wo_b", (width, narrow)),
        *(_compressor("attn", "attn", width, size, ratio, 1 + (kind == _INDEXED)) if ratio else ()),
    ]
    if kind == _INDEXED:
        rules += linear("indexer.attn_q_b", "attn.indexer.wq_b", (heads * key, rank))
        rules += linear("indexer.proj", "attn.indexer.weights_proj", (heads, width))
        rules += _compressor("indexer", "attn.indexer", width, key, ratio, 2)
    return rules


def map_checkpoint(whole: Settings) -> CheckpointMapping:
    model = DecoderMapper.of_text(
        whole, {"head_dim": 512, "num_key_value_heads": 1, "max_position_embeddings": 1 << 20}
    )
    config, width, table = model.config, model.width, (model.vocab, model.width)
    for key, only in _ONLY.items():
        config.choice(key, only)
    own: dict[str, Any] = {ours: config.count(*theirs) for ours, theirs in _COUNTS.items()}
    kinds, hashed = _layer_types(config, model.depth), _hashed_layers(config, model.depth)
    rates = config.section("compress_rates")
    ratios = {
        _SLIDING: 0,
        _INDEXED: config.count("compress_rate_csa", rates.count(_INDEXED, 4)),
        _DENSE: config.count("compress_rate_hca", rates.count(_DENSE, 128)),
    }
    count = config.count("n_routed_experts", config.get("num_local_experts", 256), most=MAX_EXPERTS)
    hidden = config.count("intermediate_size", config.get("moe_intermediate_size", 2048))
    streams, limit = own["hyper_connection.count"], config.number("swiglu_limit", 10)
    own |= {
        "attention.compress_ratios": [ratios[kind] for kind in kinds],
        "hyper_connection.epsilon": config.number("hc_eps", 1e-6),
        "hash_layer_count": [*hashed, False].index(False),
        "expert_count": count,
        "expert_shared_count": 1,
        "expert_feed_forward_length": hidden,
        "expert_gating_func": SQRT_SOFTPLUS,
        "expert_weights_norm": True,
        "expert_weights_scale": config.number("routed_scaling_factor", 1.5),
        "swiglu_clamp_exp": limit,
    }
    common = model.experts(count, hidden, "ffn", "w1 w3 w2")
    for part, source, shape in (
        ("gate", "w1", (hidden, width)),
        ("up", "w3", (hidden, width)),
        ("down", "w2", (width, hidden)),
    ):
        common += linear(f"ffn_{part}_shexp", f"ffn.shared_experts.{source}", shape)
    for part in ("attn", "ffn"):
        common.append(_vector(f"{part}_norm", f"{part}_norm.weight", width))
        common += _mixing(f"hc_{part}", f"hc_{part}_", (2 + streams) * streams, streams * width, 3)
    by_token = replace(
        _vector("ffn_gate_tid2eid", "ffn.gate.tid2eid", model.vocab, own["expert_used_count"]), indices=True
    )
    weights = [
        *(TensorRule(TABLE, f"{name}.weight", table) for name in ("embed", "embed_tokens")),
        _vector("output_norm", "norm.weight", width),
        TensorRule(OUTPUT, "head.weight", table, optional=config.flag("tie_word_embeddings")),
        *(
            rule
            for source in ("hc_head_", "hc_head.hc_")
            for rule in _mixing("output_hc", source, streams, streams * width, 1)
        ),
    ]
    for index, kind in enumerate(kinds):
        choice = by_token if hashed[index] else TensorRule("exp_probs_b.bias", "ffn.gate.bias", (count,))
        weights += in_layer(index, [*common, choice, *_attention(model, own, kind, ratios[kind])], "layers")
    ignored = ["mtp.*", "vision.*", "aligner.*", "image_*", "*.gate.bias_vl"]
    ignored += [f"layers.{index}.ffn.gate.bias" for index, each in enumerate(hashed) if each]
    return CheckpointMapping({**model.settings(), **own, **_rope(config, model.head)}, weights, ignored=ignored)
