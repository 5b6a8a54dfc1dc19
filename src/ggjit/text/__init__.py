"""Tokenizers and chat templates, built from GGUF metadata."""

from ggjit.text.chat import ChatTemplate
from ggjit.text.checkpoint import tokenizer_metadata
from ggjit.text.decoding import StreamDecoder
from ggjit.text.tokenizer import Tokenizer

__all__ = ["ChatTemplate", "StreamDecoder", "Tokenizer", "tokenizer_metadata"]
