import json
from dataclasses import replace

import pytest

import ggjit as gg
from ggjit import conformance
from ggjit.cli import main
from ggjit.conformance import Outcome, checked_on, with_column


def row(page, name):
    (line,) = [line for line in page.splitlines() if line.startswith(f"| {name} |")]
    return [cell.strip() for cell in line.split("|")[2:-1]]


def test_a_sweep_replaces_its_own_column_only():
    failed = [Outcome(conformance.select(op="repeat")[0], "wrong")]
    page = with_column(with_column("", "CPU", "this machine", []), "OpenCL", "an emulator", failed)
    assert row(page, "REPEAT")[:4] == ["full", "not checked", "partial (1 failing)", "not checked"]
    assert row(page, "REPEAT")[4].startswith("`repeat(x, shape=None, axis=..., *, repeats=None)` Tiles")
    assert [checked_on(page, name) for name in ("CPU", "OpenCL", "CUDA")] == [
        "this machine",
        "an emulator",
        "not checked",
    ]
    assert int(row(page, "CPU")[1]) == int(row(page, "OpenCL")[1]) + 1
    assert with_column(page, "CPU", "this machine", []) == page
    assert with_column(page, "OpenCL", "an emulator", []) != page


def run(capsys, *arguments):
    with pytest.raises(SystemExit) as stopped:
        main(["ops", *arguments])
    return stopped.value.code, *capsys.readouterr()


def test_the_command_lists_every_op(capsys):
    status, out, _ = run(capsys, "--json")
    table = json.loads(out)
    assert status == 0
    assert set(table.values()) == {"full"}
    assert {"REPEAT", "SSM_SCAN", "ROPE_BACK"} < set(table)
    assert run(capsys, "--op", "soft_max")[1].split()[-2:] == ["SOFT_MAX", "full"]


def test_the_command_fails_with_a_broken_op(capsys, monkeypatch):
    status, out, _ = run(capsys, "--check", "--op", "silu", "--json")
    assert (status, json.loads(out)) == (0, {"SILU": "full"})
    cases = [replace(case, run=gg.relu) for case in conformance.select(op="silu")]
    monkeypatch.setattr(conformance, "select", lambda op: cases)
    status, out, err = run(capsys, "--check", "--op", "silu", "--json")
    assert (status, json.loads(out)) == (1, {"SILU": "partial"})
    assert "elements are wrong" in err


def test_the_command_takes_several_ops_or_a_type(capsys):
    assert set(json.loads(run(capsys, "--op", "silu", "--op", "relu", "--json")[1])) == {"SILU", "RELU"}
    names = set(json.loads(run(capsys, "--type", "tq1_0", "--json")[1]))
    assert {"CPY", "GET_ROWS", "MUL_MAT"} <= names
    assert "SILU" not in names


@pytest.mark.parametrize("arguments", [("--op", "nope"), ("--type", "nope"), ("--device", "nope")])
def test_an_unknown_name_is_an_error(capsys, arguments):
    status, out, err = run(capsys, *arguments)
    assert (status, out) == (1, "")
    assert "'nope'" in err
