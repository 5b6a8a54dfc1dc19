"""A tensor outlives its file, unless that is changed in place."""

import gc
import os
import shutil
import sys
import weakref

import numpy as np
import pytest
from support import hazards, tiny

import ggjit as gg
from ggjit.gguf.files import map_file
from ggjit.ops.core.creation import from_mapping

pytestmark = pytest.mark.skipif(sys.platform == "win32", reason="Windows lets nobody change a mapped file")

X = np.arange(64 * 1024, dtype=np.float32).reshape(64, 1024) % 7


@pytest.fixture
def path(tmp_path):
    gg.save_gguf(tmp_path / "x.gguf", {"x": X}, {})
    gg.save_gguf(tmp_path / "other.gguf", {"x": -X}, {})
    os.utime(tmp_path / "x.gguf", (0, 0))  # some file systems' clocks are coarse
    return tmp_path / "x.gguf"


def uses(x):
    total, closed_over = gg.compile(gg.sum), gg.compile(lambda factor: gg.sum(x * factor))
    found = [lambda: x.numpy().sum(), lambda: gg.sum(x).item(), lambda: total(x).item()]
    found.append(lambda: closed_over(gg.tensor([1.0])).item())
    assert [use() for use in found] == [X.sum()] * 4
    return found


@pytest.mark.parametrize(
    "change",
    [
        os.unlink,
        lambda path: path.rename(path.with_name("moved")),
        lambda path: path.with_name("other.gguf").replace(path),
    ],
    ids=["deleted", "renamed", "replaced"],
)
def test_a_tensor_keeps_its_values_when_the_name_goes(path, change):
    ways = uses(gg.GGUF(path).tensors["x"])
    change(path)
    gc.collect()
    assert [use() for use in ways] == [X.sum()] * 4


@pytest.mark.parametrize(
    "change",
    [
        lambda path: os.truncate(path, 0),
        lambda path: shutil.copyfile(path.with_name("other.gguf"), path),
        lambda path: os.truncate(path.rename(path.with_name("moved")), 5000),
    ],
    ids=["emptied", "copied over", "renamed and cut"],
)
def test_a_change_in_place_is_an_error(path, change):
    ways = uses(gg.GGUF(path).tensors["x"])
    change(path)
    for use in ways:
        with pytest.raises(gg.FileError, match=r"x\.gguf' was changed .* load it again"):
            use()


def test_a_compiled_function_keeps_no_file_mapped_and_blames_no_other_argument(path):
    total, mapping = gg.compile(gg.sum), map_file(path)
    total(from_mapping(mapping, 0, "f32", X.shape))
    gone = weakref.ref(mapping)
    del mapping
    os.truncate(path, 0)
    assert gone() is None
    assert total(gg.tensor(X)).item() == X.sum()


@pytest.mark.parametrize("repack", [True, False])
def test_a_model_whose_token_table_is_cut_short(tmp_path, repack):
    with gg.load(tiny.build(tmp_path), device="cpu", repack=repack) as model:
        model.generate(hazards.PROMPT, 2)
        os.truncate(tmp_path / "model.safetensors", 100)
        for use in (model.generate, model.logits):
            with pytest.raises(gg.FileError, match="was changed"):
                use([9, 8, 7])


@pytest.mark.skipif(sys.platform != "linux", reason="only there is SIGBUS caught")
def test_a_cut_during_a_read_is_an_error_and_others_bus_errors_are_left_alone(tmp_path):
    assert hazards.run(hazards.cutting_a_file_short_amid_reads, tmp_path) == f"({['FileError'] * 4}, -7)"
