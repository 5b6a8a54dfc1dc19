"""Random cases on which the samplers are held to llama.cpp's. tests/reference/samplers.py stores its results."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np

from ggjit.sampling.chain import Chain
from ggjit.sampling.options import ORDER, Sampling
from ggjit.sampling.sampler import SHORTLIST, Sampler, Shortlist

REFERENCE = Path(__file__).parents[1] / "reference" / "samplers.npz"
KINDS = ("typical", "dry", "xtc", "sigma", "dynatemp", "mirostat1", "mirostat2", "infill", "combined", "reordered")
SEEDS, STEPS = range(8), 12
WORDS = ["Hello", " the", " world", " and", "ing", " it", " in", "\n", ":", "a", "b", "ab", "*", " is", " "]
BREAKERS = [("\n", ":", '"', "*"), (), ("ab", "Hello world"), ("lo the", "g:", "a and it", "\n")]


@dataclass(frozen=True)
class Case:
    sampling: Sampling
    prompt: list[int]
    rows: np.ndarray  # (steps, vocabulary)


def make_case(kind, seed, tokenizer, steps=STEPS):
    random = np.random.RandomState([seed, KINDS.index(kind)])

    def pick(*values):
        return values[random.randint(len(values))]

    own = {
        "typical": {"typical_p": random.uniform(0.1, 0.99)},
        "dry": {
            "dry_multiplier": random.uniform(0.2, 2),
            "dry_base": pick(1.0, 1.1, 1.75),
            "dry_allowed_length": pick(0, 1, 2, 2, 4),
            "dry_penalty_last_n": pick(-1, -1, 5, 20, 64),
            "dry_sequence_breakers": pick(*BREAKERS),
        },
        "xtc": {"xtc_probability": 1.0, "xtc_threshold": pick(0.02, 0.05, 0.1, 0.2, 0.6)},
        "sigma": {"top_n_sigma": random.uniform(0.3, 2.5)},
        "dynatemp": {"dynatemp_range": random.uniform(0.1, 1), "dynatemp_exponent": pick(0.5, 1.0, 2.0)},
    }
    options = {"temperature": pick(0.5, 0.8, 1.0, 1.5), "top_k": pick(0, 10, 40, 100)}
    options |= {"top_p": pick(0.8, 0.95, 1.0), "min_p": pick(0.001, 0.05)}
    if kind in own:
        options |= own[kind]
    elif kind == "infill":
        options |= {"samplers": ["top_k", "top_p", "infill"], "top_k": pick(5, 40)}
    elif kind.startswith("mirostat"):  # which leaves out every other sampler
        options |= own["dry"] | {"mirostat": int(kind[-1]), "repeat_penalty": 1.3}
        options |= {"mirostat_tau": random.uniform(1, 5), "mirostat_eta": random.uniform(0.05, 0.3)}
    else:
        options |= {name: value for each in own.values() if random.rand() < 0.7 for name, value in each.items()}
        options |= {"repeat_penalty": pick(1.0, 1.2), "temperature": pick(0, 0.7, 1.0, 1.5)}
        if kind == "reordered":
            options["samplers"] = random.permutation([*ORDER.values()])[: random.randint(5, 10)].tolist()
    phrases = ["".join(random.choice(WORDS, random.randint(1, 7))) for _ in range(4)]
    prompt = tokenizer.encode("".join(random.choice(phrases, 25)), add_special=False)
    rows = random.normal(0, random.uniform(1, 2.5), (steps, len(tokenizer))).astype(np.float32)
    for row in rows:  # the prompt's tokens are likely, so that the answer repeats parts of it
        row[list(set(prompt))] += 8
        row[list(tokenizer.stop_tokens)] += random.uniform(0, 7) * (kind == "infill")
    return Case(Sampling(**options, seed=seed), prompt, rows)


def shortlist(row):
    ids = np.argsort(-row, kind="stable")[:SHORTLIST]
    return Shortlist(ids.tolist(), row[ids].tolist(), lambda: row)


def errors(case, tokenizer, expected):
    """For each step, how far the probabilities and mu are from `expected`: (probabilities, chosen token, mu) for each.

    The first is infinite if other tokens survive, or if the draw that should choose the token chooses another.
    """
    size, stages, named = len(tokenizer), case.sampling.stages(), tokenizer.encode("<|endoftext|>", False, True)
    ends = tokenizer.stop_tokens.union(named if len(named) == 1 else ())  # llama.cpp knows this one by its text
    chain = Chain(case.sampling, stages, case.prompt, size, tokenizer, ends) if stages else None
    samplers = [Sampler(case.sampling, case.prompt, size, tokenizer, ends) for _ in range(2)]
    for row, (wanted, token, mu) in zip(case.rows, expected, strict=True):
        ids, logits = chain.candidates(np.arange(size), row) if chain else (np.arange(size), row)
        found = np.zeros(size)
        found[ids] = np.exp(logits - logits.max()) / np.exp(logits - logits.max()).sum()
        before = (wanted > wanted[token]) | ((wanted == wanted[token]) & (np.arange(size) < token))
        for sampler in samplers:
            sampler._draws = [found[before].sum() + found[token] / 2]
        tokens = {samplers[0](row).token, samplers[1](shortlist(row)).token}
        same = tokens == {token} and np.array_equal(found > 1e-30, wanted > 1e-30)
        error = np.abs(found - wanted).max() if same else np.inf
        if case.sampling.mirostat:
            chain = samplers[0]._chain
        elif chain:
            chain.accept(token)
        yield error, abs(chain.mu - mu) if case.sampling.mirostat else 0.0
