"""The server after a failure: it recovers, and /health says whether it has."""

import pytest
from support import tiny
from support.serving import serving

import ggjit as gg

ASK = {"prompt": [1, 2, 3], "max_tokens": 3, "temperature": 0}


@pytest.fixture
def served(tmp_path):
    with serving(gg.load(tiny.build(tmp_path), device="cpu")) as server:
        yield server


@pytest.mark.parametrize(("error", "status"), [(MemoryError(), 503), (gg.errors.DeviceError("planted"), 500)])
def test_health_follows_the_model_with_no_traffic(served, monkeypatch, error, status):
    def fail(*_):
        raise error

    expected = served.http.post("/v1/completions", json=ASK).json()["choices"]
    with monkeypatch.context() as patch:
        patch.setattr(served.model._engine.get_executor().runner, "run", fail)
        assert served.http.post("/v1/completions", json=ASK).status_code == status
        for _ in range(2):
            health = served.http.get("/health")
            assert (health.status_code, health.json()["error"]["code"]) == (503, "unhealthy")
    assert served.http.get("/health").json() == {"status": "ok"}
    assert served.http.post("/v1/completions", json=ASK).json()["choices"] == expected


def test_one_failed_allocation_fails_no_request(served, monkeypatch):
    runner = served.model._engine.get_executor().runner
    run, failures = runner.run, [MemoryError()]

    def fail_once(*args):
        if failures:
            raise failures.pop()
        run(*args)

    monkeypatch.setattr(runner, "run", fail_once)
    assert (served.http.post("/v1/completions", json=ASK).status_code, failures) == (200, [])


def test_a_closed_model_is_unhealthy(served):
    served.model.close()
    assert served.http.get("/health").status_code == 503
