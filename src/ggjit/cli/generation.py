"""What the generating commands share: the sampling options, and printing an answer as it is generated."""

import re
import time
from dataclasses import asdict, dataclass, fields
from functools import partial
from typing import Annotated, Any

from typer import BadParameter

from ggjit.cli.options import option
from ggjit.cli.output import note, print_text
from ggjit.cli.text_input import read_text
from ggjit.engine.image_files import ImageFile
from ggjit.engine.outputs import Completion
from ggjit.engine.stream import Stream
from ggjit.model import Model
from ggjit.sampling.options import CONSTRAINTS, Sampling

System = Annotated[str | None, option("--system --system-prompt -sys TEXT", "A system prompt for the chat.")]
Verbose = Annotated[bool, option("--verbose -v", "Report counts of tokens and the time taken, on stderr.")]


@dataclass(frozen=True)
class SamplingOptions:
    """An option that is left out takes the model's own recommendation, or else llama.cpp's default."""

    max_tokens: Annotated[
        int, option("--n-predict -n N", "New tokens at most; -1 is all that the context holds.", min=-2)
    ] = -1
    temperature: Annotated[float | None, option("--temp --temperature X", "0 or less is greedy.")] = None
    top_k: Annotated[int | None, option("--top-k N", "Keep the N likeliest tokens; 0 keeps all.")] = None
    top_p: Annotated[float | None, option("--top-p X", "Keep the likeliest that add up to X.", min=0, max=1)] = None
    min_p: Annotated[float | None, option("--min-p X", "Keep those X times as likely as the best.", min=0, max=1)] = (
        None
    )
    seed: Annotated[int, option("--seed -s N", "-1 is a random one.", min=-1)] = -1
    stop: Annotated[list[str] | None, option("--stop TEXT", "End the answer before this text. May be repeated.")] = None
    ignore_eos: Annotated[bool, option("--ignore-eos", "Go on past the model's end tokens.")] = False
    repeat_penalty: Annotated[
        float | None, option("--repeat-penalty X", "Weaken recent tokens by this factor; 1 is off.")
    ] = None
    repeat_last_n: Annotated[
        int | None, option("--repeat-last-n N", "How many tokens are recent; -1 is all.", min=-1)
    ] = None
    presence_penalty: Annotated[
        float | None, option("--presence-penalty X", "Take X from the logit of each token in the answer.")
    ] = None
    frequency_penalty: Annotated[
        float | None, option("--frequency-penalty X", "Take X from a logit for each use of its token.")
    ] = None
    dry_multiplier: Annotated[
        float | None, option("--dry-multiplier X", "DRY: penalize tokens that extend a repetition; 0 is off.")
    ] = None
    dry_base: Annotated[float | None, option("--dry-base X", "DRY's growth with each repeated token.")] = None
    dry_allowed_length: Annotated[int | None, option("--dry-allowed-length N", "Tokens that may repeat freely.")] = None
    dry_penalty_last_n: Annotated[int | None, option("--dry-penalty-last-n N", "DRY's window; -1 is all.")] = None
    dry_sequence_breakers: Annotated[
        list[str] | None, option("--dry-sequence-breaker TEXT", 'Ends a repetition; or "none". May be repeated.')
    ] = None
    top_n_sigma: Annotated[
        float | None, option("--top-n-sigma --top-nsigma X", "Keep logits within X deviations of the best.")
    ] = None
    typical_p: Annotated[float | None, option("--typical --typical-p X", "Locally typical sampling; 1 is off.")] = None
    xtc_probability: Annotated[
        float | None, option("--xtc-probability X", "XTC: how often the top choices are excluded.")
    ] = None
    xtc_threshold: Annotated[float | None, option("--xtc-threshold X", "The probability of a top choice.")] = None
    dynatemp_range: Annotated[float | None, option("--dynatemp-range X", "How far entropy moves --temp.")] = None
    dynatemp_exponent: Annotated[float | None, option("--dynatemp-exp X", "The power of that entropy.")] = None
    mirostat: Annotated[int | None, option("--mirostat N", "Use Mirostat 1 or 2 and no other sampler.")] = None
    mirostat_tau: Annotated[float | None, option("--mirostat-ent X", "Mirostat's target surprise, in bits.")] = None
    mirostat_eta: Annotated[float | None, option("--mirostat-lr X", "Mirostat's learning rate.")] = None
    samplers: Annotated[
        str | None, option("--samplers --sampler-seq --sampling-seq ORDER", 'Such as "top_k;temperature", or kt.')
    ] = None
    logit_bias: Annotated[
        list[str] | None, option("--logit-bias -l ID+X", "Such as 15043+1, or 15043-inf to ban. May be repeated.")
    ] = None
    json_schema: Annotated[str | None, option("--json-schema -j JSON", "Answer in JSON that fits this schema.")] = None
    json_schema_file: Annotated[str | None, option("--json-schema-file -jf FILE", "A file with the schema.")] = None
    grammar: Annotated[str | None, option("--grammar GBNF", "Answer in this grammar.")] = None
    grammar_file: Annotated[str | None, option("--grammar-file FILE", "A file with the grammar.")] = None
    regex: Annotated[str | None, option("--regex PATTERN", "Answer with text that matches this as a whole.")] = None

    def arguments(self) -> dict[str, Any]:
        """For `Model.stream` and `Model.chat`."""
        given: dict[str, Any] = asdict(self) | {
            "temperature": self.temperature and max(self.temperature, 0.0),
            "top_k": self.top_k and max(self.top_k, 0),
            "seed": None if self.seed < 0 else self.seed,
            "logit_bias": _biases(self.logit_bias or []),
            "dry_sequence_breakers": self.dry_sequence_breakers
            and [text.replace("\\n", "\n") for text in self.dry_sequence_breakers if text != "none"],
            "json_schema": _text_or_file("--json-schema", self.json_schema, self.json_schema_file),
            "grammar": _text_or_file("--grammar", self.grammar, self.grammar_file),
        }
        sampling = {each.name: value for each in fields(Sampling) if (value := given.get(each.name)) is not None}
        Sampling(**sampling)  # refuses bad values before a model is downloaded
        max_tokens = None if self.max_tokens < 0 else self.max_tokens
        return sampling | {"max_tokens": max_tokens, "stop": self.stop, "ignore_eos": self.ignore_eos}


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


