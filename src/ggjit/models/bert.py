"""BERT, and the families that GGUF stores under its name: RoBERTa, XLM-RoBERTa, CamemBERT and DistilBERT."""

from dataclasses import replace

from ggjit.nn.attention import Attention, AttentionShape
from ggjit.nn.encoder import ACTIVATIONS, activation, encoder, learned_positions
from ggjit.nn.gpt2_block import Mlp
from ggjit.runtime.model_loader import Weights
from ggjit.runtime.network import Network
from ggjit.weights.encoder_mapper import EncoderMapper
from ggjit.weights.mapping import Architecture, CheckpointMapping, Settings, in_every_layer

_ATTENTION = " ".join(
    f"attention.{each}" for each in ("self.query", "self.key", "self.value", "output.dense", "output.LayerNorm")
)
# Buffers, and the heads of pretraining.
_IGNORED = ("embeddings.position_ids", "embeddings.token_type_ids", "pooler.*", "cls.*", "lm_head.*", "vocab_*")
_DISTILBERT_KEYS = {
    "dim": "hidden_size",
    "n_layers": "num_hidden_layers",
    "n_heads": "num_attention_heads",
    "hidden_dim": "intermediate_size",
}


def load(weights: Weights) -> Network:
    settings, width = weights.settings, weights.width
    shape, causal = AttentionShape.read(settings, width), settings.flag("attention.causal")
    function, _ = ACTIVATIONS[activation(settings)]

    def blocks(weights: Weights, name: str) -> tuple[Attention, Mlp]:
        return Attention.load(weights, name, width, shape, None, causal=causal), Mlp.load(weights, name, function)

    return encoder(weights.requiring(".bias"), blocks, learned_positions(weights))


def map_checkpoint(config: Settings, classifier: bool = False) -> CheckpointMapping:
    if (kind := config.get("model_type")) == "distilbert":
        return _map_distilbert(config, classifier)
    config.choice("position_embedding_type", "absolute")
    if kind == "bert":
        model, head = EncoderMapper.read(config), ("pooler.dense", "classifier")
    else:  # RoBERTa counts positions from the padding token's id
        first, vocab = config.count("pad_token_id", 1, least=0) + 1, 50265 if kind == "roberta" else 30522
        model, head = EncoderMapper.read(config, first, vocab_size=vocab), ("classifier.dense", "classifier.out_proj")
    settings = model.settings(config.number("layer_norm_eps", 1e-12), activation(config, key="hidden_act"))
    settings["attention.causal"] = config.flag("is_decoder")
    layers = in_every_layer(model.depth, model.layer(_ATTENTION), "encoder.layer")
    weights = [*model.embeddings(), model.types(), *layers, *model.classifier(*head) * classifier]
    return CheckpointMapping(settings, weights, ignored=_IGNORED)


def _map_distilbert(config: Settings, classifier: bool) -> CheckpointMapping:
    """It has names of its own, and no token types. transformers takes BERT's keys too, but for the MLP's size."""
    own = {usual: config.get(key) for key, usual in _DISTILBERT_KEYS.items() if config.get(key) is not None}
    values = {**own, **config.values, "intermediate_size": config.get("hidden_dim")}
    model = EncoderMapper.read(replace(config, values=values), num_hidden_layers=6)
    attention = "attention.q_lin attention.k_lin attention.v_lin attention.out_lin sa_layer_norm"
    layer = model.layer(attention, "ffn.lin1 ffn.lin2 output_layer_norm")
    weights = model.embeddings() + in_every_layer(model.depth, layer, "transformer.layer")
    weights += model.classifier("pre_classifier", "classifier") * classifier
    return CheckpointMapping(model.settings(1e-12, activation(config, key="activation")), weights, ignored=_IGNORED)


_CLASSES = {
    **dict.fromkeys(("BertForMaskedLM", "BertForPreTraining", "BertForSequenceClassification"), "bert"),
    **dict.fromkeys(("RobertaForMaskedLM", "RobertaForSequenceClassification"), "roberta"),
    **dict.fromkeys(("XLMRobertaForMaskedLM", "XLMRobertaForSequenceClassification"), "xlm-roberta"),
    **dict.fromkeys(("CamembertForMaskedLM", "CamembertForSequenceClassification"), "camembert"),
    **dict.fromkeys(("DistilBertForMaskedLM", "DistilBertForSequenceClassification"), "distilbert"),
}
ARCHITECTURE = Architecture("bert", _CLASSES, map_checkpoint)
