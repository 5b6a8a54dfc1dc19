"""The blocks that architectures are made of. Each loads its own tensors, under GGUF's names."""
