"""Fine-tuning: LoRA adapters, trained on frozen weights through the architectures' own definitions."""
