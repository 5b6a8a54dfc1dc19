"""Stores what llama.cpp's samplers make of the cases in support/samplers.py. It needs llama-cpp-python.

python tests/reference/samplers.py                        stores them, for the tiny tokenizer
python tests/reference/samplers.py SEEDS [VOCAB.gguf]     compares on that many seeds, and stores nothing
"""

import ctypes
import sys
import tempfile
from pathlib import Path

import llama_cpp as llama
import numpy as np

sys.path.insert(0, str(Path(__file__).parents[1]))

from support import samplers, tiny

import ggjit as gg
from ggjit import convert
from ggjit.sampling.options import ORDER

DATA = np.dtype([("id", "i4"), ("logit", "f4"), ("p", "f4")])
MU = {1: 24, 2: 16}  # its offset in the state of each Mirostat, which has no accessor


def chain_of(vocab, size, o):
    """As common_sampler_init builds it."""
    breakers = (ctypes.c_char_p * len(o.dry_sequence_breakers))(*map(str.encode, o.dry_sequence_breakers))
    window = o.dry_penalty_last_n if o.dry_penalty_last_n >= 0 else 1 << 16
    arguments = {
        "penalties": ("penalties", size, o.repeat_last_n, o.repeat_penalty, 0, 0),
        "dry": ("dry", vocab, o.dry_multiplier, o.dry_base, o.dry_allowed_length, window, breakers, len(breakers)),
        "top_n_sigma": ("top_n_sigma", o.top_n_sigma),
        "top_k": ("top_k", o.top_k),
        "typ_p": ("typical", o.typical_p, 0),
        "top_p": ("top_p", o.top_p, 0),
        "min_p": ("min_p", o.min_p, 0),
        "xtc": ("xtc", o.xtc_probability, o.xtc_threshold, 0, o.seed),
        "temperature": ("temp_ext", o.temperature, o.dynatemp_range, o.dynatemp_exponent),
        "infill": ("infill", vocab),
    }
    calls = [*(arguments[name] for name in o.samplers or ORDER.values()), ("dist", o.seed)]
    if o.mirostat:
        tuning = o.seed, o.mirostat_tau, o.mirostat_eta
        calls = [
            ("temp", o.temperature),
            ("mirostat", size, *tuning, 100) if o.mirostat == 1 else ("mirostat_v2", *tuning),
        ]
    return [getattr(llama, f"llama_sampler_init_{name}")(*given) for name, *given in calls]


def run(vocab, case):
    """For each step, every token's probability, the chosen token and mu."""
    size, version = case.rows.shape[1], case.sampling.mirostat
    chain, results = chain_of(vocab, size, case.sampling), []
    for token in case.prompt:
        for each in chain:
            llama.llama_sampler_accept(each, token)
    for row in case.rows:
        data, is_sorted = np.zeros(size, DATA), False
        data["id"], data["logit"] = np.arange(size), row
        for each in chain:
            # llama.cpp keeps banned tokens among the candidates, where they make typical sampling's entropy NaN.
            data = data[data["logit"] > -np.inf]
            array = llama.llama_token_data_array(
                data.ctypes.data_as(llama.llama_token_data_p), data.size, -1, is_sorted
            )
            llama.llama_sampler_apply(each, ctypes.byref(array))
            data, is_sorted = np.frombuffer(ctypes.string_at(array.data, 12 * array.size), DATA), array.sorted
        if data[["logit"]].tolist() == [(1.0,)]:  # the infill sampler has put in an end token, and any will do
            data = np.array([(llama.llama_vocab_eos(vocab), 1, 1)], DATA)
        shares, token = np.zeros(size, np.float32), int(data["id"][array.selected])
        shares[data["id"]] = data["p"]
        for each in chain:
            llama.llama_sampler_accept(each, token)
        state = ctypes.cast(chain[-1], ctypes.POINTER(ctypes.c_void_p))[1]
        results.append((shares, token, ctypes.c_float.from_address(state + MU[version]).value if version else 0.0))
    return results


with tempfile.TemporaryDirectory() as scratch:
    path = sys.argv[2] if sys.argv[2:] else convert(tiny.build(Path(scratch) / "tiny"), Path(scratch) / "tiny.gguf")
    tokenizer, peer = gg.Tokenizer.from_gguf(path), llama.Llama(str(path), vocab_only=True, verbose=False)
    vocab, stored = llama.llama_model_get_vocab(peer.model), {}
    for kind in samplers.KINDS:
        cases = (samplers.make_case(kind, seed, tokenizer) for seed in samplers.SEEDS)
        if not sys.argv[1:]:
            columns = zip(*(step for case in cases for step in run(vocab, case)), strict=True)
            stored |= {
                f"{kind}.{name}": np.array(each) for name, each in zip(("p", "token", "mu"), columns, strict=True)
            }
            continue
        found, differing = [], []
        for seed in range(int(sys.argv[1])):
            case = samplers.make_case(kind, seed, tokenizer, 24)
            for step, each in enumerate(samplers.errors(case, tokenizer, run(vocab, case))):
                if each[0] == np.inf:  # the two answers part here
                    differing.append((seed, step))
                    break
                found.append(each)
        print(kind, len(found), "steps agree; largest errors of p and mu", np.max(found, 0), "differing:", differing)
    if stored:
        np.savez_compressed(samplers.REFERENCE, **stored)
