"""What ptxas reports, and what the SASS holds, for a layer with Llama 3.1 8B's shapes. This says nothing of speed."""

import re
from collections import Counter

import pytest
from support import compiled_only

PROCESSORS = 132  # of an H100
MIXES = {"q4_0": ("q4_0", {}), "q4_k_m": ("q4_k", {"attn_v": "q6_k", "ffn_down": "q6_k"}), "bf16": ("bf16", {})}
SLOW = [pytest.mark.exhaustive, pytest.mark.slow]


def loop_of(sass, instruction):
    """The instructions between the barriers around an instruction's first use."""
    return next(part for part in re.split(r"BAR\.SYNC.*", "\n".join(sass)) if instruction in part)


def check(kernel, tasks, tokens, architecture, folder):
    report, sass = compiled_only.examine(kernel, architecture, folder)
    used = Counter(line.split()[0].removesuffix(".CONSTANT") for line in sass)
    assert report["spill stores"] == report["spill loads"] == report["stack frame"] == 0, kernel.name
    assert not [name for name in used if name.startswith(("LDL", "STL"))], kernel.name
    if "attention" in kernel.name:
        assert kernel.index.bits == 32
        assert used["HMMA.16816.F32"] == 128  # two products of 16 x 32 x 128, each with a high and a low half
        assert used["LDG.E.128"] >= 8  # a page of 16 KiB, among 128 threads
        assert used["LDSM.16.MT88.4"]
    elif "mul_mat" in kernel.name:
        # Narrow loads are of scales and of the launch's own words.
        assert 16 * used["LDG.E.128"] > 4 * (4 * used["LDG.E"] + 2 * used["LDG.E.U16"] + used["LDG.E.U8"])
        if tokens == 1:
            assert tasks >= 0.95 * PROCESSORS  # Q4_K_M's matrix of values has only 1,024 rows
            assert report["registers"] <= 128  # two workgroups for each processor
        else:
            (instruction,) = {name for name in used if re.match("[IH]MMA", name)}
            assert "LDSM" in loop_of(sass, instruction)
            assert "I2F" not in loop_of(sass, instruction)
    elif "quantize" in kernel.name:
        assert used["SHFL.BFLY"]
        assert used["LDG.E.128"]


@pytest.mark.parametrize("tokens", [1, 512])
def test_a_matmul_in_q4_k(tokens, tmp_path):
    ((kernel, tasks),) = compiled_only.launched(compiled_only.product("q4_k", 4096, 14336), tokens)[-1:]
    assert tasks >= PROCESSORS
    check(kernel, tasks, tokens, "sm_90", tmp_path)


@pytest.mark.parametrize(
    ("mix", "architecture"),
    [
        pytest.param("q4_k_m", "sm_90", marks=SLOW),
        *(pytest.param(*each, marks=SLOW[0]) for each in (("q4_0", "sm_90"), ("bf16", "sm_90"), ("q4_k_m", "sm_80"))),
    ],
)
def test_every_kernel_of_a_layer(mix, architecture, tmp_path):
    dtype, others = MIXES[mix]
    program, seen = compiled_only.layer(dtype, **others), set()
    for tokens in (1, 16, 512):
        for kernel, tasks in compiled_only.launched(program, tokens):
            if kernel.digest not in seen:
                seen.add(kernel.digest)
                check(kernel, tasks, tokens, architecture, tmp_path)
