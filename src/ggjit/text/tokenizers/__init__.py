"""The stages that turn text into token ids and back, and the readers of tokenizer files."""
