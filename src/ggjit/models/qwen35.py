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
from ggjit.nn.decoder_config import DecoderConfig
from ggjit.nn.delta_net import MAX_TAPS, DeltaNet, DeltaShape, delta_weights
from ggjit.nn.linear import GatedMlp, Linear, Linears, Norm
from ggjit.nn.rotary import Rotary
from ggjit.ops import Tensor
from ggjit.ops.core.define import index_map
from ggjit.runtime.model_loader import Weights
from ggjit.runtime.network import Batch, Network
from ggjit.weights import mapping
from ggjit.weights.mapping import Architecture, CheckpointMapping, Config, Weight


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
    def load(weights: Weights, layer: str, width: int, shape: AttentionShape, eps: float) -> GatedAttention:
        queries, keys = shape.heads * shape.size, shape.kv_heads * shape.size
        rows = {f"{layer}.attn_q": 2 * queries, f"{layer}.attn_k": keys, f"{layer}.attn_v": keys}
        scale = weights.settings.number("attention.scale") if weights.settings.get("attention.scale") else None
        return GatedAttention(
            shape.size,
            Linears.load_fused(weights, f"{layer}.attn_qkv", rows, width),
            tuple(Norm.load(weights, f"{layer}.attn_{each}_norm", shape.size, eps) for each in "qk"),
            Rotary.load(weights, shape.size, "neox"),  # for text, all of the rotation's sections have one position
            PagedAttention.load(weights, layer, shape, scale=scale),
            Linear.load(weights, f"{layer}.attn_output", width, queries),
        )

    def __call__(self, x: Tensor, batch: Batch) -> Tensor:
        size, projected = self.size, self.qkv(x)
        both, k, v = (y.reshape(x.shape[0], -1, size) for y in projected)
        q, k = (
            self.rotary.for_batch(batch)(y, batch.positions) for y in (self.norms[0](both[:, ::2]), self.norms[1](k))
        )
        y = self.attend(q, k, v, batch)

        def gate(at: Sequence[Value], both: Operand) -> Value:
            return both[at[0], at[1] + (at[1] // size + 1) * size]

        # Unlike a reshaped view of the gates, this fuses into the product.
        return self.output(y * ops.sigmoid(index_map("gates", gate, y.shape, dtypes.F32, projected[0])))


def load(weights: Weights) -> Network:
    hidden = weights.settings.count("feed_forward_length")
    return hybrid(weights, lambda name, width: GatedMlp.load(weights, name, width, hidden))


def hybrid(weights: Weights, mlp: Callable[[str, int], Map]) -> Network:
    """`mlp` loads a layer's, from the layer's name and the width."""
    settings = weights.settings
    width, eps = settings.count("embedding_length"), settings.number("attention.layer_norm_rms_epsilon")
    attention, delta = AttentionShape.read(settings, width), DeltaShape.read(settings)
    count, interval = settings.count("block_count"), settings.count("full_attention_interval", 4)
    listed = settings.get("attention.recurrent_layers", [(number + 1) % interval for number in range(count)])
    recurrent = listed if isinstance(listed, list) else [listed] * count
    if len(recurrent) != count or not all(isinstance(each, int) for each in recurrent):
        raise settings.invalid("attention.recurrent_layers", listed, f"true or false for each of {count} layers")

    def layer(number: int, name: str) -> DecoderLayer:
        return DecoderLayer(
            Norm.load(weights, f"{name}.attn_norm", width, eps),
            DeltaNet.load(weights, name, width, delta, eps)
            if recurrent[number]
            else GatedAttention.load(weights, name, width, attention, eps),
            Norm.load(weights, f"{name}.post_attention_norm", width, eps),
            mlp(name, width),
        )

    return decoder(weights, width, eps, (layer(*each) for each in enumerate(weights.layer_names())))


# transformers' defaults, for both architectures.
_DEFAULTS = {"vocab_size": 248320, "num_attention_heads": 16, "head_dim": 256, "partial_rotary_factor": 0.25}


def text_model(config: Config, defaults: Mapping[str, Any]) -> DecoderConfig:
    text = mapping.text_config(config)
    given = {key: value for key, value in text.values.items() if value is not None}
    tied = config.flag("tie_word_embeddings") or text.flag("tie_word_embeddings")
    return DecoderConfig.read(replace(text, values={**_DEFAULTS, **defaults, **given, "tie_word_embeddings": tied}))


def translation(
    model: DecoderConfig, settings: Mapping[str, Any], mlps: list[Weight], joined: bool
) -> CheckpointMapping:
    """`joined` is whether DeltaNet's input matrices are stored in pairs."""
    config, rope = model.config, mapping.rope_section(model.config)
    config.choice("hidden_act", "silu", "swish")
    config.choice("attn_output_gate", True)
    config.choice("attention_bias", False)
    rotated = int(model.head * min(rope.number("partial_rotary_factor", config.number("partial_rotary_factor")), 1))
    rope_settings, computed = mapping.rope(config, rotated)
    sections = rope.get("mrope_section", [11, 11, 10])
    if not isinstance(sections, list) or len(sections) > 4 or not all(type(n) is int and n >= 0 for n in sections):
        raise rope.invalid("mrope_section", sections, "a list of up to four counts")
    interval, kinds = config.count("full_attention_interval", 4), ("full_attention", "linear_attention")
    types = config.get("layer_types", [kinds[(number + 1) % interval > 0] for number in range(model.depth)])
    if not isinstance(types, list) or len(types) != model.depth or any(each not in kinds for each in types):
        raise config.invalid("layer_types", types, f"{' or '.join(kinds)} for each of {model.depth} layers")
    recurrent, size = [each == kinds[1] for each in types], config.count("linear_key_head_dim", 128)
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
    weights = model.ends(norm=_plus_one)
    for (block, layer), is_recurrent in zip(model.layers(), recurrent, strict=True):
        weights += model.norms(block, layer, "post_attention_norm", _plus_one)
        if is_recurrent:
            weights += delta_weights(block, f"{layer}.linear_attn", model.width, delta, joined)
            continue
        q, *others = model.attention(block, layer, False, False)
        weights += [replace(q, shape=(2 * q.shape[0], model.width)), *others]
        weights += [
            Weight(f"{block}.attn_{x}_norm.weight", f"{layer}.self_attn.{x}_norm.weight", (model.head,), _plus_one)
            for x in "qk"
        ]
    ignored = ["model.visual.*", "visual.*", "mtp.*", "model.mtp.*"]
    return CheckpointMapping(settings, weights + mlps, computed, ignored)


def _plus_one(weight: Tensor) -> Tensor:
    return weight.astype("f32") + 1


def _translate(config: Config) -> CheckpointMapping:
    model = text_model(config, {"hidden_size": 4096, "num_hidden_layers": 32, "num_key_value_heads": 4})
    hidden = model.config.count("intermediate_size", 12288)
    mlps = [weight for block, layer in model.layers() for weight in model.mlp(block, f"{layer}.mlp", hidden)]
    return translation(model, {"feed_forward_length": hidden}, mlps, joined=True)


_CLASSES = {"Qwen3_5ForConditionalGeneration": "qwen3_5", "Qwen3_5ForCausalLM": "qwen3_5_text"}
CHECKPOINT = Architecture("qwen35", _CLASSES, _translate)
