"""What Windows does differently with files. `make check-windows` runs these where it is so."""

import os
import sys

import numpy as np
import pytest

import ggjit as gg
from ggjit.system import machine


def test_a_file_can_be_saved_over_while_it_is_mapped(tmp_path):
    path, opened = tmp_path / "é漢.gguf", []
    for value in range(3):
        gg.save_gguf(path, {"w": np.full(4096, value, np.float32)}, {})
        opened.append(gg.GGUF(path))
    assert [set(file.tensors["w"].numpy()) for file in opened] == [{0}, {1}, {2}]


@pytest.mark.skipif(sys.platform == "win32", reason="it imitates Windows")
@pytest.mark.parametrize("refusals", [1, 2])
def test_a_file_that_cannot_be_replaced_is_moved_aside_and_comes_back_on_failure(tmp_path, monkeypatch, refusals):
    def replace(*paths):
        tries.append(paths)
        if len(tries) <= refusals:
            raise PermissionError(13, "Access is denied")
        os.rename(*paths)

    def open_temporary(path, flags):
        handle = real_open(path, flags)
        os.unlink(path)
        return handle

    new, target, tries, real_open = tmp_path / "new.part", tmp_path / "model", [], os.open
    new.write_text("new")
    target.write_text("old")
    with monkeypatch.context() as patch:
        for name, value in {"replace": replace, "open": open_temporary, "O_TEMPORARY": 0}.items():
            patch.setattr(os, name, value, raising=False)
        if refusals == 1:
            machine.replace_file(new, target)
        else:
            with pytest.raises(PermissionError):
                machine.replace_file(new, target)
    left = {path.name: path.read_text() for path in tmp_path.iterdir()}
    assert left == ({"model": "new"} if refusals == 1 else {"model": "old", "new.part": "new"})


def test_messages_show_backslashes_as_they_were_typed(tmp_path):
    folder = tmp_path / r"new\table"
    for attempt in (gg.load, gg.GGUF, lambda path: gg.save_gguf(path / "m.gguf", {}, {})):
        with pytest.raises(gg.NotFoundError) as caught:
            attempt(folder)
        assert f"'{folder}'" in str(caught.value)
