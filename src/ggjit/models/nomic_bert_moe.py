"""nomic-embed-text-v2-moe: nomic-bert with biases and no gates, and with experts in every second layer or so."""

from ggjit import ops
from ggjit.models import nomic_bert
from ggjit.nn.decoder import Map
from ggjit.nn.experts import Experts, ExpertShape, Mixture, Router
from ggjit.nn.gpt2_block import Mlp
from ggjit.nn.linear import Linear
from ggjit.runtime.model_loader import Weights
from ggjit.runtime.network import Network
from ggjit.weights.mapping import Architecture


def load(weights: Weights) -> Network:
    period, shape = weights.settings.count("moe_every_n_layers"), ExpertShape.read(weights.settings)

    def mlp(weights: Weights, name: str) -> Map:
        if weights.index % period != 1:
            return Mlp.load(weights, name, ops.gelu_erf)
        router = Router(Linear.load(weights, f"{name}.ffn_gate_inp", shape.count, weights.width), shape.used, False)
        return Mixture(router, Experts.load(weights, name, shape, ops.gelu_erf, gated=False))

    return nomic_bert.load(weights, mlp)


# Only from GGUF: transformers lacks this model, so nothing independent can check a checkpoint's mapping.
ARCHITECTURE = Architecture("nomic-bert-moe", {}, nomic_bert.map_checkpoint)
