"""ZAYA1: convolutional attention, and at most one expert a token, picked by an MLP that sees the previous layer's."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Any

from ggjit import ops
from ggjit.errors import UnsupportedError
from ggjit.nn.attention import AttentionShape
from ggjit.nn.convolved_attention import MAX_TAPS, ConvolvedAttention
from ggjit.nn.decoder import decoder, rms_norm
from ggjit.nn.deep_router import DeepRouter
from ggjit.nn.experts import Experts, ExpertShape
from ggjit.nn.linear import Norm
from ggjit.nn.rotary import Rotary
from ggjit.nn.sliding_window import layer_windows, sliding_layers, window_settings
from ggjit.ops import Tensor
from ggjit.runtime.model_loader import Weights
from ggjit.runtime.network import Batch, Network
from ggjit.weights import mapping
from ggjit.weights.decoder_mapper import MAX_EXPERTS, DecoderMapper
from ggjit.weights.mapping import Architecture, CheckpointMapping, Settings, TensorRule, in_layer, linear, to_f32


@dataclass(frozen=True)
class Residual:
    scale: Tensor  # of what is added
    stream_scale: Tensor
    bias: Tensor

    @staticmethod
    def load(weights: Weights, part: str) -> Residual:
        names = ("res_scale_hs.weight", "resid_scale.weight", "resid_scale.bias")
        return Residual(*(weights.vector(f"{part}_{name}", weights.width) for name in names))

    def __call__(self, stream: Tensor, added: Tensor) -> Tensor:
        return added * self.scale + (stream * self.stream_scale + self.bias)


@dataclass(frozen=True)
class Layer:
    attention_norm: Norm
    attention: ConvolvedAttention
    after_attention: Residual
    experts_norm: Norm
    route: DeepRouter
    experts: Experts
    after_experts: Residual

    def __call__(self, x: Tensor, batch: Batch, last: bool) -> Tensor:
        x = batch.wanted(self.after_attention(x, self.attention(self.attention_norm(x), batch)), last)
        normed = self.experts_norm(x)  # (tokens or rows, width)
        return self.after_experts(x, self.experts(normed, *self.route(normed, batch, last)))


def load(weights: Weights) -> Network:
    settings, width = weights.settings, weights.width
    shape, experts, windows = AttentionShape.read(settings, width), ExpertShape.read(settings), layer_windows(weights)
    settings.choice("expert_used_count", 1)
    full = Rotary.load(weights, shape.size, "neox")
    sliding = full.changed(
        freq_base=settings.number("rope.freq_base_swa", full.options["freq_base"]),
        n_dims=settings.count("rope.dimension_count_swa", full.options["n_dims"], most=shape.size),
    )
    if sliding.options["n_dims"] % 2:
        raise settings.invalid("rope.dimension_count_swa", sliding.options["n_dims"], "even")

    def layer(weights: Weights, name: str) -> Layer:
        return Layer(
            rms_norm(weights, f"{name}.attn_norm"),
            ConvolvedAttention.load(weights, name, shape, sliding if windows[name] else full, windows[name]),
            Residual.load(weights, f"{name}.attn"),
            rms_norm(weights, f"{name}.ffn_norm"),
            DeepRouter.load(weights, name, experts.count),
            Experts.load(weights, name, experts),
            Residual.load(weights, f"{name}.ffn"),
        )

    scale, bias = (weights.vector(f"res_scale_in.{each}", width) for each in ("weight", "bias"))
    network = decoder(weights.requiring(".ffn_gate_up_exps.weight"), layer)
    return replace(network, embed=lambda batch: (network.embed(batch) + bias) * scale)


def _rope(config: Settings, kind: str, head: int, base: float) -> dict[str, Any]:
    """For the layers of one kind."""
    given = config.get("rope_parameters") is not None
    section = config.section("rope_parameters").section(kind)
    share = config.number("partial_rotary_factor", 1.0)
    size = int(head * section.number("partial_rotary_factor", share if given else 0.5))
    if not 0 < size <= head:
        raise section.invalid("partial_rotary_factor", section.get("partial_rotary_factor"), "a share of a head")
    section.choice("rope_type", "default", "linear", "yarn")
    own = {**config.values, "rope_scaling": None, "rope_parameters": section.values}
    return mapping.rope(Settings(own, config.origin), size, section.number("rope_theta", None if given else base))[0]


def map_checkpoint(config: Settings) -> CheckpointMapping:
    for key, only in (("hidden_act", "silu"), ("attention_bias", False), ("lm_head_bias", False)):
        config.choice(key, only)
    model = DecoderMapper.read(config.with_defaults({"num_key_value_heads": 2}), 128)
    router = config.count("router_hidden_size", 256)
    experts, hidden = config.count("num_experts", 16, most=MAX_EXPERTS), config.count("moe_intermediate_size", 2048)
    taps, grouped_taps = (config.count(f"cca_time{number}", 2, most=MAX_TAPS) for number in range(2))
    slides = sliding_layers(config, [False] * model.depth, "hybrid", "hybrid_sliding")
    settings = {
        **model.settings(131072, 1e-5),
        **_rope(config, "hybrid", model.head, 5e6),
        **window_settings(config, slides),
        "expert_count": experts,
        "expert_used_count": int(config.choice("num_experts_per_tok", 1)),
        "expert_feed_forward_length": hidden,
        "ssm.conv_kernel": taps,
        "router_hidden_size": router,
    }
    if any(slides):
        rope = _rope(config, "hybrid_sliding", model.head, 1e4)
        if "rope.scaling.type" in {**settings, **rope}:
            raise UnsupportedError(f"{config.origin} has sliding layers and a scaled rope_type, which ggjit lacks")
        settings |= {f"{key}_swa": value for key, value in rope.items()}

    width, heads = model.width, model.heads + model.kv_heads
    weights = model.outer_weights(tied=True) + [
        TensorRule(f"res_scale_in.{ours}", f"model.input_hidden_states_{theirs}", (width,))
        for ours, theirs in (("weight", "scale"), ("bias", "bias"))
    ]
    qkv, gate, mlp = "self_attn.qkv_proj", "mlp.gate", "mlp.gate.router_mlp"
    queries, keys, channels = (count * model.head for count in (model.heads, model.kv_heads, heads))
    values = (f"{qkv}.v_proj_current.weight", f"{qkv}.v_proj_delayed.weight")

    def by_tap(w: Tensor) -> Tensor:  # (channels, head, taps) -> (taps, heads, head, head)
        return to_f32(w.reshape(heads, model.head, *w.shape[1:]).permute(3, 0, 1, 2))

    for index in range(model.depth):
        layer = [
            *model.norms(),
            *linear("attn_q", f"{qkv}.q_proj", (queries, width)),
            *linear("attn_k", f"{qkv}.k_proj", (keys, width)),
            TensorRule("attn_v.weight", values, (keys // 2, width), lambda *halves: ops.concat(halves)),
            TensorRule(
                "ssm_conv1d.weight", f"{qkv}.conv_qk_depthwise.weight", (channels, 1, taps), lambda w: to_f32(w[:, 0])
            ),
            TensorRule("ssm_conv1d.bias", f"{qkv}.conv_qk_depthwise.bias", (channels,)),
            TensorRule(
                "cca_conv_grp.weight", f"{qkv}.conv_qk_grouped.weight", (channels, model.head, grouped_taps), by_tap
            ),
            TensorRule("cca_conv_grp.bias", f"{qkv}.conv_qk_grouped.bias", (channels,)),
            TensorRule("cca_temp.weight", "self_attn.qk_norm.temp", (model.kv_heads,)),
            *linear("attn_output", "self_attn.o_proj", (width, queries)),
            *_residual("attn", "post_attention_residual_scale", width),
            *linear("ffn_gate_inp", f"{gate}.down_proj", (router, width), True, to_f32),
            TensorRule("ffn_router_eda.weight", f"{gate}.router_states_scale", (router,), optional=index == 0),
            TensorRule("ffn_router_norm.weight", f"{mlp}.norm.weight", (router,)),
            *linear("ffn_router_fc1", f"{mlp}.fc1", (router, router), True, to_f32),
            *linear("ffn_router_fc2", f"{mlp}.fc2", (router, router), True, to_f32),
            *linear("ffn_router_out", f"{mlp}.out_proj", (experts + 1, router), False, to_f32),
            TensorRule("exp_probs_b.bias", f"{gate}.balancing_biases", (experts + 1,)),
            TensorRule("ffn_gate_up_exps.weight", "mlp.experts.gate_up_proj", (experts, 2 * hidden, width)),
            TensorRule("ffn_down_exps.weight", "mlp.experts.down_proj", (experts, width, hidden)),
            *_residual("ffn", "post_mlp_residual_scale", width),
        ]
        weights += in_layer(index, layer)
    return CheckpointMapping(settings, weights, ignored=["diffusion_output_layer.*", "diffusion_markov_head.*"])


def _residual(part: str, source: str, width: int) -> list[TensorRule]:
    """A checkpoint adds a bias to each term before scaling it. GGUF has one bias, for their sum."""
    names = tuple(f"{source}.{term}_{each}" for term in ("hidden_states", "residual") for each in ("scale", "bias"))
    return [
        TensorRule(f"{part}_res_scale_hs.weight", names[0], (width,)),
        TensorRule(f"{part}_resid_scale.weight", names[2], (width,)),
        TensorRule(
            f"{part}_resid_scale.bias",
            names,
            (width,),
            lambda a, b, c, d: to_f32(a) * to_f32(b) + to_f32(c) * to_f32(d),
        ),
    ]


ARCHITECTURE = Architecture("zaya1", {"ZayaForCausalLM": "zaya"}, map_checkpoint, gemma4_tokenizer=True)
