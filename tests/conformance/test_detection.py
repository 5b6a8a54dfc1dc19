"""The checks fail when they should."""

from dataclasses import replace

import numpy as np
import pytest

import ggjit as gg
from ggjit import conformance, lang
from ggjit.backends import get_device
from ggjit.conformance import Guarded, Level, check
from ggjit.conformance.case import TINY, Near, computed, moved, refused
from ggjit.conformance.inputs import Input, cycled
from ggjit.graph import Read, Schedule
from ggjit.kernels.core.operands import View
from ggjit.ops.core.define import apply


def copy_run(output, source, start, stop):
    target, origin = View(output, writable=True), View(source)
    lang.tasks(1)
    size = target.dtype.size
    with lang.loop(start, target.shape[0] + stop) as at:
        target.buffer.store(at * size, origin.buffer.load(lang.U32, at * size, size), size)


def faulty_copy(dtype, start, stop):
    schedule = Schedule("copy_run", copy_run, (("start", start), ("stop", stop)))
    return moved(
        "CONT", TINY, lambda x: apply(schedule, x.shape, x.dtype, [(x, Read.STORED)]), np.asarray, Input((7,), dtype)
    )


def test_a_skipped_element_and_a_stray_write_are_caught(device):
    assert check(faulty_copy("f32", 0, 0), device).failure is None
    assert "[6] is nan" in check(faulty_copy("f32", 0, -1), device).failure
    assert "StrayWriteError: a kernel wrote byte 28 " in check(faulty_copy("f32", 0, 1), device).failure


@pytest.mark.parametrize(
    ("dtype", "start", "stop", "message"),
    [
        ("f32", -1, 0, "wrote byte -4 "),
        ("i8", 0, 1, "wrote byte 7 "),
        ("i16", 0, 1, "wrote byte 14 "),
        ("i8", 1, 0, "1 of 7 elements are wrong; [0]"),
    ],
)
def test_faults_of_a_single_narrow_element_are_caught(dtype, start, stop, message):
    assert message in check(faulty_copy(dtype, start, stop), "cpu").failure


def test_a_stray_write_to_a_temporary_is_caught():
    case = faulty_copy("f32", 0, 65)  # its arena is rounded up to 256 bytes
    assert "StrayWriteError" in check(replace(case, run=lambda x: gg.cont(case.run(x)[::-1])), "cpu").failure


@pytest.mark.parametrize(
    ("case", "message"),
    [
        (moved("CONT", TINY, gg.cont, np.negative, Input((3,), fill=cycled([0]))), "3 of 3"),
        (computed("NEG", TINY, gg.neg, lambda x: Near(-x), Input((3,)), gives="f16"), "gave f32[3], not f16[3]"),
        (computed("NEG", TINY, gg.neg, lambda x: Near(-x[None]), Input((3,))), "not f32[1, 3]"),
        (computed("NEG", TINY, gg.neg, lambda x: Near(-x * (1 + 2e-7)), Input((3,))), "3 of 3"),
        (computed("NEG", TINY, gg.neg, lambda x: Near(x * np.nan, np.inf), Input((3,))), "3 of 3"),
        (computed("NEG", TINY, gg.neg, lambda x: Near(np.ones(3), 1e30), Input((3,), fill=cycled([np.nan]))), "3 of 3"),
        (computed("NEG", TINY, gg.neg, lambda x: Near(1 - x, 2.0, rms=0.5), Input((3,))), "root mean square is 1"),
        (computed("NEG", TINY, gg.transpose, Near, Input((3,))), "ShapeError"),
        (refused("NEG", TINY, gg.neg, gg.RangeError, Input((3,)), note=""), "did not raise RangeError"),
    ],
)
def test_a_wrong_result_fails(case, message):
    assert message in check(case, "cpu").failure


def test_tolerances_are_tight():
    """An error of a thousandth fails every small f32 case, but for products with rounded activations."""
    device = Guarded(get_device("cpu"))

    unspoilable = set()  # their results are all zeros or infinities

    def spoilt(case):
        def run(*tensors, **options):
            result = case.run(*tensors, **options).numpy()
            if not np.any(np.isfinite(result) & (result != 0)):
                unspoilable.add(str(case))
            return gg.tensor(result * np.float32(1.001))

        return replace(case, run=run)

    def counts(case):
        first = case.inputs[0]
        rounds = case.op == "MUL_MAT" and first.dtype.startswith("q") and "exact" not in case.note
        is_zero = case.note == "zeros" or 0 in (*case.options.get("ne", ()), *(n for x in case.inputs for n in x.shape))
        return case.gives == "f32" and not (rounds or is_zero)

    cases = [case for case in conformance.select(Level.TINY) if counts(case)]
    passing = {str(case) for case in cases if check(spoilt(case), device).failure is None}
    assert passing == unspoilable
    assert len(cases) - len(unspoilable) > 200


def test_a_device_without_64_bits_must_decline_arithmetic_but_still_move():
    device = Guarded(get_device("cpu"))
    device.caps = replace(device.caps, features=device.caps.features - {"f64", "i64"})
    cases = [case for case in conformance.select() if {"f64", "i64"} & {case.gives, *(x.dtype for x in case.inputs)}]
    outcomes = conformance.sweep(device, cases)
    assert not [(str(outcome.case), outcome.failure) for outcome in outcomes if outcome.failure]
    assert {"ADD", "CPY", "SUM", "MUL_MAT"} <= {outcome.case.op for outcome in outcomes if outcome.declined}
    assert {"CONCAT", "REPEAT", "GET_ROWS", "ROPE"} <= {outcome.case.op for outcome in outcomes if not outcome.declined}
    assert conformance.support(outcomes)["SUM"].status == "full"
