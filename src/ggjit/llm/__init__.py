"""Sampling, the engine that feeds a model, and `Model`."""

from ggjit.llm.answers import Completion
from ggjit.llm.model import Model, load
from ggjit.llm.stream import Stream

__all__ = ["Completion", "Model", "Stream", "load"]
