"""Each setting that an architecture looks up, given awkward values, is refused or gives a whole graph."""

import contextlib
import math

import pytest
from support import variants

import ggjit as gg
from ggjit import convert
from ggjit.backends import get_device
from ggjit.runtime.executor import LocalExecutor, load_network
from ggjit.weights.checkpoint import ModelFile
from ggjit.weights.convert import open_model
from ggjit.weights.mapping import Settings

VALUES = [0, 1, 2, 3, -1, 2**31 - 1, 1.2e-38, 3e38, math.nan, True, "yarn", [], [0, 1], [[1], [2]]]
NAMES = "llama-yarn mixtral bert deepseek-v3 gemma3 gpt2 gpt-oss phi3-long qwen3-sliding qwen35moe zaya1-sliding"


class Traced(BaseException):
    pass


def stop(*_, **__):
    raise Traced


@pytest.mark.exhaustive
@pytest.mark.parametrize("name", NAMES.split())
def test_awkward_settings(tmp_path, monkeypatch, name):
    opened = open_model(convert(variants.build(tmp_path / name, name), tmp_path / "m.gguf"))
    tensors, keys, get = dict(opened.tensors), set(), Settings.get

    def trace(changes):
        own = {f"{opened.metadata['general.architecture']}.{key}": value for key, value in changes.items()}
        LocalExecutor(load_network(ModelFile(opened.metadata | own, tensors), get_device("cpu"), repack=False))

    monkeypatch.setattr("ggjit.runtime.model_runner.trace_program", stop)
    monkeypatch.setattr(Settings, "get", lambda self, key, default=None: keys.add(key) or get(self, key, default))
    with pytest.raises(Traced):
        trace({})
    assert "embedding_length" in keys
    for key in sorted(keys):
        for value in VALUES:
            with contextlib.suppress(gg.Error), pytest.raises(Traced):
                trace({key: value})
