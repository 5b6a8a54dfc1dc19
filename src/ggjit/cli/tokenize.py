"""`ggjit tokenize`."""

from typing import Annotated

from ggjit.cli.loading import SourceOptions
from ggjit.cli.options import Json, option
from ggjit.cli.output import print_json, print_table
from ggjit.cli.text_input import TextOptions
from ggjit.gguf import GGUF
from ggjit.text import Tokenizer
from ggjit.weights.checkpoint import read_checkpoint
from ggjit.weights.ollama_layout import from_ollama
from ggjit.weights.sources import resolve


def tokenize(
    source: SourceOptions,
    text: TextOptions,
    ids_only: Annotated[bool, option("--ids", "Print only the ids, as a list on one line.")] = False,
    no_bos: Annotated[bool, option("--no-bos", "Add no BOS or EOS.")] = False,
    no_special: Annotated[bool, option("--no-parse-special", "Take control tokens' names as plain text.")] = False,
    as_json: Json = False,
) -> None:
    """Show the tokens of a text. Of a GGUF file it needs only the vocabulary."""
    content, path = text.read(), resolve(source.source)
    file = read_checkpoint(path) if path.is_dir() else GGUF(path)
    tokenizer = Tokenizer(from_ollama(file.metadata, file.tensors)[0])
    ids = tokenizer.encode(content, add_special=not no_bos, parse_special=not no_special)
    pieces = [tokenizer.piece(token).decode("utf-8", "backslashreplace") for token in ids]
    if as_json:
        print_json({"ids": ids, "pieces": pieces})
    elif ids_only:
        print(ids)
    else:
        print_table((token, f"'{piece}'") for token, piece in zip(ids, pieces, strict=True))
