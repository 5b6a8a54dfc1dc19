"""Choosing adapters over HTTP."""

import pytest
from support import adapters, rerankers, variants
from support.serving import CHAT, HELLO, error_of, serving

import ggjit as gg
from ggjit.weights.convert import open_model


@pytest.fixture(scope="module")
def server(folder, tmp_path_factory):
    """Its last two adapters have one name."""
    place, shapes = tmp_path_factory.mktemp("a"), {"output.weight": open_model(folder).tensors["output.weight"].shape}
    paths = [place / "style.gguf", place / "x.gguf", tmp_path_factory.mktemp("b") / "x.gguf"]
    for seed, path in enumerate(paths):
        adapters.write(path, "llama", adapters.random_tensors(shapes, seed=seed))
    lora = dict(zip(paths, (0, 2, 0), strict=True))
    with gg.load(folder, device="cpu", threads=1, lora=lora) as model, serving(model) as served:
        yield served


def test_they_are_listed(server):
    paths = [each.path for each in server.model.adapters.loras]
    listed = [{"id": at, "path": paths[at], "scale": scale} for at, scale in enumerate((0, 2, 0))]
    assert server.http.get("/lora-adapters").json() == listed
    assert [each.id for each in server.client.models.list()] == ["tiny", "style", *paths[1:]]
    assert server.client.models.retrieve("style").parent == "tiny"


def test_a_request_chooses_by_id_or_by_model(server):
    path, scores = server.model.adapters.loras[2].path, set()
    for fields, lora, name in (
        ({"model": "other", "lora": []}, None, "tiny"),
        ({"model": "style"}, 0, "style"),
        ({"model": path}, 2, path),
        ({"lora": [{"id": 0, "scale": 0.5}, {"id": 2, "scale": -1}]}, {0: 0.5, 2: -1}, "tiny"),
        ({"lora": [{"id": 1, "scale": 0}]}, {}, "tiny"),
    ):
        body = {"max_tokens": 1, "temperature": 0, **fields}
        reply = server.http.post(CHAT, json=body | {"messages": HELLO, "logprobs": True}).json()
        scores.add(score := server.model.chat(HELLO, 1, 0, logprobs=0, lora=lora).logprobs[0].logprob)
        assert (reply["model"], reply["choices"][0]["logprobs"]["content"][0]["logprob"]) == (name, score)
        reply = server.http.post("/v1/completions", json=body | {"prompt": [5, 6], "echo": True, "logprobs": 0}).json()
        expected = server.model.log_probs([5, 6, *server.model.generate([5, 6], 1, 0, lora=lora).tokens], lora=lora)
        assert reply["choices"][0]["logprobs"]["token_logprobs"][1:] == pytest.approx(expected, abs=1e-5)
    assert len(scores) == 5


@pytest.mark.parametrize(
    ("fields", "words"),
    [
        ({"lora": [{"id": 3, "scale": 1}]}, "3 was not loaded"),
        ({"lora": [{"id": 0, "scale": 1e30}]}, "lora[0].scale"),
        ({"lora": [{"path": "style.gguf", "scale": 1}]}, "lora[0].id"),
        ({"lora": "style.gguf"}, "list"),
        ({"lora": [{"id": 0, "scale": 1}], "model": "style"}, "leave out lora"),
        ({"model": "x"}, "2 that are loaded"),
        ({"control_vectors": [{"id": 0, "scale": 1}]}, "not loaded"),
    ],
)
def test_a_bad_choice(server, fields, words):
    assert words in error_of(server.http.post(CHAT, json={"messages": HELLO} | fields), 400).message


@pytest.mark.exhaustive
@pytest.mark.slow
@pytest.mark.parametrize(
    ("route", "body", "key"),
    [
        ("/v1/embeddings", {"input": ["Hello", "world"]}, "data"),
        ("/v1/rerank", {"query": "Hello", "documents": ["to", "world"]}, "results"),
    ],
)
def test_embeddings_and_scores(tmp_path, route, body, key):
    folder = (variants if key == "data" else rerankers).build(tmp_path / "model", "bert")
    shapes = {name: shape for name, shape in adapters.matrices(open_model(folder)).items() if "ffn_up" in name}
    path, answers = adapters.write(tmp_path / "a.gguf", "bert", adapters.random_tensors(shapes)), []
    for scale in (0, 1):
        with gg.load(folder, device="cpu", threads=1, lora=(path, scale)) as model, serving(model) as server:
            answers += [server.http.post(route, json=body | {"model": name}).json()[key] for name in ("tiny", "a")]
    assert answers[0] != answers[1] == answers[2] == answers[3]
