"""`ggjit run`."""

from dataclasses import asdict
from typing import Annotated

from typer import BadParameter

from ggjit.cli.generation import (
    SamplingOptions,
    System,
    Verbose,
    explain_cut,
    read_image,
    show,
    system_messages,
    user_message,
)
from ggjit.cli.loading import ModelOptions
from ggjit.cli.options import Json, option
from ggjit.cli.output import print_json
from ggjit.cli.text_input import TextOptions


def run(
    loading: ModelOptions,
    text: TextOptions,
    sampling: SamplingOptions,
    system: System = None,
    images: Annotated[list[str] | None, option("--image FILE", "An image to ask about. May be repeated.")] = None,
    raw: Annotated[bool, option("--raw", "Continue the text itself, with no chat template.")] = False,
    verbose: Verbose = False,
    as_json: Json = False,
) -> None:
    """Answer one prompt."""
    if raw and system is not None:
        raise BadParameter("a system prompt is part of a chat, so it does not go with --raw")
    if raw and images:
        raise BadParameter("an image is part of a chat, so it does not go with --raw")
    files = [read_image(each) for each in images or ()]
    prompt, arguments = text.read(), sampling.arguments()
    if not raw and not prompt.strip():
        raise BadParameter("the prompt is empty; give it with -p TEXT or -f FILE, or pipe it in")
    with loading.load() as model:
        if raw:
            answer = model.stream(model.tokenizer.encode(prompt, parse_special=True), **arguments)
        else:
            messages = [*system_messages(system), user_message(prompt, files)]
            answer = model.chat(messages, stream=True, **arguments)
        if as_json:
            print_json(asdict(answer.finish()))
        else:
            show(answer, verbose, arguments)
        explain_cut(answer.completion, model, sampling.max_tokens)
