"""`ggjit perplexity`."""

from contextlib import nullcontext
from dataclasses import asdict
from typing import Annotated

from ggjit.bench.perplexity import perplexity as measure
from ggjit.cli.loading import ModelOptions
from ggjit.cli.options import Json, option
from ggjit.cli.output import print_json, print_table
from ggjit.cli.text_input import TextOptions

WINDOW = 512  # tokens, as in llama.cpp's tool, with which most published figures were taken
# The options that say where a model runs. The reference takes no others, since those would change its predictions.
PLACING = ("context", "threads", "device", "gpu_layers", "tensor_split", "cpu_moe", "cpu_moe_layers", "no_repack")


def perplexity(
    loading: ModelOptions,
    text: TextOptions,
    chunks: Annotated[int, option("--chunks N", "Windows to score at most; -1 is all.", min=-1)] = -1,
    against: Annotated[
        str | None,
        option("--against REFERENCE", "A model to compare with: adds KL divergence and top-token agreement."),
    ] = None,
    as_json: Json = False,
) -> None:
    """Measure perplexity on a text, in windows of -c tokens (512)."""
    content = text.read()
    other = ModelOptions(model=against, **{name: getattr(loading, name) for name in PLACING})
    with loading.load() as model, nullcontext() if against is None else other.load() as reference:
        window = model.context if loading.context > 0 else min(WINDOW, model.context, (reference or model).context)
        result = measure(model, content, window, max(chunks, 0) or None, reference)
    if as_json:
        fields = asdict(result)
        divergence = fields.pop("divergence")
        print_json(fields | (divergence or {}))
        return
    rows = [("perplexity", f"{result.perplexity:.4f} +/- {result.standard_error:.4f}")]
    if found := result.divergence:
        rows += [
            ("reference's perplexity", f"{found.reference_perplexity:.4f}"),
            ("KL divergence", f"{found.kl_divergence:.6f} +/- {found.kl_divergence_error:.6f}"),
            ("its 99th percentile", f"{found.kl_divergence_p99:.6f}"),
            ("same top token", f"{found.top_token_agreement:.2%} +/- {found.top_token_agreement_error:.2%}"),
        ]
    rows += [
        ("windows", f"{result.windows:,} of {result.window_tokens:,} tokens"),
        ("scored", f"{result.scored_tokens:,} of the text's {result.total_tokens:,} tokens"),
    ]
    print_table(rows)
