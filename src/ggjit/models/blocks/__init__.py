"""The parts that architectures share. Each loads itself under GGUF's names, and is then a function of tensors."""
