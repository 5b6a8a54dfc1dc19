"""The GPU backends' columns of docs/ops.md."""

from pathlib import Path

import pytest

from ggjit import conformance

COLUMNS = {"webgpu": "WebGPU", "vulkan": "WebGPU", "metal": "WebGPU", "opencl": "OpenCL", "cuda": "CUDA"}


@pytest.mark.exhaustive
def test_every_case_passes_and_the_page_says_so(gpu):
    page, column = (Path(__file__).parents[2] / "docs" / "ops.md").read_text("utf-8"), COLUMNS[gpu]
    outcomes = conformance.sweep(gpu, conformance.select())
    assert not [f"{outcome.case}: {outcome.failure}" for outcome in outcomes if outcome.failure]
    assert conformance.with_column(page, column, conformance.checked_on(page, column), outcomes) == page
