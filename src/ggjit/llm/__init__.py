"""Sampling, the engine that feeds a model, and `Model`."""

from ggjit.llm.model import Completion, Model, Stream, load

__all__ = ["Completion", "Model", "Stream", "load"]
