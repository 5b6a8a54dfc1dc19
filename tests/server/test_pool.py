"""Several models in one server."""

import socket
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager
from functools import partial

import pytest
from support import scripted
from support.serving import CHAT, HELLO, error_of, serving, until

import ggjit as gg
from ggjit.server import pool
from ggjit.server.pool import ModelPool, ServedModel
from ggjit.weights.convert import open_model

pytestmark = pytest.mark.xdist_group("server")


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    """Each model says its own name, again and again."""
    return {name: scripted.build(tmp_path_factory.mktemp(name), name, endless=True) for name in "abc"}


@contextmanager
def several(folders, most=0, before_load=lambda name: None):
    def load(name):
        before_load(name)
        return gg.load(folders[name], device="cpu", threads=1)

    models = [ServedModel(name, partial(open_model, path), partial(load, name)) for name, path in folders.items()]
    with closing(ModelPool(models, most=most)) as own, serving(own) as server:
        yield server


def ask(server, name):
    return server.http.post(CHAT, json={"model": name, "messages": HELLO, "max_tokens": 1})


def said(server, names):
    return "".join(ask(server, name).json()["choices"][0]["message"]["content"] for name in names)


def loaded(server):
    return "".join(each["id"] for each in server.http.get("/v1/models").json()["data"] if each["meta"]["loaded"])


def streaming(server, name):
    return server.http.stream("POST", CHAT, json={"model": name, "messages": HELLO, "stream": True})


def test_a_name_picks_a_model_in_each_protocol(folders):
    with several(folders) as server:
        assert [each["name"] for each in server.http.get("/api/tags").json()["models"]] == ["a", "b", "c"]
        assert server.http.post("/api/show", json={"model": "c"}).is_success
        assert (server.http.get("/health").status_code, loaded(server)) == (200, "")
        assert (said(server, ["b", "b:latest", None]), loaded(server)) == ("bba", "ab")
        body = {"model": "b", "messages": HELLO, "max_tokens": 1}
        assert server.http.post("/v1/messages", json=body).json()["content"][0]["text"] == "b"
        assert server.client.responses.create(model="a", input="Hi", max_output_tokens=1).output_text == "a"
        props = server.http.get("/props", params={"model": "b"}).json()
        assert (props["model_alias"], props["modalities"]["vision"]) == ("b", False)
        assert props["default_generation_settings"]["n_ctx"] == scripted.LONG["max_position_embeddings"]
        for name in ("d", str(folders["c"])):
            assert "has 'a', 'b', 'c'" in error_of(ask(server, name), 404).message
        assert loaded(server) == "ab"


def test_case_and_latest_are_optional_and_an_exact_name_wins():
    models = ModelPool([ServedModel(name, None) for name in ("a", "a:latest", "B:latest")])
    assert [models.find(name).name for name in ("a", "a:latest", "b")] == ["a", "a:latest", "B:latest"]


def test_keep_alive_counts_after_a_load_whose_client_has_left(folders):
    began, go, made = threading.Event(), threading.Event(), []

    def before_load(name):
        began.set()
        assert go.wait(120)

    with several(folders, before_load=before_load) as server:
        served = server.model.models[0]
        served.load = lambda load=served.load: made.append(load()) or made[0]
        with socket.create_connection((server.http.base_url.host, server.http.base_url.port)) as client:
            body = b'{"prompt": "Hi", "keep_alive": 0}'
            client.sendall(b"POST /api/generate HTTP/1.1\r\nHost: localhost\r\nContent-Length: %d\r\n\r\n" % len(body))
            client.sendall(body)
            assert began.wait(120)
        until(lambda: not served.users)
        go.set()
        until(served.loading.done)
        assert (len(made), loaded(server)) == (1, "")


def test_memory_is_taken_from_the_least_recently_used(folders, monkeypatch):
    nbytes = pool.Header.of(open_model(folders["a"])).nbytes
    with several(folders) as server:
        free = pool.HEADROOM + 2.5 * nbytes

        def free_memory():
            return free - nbytes * sum(bool(each.model) for each in server.model.models)

        monkeypatch.setattr(pool.machine, "free_memory", free_memory)
        first = said(server, "ab") and server.model.models[1].model
        assert (said(server, "ac"), loaded(server)) == ("ac", "ac")
        with pytest.raises(gg.Error, match="closed"):
            first.stats()
        assert (said(server, "b"), loaded(server)) == ("b", "bc")
        assert server.metric("ggjit_generated_tokens_total") == 5
        free -= nbytes  # as when a cache grows
        said(server, "c")
        until(lambda: loaded(server) == "c")


def test_a_model_in_use_stays(folders, monkeypatch):
    with several(folders, most=1) as server, ThreadPoolExecutor() as threads, streaming(server, "a") as busy:
        with monkeypatch.context() as patch:
            patch.setattr(pool, "WAIT_SECONDS", 0.01)
            refusal = ask(server, "b")
        assert "in use" in error_of(refusal, 503).message
        assert refusal.headers["retry-after"]
        waiting = threads.submit(said, server, "b")
        until(lambda: server.model.models[1].users)
        assert (said(server, "a"), loaded(server)) == ("a", "a")
        busy.close()
        assert (waiting.result(), loaded(server)) == ("b", "b")


def test_a_load_is_shared_and_stalls_nobody(folders):
    loads, go = [], threading.Event()

    def before_load(name):
        loads.append(name)
        assert name == "a" or go.wait(120)

    with several(folders, before_load=before_load) as server, ThreadPoolExecutor() as threads:
        said(server, "a")
        waiting = [threads.submit(said, server, "b") for _ in range(3)]
        until(lambda: server.model.models[1].users == 3 and "b" in loads)
        assert (said(server, "a"), server.http.get("/health").status_code) == ("a", 200)
        go.set()
        assert ([each.result() for each in waiting], loads) == (["b"] * 3, ["a", "b"])


@pytest.mark.exhaustive
@pytest.mark.slow
def test_a_load_that_finds_no_memory_unloads_another(folders):
    def before_load(name):
        if name == "c" or (name == "b" and server.model.models[0].model):
            raise gg.errors.OutOfMemoryError("the weights do not fit")

    with several(folders, before_load=before_load) as server:
        assert (said(server, "ab"), loaded(server)) == ("ab", "b")
        assert "do not fit" in error_of(ask(server, "c"), 503).message


def test_a_damaged_model_can_be_mended(folders, tmp_path):
    weights = scripted.build(tmp_path, "d") / "model.safetensors"
    whole = weights.read_bytes()
    weights.write_bytes(whole[:100])
    with several(folders | {"d": tmp_path}) as server:
        error = error_of(ask(server, "d"), 500)
        assert error.code == "model_not_loaded"
        assert "'d' could not be loaded" in error.message
        assert "model.safetensors" in error.message
        assert len(server.http.get("/api/tags").json()["models"]) == 4
        assert (server.http.get("/health").status_code, said(server, "a")) == (200, "a")
        weights.write_bytes(whole)
        assert said(server, "d") == "d"


@pytest.mark.exhaustive
@pytest.mark.slow
def test_keep_alive(folders):
    with several(folders) as server:
        for name, duration in (("a", -1), ("b", "10ms"), ("c", 0)):
            assert server.http.post("/api/generate", json={"model": name, "keep_alive": duration}).is_success
        until(lambda: loaded(server) == "a")
        server.http.post("/api/chat", json={"model": "a", "keep_alive": "0"})
        assert server.http.get("/api/ps").json() == {"models": []}
