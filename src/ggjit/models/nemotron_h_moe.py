"""GGUF's name for a Nemotron-H that has experts. transformers has one class for both."""

from ggjit.models import nemotron_h
from ggjit.models.nemotron_h import load as load
from ggjit.weights.mapping import Architecture

ARCHITECTURE = Architecture("nemotron_h_moe", {}, nemotron_h.map_checkpoint)
