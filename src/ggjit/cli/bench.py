"""`ggjit bench`."""

from dataclasses import asdict, replace
from typing import Annotated

from typer import BadParameter

from ggjit.backends import get_device
from ggjit.bench.profile import PassProfile, Profile, measure_profile
from ggjit.bench.speed import Speed, measure_speed
from ggjit.cli.loading import ModelOptions
from ggjit.cli.options import Json, option
from ggjit.cli.output import print_json, print_table
from ggjit.system import machine

EMULATED = "This device is an emulator that runs on the CPU. These figures are the emulator's, and no GPU's."
WAITED = (
    "Each kernel was launched alone and waited for. Its time includes that, so short ones seem slower than they are."
)
COLUMNS = ("kernel", "type", "shape", "launches", "ms", "of pass", "MB", "GB/s", "of limit", "of peak")


def bench(
    loading: ModelOptions,
    prompt_tokens: Annotated[int, option("--n-prompt -p N", "Tokens of prompt.", min=0)] = 256,
    new_tokens: Annotated[int, option("--n-gen -n N", "Tokens to generate.", min=0)] = 64,
    repetitions: Annotated[int, option("--repetitions -r N", "Timed runs of each.", min=1)] = 5,
    as_json: Json = False,
    depth: Annotated[int, option("--depth -d N", "Tokens already in the cache.", min=0)] = 0,
    profile: Annotated[bool, option("--profile", "List each kernel's time, GB/s and share of the limits.")] = False,
) -> None:
    """Time reading a prompt and generating, sampling included. Only --draft makes it draft."""
    if not prompt_tokens and not new_tokens:
        raise BadParameter("with -p 0 and -n 0 there is nothing to time")
    if loading.draft == "auto":  # made-up text often repeats, so drafts would inflate the speed
        loading = replace(loading, draft="none")
    with loading.load() as model:
        infos = [get_device(name).info() for name in model.device.split(",")]
        speed = measure_speed(model, prompt_tokens, new_tokens, repetitions, depth)
        variants = model.last_pass().variants
        found = measure_profile(model, prompt_tokens, new_tokens, repetitions, depth) if profile else None
    usable = next((each.limits["threads"] for each in infos if each.kind == "cpu"), None)
    threads = loading.threads if usable and loading.threads > 0 else usable
    warning = EMULATED if any(each.kind == "software" for each in infos) else None
    shares = _shares(speed, found) if found else {}
    if as_json:
        hardware, kind = ", ".join(each.hardware for each in infos), ",".join(each.kind for each in infos)
        about = {"device": model.device, "hardware": hardware, "kind": kind, "threads": threads}
        more = {"profile": asdict(found) | shares} if found else {}
        print_json(
            {"model": loading.source, **about, **asdict(speed), "variants": variants, "warning": warning, **more}
        )
        return
    rows = [("model", loading.source), *(("device", f"{each.name}: {each.hardware}") for each in infos)]
    if threads:
        rows.append(("threads", str(threads)))
    if threads and (quota := machine.cpu_quota()) and quota < threads:
        rows[-1] = ("threads", f"{threads}, of which the CPU quota lets {quota} run")
    if depth:
        rows.append(("depth", f"{depth:,} tokens already in the cache"))
    for test, tokens, rate in (
        ("prompt", prompt_tokens, speed.prompt_tokens_per_second),
        ("generation", new_tokens, speed.generation_tokens_per_second),
    ):
        if rate is not None:
            rows.append((test, f"{rate:,.1f} tokens/s ({tokens:,} tokens, median of {repetitions})"))
    rows.append(("launches", f"{speed.launches_per_token:,} a token, {speed.launches_per_layer} a layer"))
    if speed.host_seconds_per_token is not None:
        rows.append(("host time", f"{speed.host_seconds_per_token * 1e3:.3f} ms a token"))
    rows += [("variant", each) for each in variants]
    if found:
        rows.append(("limit", f"{found.read_bytes_per_second / 1e9:,.1f} GB/s, the measured read bandwidth"))
        if peak := found.peak_products_per_second:
            rows.append(("peak", f"{peak / 1e9:,.1f} G int8 products a second, measured in registers"))
        if share := shares["prompt_share_of_peak"]:
            rows.append(("of peak", f"{share:.1%} for the prompt"))
        if share := shares["generation_share_of_limit"]:
            rows.append(("of limit", f"{share:.1%} for generation"))
    print_table(rows)
    if found:
        _print_kernels("The prompt", found.prompt)
        _print_kernels("One generated token", found.generation)
        if found.waits_for_each_launch:
            print(f"\n{WAITED}")
    if warning:
        print(warning)


def _shares(speed: Speed, found: Profile) -> dict[str, float | None]:
    """Of the speeds that users get, so time between the kernels counts too."""
    of_peak = of_limit = None
    if found.prompt and speed.prompt_tokens_per_second and (peak := found.peak_products_per_second):
        of_peak = found.prompt.total.products / speed.prompt_tokens * speed.prompt_tokens_per_second / peak or None
    if found.generation and speed.generation_tokens_per_second:
        of_limit = found.generation.total.bytes * speed.generation_tokens_per_second / found.read_bytes_per_second
    return {"prompt_share_of_peak": of_peak, "generation_share_of_limit": of_limit}


def _print_kernels(title: str, profile: PassProfile | None) -> None:
    if profile is None:
        return
    rows = [
        (
            *(each.name, each.type, each.shape, f"{each.launches:8,}", f"{each.seconds * 1e3:9,.3f}"),
            *(f"{each.share_of_pass:7.1%}", f"{each.bytes / 1e6:9,.3f}", f"{each.bytes_per_second / 1e9:7,.1f}"),
            f"{each.share_of_limit:8.1%}",
            f"{each.share_of_peak:7.1%}" if each.share_of_peak else "",
        )
        for each in (*profile.kernels, profile.total)
    ]
    print(f"\n{title}:")
    print_table(rows, [*COLUMNS[:3], *map(str.rjust, COLUMNS[3:], map(len, rows[-1][3:]))])
