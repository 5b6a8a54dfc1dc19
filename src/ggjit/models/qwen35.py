"""Qwen 3.5: DeltaNet layers among layers of gated attention. Of a checkpoint, only the text model is read."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from ggjit import dtypes, ops
from ggjit.kernels.core.operands import Operand
from ggjit.lang import Value
from ggjit.nn.attention import AttentionShape, PagedAttention
from ggjit.nn.decoder import DecoderLayer, Map, decoder
from ggjit.nn.delta_net import MAX_TAPS, DeltaNet, DeltaShape, delta_weights
from ggjit.nn.linear import GatedMlp, Linear, Linears, Norm
from ggjit.nn.rotary import Rotary
from ggjit.nn.sliding_window import periodic, sliding_layers
from ggjit.ops import Tensor
from ggjit.ops.core.define import index_map
from ggjit.runtime.model_loader import Weights
from ggjit.runtime.network import Batch, Network
from ggjit.weights import mapping
from ggjit.weights.decoder_mapper import DecoderMapper
from ggjit.weights.mapping import (
    Architecture,
    CheckpointMapping,
    Settings,
    TensorRule,
    in_every_layer,
    in_layer,
    linear,
    plus_one,
)


@dataclass(frozen=True)
class GatedAttention:
    """Each query head is followed by as many gates for its result."""

    size: int
    qkv: Linears
    norms: tuple[Norm, ...]
    rotary: Rotary
    attend: PagedAttention
    output: Linear

    @staticmethod
    def load(weights: Weights, layer: str, shape: AttentionShape) -> GatedAttention:
        queries, keys = shape.heads * shape.size, shape.kv_heads * shape.size
        rows = {f"{layer}.attn_q": 2 * queries, f"{layer}.attn_k": keys, f"{layer}.attn_v": keys}
        return GatedAttention(
            shape.size,
            Linears.load_fused(weights, f"{layer}.attn_qkv", rows, weights.width),
            tuple(Norm.load(weights, f"{layer}.attn_{each}_norm", shape.size, weights.rms_eps) for each in "qk"),
            Rotary.load(weights, shape.size, "neox"),  # for text, all of the rotation's sections have one position
            PagedAttention.load(
                weights, layer, shape, scale=weights.settings.optional_number("attention.scale") or None
            ),
            Linear.load(weights, f"{layer}.attn_output", weights.width, queries),
        )

    def __call__(self, x: Tensor, batch: Batch) -> Tensor:
        size, projected = self.size, self.qkv(x)
        both, k, v = (y.reshape(x.shape[0], -1, size) for y in projected)  # both: (tokens, 2 * heads, size)
        q, k = (
            self.rotary.for_batch(batch)(y, batch.positions) for y in (self.norms[0](both[:, ::2]), self.norms[1](k))
        )
        y = self.attend(q, k, v, batch)  # (tokens, heads * size)

        def gate(at: Sequence[Value], both: Operand) -> Value:
            return both[at[0], at[1] + (at[1] // size + 1) * size]

        # Unlike a reshaped view of the gates, this fuses into the matmul.
        return self.output(y * ops.sigmoid(index_map("gates", gate, y.shape, dtypes.F32, projected[0])))


def load(weights: Weights, mlp: Callable[[Weights, str], Map] = GatedMlp.load) -> Network:
    settings = weights.settings
    shape, delta = AttentionShape.read(settings, weights.width), DeltaShape.read(settings)
    count, interval = settings.count("block_count"), settings.count("full_attention_interval", 4)
    listed = settings.get("attention.recurrent_layers", periodic(interval, count))
    recurrent = listed if isinstance(listed, list) else [listed] * count
    if len(recurrent) != count or not all(isinstance(each, int) for each in recurrent):
        raise settings.invalid("attention.recurrent_layers", listed, f"true or false for each of {count} layers")

    depth = len(weights.split.layers)

    def layer(weights: Weights, name: str) -> DecoderLayer:
        recurs = recurrent[weights.index] and weights.index < depth  # a prediction layer always attends
        mixer = DeltaNet.load(weights, name, delta) if recurs else GatedAttention.load(weights, name, shape)
        return DecoderLayer.load(weights, name, mixer, mlp(weights, name), "post_attention_norm")

    return decoder(weights, layer, nextn=True)


# transformers' defaults, for both architectures.
_DEFAULTS = {"vocab_size": 248320, "num_attention_heads": 16, "head_dim": 256, "partial_rotary_factor": 0.25}


def text_model(config: Settings, defaults: Mapping[str, Any]) -> DecoderMapper:
    text = mapping.text_config(config)
    given = {key: value for key, value in text.values.items() if value is not None}
    tied = config.flag("tie_word_embeddings") or text.flag("tie_word_embeddings")
    return DecoderMapper.read(replace(text, values={**_DEFAULTS, **defaults, **given, "tie_word_embeddings": tied}))


def map_layers(
    model: DecoderMapper, settings: Mapping[str, Any], mlp: list[TensorRule], joined: bool
) -> CheckpointMapping:
    """Maps all but the MLP, whose settings and rules are given. For `joined`, see `delta_weights`."""
    config, rope = model.config, mapping.rope_section(model.config)
    config.choice("hidden_act", "silu", "swish")
    config.choice("attn_output_gate", True)
    config.choice("attention_bias", False)
    rotated = int(model.head * min(rope.number("partial_rotary_factor", config.number("partial_rotary_factor")), 1))
    rope_settings, computed = mapping.rope(config, rotated)
    sections = rope.get("mrope_section", [11, 11, 10])
    if not isinstance(sections, list) or len(sections) > 4 or not all(type(n) is int and n >= 0 for n in sections):
        raise rope.invalid("mrope_section", sections, "a list of up to four counts")
    interval, size = config.count("full_attention_interval", 4), config.count("linear_key_head_dim", 128)
    recurrent = sliding_layers(config, periodic(interval, model.depth), sliding="linear_attention")
    key_heads, heads = config.count("linear_num_key_heads", 16), config.count("linear_num_value_heads", 32)
    if heads % key_heads:
        raise config.invalid("linear_num_key_heads", key_heads, f"a divisor of the {heads} value heads")
    if (value_size := config.count("linear_value_head_dim", 128)) != size:
        raise config.invalid("linear_value_head_dim", value_size, f"{size}, since a GGUF has one size for these heads")
    delta = DeltaShape(key_heads, heads, size, config.count("linear_conv_kernel_dim", 4, least=2, most=MAX_TAPS))
    settings = {
        **model.settings(context=32768),
        **settings,
        **rope_settings,
        "rope.dimension_sections": [*sections, 0, 0, 0, 0][:4],
        "ssm.conv_kernel": delta.taps,
        "ssm.state_size": size,
        "ssm.group_count": key_heads,
        "ssm.time_step_rank": heads,
        "ssm.inner_size": heads * size,
        "attention.recurrent_layers": recurrent,
        "full_attention_interval": interval,
    }
    q, *others = model.attention(bias=False, output_bias=False)
    attention = [replace(q, shape=(2 * q.shape[0], model.width)), *others, *model.head_norms(plus_one)]
    weights, norms = model.outer_weights(norm=plus_one), model.norms("post_attention_norm", plus_one)
    for index, recurs in enumerate(recurrent):
        weights += in_layer(index, norms + (delta_weights(model.width, delta, joined) if recurs else attention))
    ignored = ["model.visual.*", "visual.*", "mtp.*", "model.mtp.*"]
    nextn = CheckpointMapping(
        {"block_count": model.depth + 1, "nextn_predict_layers": 1, "attention.recurrent_layers": [*recurrent, False]},
        _nextn_weights(model, norms + attention + mlp),
    )
    return CheckpointMapping(settings, weights + in_every_layer(model.depth, mlp), computed, ignored, nextn)


def _nextn_weights(model: DecoderMapper, layer: list[TensorRule]) -> list[TensorRule]:
    norms = {"enorm": "pre_fc_norm_embedding", "hnorm": "pre_fc_norm_hidden", "shared_head_norm": "norm"}
    rules = [
        *linear("nextn.eh_proj", "fc", (model.width, 2 * model.width)),
        *(TensorRule(f"nextn.{ours}.weight", f"{x}.weight", (model.width,), plus_one) for ours, x in norms.items()),
        *(replace(each, source=tuple(f"layers.0.{x}" for x in each.sources)) for each in layer),
    ]
    return [
        replace(each, name=f"blk.{model.depth}.{each.name}", source=tuple(f"{prefix}.{x}" for x in each.sources))
        for prefix in ("mtp", "model.mtp")
        for each in rules
    ]


def map_checkpoint(config: Settings) -> CheckpointMapping:
    model = text_model(config, {"hidden_size": 4096, "num_hidden_layers": 32, "num_key_value_heads": 4})
    hidden = model.config.count("intermediate_size", 12288)
    return map_layers(model, {"feed_forward_length": hidden}, model.mlp(hidden), joined=True)


_CLASSES = {"Qwen3_5ForConditionalGeneration": "qwen3_5", "Qwen3_5ForCausalLM": "qwen3_5_text"}
ARCHITECTURE = Architecture("qwen35", _CLASSES, map_checkpoint)
