"""gpt-oss: sliding and full layers in turn, attention with sinks, and experts with biases and a clamped gate."""

from dataclasses import replace
from functools import partial

from ggjit import ops
from ggjit.nn.attention import Attention, AttentionShape
from ggjit.nn.decoder import DecoderLayer, decoder
from ggjit.nn.experts import Mixture
from ggjit.nn.rotary import Rotary
from ggjit.nn.sliding_window import layer_windows, periodic_settings
from ggjit.runtime.model_loader import Weights
from ggjit.runtime.network import Network
from ggjit.weights import mapping
from ggjit.weights.decoder_mapper import MAX_EXPERTS, DecoderMapper
from ggjit.weights.mapping import Architecture, CheckpointMapping, Settings, TensorRule, in_every_layer, linear, to_f32

_PERIOD = 2
_BASE = 150_000.0
_ALPHA, _LIMIT = 1.702, 7.0  # of the experts' gate, for which GGUF has no keys


def load(weights: Weights) -> Network:
    settings = weights.settings
    shape, windows = AttentionShape.read(settings, weights.width), layer_windows(weights, _PERIOD)
    # The first files are older than the key that says so, but no release rounds the ends of YaRN's ramp.
    full = Rotary.load(weights, shape.size, "neox", _BASE, truncate=False)
    sliding = full.changed(freq_base=settings.number("rope.freq_base_swa", full.options["freq_base"]))
    gate = partial(ops.swiglu_oai, alpha=_ALPHA, limit=_LIMIT)

    def layer(weights: Weights, name: str) -> DecoderLayer:  # (tokens, width) -> (tokens, width)
        rotary = sliding if windows[name] else full
        attention = Attention.load(weights, name, weights.width, shape, rotary, window=windows[name])
        return DecoderLayer.load(weights, name, attention, Mixture.load(weights, name, gate), "post_attention_norm")

    return decoder(weights.requiring(".bias", "attn_sinks.weight"), layer)


_DEFAULTS = {"head_dim": 64, "num_key_value_heads": 8, "sliding_window": 128, "max_position_embeddings": 131_072}
_YARN = {"rope_type": "yarn", "factor": 32.0, "truncate": False, "original_max_position_embeddings": 4096}


def _experts(count: int, hidden: int, width: int) -> list[TensorRule]:
    """The gate's rows alternate with up's. Unquantized matrices are stored as (inputs, outputs)."""

    def weights(part: str, stored: str, rows: int, columns: int, pick: mapping.Transform) -> list[TensorRule]:
        name, stored = f"ffn_{part}_exps", f"mlp.experts.{stored}"
        return [
            TensorRule(
                f"{name}.weight", (f"{stored}_blocks", f"{stored}_scales"), (count, rows, columns), pick, mxfp4=True
            ),
            TensorRule(f"{name}.weight", stored, (count, columns, rows), lambda x: pick(x.permute(0, 2, 1))),
            TensorRule(f"{name}.bias", f"{stored}_bias", (count, rows), lambda x: pick(x).astype("f32")),
        ]

    return [
        *weights("gate", "gate_up_proj", 2 * hidden, width, lambda x: x[:, ::2]),
        *weights("up", "gate_up_proj", 2 * hidden, width, lambda x: x[:, 1::2]),
        *weights("down", "down_proj", width, hidden, lambda x: x),
    ]


def map_checkpoint(config: Settings) -> CheckpointMapping:
    rope = {} if mapping.rope_section(config).values else {"rope_parameters": _YARN}
    config = replace(config, values={**_DEFAULTS, **config.values, **rope})
    model, hidden = DecoderMapper.read(config), config.count("intermediate_size")
    config.choice("swiglu_alpha", _ALPHA)
    config.choice("swiglu_limit", _LIMIT)
    config.choice("attention_bias", True)
    experts = config.count("num_local_experts", config.get("num_experts", 128), most=MAX_EXPERTS)
    rope_settings, computed = model.full_rope(_BASE)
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

    layer = [
        *model.norms("post_attention_norm"),
        *model.attention(bias=True, output_bias=True),
        TensorRule("attn_sinks.weight", "self_attn.sinks", (model.heads,)),
        *linear("ffn_gate_inp", "mlp.router", (experts, model.width), True, to_f32),
        *_experts(experts, hidden, model.width),
    ]
    return CheckpointMapping(settings, model.outer_weights() + in_every_layer(model.depth, layer), computed)


ARCHITECTURE = Architecture("gpt-oss", {"GptOssForCausalLM": "gpt_oss"}, map_checkpoint, quant_methods=("mxfp4",))
