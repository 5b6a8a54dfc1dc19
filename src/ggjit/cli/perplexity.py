"""`ggjit perplexity`."""

from dataclasses import asdict
from typing import Annotated

from ggjit.bench.perplexity import perplexity as measure
from ggjit.cli.loading import ModelOptions
from ggjit.cli.options import Json, option
from ggjit.cli.output import print_json, print_table
from ggjit.cli.text_input import TextOptions

WINDOW = 512  # tokens, as in llama.cpp's tool, with which most published figures were taken


def perplexity(
    loading: ModelOptions,
    text: TextOptions,
    chunks: Annotated[int, option("--chunks N", "Windows to score at most; -1 is all.", min=-1)] = -1,
    as_json: Json = False,
) -> None:
    """Measure perplexity on a text, in windows of -c tokens (512)."""
    content = text.read()
    with loading.load() as model:
        window = model.context if loading.context > 0 else min(WINDOW, model.context)
        result = measure(model, content, window, max(chunks, 0) or None)
    if as_json:
        print_json(asdict(result))
        return
    print_table(
        [
            ("perplexity", f"{result.perplexity:.4f} +/- {result.standard_error:.4f}"),
            ("windows", f"{result.windows:,} of {result.window_tokens:,} tokens"),
            ("scored", f"{result.scored_tokens:,} of the text's {result.total_tokens:,} tokens"),
        ]
    )