def _text_or_file(flag: str, text: str | None, file: str | None) -> str | None:
    if text is not None and file is not None:
        raise BadParameter(f"give {flag} or {flag}-file, not both")
    return text if file is None else read_text(file)


def read_image(path: str) -> bytes:
    """The file's bytes, so that a wrong file is refused at once, and a later change to it does not alter the chat."""
    return ImageFile(path, "the image").data


def user_message(text: str, images: list[bytes]) -> dict[str, Any]:
    parts = [*({"type": "image", "image": each} for each in images), {"type": "text", "text": text}]
    return {"role": "user", "content": parts if images else text}


def system_messages(system: str | None) -> list[dict[str, str]]:
    return [] if system is None else [{"role": "system", "content": system}]


def show(answer: Stream, verbose: bool, arguments: dict[str, Any]) -> None:
    """Prints an answer as it comes, and ends its line whatever ends the answer. `arguments` are those that made it.

    Reasoning is put between markers, since a model's own may print as nothing, or be in the prompt. Under a constraint
    it goes to stderr, so that a program can parse stdout.
    """
    began, completion, reasons = time.perf_counter(), answer.completion, False
    print_reasoning = partial(note, end="") if arguments.keys() & set(CONSTRAINTS) else print_text
    try:
        for delta in answer.deltas():
            if delta.reasoning:
                print_reasoning(("" if reasons else "<think>\n") + delta.reasoning)
                reasons = True
            if reasons and delta.content:
                print_reasoning("\n</think>\n\n")
                reasons = False
            print_text(delta.content)
    finally:
        answer.close()
        if completion.text or completion.finish_reason:
            print(flush=True)
    if verbose:
        note(
            f"prompt: {completion.prompt_tokens} tokens, {completion.cached_tokens} of them cached; "
            f"answer: {len(completion.tokens)} tokens; {time.perf_counter() - began:.2f} s"
        )


def explain_cut(completion: Completion, model: Model, max_tokens: int | None) -> None:
    """Tells the user if the answer ended because the context is full."""
    if completion.finish_reason == "length" and len(completion.tokens) != max_tokens:
        note(f"ggjit: the answer is cut short, as the context of {model.context:,} tokens is full; -c sets its size")
