"""`python -m ggjit.conformance`, which rewrites docs/ops.md."""

import pytest

from ggjit.conformance import Outcome, select, with_column
from ggjit.conformance.__main__ import main


def test_a_sweep_of_one_op_replaces_one_cell(tmp_path, monkeypatch, capsys):
    def page_with_failures(*ops):
        return with_column("", "CPU", "this machine", [Outcome(select(op=op)[0], "wrong") for op in ops])

    def run(op):
        monkeypatch.setattr("sys.argv", ["conformance", str(page), "CPU", "--device", "cpu", "--op", op])
        return main()

    page = tmp_path / "ops.md"
    page.write_text(page_with_failures("silu", "repeat"), "utf-8")
    assert not run("silu")
    assert page.read_text("utf-8") == page_with_failures("repeat")
    with pytest.raises(SystemExit):
        run("nope")
    assert "no cases for NOPE" in capsys.readouterr().err
