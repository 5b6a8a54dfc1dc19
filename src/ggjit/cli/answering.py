"""What `run` and `chat` share: the sampling options, and showing an answer as it comes."""

import time
from dataclasses import dataclass
from typing import Annotated, Any

from typer import Option

from ggjit.cli.output import note, print_text
from ggjit.llm import Completion, Model, Stream
from ggjit.llm.sampler import Sampling

System = Annotated[
    str | None, Option("--system", "--system-prompt", "-sys", metavar="TEXT", help="A system prompt for the chat.")
]
Verbose = Annotated[bool, Option("--verbose", "-v", help="Report counts of tokens and the time taken, on stderr.")]


@dataclass(frozen=True)
class SamplingOptions:
    most: Annotated[
        int,
        Option("--n-predict", "-n", min=-2, metavar="N", help="New tokens at most; -1 is all that the context holds."),
    ] = -1
    temperature: Annotated[float, Option("--temp", "--temperature", metavar="X", help="0 or less is greedy.")] = 0.8
    top_k: Annotated[int, Option("--top-k", metavar="N", help="Keep the N likeliest tokens; 0 keeps all.")] = 40
    top_p: Annotated[
        float, Option("--top-p", min=0, max=1, metavar="X", help="Keep the likeliest that add up to X.")
    ] = 0.95
    min_p: Annotated[
        float, Option("--min-p", min=0, max=1, metavar="X", help="Keep those X times as likely as the best.")
    ] = 0.05
    seed: Annotated[int, Option("--seed", "-s", min=-1, metavar="N", help="-1 is a random one.")] = -1
    stop: Annotated[
        list[str] | None, Option("--stop", metavar="TEXT", help="End the answer before this text. May be repeated.")
    ] = None
    ignore_eos: Annotated[bool, Option("--ignore-eos", help="Go on past the model's end tokens.")] = False

    def arguments(self) -> dict[str, Any]:
        """For `Model.stream` and `Model.chat`."""
        sampling: dict[str, Any] = {
            "temperature": max(self.temperature, 0.0),
            "top_k": max(self.top_k, 0),
            "top_p": self.top_p,
            "min_p": self.min_p,
            "seed": None if self.seed < 0 else self.seed,
        }
        Sampling(**sampling)  # refuses bad values before a model is downloaded
        most = None if self.most < 0 else self.most
        return sampling | {"max_tokens": most, "stop": self.stop, "ignore_eos": self.ignore_eos}


def system_messages(system: str | None) -> list[dict[str, str]]:
    return [] if system is None else [{"role": "system", "content": system}]


def show(answer: Stream, verbose: bool) -> None:
    """Prints an answer as it comes, and ends its line whatever ends the answer."""
    began, completion = time.perf_counter(), answer.completion
    try:
        for piece in answer:
            print_text(piece)
    finally:
        answer.close()
        if completion.text or completion.finish_reason:
            print(flush=True)
    if verbose:
        note(
            f"prompt: {completion.prompt_tokens} tokens, {completion.cached_tokens} of them cached; "
            f"answer: {len(completion.tokens)} tokens; {time.perf_counter() - began:.2f} s"
        )


def explain_cut(completion: Completion, model: Model, most: int) -> None:
    """Says so if the answer was ended by the context, and neither by the model nor by the user's -n."""
    if completion.finish_reason == "length" and len(completion.tokens) != most:
        note(f"ggjit: the answer is cut short, as the context of {model.context:,} tokens is full; -c sets its size")
