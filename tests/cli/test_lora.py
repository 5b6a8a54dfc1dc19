import pytest
from support import adapters

import ggjit as gg
from ggjit.weights.convert import open_model


@pytest.fixture(scope="module")
def paths(folder, tmp_path_factory):
    shapes, place = (
        {"output.weight": adapters.matrices(open_model(folder))["output.weight"]},
        tmp_path_factory.mktemp("a"),
    )
    names = enumerate(["one.gguf", "two.gguf", "a,b.gguf"])
    return [adapters.write(place / name, "llama", adapters.random_tensors(shapes, seed=seed)) for seed, name in names]


def test_the_flags_reach_the_model(ggjit, folder, paths):
    one, two, odd = paths
    answers = set()
    for flags, lora in (
        ([], None),
        (["--lora", f"{one},{two}", "--lora", odd], paths),
        (["--lora-scaled", f"{one}:-2,{two}:3", "--lora-scaled", f"{odd}:.5"], {one: -2, two: 3, odd: 0.5}),
    ):
        with gg.load(folder, device="cpu", lora=lora) as model:
            answers.add(expected := model.generate("Hello", 20, temperature=0).text)
        assert expected in ggjit("run", folder, "-p", "Hello", "--raw", "-n", 20, "--temp", 0, *flags).out
    assert len(answers) == 3


@pytest.mark.parametrize("value", ["a.gguf", "a.gguf:much", "0.5"])
def test_a_scale_that_is_missing(ggjit, folder, value):
    result = ggjit("run", folder, "-p", "Hello", "--lora-scaled", value)
    assert (result.code, "FILE:SCALE" in result.err) == (2, True)


@pytest.mark.exhaustive
@pytest.mark.slow
def test_control_vectors_and_adapters_that_start_off(ggjit, folder, paths, tmp_path):
    """The range leaves out a direction that the model has no layer for."""
    width = open_model(folder).tensors[adapters.TABLE].shape[1]
    adapters.write_control_vector(path := tmp_path / "v.gguf", [1, 50], width)
    with gg.load(folder, device="cpu", control_vectors=(path, 4), control_vector_layers=(1, 1)) as model:
        expected = model.generate("Hello", 20, temperature=0).text
        assert expected != model.generate("Hello", 20, temperature=0, control_vectors={}).text
    flags = ["--control-vector", path, "--control-vector-scaled", f"{path}:3", "--control-vector-layer-range", -1, 1]
    flags += ["--lora-scaled", f"{paths[0]}:50", "--lora-init-without-apply"]
    assert expected in ggjit("run", folder, "-p", "Hello", "--raw", "-n", 20, "--temp", 0, *flags).out
