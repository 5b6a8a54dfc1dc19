"""Whisper: an encoder over 30 seconds of log-mel features, and a GPT-2 decoder that also attends to its result."""

from dataclasses import replace
from functools import partial

from ggjit import ops
from ggjit.nn.attention import Attention, AttentionShape
from ggjit.nn.cross_attention import CrossAttention, CrossLayer
from ggjit.nn.decoder import Map, decoder
from ggjit.nn.encoder import ACTIVATIONS, activation
from ggjit.nn.gpt2_block import LayerNorm, Mlp, load_positions
from ggjit.nn.linear import Linear, Linears
from ggjit.nn.vit import VitBlock
from ggjit.ops import Tensor
from ggjit.runtime.model_loader import Weights
from ggjit.runtime.model_runner import MAX_TOKENS
from ggjit.runtime.network import AudioEncoder, Network
from ggjit.weights.mapping import (
    MAX_HEADS,
    MAX_LAYERS,
    Architecture,
    CheckpointMapping,
    Settings,
    TensorRule,
    in_every_layer,
    linear,
    to_f32,
)

FRAMES = 1500  # of the encoder, 20 ms each
MAX_MELS = 1024


def load(weights: Weights) -> Network:
    biased = (f"{name}.bias" for name in ("attn_q", "attn_v", "attn_output", "ffn_up", "ffn_down"))  # but not the keys
    weights, settings, width = weights.requiring(*biased), weights.settings, weights.width
    shape, (function, _) = AttentionShape.read(settings, width), ACTIVATIONS[activation(settings)]
    settings.choice("attention.causal", True)
    settings.count("context_length", most=MAX_TOKENS)  # a prompt is read in one pass
    positions, crosses = load_positions(weights), list[CrossAttention]()

    def layer(weights: Weights, name: str) -> CrossLayer:
        attention = Attention.load(weights, name, width, shape, None)
        crosses.append(CrossAttention.load(weights, name, attention, FRAMES))
        norms = [LayerNorm.load(weights, f"{name}.{each}_norm") for each in ("attn", "cross_attn", "ffn")]
        return CrossLayer(norms[0], attention, norms[1], crosses[-1], norms[2], Mlp.load(weights, name, function))

    network = decoder(weights, layer, LayerNorm.load)
    mels = settings.count("encoder.num_mel_bins", most=MAX_MELS)
    writers = {each.state: each.keys_and_values for each in crosses}
    audio = AudioEncoder((mels, 2 * FRAMES), FRAMES, _load_encoder(weights, mels, function), writers)
    return replace(network, embed=lambda batch: network.embed(batch) + positions(batch.positions), audio=audio)


