from pathlib import Path

import pytest
from support.fence import Fenced

from ggjit import conformance
from ggjit.conformance import Level
from ggjit.conformance.formats import BLOCKS, SCALARS
from ggjit.dtypes import ALL

PAGE = Path(__file__).parents[2] / "docs" / "ops.md"


def failures(outcomes):
    return [f"{outcome.case}: {outcome.failure}" for outcome in outcomes if outcome.failure]


@pytest.mark.parametrize("op", sorted({case.op for case in conformance.select()}))
def test_the_quick_set_passes(device, op):
    """OpenCL and CUDA take a second for each kernel, so unless they are restricted they get an op's tiny cases."""
    tiny = conformance.select(Level.TINY, op) if device in ("opencl", "cuda") else []
    cases = tiny or conformance.select(Level.QUICK, op)
    assert cases
    assert not failures(conformance.sweep(device, cases))


@pytest.mark.exhaustive
@pytest.mark.slow
def test_every_case_passes_on_the_cpu_and_the_page_says_so():
    """Between unreadable pages: if this dies of a segmentation fault, a kernel touched a byte outside an argument."""
    cpu = Fenced()
    outcomes = conformance.sweep(cpu, conformance.select())
    assert cpu.runs > len(outcomes)
    assert not failures(outcomes)
    assert not any(outcome.declined for outcome in outcomes)
    page = PAGE.read_text("utf-8")
    assert conformance.with_column(page, "CPU", conformance.checked_on(page, "CPU"), outcomes) == page


def test_every_type_has_a_reference():
    assert {*SCALARS, *BLOCKS} == {dtype.name for dtype in ALL}


def test_every_encoder_has_cases():
    encoded = {case.gives for case in conformance.select() if all(each.dtype != case.gives for each in case.inputs)}
    unchecked = {dtype.name for dtype in ALL if dtype.block > 1} - encoded
    assert not unchecked, "add it to ROUNDED or SEARCHED in conformance/cases/formats.py"


def test_no_two_cases_share_a_name():
    names = [str(case) for case in conformance.select()]
    assert len(set(names)) == len(names)
