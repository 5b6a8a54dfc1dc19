"""Reading and writing the GGUF file format."""

from ggjit.gguf.header import TensorInfo
from ggjit.gguf.reader import GGUF, LazyTensors
from ggjit.gguf.writer import save_gguf

__all__ = ["GGUF", "LazyTensors", "TensorInfo", "save_gguf"]
