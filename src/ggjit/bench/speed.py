"""A model's speed as its users meet it: through `Model.generate`, sampling included."""

from dataclasses import dataclass
from statistics import median
from time import perf_counter

from ggjit.errors import ContextError
from ggjit.model import Model
from ggjit.system.progress import track


@dataclass(frozen=True)
class Speed:
    """Speeds and times are medians. Each is None if its test had no tokens."""

    prompt_tokens: int
    generated_tokens: int
    repetitions: int
    prompt_tokens_per_second: float | None
    generation_tokens_per_second: float | None
    launches_per_token: int
    launches_per_layer: int
    host_seconds_per_token: float | None
    depth: int = 0


def check_fits(model: Model, tokens: int, depth: int) -> None:
    if depth + tokens > model.context:
        test = f"a test of {tokens:,} tokens" + (f" at a depth of {depth:,}" if depth else "")
        raise ContextError(f"{test} does not fit the context of {model.context:,}")


def some_ids(model: Model, first: int, count: int) -> list[int]:
    return [(first + 7 * at) % model.vocab_size for at in range(count)]


def measure_speed(model: Model, prompt_tokens: int, new_tokens: int, repetitions: int, depth: int = 0) -> Speed:
    """Times a prompt that is read at once, and tokens that are generated after a prompt of one.

    Both follow `depth` tokens that are already in the cache.
    """
    check_fits(model, max(prompt_tokens, new_tokens), depth)
    before = some_ids(model, 0, depth)
    state = model.save_state(before) if depth else None

    def seconds(ids: list[int], count: int) -> float:
        if state:
            model.restore_state(state)
        ids = before + ids
        began = perf_counter()
        model.generate(ids, max_tokens=count, seed=0, ignore_eos=True)
        return perf_counter() - began

    prompt: list[float] = []
    generation: list[float] = []
    host: list[float] = []
    for repetition in track(range(1 + repetitions), "Timing"):
        # Each prompt starts unlike the sequence before it, so none of it is found in the cache.
        ids = some_ids(model, repetition + 1, prompt_tokens)
        if prompt_tokens:
            prompt.append(prompt_tokens / seconds(ids, 1))
        if new_tokens:
            generation.append(new_tokens / seconds([repetition % model.vocab_size], new_tokens))
            host.append(model.last_pass().host_seconds)
    # The first repetition only warms up: it touches the memory, and finds how long a pass may be.
    reading, writing, launching = (median(each[1:]) if each else None for each in (prompt, generation, host))
    last = model.last_pass()
    launches = last.launches, last.launches_per_layer
    return Speed(prompt_tokens, new_tokens, repetitions, reading, writing, *launches, launching, depth)
