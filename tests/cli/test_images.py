import json

import pytest
from support import smolvlm

import ggjit as gg

GREEDY = "-n", 8, "--temp", 0


@pytest.fixture(scope="module")
def checkpoint(tmp_path_factory):
    return smolvlm.build(tmp_path_factory.mktemp("smolvlm"))


@pytest.fixture(scope="module")
def paths(tmp_path_factory):
    paths = [tmp_path_factory.mktemp("images") / name for name in ("a.png", "my photo.webp")]
    for seed, path in enumerate(paths):
        smolvlm.noise(90, 70, seed).save(path)
    return paths


@pytest.fixture(scope="module")
def expected(checkpoint, paths):
    with gg.load(checkpoint, device="cpu") as model:
        return model.chat([smolvlm.user(*paths, "What is it")], 8, 0)


def test_run(ggjit, checkpoint, paths, expected, tmp_path):
    assert "mmproj-a.gguf" in ggjit("convert", checkpoint, "-o", tmp_path / "a.gguf").err
    command = "run", tmp_path / "a.gguf", "--image", paths[0], "--image", paths[1], "-p", "What is it", *GREEDY
    assert json.loads(ggjit(*command, "--json").out)["tokens"] == expected.tokens
    assert "only text" in ggjit(*command, "--no-mmproj").err
    assert "--raw" in ggjit(*command, "--raw").err
    assert "absent.gguf" in ggjit(*command, "--mmproj", "absent.gguf").err


def test_chat(ggjit, checkpoint, paths):
    lines = f"/image {paths[1]}\n/clear\n/image {paths[0]}\n/image '{paths[1]}' \nWhat is it\n"
    plain = ggjit("run", checkpoint, "--image", paths[0], "--image", paths[1], "-p", "What is it", *GREEDY)
    assert ggjit("chat", checkpoint, *GREEDY, stdin=lines.encode()).out == plain.out != ""
    assert "absent.png" in ggjit("chat", checkpoint, stdin=b"/image absent.png\n").err
