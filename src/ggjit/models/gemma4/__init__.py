"""Gemma 4: Gemma 3 with larger heads in its full layers, and with shared caches, per-layer inputs or experts."""

from dataclasses import replace

from ggjit import ops
from ggjit.models.gemma4.checkpoint import FULL_BASE, PERIOD, SLIDING_BASE, map_checkpoint
from ggjit.nn.attention import Attention, AttentionShape
from ggjit.nn.decoder import DecoderLayer, decoder, rms_norm
from ggjit.nn.experts import Mixture
from ggjit.nn.linear import GatedMlp
from ggjit.nn.per_layer_inputs import PerLayerBlock, PerLayerInputs
from ggjit.nn.rotary import Rotary
from ggjit.nn.shared_cache import SharedCaches
from ggjit.nn.sliding_window import layer_windows
from ggjit.ops import Tensor
from ggjit.runtime.model_loader import Weights
from ggjit.runtime.network import Batch, Layer, Network
from ggjit.weights.mapping import Architecture


def load(weights: Weights) -> Network:
    settings, width = weights.settings, weights.width
    windows = list(layer_windows(weights, PERIOD).values())
    caches = SharedCaches.read(settings, windows)
    full_layers = [f"blk.{index}" for index, window in enumerate(windows) if not window]
    keys_as_values = not any(f"{name}.attn_{each}.weight" in weights for name in full_layers for each in ("v", "qkv"))
    size = settings.count("embedding_length_per_layer_input", 0, least=0)
    inputs = PerLayerInputs.load(weights, size, caches.last_writer) if size else None
    settings.expect("attention.scale", 1)
    settings.expect("embedding_scale", width**0.5)
    settings.choice("hidden_activation", "gelu_pytorch_tanh")
    rotaries: dict[int, Rotary] = {}  # by window

    def load_attention(weights: Weights, name: str, window: int) -> Attention:
        shape = AttentionShape.read(weights.settings, width, "_swa" if window else "")
        if window not in rotaries:
            rotaries[window] = (
                Rotary.sliding(settings, shape.size, SLIDING_BASE)
                if window  # in full layers, huge factors keep most of each head still
                else Rotary.load(weights.requiring("rope_freqs.weight"), shape.size, "neox", FULL_BASE)
            )
        return Attention.load(
            weights, name, width, shape, rotaries[window], norm_eps=weights.rms_eps, value_norm=True,
            keys_as_values=keys_as_values and not window, window=window, scale=1.0,
        )  # fmt: skip

    def load_layer(weights: Weights, name: str) -> Layer:
        index, attention = weights.index, caches.load(weights, name, load_attention)
        block = DecoderLayer.load(weights, name, attention, GatedMlp.load(weights, name, ops.geglu))
        block = _with_experts(weights, name, block) if settings.get("expert_count") else block
        block, extra = block.with_post_norms(weights, name), inputs and PerLayerBlock.load(weights, name, inputs)
        scale = weights.vector(key, 1) if (key := f"{name}.layer_output_scale.weight") in weights else None

        def layer(x: Tensor, batch: Batch, last: bool) -> Tensor:
            if inputs and not index:
                inputs.carry(x, batch)
            x = block(x, batch, index == caches.last_writer)  # once every cache is written, only wanted rows go on
            x = x + extra(x, batch) if extra else x
            return x if scale is None else x * scale

        return layer

    cap = settings.optional_number("final_logit_softcapping")
    return decoder(weights, load_layer, embedding_scale=width**0.5, soft_cap=cap)


def _with_experts(weights: Weights, name: str, dense: DecoderLayer) -> DecoderLayer:
    """The experts run beside the dense MLP. They, it and the router each norm the stream for themselves."""
    width, eps = weights.width, weights.rms_eps
    mixture = Mixture.load(weights.requiring(".ffn_down_exps.scale"), name, ops.geglu)
    gains = weights.vector(f"{name}.ffn_gate_inp.scale", width)
    before, after_dense, after = (
        rms_norm(weights, f"{name}.{each}") for each in ("pre_ffw_norm_2", "post_ffw_norm_1", "post_ffw_norm_2")
    )

    def both(x: Tensor) -> Tensor:
        routed = ops.rms_norm(x, eps) * gains * width**-0.5
        return after_dense(dense.mlp(dense.mlp_norm(x))) + after(mixture(before(x), routed))

    return replace(dense, mlp_norm=lambda x: x, mlp=both)


_CLASSES = {
    "Gemma4ForCausalLM": "gemma4_text",
    "Gemma4ForConditionalGeneration": "gemma4",
    "Gemma4UnifiedForCausalLM": "gemma4_unified_text",
    "Gemma4UnifiedForConditionalGeneration": "gemma4_unified",
}
ARCHITECTURE = Architecture("gemma4", _CLASSES, map_checkpoint, gemma4_tokenizer=True)
