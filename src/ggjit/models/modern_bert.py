"""ModernBERT: a pre-norm encoder with RoPE and a gated MLP, in which most layers see only a window of the text."""

from dataclasses import replace

from ggjit.nn.attention import Attention, AttentionShape
from ggjit.nn.decoder import DecoderLayer
from ggjit.nn.encoder import ACTIVATIONS, activation, load_table
from ggjit.nn.gpt2_block import LayerNorm
from ggjit.nn.linear import GatedMlp, Linear, Linears
from ggjit.nn.rotary import Rotary
from ggjit.nn.sliding_window import PATTERN, SIZE, layer_windows, sliding_layers
from ggjit.runtime.model_loader import Weights
from ggjit.runtime.network import Network
from ggjit.weights import pooling
from ggjit.weights.encoder_mapper import EncoderMapper
from ggjit.weights.mapping import Architecture, CheckpointMapping, Settings, in_every_layer, in_layer, linear, rope_type

_PERIOD = 3  # of which the first layer sees the whole text
_FULL_BASE, _SLIDING_BASE = 160_000.0, 10_000.0


def _slides(period: int, depth: int) -> list[bool]:
    return [number % period > 0 for number in range(depth)]


def load(weights: Weights) -> Network:
    settings, width = weights.settings, weights.width
    settings.choice("attention.causal", False)
    if not isinstance(settings.get(PATTERN), list | bool):
        slides = _slides(settings.count(PATTERN, _PERIOD), settings.count("block_count"))
        weights.settings = settings = replace(settings, values={**settings.values, PATTERN: slides})
    windows = layer_windows(weights, window=0)  # each is the sum of both sides
    settings.get(SIZE)  # given even if no layer slides
    shape, hidden = AttentionShape.read(settings, width), settings.count("feed_forward_length")
    full, (_, gate) = Rotary.load(weights, shape.size, "neox", _FULL_BASE), ACTIVATIONS[activation(settings)]
    sliding = full.changed(freq_base=settings.number("rope.freq_base_swa", _SLIDING_BASE))
    if pooling.SCORE not in weights:
        weights.pass_over("cls.")  # llama.cpp's converter keeps a part of pretraining's head

    def norm(weights: Weights, name: str) -> LayerNorm:
        return LayerNorm.load(weights, name, bias="token_embd_norm.bias" in weights)

    def layer(weights: Weights, name: str) -> DecoderLayer:
        rotary, reach = (sliding, max(windows[name] // 2, 1)) if windows[name] else (full, 0)
        attention = Attention.load(weights, name, width, shape, rotary, window=reach, causal=False)
        gate_up = Linears.load_fused(weights, f"{name}.ffn_up", {f"{name}.gate": hidden, f"{name}.up": hidden}, width)
        mlp = GatedMlp(gate_up, Linear.load(weights, f"{name}.ffn_down", width, hidden), gate)
        first = norm(weights, f"{name}.attn_norm") if weights.index else lambda x: x  # the embedding ends in a norm
        return DecoderLayer(first, attention, norm(weights, f"{name}.ffn_norm"), mlp)

    table, first, last = load_table(weights), norm(weights, "token_embd_norm"), norm(weights.at_output(), "output_norm")
    layers = [layer(view, name) for view, name in weights.requiring(".attn_qkv.weight", ".ffn_up.weight").layers()]
    return Network(table.vocab, lambda batch: first(table(batch.tokens)), layers, last, encoder_context=weights.context)


def _rope_base(config: Settings, kind: str, default: float) -> float:
    section = config.section("rope_parameters").section(f"{kind}_attention")
    rope_type(section), rope_type(config.section("rope_scaling"))
    return section.number("rope_theta", default)


def map_checkpoint(config: Settings, classifier: bool = False) -> CheckpointMapping:
    sizes = {"vocab_size": 50368, "intermediate_size": 1152, "num_hidden_layers": 22, "max_position_embeddings": 8192}
    model = EncoderMapper.read(config, **sizes)
    width, depth, hidden = model.width, model.depth, model.hidden
    full = _rope_base(config, "full", config.number("global_rope_theta", _FULL_BASE))
    unset = full if "local_rope_theta" in config.values else _SLIDING_BASE  # null means the same as the full layers'
    settings = {
        **model.settings(config.number("norm_eps", 1e-5), activation(config)),
        SIZE: 2 * config.count("sliding_window", config.count("local_attention", 128, least=2) // 2),
        PATTERN: sliding_layers(config, _slides(config.count("global_attn_every_n_layers", _PERIOD), depth)),
        "rope.freq_base": full,
        "rope.freq_base_swa": _rope_base(config, "sliding", config.number("local_rope_theta", unset)),
    }
    in_norms, in_attention, in_mlp = (config.flag(f"{each}_bias") for each in ("norm", "attention", "mlp"))
    layer = [
        *linear("attn_qkv", "attn.Wqkv", (3 * width, width), in_attention),
        *linear("attn_output", "attn.Wo", (width, width), in_attention),
        *model.norm("ffn_norm", "mlp_norm", in_norms),
        *linear("ffn_up", "mlp.Wi", (2 * hidden, width), in_mlp),
        *linear("ffn_down", "mlp.Wo", (width, hidden), in_mlp),
    ]
    weights = [
        model.table("model.embeddings.tok_embeddings"),
        *model.norm("token_embd_norm", "model.embeddings.norm", in_norms),
        *in_every_layer(depth, layer),
        *(
            rule
            for index in range(1, depth)
            for rule in in_layer(index, model.norm("attn_norm", "attn_norm", in_norms))
        ),
        *model.norm("output_norm", "model.final_norm", in_norms),
    ]
    if classifier:
        weights += model.classifier("head.dense", "classifier", config.flag("classifier_bias"))
        weights += model.norm("cls.norm", "head.norm", in_norms)
        pools = config.choice("classifier_pooling", "cls", "mean")
        settings["classifier.pooling_type"] = pooling.POOLING_TYPES.index(pools)
        settings["classifier.activation"] = config.choice("classifier_activation", *pooling.CLASSIFIER_ACTIVATIONS)
    return CheckpointMapping(settings, weights, ignored=["head.*", "decoder.*"])


_CLASSES = dict.fromkeys(("ModernBertForMaskedLM", "ModernBertForSequenceClassification"), "modernbert")
ARCHITECTURE = Architecture("modern-bert", _CLASSES, map_checkpoint)
