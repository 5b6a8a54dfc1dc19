"""Ray Data and Ray Serve."""

import os
import signal
import socket
from concurrent.futures import ThreadPoolExecutor

import httpx
import numpy as np
import openai
import pytest

import ggjit as gg

OPTIONS = {"max_tokens": 6, "temperature": 0, "ignore_eos": True}
HELLO = [{"role": "user", "content": "Hello"}]
CPU = {"device": "cpu"}
pytestmark = [pytest.mark.xdist_group("ray"), pytest.mark.filterwarnings("ignore::DeprecationWarning:ray")]


@pytest.fixture(scope="module")
def whole(llama):
    return gg.load(llama, **CPU)


def column(*rows):
    array = np.empty(len(rows), object)
    for at, row in enumerate(rows):
        array[at] = row
    return array


def test_a_bad_row_gets_an_error_and_spoils_no_other(llama, whole):
    rows = column("Hello", None, np.array([5, 6]), "a b " * 900, [], [10**6], 1.5, "the")
    result = gg.BatchWorker(llama, load=CPU, **OPTIONS)({"id": np.arange(8), "prompt": rows})
    assert [at for at, error in enumerate(result["error"]) if not error] == [0, 2, 7]
    assert "the context holds" in result["error"][3]
    expected = whole.generate_many(["Hello", [5, 6], "the"], **OPTIONS)
    assert list(result["generated_tokens"][[0, 2, 7]]) == [each.tokens for each in expected]
    assert list(result["generated_text"][[0, 1]]) == [expected[0].text, ""]
    assert list(result["finish_reason"][[0, 1]]) == ["length", "error"]
    assert list(result["id"]) == list(range(8))

    result = gg.BatchWorker(llama, "embed", load=CPU, pooling="mean")({"prompt": rows})
    np.testing.assert_array_equal(result["embedding"][[0, 2, 7]], whole.embed(["Hello", [5, 6], "the"], pooling="mean"))
    assert list(np.isnan(result["embedding"]).all(1)) == [bool(error) for error in result["error"]]


def test_chats(llama, whole):
    rows = column("Hello", column(HELLO[0] | {"name": None}), [{"content": 5}], None)
    result = gg.BatchWorker(llama, "chat", "talk", CPU, **OPTIONS)({"talk": rows})
    assert list(result["generated_tokens"]) == [whole.chat(HELLO, **OPTIONS).tokens] * 2 + [[], []]
    assert [bool(error) for error in result["error"]] == [False, False, True, True]


def test_a_bad_option_fails_the_job_and_not_each_row(llama):
    for options, message in (({"task": "sing"}, "task"), ({"top_p": 7}, "top_p"), ({"task": "embed"}, "pooling")):
        with pytest.raises(gg.Error, match=message):
            gg.BatchWorker(llama, load=CPU, **options)
    worker = gg.BatchWorker(llama, load=CPU, **OPTIONS)
    with pytest.raises(gg.ArgumentError, match="no column 'prompt', only 'text'"):
        worker({"text": column("a")})
    with pytest.raises(gg.ArgumentError, match="already have a column 'error'"):
        worker({"prompt": column("a"), "error": column("b")})


def test_a_job_that_loses_a_worker_returns_every_row_once(nodes, llama, whole, tmp_path):
    import ray

    died, prompts = tmp_path / "died", [f"Hello {number}" if number % 11 else None for number in range(48)]

    class Mortal(gg.BatchWorker):
        def __call__(self, batch):
            result = super().__call__(batch)
            if 21 in batch["id"] and not died.exists():  # amid a block, some of whose rows it has answered
                died.touch()
                os.kill(os.getpid(), signal.SIGKILL)
            return result

    rows = ray.data.from_items([{"id": at, "prompt": each} for at, each in enumerate(prompts)], override_num_blocks=4)
    answered = rows.map_batches(
        Mortal,
        fn_constructor_args=[llama],
        fn_constructor_kwargs={"load": CPU, **OPTIONS},
        batch_size=4,
        compute=ray.data.ActorPoolStrategy(size=1),
    ).take_all()
    assert died.exists()
    expected = [(at, whole.generate(each, **OPTIONS).tokens if each else []) for at, each in enumerate(prompts)]
    assert sorted((row["id"], list(row["generated_tokens"])) for row in answered) == expected
    assert sorted(row["id"] for row in answered if row["error"]) == [0, 11, 22, 33, 44]


