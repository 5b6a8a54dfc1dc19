import base64

import numpy as np
import openai
import pytest
from fastapi import FastAPI
from support import saved_models, scripted, tiny, variants
from support.serving import CHAT, HELLO, error_of, serving, strictly

import ggjit as gg

pytestmark = pytest.mark.xdist_group("server")


@pytest.fixture(scope="module")
def bert(tmp_path_factory):
    folder = variants.build(tmp_path_factory.mktemp("bert"), "bert")
    with gg.load(folder, device="cpu", threads=1) as model, serving(model, name="owner/bert:Q4_0") as server:
        yield server


def embed(server, given, **options):
    return server.client.embeddings.create(model="any", input=given, **options)


def test_embeddings_are_transformers_at_unit_length(bert):
    answer = embed(bert, [tiny.IDS[:9], *[tiny.IDS] * 14])  # more than one batch
    assert [each.index for each in answer.data] == list(range(15))
    assert answer.usage.prompt_tokens == answer.usage.total_tokens == 9 + 14 * 80
    vectors = np.array([each.embedding for each in answer.data])
    np.testing.assert_allclose(np.linalg.norm(vectors, axis=1), 1, rtol=1e-5)
    got, expected = variants.sample(vectors)[-1], variants.reference("bert")["logits"].mean(0)
    assert variants.error(got / np.linalg.norm(got), expected / np.linalg.norm(expected)) < variants.TOLERANCE


def test_encodings_and_dimensions(bert):
    plain = bert.http.post("/v1/embeddings", json={"input": "the world"}).json()
    vector = strictly(openai.types.CreateEmbeddingResponse, plain).data[0].embedding
    packed = embed(bert, ["the world"], encoding_format="base64").data[0].embedding
    assert np.frombuffer(base64.b64decode(packed), "<f4").tolist() == vector
    assert embed(bert, bert.model.tokenizer.encode("the world")).data[0].embedding == vector
    short = embed(bert, "the world", dimensions=8).data[0].embedding
    np.testing.assert_allclose(short, vector[:8] / np.linalg.norm(vector[:8]), rtol=1e-5)


def test_a_folders_prompt_and_length(tmp_path):
    folder = saved_models.sentence_folder(tmp_path, **saved_models.FOLDERS["prompt"])
    with gg.load(folder, device="cpu", threads=1) as model, serving(model) as server:
        refusal = error_of(server.http.post("/v1/embeddings", json={"input": saved_models.TEXTS[::-1]}), 400)
        answer = embed(server, saved_models.TEXTS[::2], extra_body={"truncate": True})
        plain = embed(server, "Hello world", extra_body={"prompt_name": "document"})
        assert plain.usage.prompt_tokens == len(model.tokenizer.encode("hello world"))
    assert "input 0" in refusal.message
    assert "max_seq_length is 16" in refusal.message
    for each, expected in zip(answer.data, saved_models.reference("prompt")[::2], strict=True):
        assert variants.error(np.array(each.embedding), expected / np.linalg.norm(expected)) < variants.TOLERANCE


@pytest.mark.parametrize(
    ("body", "words"),
    [
        ({"input": ["a", ""]}, "input 1 is empty"),
        ({"input": []}, "at least 1"),
        ({"input": [[5], [5] * 700]}, "input 1 has 700 tokens, but the context holds 640"),
        ({"input": [9999]}, "9999"),
        ({"input": [[5, 9999]]}, "check_embedding_ctx_length=False"),
        ({"input": "a", "dimensions": 65}, "have 64"),
        ({"input": "a", "encoding_format": "hex"}, "base64"),
    ],
)
def test_bad_embedding_requests(bert, body, words):
    assert words in error_of(bert.http.post("/v1/embeddings", json=body), 400).message


def test_a_model_of_the_other_kind(bert, served):
    assert "encoder" in error_of(bert.http.post(CHAT, json={"messages": HELLO}), 400).message
    assert "--pooling" in error_of(served.http.post("/v1/embeddings", json={"input": "a"}), 400).message


@pytest.mark.parametrize(("pooling", "rows"), [("mean", np.s_[:]), ("last", np.s_[-1:]), ("cls", np.s_[:1])])
def test_a_pooling_for_a_model_that_generates(served, pooling, rows):
    expected = served.model.hidden_states(tiny.IDS[:9], -1)[0, rows].mean(0)
    with serving(served.model, pooling=pooling) as server:
        vector = embed(server, tiny.IDS[:9]).data[0].embedding
    np.testing.assert_allclose(vector, expected / np.linalg.norm(expected), atol=1e-6)


def test_models(bert):
    (card,) = bert.client.models.list()
    assert card.id == "owner/bert:Q4_0"
    assert bert.client.models.retrieve(card.id) == card
    assert strictly(openai.types.Model, bert.http.get(f"/v1/models/{card.id}").json(), ["meta"]).meta["n_ctx"] == 640
    with pytest.raises(openai.NotFoundError, match="no model 'other'"):
        bert.client.models.retrieve("other")


def test_tokens(served):
    def tokens(**body):
        return served.http.post("/tokenize", json=body).json()["tokens"]

    ids = [*scripted.byte_ids("xé"), scripted.END]
    assert tokens(content="xé<|im_end|>") == ids
    assert tokens(content="<|im_end|>", parse_special=False) == scripted.byte_ids("<|im_end|>")
    pieces = [
        {"id": token, "piece": piece} for token, piece in zip(ids, ["x", [195], [169], "<|im_end|>"], strict=True)
    ]
    assert tokens(content="xé<|im_end|>", with_pieces=True) == pieces
    assert served.http.post("/detokenize", json={"tokens": ids}).json() == {"content": "xé<|im_end|>"}
    assert "-1" in error_of(served.http.post("/detokenize", json={"tokens": [-1]}), 400).message


def test_metrics_count_and_keep_few_labels(endless):
    def counts():
        names = ("generated_tokens_total", "prompt_tokens_total", "first_token_seconds_count")
        requests = [(CHAT, "200"), ("other", "404"), ("/v1/models/{name:path}", "404")]
        return np.array(
            [endless.metric(f"ggjit_{name}") for name in names]
            + [endless.metric("ggjit_http_requests_total", route=route, status=status) for route, status in requests]
        )

    before = counts()
    endless.chat(max_tokens=7)
    endless.http.get("/peculiar")
    endless.http.get("/v1/models/peculiar")
    assert (counts() - before).tolist() == [7, 10, 1, 1, 1, 1]
    assert "peculiar" not in endless.http.get("/metrics").text


def test_the_app_can_be_mounted(endless):
    def mounted(app):
        outer = FastAPI()
        outer.mount("/llm", app)
        return outer

    with serving(endless.model, mounted, api_key="secret") as server:
        body = {"messages": HELLO, "max_tokens": 2}
        error_of(server.http.post(f"/llm{CHAT}", json=body), 401)
        answer = server.http.post(f"/llm{CHAT}", json=body, headers={"Authorization": "Bearer secret"}).json()
        assert answer["choices"][0]["message"]["content"] == "ab"
        assert server.http.get("/llm/page.js").status_code == 200
