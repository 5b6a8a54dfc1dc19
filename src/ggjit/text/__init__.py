"""Tokenizers and chat templates, built from GGUF metadata."""

from ggjit.text.templates.template import ChatTemplate
from ggjit.text.tokenizer import Tokenizer
from ggjit.text.tokenizers.checkpoint import tokenizer_metadata
from ggjit.text.tokenizers.decoders import StreamDecoder

__all__ = ["ChatTemplate", "StreamDecoder", "Tokenizer", "tokenizer_metadata"]
