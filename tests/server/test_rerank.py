"""`/v1/rerank`."""

import numpy as np
import pytest
from support import rerankers
from support.rerankers import DOCUMENTS, INSTRUCTION, QUERIES
from support.serving import error_of, serving

import ggjit as gg


@pytest.fixture(scope="module")
def post(tmp_path_factory):
    folder = rerankers.build(tmp_path_factory.mktemp("reranker"), "bert")
    with gg.load(folder, device="cpu", threads=1) as model, serving(model) as served:
        yield lambda path="/v1/rerank", **body: served.http.post(
            path, json={"model": "any", "query": QUERIES[0], "documents": DOCUMENTS, **body}
        )


@pytest.mark.parametrize("path", ["/rerank", "/v1/rerank", "/v2/rerank"])
def test_results_come_best_first(post, path):
    raw = np.array(rerankers.stored("bert")["scores"][0])
    answer = post(
        path, documents=[{"text": each, "id": 7} for each in DOCUMENTS], top_n=3, return_documents=True
    ).json()
    assert answer["results"] == [
        {
            "index": index,
            "relevance_score": pytest.approx(1 / (1 + np.exp(-raw[index])), abs=1e-3),
            "document": {"text": DOCUMENTS[index], "id": 7},
        }
        for index in np.argsort(-raw)[:3]
    ]


def test_raw_scores_an_instruction_and_usage(post):
    results = post(raw_scores=True, instruction=INSTRUCTION).json()["results"]
    scores = [each["relevance_score"] for each in sorted(results, key=lambda each: each["index"])]
    assert scores == pytest.approx(rerankers.stored("bert")["scores"][-1], abs=1e-3)
    assert post(documents=["", "x" * 999]).json()["usage"]["total_tokens"] == 5 + rerankers.LENGTH


@pytest.mark.parametrize(
    ("body", "param"),
    [
        ({"documents": []}, "documents"),
        ({"documents": ["a", {"image": "b"}]}, "documents[1]"),
        ({"top_n": 0}, "top_n"),
        ({"query": None}, "query"),
        ({"max_tokens_per_doc": 5}, "max_tokens_per_doc"),
    ],
)
def test_a_bad_field_is_named(post, body, param):
    assert error_of(post(**body), 400).param == param