@pytest.mark.exhaustive
@pytest.mark.slow
def test_a_job_of_embeddings(nodes, llama, whole):
    import ray

    texts, options = [f"Hello {number}" for number in range(10)], {"load": CPU, "pooling": "mean"}
    rows = ray.data.from_items([{"prompt": each} for each in [*texts, None]], override_num_blocks=3)
    pool = ray.data.ActorPoolStrategy(size=1)
    rows = rows.map_batches(
        gg.BatchWorker, fn_constructor_args=[llama, "embed"], fn_constructor_kwargs=options, batch_size=4, compute=pool
    )
    vectors = {row["prompt"]: row["embedding"] for row in rows.take_all()}
    np.testing.assert_array_equal([vectors[each] for each in texts], whole.embed(texts, pooling="mean"))
    assert np.isnan(vectors[None]).all()


@pytest.fixture(scope="module")
def url(nodes, llama):
    from ray import serve

    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    serve.start(proxy_location="HeadOnly", http_options={"host": "127.0.0.1", "port": port})
    options = {"api_key": "secret", "hosts": "LLM.example", "max_body": 5000, "load": CPU | {"parallel": 1}}
    serve.run(gg.serve_app(llama, 2, name="tiny", graceful_shutdown_wait_loop_s=0.1, **options), route_prefix="/llm")
    yield f"http://127.0.0.1:{port}/llm"
    serve.shutdown()


@pytest.mark.exhaustive
@pytest.mark.slow
def test_replicas_answer_openais_client(url, whole):
    expected, options = (
        whole.chat(HELLO, 12, 0),
        {"model": "tiny", "messages": HELLO, "max_tokens": 12, "temperature": 0},
    )
    with openai.OpenAI(base_url=f"{url}/v1", api_key="secret", max_retries=0) as client:
        assert [each.id for each in client.models.list()] == ["tiny"]
        cached = []
        while cached.count(0) < 2:  # each replica reads the prompt once
            with ThreadPoolExecutor(4) as pool:
                answers = list(pool.map(lambda _: client.chat.completions.create(**options), range(4)))
            assert {each.choices[0].message.content for each in answers} == {expected.content}
            cached += [each.usage.prompt_tokens_details.cached_tokens for each in answers]
            assert len(cached) < 60
        pieces = [each.choices[0].delta.content for each in client.chat.completions.create(**options, stream=True)]
    assert "".join(filter(None, pieces)) == expected.content
    assert len(pieces) > 3


@pytest.mark.exhaustive
@pytest.mark.slow
def test_the_guards_hold_behind_serves_proxy(url):
    def status(content=b'{"messages": [{"role": "user", "content": "Hi"}], "max_tokens": 1}', key="secret", **headers):
        headers |= {"authorization": f"Bearer {key}", "content-type": "application/json"}
        return httpx.post(
            f"{url}/v1/chat/completions", content=content, headers=headers, trust_env=False, timeout=60
        ).status_code

    assert (status(), status(host="llm.example")) == (200, 200)
    assert status(key="wrong") == 401
    assert (status(host="other.example"), status(origin="http://other.example")) == (403, 403)
    assert (status(b" " * 5001), status(iter([b" " * 3000] * 2))) == (413, 413)


@pytest.mark.parametrize("options", [{"api_key": ""}, {"replicas": 0}, {"max_body": 0}, {"load": {"parallel": 0}}])
def test_an_applications_options_are_checked_at_once(llama, options):
    with pytest.raises(gg.ArgumentError):
        gg.serve_app(llama, **options)
