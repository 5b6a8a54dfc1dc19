"""Falcon-H1: every layer adds up attention and Mamba 2. GGUF has its many multipliers folded into the weights."""

from dataclasses import replace
from functools import partial

import numpy as np
import numpy.typing as npt

from ggjit import ops
from ggjit.nn.attention import Attention, AttentionShape
from ggjit.nn.decoder import DecoderLayer, decoder, rms_norm
from ggjit.nn.linear import GatedMlp, Norm
from ggjit.nn.mamba import Mamba, MambaShape
from ggjit.nn.rotary import Rotary
from ggjit.ops import Tensor
from ggjit.runtime.model_loader import Weights
from ggjit.runtime.network import Network
from ggjit.weights.decoder_mapper import DecoderMapper
from ggjit.weights.mapping import Architecture, CheckpointMapping, Settings, TensorRule, in_every_layer


def load(weights: Weights) -> Network:
    settings, eps = weights.settings, weights.rms_eps
    shape = AttentionShape.read(settings, weights.width)
    rotary, norm_first = Rotary.load(weights, shape.size, "neox"), settings.flag("ssm.norm_before_gate")

    def layer(weights: Weights, name: str) -> DecoderLayer:
        attention = Attention.load(weights, name, weights.width, shape, rotary)
        mamba = Mamba.load(weights, name, eps, f"{name}.ssm_norm.weight" in weights, norm_first)
        return DecoderLayer(
            rms_norm(weights, f"{name}.attn_norm"),
            lambda x, batch: mamba(x, batch) + attention(x, batch),
            Norm(weights.vector(f"{name}.ffn_norm", weights.width), eps),  # its name has no ".weight"
            GatedMlp.load(weights, name),
        )

    return decoder(weights, layer, logit_scale=settings.optional_number("logit_scale") or 1)


def _multipliers(config: Settings, key: str, count: int) -> list[float]:
    values = config.get(key, [1] * count)
    if not isinstance(values, list) or len(values) != count:
        raise config.invalid(key, values, f"a list of {count} numbers")
    return [Settings({key: each}, config.origin).number(key) for each in values]


def _times(factors: npt.ArrayLike, x: Tensor) -> Tensor:
    """With one factor, or one for each row."""
    return x.astype("f32") * ops.tensor(np.asarray(factors, np.float32).reshape(-1, *[1] * (x.ndim - 1)))


def map_checkpoint(config: Settings) -> CheckpointMapping:
    model = DecoderMapper.read(replace(config, values={"num_key_value_heads": 8, **config.values}))
    config.choice("hidden_act", "silu", "swish")
    width, hidden, (rope, computed) = model.width, config.count("intermediate_size", 14336), model.full_rope()
    inner = config.count(
        "mamba_d_ssm", config.count("mamba_expand", 2) * width if "mamba_d_ssm" in config.values else 1024
    )
    shape = MambaShape.named(config, inner, mamba_n_heads=128, mamba_n_groups=1, mamba_d_state=256, mamba_d_conv=4)
    config.choice("mamba_d_head", "auto", inner // shape.heads)
    biases = config.flag("mamba_conv_bias", True), config.flag("mamba_proj_bias"), config.flag("projectors_bias")
    has_norm, bias = config.flag("mamba_rms_norm"), config.flag("attention_bias")
    layer = [
        TensorRule("attn_norm.weight", "input_layernorm.weight", (width,)),
        TensorRule("ffn_norm", "pre_ff_layernorm.weight", (width,)),
        *model.attention(bias, bias),
        *shape.weights(width, "mamba", *biases, norm=has_norm),
        *model.mlp(hidden, "feed_forward", config.flag("mlp_bias")),
    ]
    table, norm, output = model.outer_weights()

    def multiplier(name: str) -> float:
        return config.number(f"{name}_multiplier", 1.0)

    # A tied output matrix has the table's multiplier, which the logits then make up for.
    in_output = multiplier("embedding" if output.optional else "lm_head")
    group_rows, (gate, down) = shape.groups * shape.state, _multipliers(config, "mlp_multipliers", 2)
    on_inputs = {"ssm_in": multiplier("ssm_in"), **{f"attn_{x}": multiplier("attention_in") for x in "qkv"}}
    on_outputs = {
        "token_embd": multiplier("embedding"),
        "output": in_output,
        "attn_k": multiplier("key"),
        "attn_output": multiplier("attention_out"),
        "ssm_out": multiplier("ssm_out"),
        "ffn_gate": gate,
        "ffn_down": down,
    }
    parts = _multipliers(config, "ssm_multipliers", 5)  # of the gate, x, B, C and the step

    def folded(rule: TensorRule) -> TensorRule:
        name, _, kind = rule.name.partition(".")
        factor = on_outputs.get(name, 1) * (on_inputs.get(name, 1) if kind == "weight" else 1)
        if name == "ssm_in":
            rows = inner, inner, group_rows, group_rows, shape.heads
            return replace(rule, transform=lambda x: _times(np.repeat(parts, rows) * factor, x))
        return rule if factor == 1 else replace(rule, transform=partial(_times, factor))

    settings = {
        **model.settings(context=8192, eps=1e-5),
        **rope,
        **shape.settings(config),
        "feed_forward_length": hidden,
        "logit_scale": multiplier("lm_head") / in_output,
        "ssm.norm_before_gate": has_norm and config.flag("mamba_norm_before_gate", True),
    }
    outer = [folded(table), replace(norm, source="model.final_layernorm.weight"), folded(output)]
    return CheckpointMapping(settings, outer + in_every_layer(model.depth, list(map(folded, layer))), computed)


ARCHITECTURE = Architecture("falcon-h1", {"FalconH1ForCausalLM": "falcon_h1"}, map_checkpoint)
