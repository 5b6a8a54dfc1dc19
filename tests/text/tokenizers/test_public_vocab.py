"""The llama.cpp project's published tokenizer cases."""

from pathlib import Path

import pytest

from ggjit.text import Tokenizer

FOLDER = Path(__file__).resolve().parents[4] / "shared" / "public" / "vocab"


@pytest.mark.skipif(not FOLDER.is_dir(), reason="llama.cpp's test vocabularies are not in ../shared/public/vocab")
@pytest.mark.parametrize("name", ["bert-bge", "deepseek-coder", "falcon", "gpt-2", "llama-spm", "starcoder"])
def test_published_cases(name):
    path = FOLDER / f"ggml-vocab-{name}.gguf"
    tokenizer = Tokenizer.from_gguf(path)
    texts = Path(f"{path}.inp").read_bytes().decode().split("\n__ggml_vocab_test__\n")[:-1]
    lines = Path(f"{path}.out").read_text().splitlines()
    assert texts
    for text, line in zip(texts, lines, strict=True):
        ids = [int(token) for token in line.split()]
        assert tokenizer.encode(text, add_special=False) == ids, text
        if name != "bert-bge":  # WordPiece loses case and spacing
            assert tokenizer.decode(ids) == text
