import re
from itertools import pairwise

import numpy as np
import pytest

import ggjit as gg
from ggjit import ArgumentError, RangeError, ShapeError, UnsupportedError
from ggjit.backends import get_device
from ggjit.kernels.recurrent.chunked import Chunked
from ggjit.kernels.recurrent.recurrence import Heads, batch
from ggjit.lang import Capabilities
from ggjit.ops.recurrences import DELTA_BY_HEAD, MAMBA_2, scan_schedule

B, T, H, D = 2, 7, 4, 8
rng = np.random.default_rng(0)


def random(*shape):
    return gg.tensor(rng.uniform(-0.5, 0.5, shape), "f32")


def ones(*shape):
    return gg.tensor(np.ones(shape), "f32")


RATES, BONUS = random(H, 1), random(H, D)
FULL, KEYED, SCALAR = (B, T, H, D), (B, T, H // 2, D), (B, T, H, 1)
# Each takes the state first, then operands whose second axis is the tokens.
RECURRENCES = {
    "ssm_scan": (lambda s, x, dt, b, c: gg.ssm_scan(s, x, dt, RATES, b, c), [FULL, (B, T, H), KEYED, KEYED]),
    "gated_delta_net": (lambda s, *xs: gg.gated_delta_net(*xs, s), [KEYED, KEYED, FULL, SCALAR, SCALAR]),
    "gated_linear_attn": (lambda s, *xs: gg.gated_linear_attn(*xs, s), [FULL] * 4),
    "rwkv_wkv6": (lambda s, k, v, r, td: gg.rwkv_wkv6(k, v, r, BONUS, td, s), [FULL] * 4),
    "rwkv_wkv7": (lambda s, *xs: gg.rwkv_wkv7(*xs, s), [FULL] * 6),
}


@pytest.mark.parametrize("name", RECURRENCES)
def test_tokens_in_pieces_give_the_same_bits_as_all_at_once(name):
    function, shapes = RECURRENCES[name]
    state, xs = random(B, H, D, D), [random(*shape) for shape in shapes]
    whole, last = function(state, *xs)
    sequences, tokens = gg.dim("sequences", B), gg.dim("tokens", T)
    dynamic = {0: {0: sequences}} | {n + 1: {0: sequences, 1: tokens} for n in range(len(xs))}
    step, outputs = gg.compile(function, donate=0, dynamic=dynamic), []
    last, whole = last.numpy(), whole.numpy()
    for start, stop in pairwise((0, 1, 1, 5, T)):
        output, state = step(state, *(x[:, start:stop] for x in xs))
        outputs.append(output.numpy())
    np.testing.assert_array_equal(np.concatenate(outputs, 1), whole)
    np.testing.assert_array_equal(state.numpy(), last)


def test_a_convolution_takes_any_count_of_new_tokens():
    old, new, taps = random(B, D, 3), random(B, D, T), random(D, 4)
    step = gg.compile(lambda new: gg.ssm_conv(gg.concat([old, new], -1), taps), dynamic={0: {2: gg.dim("tokens", T)}})
    whole = gg.ssm_conv(gg.concat([old, new], -1), taps).numpy()
    for count in (0, 1, T):
        np.testing.assert_array_equal(step(new[..., :count]).numpy(), whole[:, :count])


def test_no_id_is_good_among_no_states():
    scan = gg.compile(gg.ssm_scan, dynamic={0: {0: gg.dim("slots", 4)}})
    with pytest.raises(RangeError, match="index 0"):
        scan(ones(0, 1, 1, 2), ones(1, 1, 1, 1), ones(1, 1, 1), ones(1, 1), *[ones(1, 1, 1, 2)] * 2, gg.tensor([0]))


def delta(key_heads=1, keys=4, K=None):
    q, gate = ones(1, 1, key_heads, keys), ones(1, 1, 2, 1)
    return gg.gated_delta_net(q, q, ones(1, 1, 2, 3), gate, gate, ones(1, 2, 3, keys), K)


def scan(slots=1, groups=1):
    b = ones(1, 1, groups, 4)
    return gg.ssm_scan(ones(slots, 2, 3, 4), ones(1, 1, 2, 3), ones(1, 1, 2), ones(2, 1), b, b, gg.tensor([0]))


ERRORS = [
    (lambda: gg.ssm_conv(ones(1, 2, 2), ones(2, 4)), ShapeError, "(1, 2, 2) and (2, 4)"),
    (lambda: scan(groups=3), ShapeError, "G divides H"),
    (lambda: scan(slots=0), RangeError, "every id"),
    (lambda: delta(key_heads=4), ShapeError, "Hk divides H"),
    (lambda: delta(key_heads=0), ShapeError, "(1, 1, 0, 4)"),
    (lambda: delta(keys=5000), UnsupportedError, "5000"),
    (lambda: delta(K=0), ArgumentError, "K=0"),
    (lambda: delta(K=1 << 70), ShapeError, "too many"),
    (lambda: gg.gated_linear_attn(*[ones(3, 1, 2)] * 4, ones(2, 4)), ShapeError, "(3, 1, 2), (2, 4)"),
    (lambda: gg.rwkv_wkv6(*[ones(1, 1, 2)] * 3, ones(2), ones(1, 1, 2), ones(1, 4)), ShapeError, "tf (H, D)"),
    (lambda: gg.solve_tri(ones(2, 2), ones(2, 3), left=False), ShapeError, "(..., M, N)"),
    (lambda: gg.lightning_indexer(*[ones(1, 2, 1, 4)] * 4), ShapeError, "weights (B, 1, T, H)"),
    (lambda: gg.dsv4_hc_pre(ones(1, 2, 3), ones(1, 2), gated=True), ShapeError, "(1, 2, 3) and (1, 2)"),
    (lambda: gg.dsv4_hc_post(ones(1, 3), ones(1, 2, 3), ones(1, 2), ones(1, 2, 3)), ShapeError, "(T, S, S)"),
    (lambda: gg.dsv4_hc_comb(ones(1, 23), ones(3), ones(23)), ShapeError, "(1, 23)"),
    (lambda: gg.dsv4_hc_comb(ones(1, 24), ones(3), ones(24), n_iter=0), ArgumentError, "n_iter"),
]


@pytest.mark.parametrize(("act", "error", "words"), ERRORS, ids=[words for _, _, words in ERRORS])
def test_bad_input_is_named(act, error, words):
    with pytest.raises(error, match=re.escape(words)):
        act()


@pytest.mark.parametrize("subgroup", [1, 32])
@pytest.mark.parametrize(
    ("rule", "values", "keys"), [(MAMBA_2, 64, 128), (MAMBA_2, 80, 128), (DELTA_BY_HEAD, 128, 128)]
)
def test_published_heads_have_the_chunked_form_on_a_small_gpu(rule, values, keys, subgroup):
    caps = Capabilities(workgroup=256, shared_bytes=32 << 10, subgroup=subgroup)
    assert Chunked.fitting(caps, Heads(rule, keys, values)).tokens == 16
    assert Chunked.fitting(caps.portable(), Heads(rule, keys, values)) is None


@pytest.mark.exhaustive
@pytest.mark.parametrize("rule", [MAMBA_2, DELTA_BY_HEAD])
def test_the_self_tests_problem_has_the_cpus_results(gpu, rule):
    """Emulators skip the self-test itself."""
    problem = scan_schedule("scan", batch, Heads(rule, 32, 32)).tuned.problem
    np.testing.assert_allclose(problem(get_device(gpu)), problem(get_device("cpu")), atol=1e-5, equal_nan=False)
