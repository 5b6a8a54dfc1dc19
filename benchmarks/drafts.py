"""Print what speculative decoding gains, on a prompt that edits a text and on one that asks for a new one.

The model needs real weights, since the gain depends on what it says. Each round checks that the tokens are the same
with and without guesses. The prompt is in the cache beforehand, so only generation is timed.
"""

import argparse
import time
from contextlib import ExitStack
from statistics import median

from synthetic import SMOLLM2

import ggjit as gg

TEXT = (
    "The harbour town wakes early. Before the sun is up, the fishing boats leave the quay one after another, and the "
    "baker on the corner lights her ovens. By seven the market is full of peple buying bread, fish and flowers. "
    "Children walk to school along the sea wall, where the gulls wait for crumbs. In the afternoon the wind turns, "
    "the boats come home, and the catch is weighed and sold on the stones of the old square. When evening falls, the "
    "lighthouse begins to turn, and the town grows quiet agian until the next morning."
)
PROMPTS = {
    "Editing a text": f"Repeat this text word for word, with its spelling corrected:\n\n{TEXT}",
    "Writing a new one": "Explain why the sky is blue.",
}


def timed(model: gg.Model, prompt: str) -> tuple[float, list[int]]:
    start = time.perf_counter()
    tokens = model.chat([{"role": "user", "content": prompt}], 128, temperature=0).tokens
    return time.perf_counter() - start, tokens


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model", nargs="?", default=SMOLLM2)
    parser.add_argument("--quant")
    parser.add_argument("--drafts", nargs="+", default=["lookup"], help='"lookup", or smaller models')
    parser.add_argument("--repeats", type=int, default=5)
    options = parser.parse_args()
    print("| Draft | Prompt | Tokens | Guesses accepted | Tokens/s, without | With | Gain |")
    print("| --- | --- | ---: | ---: | ---: | ---: | ---: |")
    for draft in options.drafts:
        with ExitStack() as stack:
            plain, guessing = (
                stack.enter_context(gg.load(options.model, options.quant, draft=each)) for each in (None, draft)
            )
            for name, prompt in PROMPTS.items():
                before, rounds = guessing.stats(), []
                for _ in range(1 + options.repeats):
                    (without, expected), (seconds, tokens) = timed(plain, prompt), timed(guessing, prompt)
                    if tokens != expected:
                        raise SystemExit("guessing changed the answer")
                    rounds.append((len(tokens) / without, len(tokens) / seconds, without / seconds))
                after = guessing.stats()
                accepted = after.accepted_tokens - before.accepted_tokens
                share = accepted / max(after.drafted_tokens - before.drafted_tokens, 1)
                slow, fast, gain = map(median, zip(*rounds[1:], strict=True))
                print(f"| {draft} | {name} | {len(tokens)} | {share:.0%} | {slow:.1f} | {fast:.1f} | {gain:.2f} |")


if __name__ == "__main__":
    main()
