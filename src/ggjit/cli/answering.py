"""What `run` and `chat` share: the sampling options, and showing an answer as it comes."""

import re
import time
from dataclasses import dataclass
from typing import Annotated, Any

from typer import BadParameter, Option

from ggjit.cli.output import note, print_text
from ggjit.cli.reading import read_text
from ggjit.engine.outputs import Completion
from ggjit.engine.stream import Stream
from ggjit.model import Model
from ggjit.sampling.sampler import Sampling

System = Annotated[
    str | None, Option("--system", "--system-prompt", "-sys", metavar="TEXT", help="A system prompt for the chat.")
]
Verbose = Annotated[bool, Option("--verbose", "-v", help="Report counts of tokens and the time taken, on stderr.")]


@dataclass(frozen=True)
class SamplingOptions:
    """One that is left out is the model's own recommendation, or else llama.cpp's default."""

    most: Annotated[
        int,
        Option("--n-predict", "-n", min=-2, metavar="N", help="New tokens at most; -1 is all that the context holds."),
    ] = -1
    temperature: Annotated[
        float | None, Option("--temp", "--temperature", metavar="X", help="0 or less is greedy.")
    ] = None
    top_k: Annotated[int | None, Option("--top-k", metavar="N", help="Keep the N likeliest tokens; 0 keeps all.")] = (
        None
    )
    top_p: Annotated[
        float | None, Option("--top-p", min=0, max=1, metavar="X", help="Keep the likeliest that add up to X.")
    ] = None
    min_p: Annotated[
        float | None, Option("--min-p", min=0, max=1, metavar="X", help="Keep those X times as likely as the best.")
    ] = None
    seed: Annotated[int, Option("--seed", "-s", min=-1, metavar="N", help="-1 is a random one.")] = -1
    stop: Annotated[
        list[str] | None, Option("--stop", metavar="TEXT", help="End the answer before this text. May be repeated.")
    ] = None
    ignore_eos: Annotated[bool, Option("--ignore-eos", help="Go on past the model's end tokens.")] = False
    repeat_penalty: Annotated[
        float | None, Option("--repeat-penalty", metavar="X", help="Weaken recent tokens by this factor; 1 is off.")
    ] = None
    repeat_last_n: Annotated[
        int | None, Option("--repeat-last-n", min=-1, metavar="N", help="How many tokens are recent; -1 is all.")
    ] = None
    presence_penalty: Annotated[
        float | None,
        Option("--presence-penalty", metavar="X", help="Take X from the logit of each token in the answer."),
    ] = None
    frequency_penalty: Annotated[
        float | None, Option("--frequency-penalty", metavar="X", help="Take X from it for each time that it has come.")
    ] = None
    logit_bias: Annotated[
        list[str] | None,
        Option("--logit-bias", "-l", metavar="ID+X", help="Such as 15043+1, or 15043-inf to ban. May be repeated."),
    ] = None
    json_schema: Annotated[
        str | None, Option("--json-schema", "-j", metavar="JSON", help="Answer in JSON that fits this schema.")
    ] = None
    json_schema_file: Annotated[
        str | None, Option("--json-schema-file", "-jf", metavar="FILE", help="A file with the schema.")
    ] = None
    grammar: Annotated[str | None, Option("--grammar", metavar="GBNF", help="Answer in this grammar.")] = None
    grammar_file: Annotated[str | None, Option("--grammar-file", metavar="FILE", help="A file with the grammar.")] = (
        None
    )
    regex: Annotated[
        str | None, Option("--regex", metavar="PATTERN", help="Answer with text that matches this as a whole.")
    ] = None

    def arguments(self) -> dict[str, Any]:
        """For `Model.stream` and `Model.chat`."""
        sampling: dict[str, Any] = {
            "temperature": self.temperature and max(self.temperature, 0.0),
            "top_k": self.top_k and max(self.top_k, 0),
            "top_p": self.top_p,
            "min_p": self.min_p,
            "seed": None if self.seed < 0 else self.seed,
            "repeat_penalty": self.repeat_penalty,
            "repeat_last_n": self.repeat_last_n,
            "presence_penalty": self.presence_penalty,
            "frequency_penalty": self.frequency_penalty,
            "logit_bias": _biases(self.logit_bias or []),
            "json_schema": _given("--json-schema", self.json_schema, self.json_schema_file),
            "grammar": _given("--grammar", self.grammar, self.grammar_file),
            "regex": self.regex,
        }
        sampling = {name: value for name, value in sampling.items() if value is not None}
        Sampling(**sampling)  # refuses bad values before a model is downloaded
        most = None if self.most < 0 else self.most
        return sampling | {"max_tokens": most, "stop": self.stop, "ignore_eos": self.ignore_eos}


def _biases(entries: list[str]) -> dict[int, float]:
    biases: dict[int, float] = {}
    for entry in entries:
        try:
            token, bias = re.split("(?=[+-])", entry, maxsplit=1)
            biases[int(token)] = biases.get(int(token), 0.0) + float(bias)
        except ValueError:
            raise BadParameter(
                f"--logit-bias takes a token id and a signed number, as 15043+1, not {entry!r}"
            ) from None
    return biases


def _given(flag: str, text: str | None, file: str | None) -> str | None:
    if text is not None and file is not None:
        raise BadParameter(f"give {flag} or {flag}-file, not both")
    return text if file is None else read_text(file)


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
