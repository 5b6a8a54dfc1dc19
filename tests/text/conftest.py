"""Tiny vocabularies, as GGUF metadata. Each fixture is a function whose arguments replace `tokenizer.ggml.` keys."""

import pytest

NORMAL, UNKNOWN, CONTROL, USER_DEFINED, UNUSED, BYTE = range(1, 7)


def _metadata(keys, template):
    metadata = {f"tokenizer.ggml.{key}": value for key, value in keys.items() if value is not None}
    return metadata | ({"tokenizer.chat_template": template} if template else {})


@pytest.fixture(scope="session")
def alphabet():
    """GPT-2's character for each byte."""
    visible = [byte for byte in range(256) if chr(byte).isprintable() and byte != 32]
    others = iter(range(256, 512))
    return [chr(byte if byte in visible else next(others)) for byte in range(256)]


@pytest.fixture(scope="session")
def bpe(alphabet):
    """Ids below 256 are the bytes; then he ll hell hello Ġhello aa abc, and from 263 the special tokens."""

    def build(template=None, controls=(), **keys):
        words = ["he", "ll", "hell", "hello", "Ġhello", "aa", "abc"]
        specials = ["<|im_start|>", "<|im_end|>", "<|bos|>", "<think>", "[PAD267]", *controls]
        defaults = {
            "model": "gpt2",
            "pre": "gpt-2",
            "tokens": alphabet + words + specials,
            "token_type": [NORMAL] * 263 + [CONTROL] * 3 + [USER_DEFINED, UNUSED] + [CONTROL] * len(controls),
            "merges": ["h e", "l l", "he ll", "hell o", "Ġ hello", "a a"],
            "bos_token_id": 265,
            "eos_token_id": 264,
        }
        return _metadata(defaults | keys, template)

    return build


@pytest.fixture(scope="session")
def spm():
    """<unk> <s> </s>, the bytes from 3, and from 259: ▁ a b c ab bc ▁a ▁▁ c▁ c▁a."""

    def build(template=None, **keys):
        scores = {"▁": -9, "a": -9, "b": -9, "c": -9, "ab": -3, "bc": -2, "▁a": -4, "▁▁": -5, "c▁": -1, "c▁a": -6}
        defaults = {
            "model": "llama",
            "tokens": ["<unk>", "<s>", "</s>", *(f"<0x{byte:02X}>" for byte in range(256)), *scores],
            "token_type": [UNKNOWN, CONTROL, CONTROL] + [BYTE] * 256 + [NORMAL] * len(scores),
            "scores": [0.0] * 259 + [float(score) for score in scores.values()],
        }
        return _metadata(defaults | keys, template)

    return build
