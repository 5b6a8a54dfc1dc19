"""gpt-oss: sliding and full layers in turn, attention with sinks, and experts with biases and a clamped gate."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial

from ggjit import ops
from ggjit.nn.attention import Attention, AttentionShape
from ggjit.nn.decoder import DecoderLayer, decoder
from ggjit.nn.decoder_config import DecoderConfig
from ggjit.nn.experts import MAX_EXPERTS, Mixture
from ggjit.nn.linear import Norm
from ggjit.nn.rotary import Rotary
from ggjit.nn.sliding_window import layer_windows, periodic_settings
from ggjit.ops import Tensor
from ggjit.runtime.model_loader import Weights
from ggjit.runtime.network import Network
from ggjit.weights import mapping
from ggjit.weights.mapping import Architecture, CheckpointMapping, Config, Weight

_PERIOD = 2
_BASE = 150_000.0
_ALPHA, _LIMIT = 1.702, 7.0  # of the experts' gate, for which GGUF has no keys


def load(weights: Weights) -> Network:
    settings = weights.settings
    width = settings.count("embedding_length")
    shape, eps = AttentionShape.read(settings, width), settings.number("attention.layer_norm_rms_epsilon")
    windows = layer_windows(weights, _PERIOD)
    # The first files are older than the key that says so, but no release rounds the ends of YaRN's ramp.
    full = Rotary.load(weights, shape.size, "neox", _BASE, truncate=False)
    sliding = full.changed(freq_base=settings.number("rope.freq_base_swa", full.options["freq_base"]))
    gate = partial(ops.swiglu_oai, alpha=_ALPHA, limit=_LIMIT)
    weights.require(".bias", "attn_sinks.weight")

    def layer(name: str, window: int) -> DecoderLayer:
        return DecoderLayer(
            Norm.load(weights, f"{name}.attn_norm", width, eps),
            Attention.load(weights, name, width, shape, sliding if window else full, window=window),
            Norm.load(weights, f"{name}.post_attention_norm", width, eps),
            Mixture.load(weights, name, width, gate),
        )

    return decoder(weights, width, eps, list(map(layer, weights.layer_names(), windows.values())))


_DEFAULTS = {"head_dim": 64, "num_key_value_heads": 8, "sliding_window": 128, "max_position_embeddings": 131_072}
_YARN = {"rope_type": "yarn", "factor": 32.0, "truncate": False, "original_max_position_embeddings": 4096}


def _experts(block: str, source: str, count: int, hidden: int, width: int) -> list[Weight]:
    """The gate's rows alternate with its partner's. Unquantized matrices are stored as (inputs, outputs)."""

    def weights(part: str, stored: str, rows: int, columns: int, pick: Callable[[Tensor], Tensor]) -> list[Weight]:
        name, stored = f"{block}.ffn_{part}_exps", f"{source}.{stored}"
        return [
            Weight(
                f"{name}.weight", (f"{stored}_blocks", f"{stored}_scales"), (count, rows, columns), pick, mxfp4=True
            ),
            Weight(f"{name}.weight", stored, (count, columns, rows), lambda x: pick(x.permute(0, 2, 1))),
            Weight(f"{name}.bias", f"{stored}_bias", (count, rows), lambda x: pick(x).astype("f32")),
        ]

    return [
        *weights("gate", "gate_up_proj", 2 * hidden, width, lambda x: x[:, ::2]),
        *weights("up", "gate_up_proj", 2 * hidden, width, lambda x: x[:, 1::2]),
        *weights("down", "down_proj", width, hidden, lambda x: x),
    ]


def _translate(config: Config) -> CheckpointMapping:
    rope = {} if mapping.rope_section(config).values else {"rope_parameters": _YARN}
    config = replace(config, values={**_DEFAULTS, **config.values, **rope})
    model, hidden = DecoderConfig.read(config), config.count("intermediate_size")
    config.choice("swiglu_alpha", _ALPHA)
    config.choice("swiglu_limit", _LIMIT)
    config.choice("attention_bias", True)
    mapping.rope_section(config).choice("partial_rotary_factor", 1)
    experts = config.count("num_local_experts", config.get("num_experts", 128), most=MAX_EXPERTS)
    rope_settings, computed = mapping.rope(config, model.head, _BASE)
    settings = {
        **model.settings(eps=1e-5),
        "feed_forward_length": hidden,
        "expert_feed_forward_length": hidden,
        "expert_count": experts,
        "expert_used_count": config.count("num_experts_per_tok", 4, most=experts),
        **periodic_settings(config, model.depth, _PERIOD),
        "rope.scaling.yarn_truncate": True,  # transformers' default, which is not `load`'s
        **rope_settings,
    }

    weights, router = model.ends(), (experts, model.width)
    for block, layer in model.layers():
        weights += [
            *model.norms(block, layer, "post_attention_norm"),
            *model.attention(block, layer, bias=True, output_bias=True),
            Weight(f"{block}.attn_sinks.weight", f"{layer}.self_attn.sinks", (model.heads,)),
            *mapping.linear(f"{block}.ffn_gate_inp", f"{layer}.mlp.router", router, True, lambda x: x.astype("f32")),
            *_experts(block, f"{layer}.mlp.experts", experts, hidden, model.width),
        ]
    return CheckpointMapping(settings, weights, computed)


CHECKPOINT = Architecture("gpt-oss", {"GptOssForCausalLM": "gpt_oss"}, _translate, quant_methods=("mxfp4",))
