"""Print what speculative decoding gains over `draft=None`, on editing a text and on writing a new one.

The gain depends on what a model says, so the first model needs real weights. Any files with random weights that
compare.py has made are then steered to give the same answers. Each round checks that drafts change no token. Prompts
are in the cache beforehand, so only generation is timed.
"""

import argparse
import time
from collections.abc import Iterator, Sequence
from pathlib import Path
from statistics import median
from typing import Any

from synthetic import FOLDER, SMOLLM2

import ggjit as gg

SHAPES = ("llama-1b-q4_k_m", "qwen35-2b-q4_k_m", "mixture-q4_k_m")
STREAMS = 8
TEXT = (
    "The harbour town wakes early. Before the sun is up, the fishing boats leave the quay one after another, and the "
    "baker on the corner lights her ovens. By seven the market is full of peple buying bread, fish and flowers. "
    "Children walk to school along the sea wall, where the gulls wait for crumbs. In the afternoon the wind turns, "
    "the boats come home, and the catch is weighed and sold on the stones of the old square. When evening falls, the "
    "lighthouse begins to turn, and the town grows quiet agian until the next morning."
)
TOPICS = (
    "the sky is blue",
    "ice floats",
    "we sleep",
    "iron rusts",
    "birds sing",
    "tides turn",
    "bread rises",
    "it rains",
)
SENTENCES = TEXT.removesuffix(".").split(". ")
TEXTS = [". ".join(SENTENCES[at:] + SENTENCES[:at]) + "." for at in range(len(SENTENCES))]
TEXTS += [TEXT.replace("harbour", word) for word in ("old", "little", "quiet")]
PROMPTS = {
    "Editing a text": [f"Repeat this text word for word, with its spelling corrected:\n\n{each}" for each in TEXTS],
    "Writing a new one": [f"Explain why {each}." for each in TOPICS],
}

Script = tuple[list[int], list[int]]  # a prompt, and its answer


def write_scripts(model: gg.Model, prompts: Sequence[str]) -> Iterator[Script]:
    for prompt in prompts[:STREAMS]:
        answer = model.chat([{"role": "user", "content": prompt}], 128, temperature=0)
        yield model.save_state().tokens[: answer.prompt_tokens], answer.tokens


def timed(model: gg.Model, scripts: Sequence[Script], steered: bool) -> tuple[float, list[list[int]]]:
    def steer(ids: Any, logits: Any) -> None:
        prompt, answer = next(each for each in scripts if ids[: len(each[0])].tolist() == each[0])
        logits[answer[len(ids) - len(prompt)]] = 1e9

    prompts, count = [prompt for prompt, _ in scripts], min(len(answer) for _, answer in scripts)
    for prompt in prompts:
        model.save_state(prompt[:-1])
    start = time.perf_counter()
    answers = model.generate_many(prompts, count, 0, ignore_eos=True, logits_processor=steer if steered else None)
    return time.perf_counter() - start, [answer.tokens for answer in answers]


def compare(plain: gg.Model, drafting: gg.Model, scripts: Sequence[Script], steered: bool, repeats: int) -> str:
    before, rounds = drafting.stats(), []
    for _ in range(repeats):
        (without, expected), (seconds, tokens) = timed(plain, scripts, steered), timed(drafting, scripts, steered)
        if tokens != expected:
            raise SystemExit("drafts changed the answer")
        count = sum(map(len, tokens))
        rounds.append((count / without, count / seconds, without / seconds))
    after = drafting.stats()
    drafted, accepted = after.drafted_tokens - before.drafted_tokens, after.accepted_tokens - before.accepted_tokens
    slow, fast, gain = map(median, zip(*rounds, strict=True))
    return f"{count} | {drafted // repeats} | {accepted // repeats} | {slow:.1f} | {fast:.1f} | {gain:.2f}"


def main() -> None:
    found = [path for name in SHAPES if (path := FOLDER / f"{name}.gguf").exists()]
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model", nargs="?", default=SMOLLM2)
    parser.add_argument("--quant")
    parser.add_argument("--drafts", nargs="+", default=["auto"], help="values of gg.load's draft")
    parser.add_argument("--shapes", nargs="*", type=Path, default=found, help="files with random weights")
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--threads", type=int)
    parser.add_argument("--repeats", type=int, default=5, help="rounds")
    options = parser.parse_args()
    print("| Model | Draft | Prompt | Streams | Tokens | Drafted | Accepted | Tokens/s, without | With | Gain |")
    print("| --- | --- | --- | ---: | ---: | ---: | ---: | ---: | ---: | ---: |")
    scripts: dict[str, list[Script]] = {}
    for source in (options.model, *options.shapes):
        steered = source is not options.model
        loading = source, None if steered else options.quant, options.device, options.threads
        for draft in options.drafts:
            with gg.load(*loading, draft=None) as plain, gg.load(*loading, draft=draft) as drafting:
                scripts = scripts or {name: list(write_scripts(plain, each)) for name, each in PROMPTS.items()}
                for streams in (1, STREAMS):
                    for name, each in scripts.items():
                        figures = compare(plain, drafting, each[:streams], steered, options.repeats)
                        print(f"| {Path(source).name} | {draft} | {name} | {streams} | {figures} |", flush=True)


if __name__ == "__main__":
    main()
