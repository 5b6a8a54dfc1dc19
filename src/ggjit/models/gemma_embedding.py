"""EmbeddingGemma: Gemma 3 in which tokens also look ahead. llama.cpp's files say so only by this name."""

from dataclasses import replace

from ggjit.models import gemma3
from ggjit.runtime.model_loader import Weights
from ggjit.runtime.network import Network
from ggjit.weights.mapping import Architecture


def load(weights: Weights) -> Network:
    weights.settings.choice("attention.causal", False)
    weights.settings = replace(weights.settings, values={**weights.settings.values, "attention.causal": False})
    return gemma3.load(weights)


ARCHITECTURE = Architecture("gemma-embedding", {"Gemma3TextModel": "gemma3_text"}, gemma3.map_checkpoint)
