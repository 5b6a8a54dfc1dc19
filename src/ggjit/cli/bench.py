"""`ggjit bench`."""

from dataclasses import asdict
from typing import Annotated

from typer import BadParameter, Option

from ggjit.backends import get_device
from ggjit.cli.loading import ModelOptions
from ggjit.cli.options import Json
from ggjit.cli.output import print_json, print_table
from ggjit.llm.speed import measure_speed

EMULATED = "This device is an emulator that runs on the CPU. These figures are the emulator's, and no GPU's."


def bench(
    loading: ModelOptions,
    prompt_tokens: Annotated[int, Option("--n-prompt", "-p", min=0, metavar="N", help="Tokens of prompt.")] = 256,
    new_tokens: Annotated[int, Option("--n-gen", "-n", min=0, metavar="N", help="Tokens to generate.")] = 64,
    repetitions: Annotated[int, Option("--repetitions", "-r", min=1, metavar="N", help="Timed runs of each.")] = 5,
    as_json: Json = False,
) -> None:
    """Time reading a prompt and generating, sampling included."""
    if not prompt_tokens and not new_tokens:
        raise BadParameter("with -p 0 and -n 0 there is nothing to time")
    with loading.load() as model:
        info = get_device(model.device).info()
        speed = measure_speed(model, prompt_tokens, new_tokens, repetitions)
    threads = (loading.threads if loading.threads > 0 else info.limits["threads"]) if info.kind == "cpu" else None
    warning = EMULATED if info.kind == "software" else None
    if as_json:
        about = {"device": info.name, "hardware": info.hardware, "kind": info.kind, "threads": threads}
        print_json({"model": loading.source, **about, **asdict(speed), "warning": warning})
        return
    rows = [("model", loading.source), ("device", f"{info.name}: {info.hardware}")]
    if threads:
        rows.append(("threads", str(threads)))
    for test, tokens, rate in (
        ("prompt", prompt_tokens, speed.prompt_tokens_per_second),
        ("generation", new_tokens, speed.generation_tokens_per_second),
    ):
        if rate is not None:
            rows.append((test, f"{rate:,.1f} tokens/s ({tokens:,} tokens, median of {repetitions})"))
    rows.append(("launches", f"{speed.launches_per_token:,} a token, {speed.launches_per_layer} a layer"))
    if speed.host_seconds_per_token is not None:
        rows.append(("host time", f"{speed.host_seconds_per_token * 1e3:.3f} ms a token"))
    print_table(rows)
    if warning:
        print(warning)