def _load_encoder(weights: Weights, mels: int, function: Map) -> list[Map]:
    settings, width = weights.settings, weights.width
    heads = settings.count("encoder.attention.head_count", most=MAX_HEADS)
    if width % heads:
        raise settings.invalid("encoder.attention.head_count", heads, f"a divisor of the width, {width}")
    kernels = [weights.vector(f"enc.conv1d.{n}.weight", width, inputs, 3) for n, inputs in ((1, mels), (2, width))]
    biases = [weights.vector(f"enc.conv1d.{n}.bias", width) for n in (1, 2)]
    positions = weights.place(weights.find("enc.position_embd.weight", FRAMES, width))

    def stem(features: Tensor) -> Tensor:
        x = features[None]  # (1, mels, 2 * frames)
        for kernel, bias, stride in zip(kernels, biases, (1, 2), strict=True):
            x = ops.gelu_erf(ops.conv_1d(kernel, x, stride, padding=1) + bias[:, None])
        return x[0].T + positions  # (frames, width)

    depth, hidden = (
        settings.count("encoder.block_count", most=MAX_LAYERS),
        settings.count("encoder.feed_forward_length"),
    )

    def layer(name: str) -> Map:
        qkv = Linears.load(weights, {f"{name}.attn_{each}": width for each in "qkv"}, width)
        output = Linear.load(weights, f"{name}.attn_output", width, width)
        first, second = (LayerNorm.load(weights, f"{name}.{each}_norm") for each in ("attn", "ffn"))
        block = VitBlock(width // heads, first, qkv, output, second, Mlp.load(weights, name, function, hidden))
        return lambda x: block({"x": x})["x"]

    return [stem, *(layer(f"enc.blk.{n}") for n in range(depth)), LayerNorm.load(weights, "enc.output_norm")]


def map_checkpoint(config: Settings) -> CheckpointMapping:
    usual = {"hidden_size": "d_model", "num_attention_heads": "encoder_attention_heads"}  # transformers takes both
    config = replace(config, values={**config.values, **{b: config.get(a) for a, b in usual.items() if config.get(a)}})
    vocab, width = config.count("vocab_size", 51865), config.count("d_model", 384)
    mels, context = config.count("num_mel_bins", 80), config.count("max_target_positions", 448)
    config.choice("max_source_positions", FRAMES)
    config.choice("is_encoder_decoder", True)
    config.flag("scale_embedding")  # transformers computes the factor and never uses it
    settings = {
        "vocab_size": vocab,
        "context_length": context,
        "embedding_length": width,
        "attention.layer_norm_epsilon": 1e-5,
        "hidden_activation": activation(config, key="activation_function"),
        "encoder.num_mel_bins": mels,
    }

    def norm(name: str, source: str) -> list[TensorRule]:
        return [TensorRule(f"{name}.{part}", f"{source}.{part}", (width,)) for part in ("weight", "bias")]

    def attention(name: str, source: str) -> list[TensorRule]:
        parts = {"q": "q", "k": "k", "v": "v", "output": "out"}
        rules = (linear(f"{name}_{a}", f"{source}.{b}_proj", (width, width), a != "k") for a, b in parts.items())
        return sum(rules, norm(f"{name}_norm", f"{source}_layer_norm"))

    def layers(side: str, prefix: str, *more: TensorRule) -> list[TensorRule]:
        depth, hidden = config.count(f"{side}_layers", 4, most=MAX_LAYERS), config.count(f"{side}_ffn_dim", 1536)
        if width % (heads := config.count(f"{side}_attention_heads", 6)):
            raise config.invalid(f"{side}_attention_heads", heads, f"a divisor of the width, {width}")
        sizes = {"block_count": depth, "feed_forward_length": hidden, "attention.head_count": heads}
        settings.update({prefix + key: size for key, size in sizes.items()})
        layer = [*attention("attn", "self_attn"), *more, *norm("ffn_norm", "final_layer_norm")]
        layer += linear("ffn_up", "fc1", (hidden, width), True) + linear("ffn_down", "fc2", (width, hidden), True)
        return in_every_layer(depth, layer, f"model.{side}.layers") + norm("output_norm", f"model.{side}.layer_norm")

    encoder = layers("encoder", "encoder.")
    for name, inputs in (("1", mels), ("2", width)):
        rule = partial(TensorRule, transform=to_f32)
        encoder.append(rule(f"conv1d.{name}.weight", f"model.encoder.conv{name}.weight", (width, inputs, 3)))
        encoder.append(rule(f"conv1d.{name}.bias", f"model.encoder.conv{name}.bias", (width,)))
    encoder.append(TensorRule("position_embd.weight", "model.encoder.embed_positions.weight", (FRAMES, width), to_f32))
    tied = config.flag("tie_word_embeddings", True)
    weights = [
        TensorRule("token_embd.weight", "model.decoder.embed_tokens.weight", (vocab, width)),
        TensorRule("position_embd.weight", "model.decoder.embed_positions.weight", (context, width), to_f32),
        TensorRule("output.weight", "proj_out.weight", (vocab, width), optional=tied),
        *layers("decoder", "", *attention("cross_attn", "encoder_attn")),
        *(replace(each, name=f"enc.{each.name}") for each in encoder),
    ]
    return CheckpointMapping(settings, weights)


ARCHITECTURE = Architecture("whisper", {"WhisperForConditionalGeneration": "whisper"}, map_checkpoint)
