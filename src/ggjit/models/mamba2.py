"""Mamba 2, as in Codestral Mamba: every layer is a norm and a Mamba block."""

from ggjit.nn.decoder import decoder, rms_norm
from ggjit.nn.mamba import Mamba, MambaShape
from ggjit.runtime.model_loader import Weights
from ggjit.runtime.network import Layer, Network
from ggjit.weights import mapping
from ggjit.weights.mapping import OUTPUT, TABLE, Architecture, CheckpointMapping, Settings, TensorRule, in_every_layer


def load(weights: Weights) -> Network:
    def layer(weights: Weights, name: str) -> Layer:
        norm, mamba = rms_norm(weights, f"{name}.attn_norm"), Mamba.load(weights, name, weights.rms_eps)
        return lambda x, batch, last: batch.wanted(x + mamba(norm(x), batch), last)

    return decoder(weights, layer)


def map_checkpoint(config: Settings) -> CheckpointMapping:
    config.choice("hidden_act", "silu", "swish")
    vocab, width, bias = config.count("vocab_size"), config.count("hidden_size"), config.flag("use_bias")
    depth, inner = config.count("num_hidden_layers", most=mapping.MAX_LAYERS), config.count("expand", 2) * width
    shape = MambaShape.named(config, inner, num_heads=128, n_groups=8, state_size=128, conv_kernel=4)
    config.choice("head_dim", inner // shape.heads)
    settings = {
        "vocab_size": vocab,
        "context_length": 1 << 20,  # it has no limit, and llama.cpp's converter writes this
        "embedding_length": width,
        "block_count": depth,
        "feed_forward_length": 0,
        "attention.head_count": 0,
        "attention.layer_norm_rms_epsilon": config.number("layer_norm_epsilon", 1e-5),
        **shape.settings(config),
    }
    layer = [
        TensorRule("attn_norm.weight", "norm.weight", (width,)),
        *shape.weights(width, "mixer", config.flag("use_conv_bias", True), bias, bias),
    ]
    weights = [  # "backbone.", in a checkpoint, is a wrapper's prefix
        TensorRule(TABLE, "model.embeddings.weight", (vocab, width)),
        TensorRule("output_norm.weight", "model.norm_f.weight", (width,)),
        TensorRule(OUTPUT, "lm_head.weight", (vocab, width), optional=config.flag("tie_word_embeddings")),
    ]
    return CheckpointMapping(settings, weights + in_every_layer(depth, layer))


ARCHITECTURE = Architecture("mamba2", {"Mamba2ForCausalLM": "mamba2"}, map_checkpoint)
