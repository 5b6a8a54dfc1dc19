"""Real servers on loopback, in a thread of the test's process."""

import json
import threading
import time
import warnings
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cache

import httpx
import openai
import pydantic
from prometheus_client.parser import text_string_to_metric_families

import ggjit as gg
from ggjit.server.app import create_app
from ggjit.server.running import Server, address_of, bind
from ggjit.server.settings import Settings

HELLO = [{"role": "user", "content": "Hello"}]
CHAT = "/v1/chat/completions"


@dataclass(frozen=True)
class Served:
    url: str
    model: gg.Model
    client: openai.OpenAI
    http: httpx.Client

    def chat(self, messages=HELLO, extra=None, **options):
        return self.client.chat.completions.create(model="any", messages=messages, extra_body=extra, **options)

    def complete(self, prompt, extra=None, **options):
        with warnings.catch_warnings(action="ignore", category=DeprecationWarning):  # OpenAI's opinion of the route
            return self.client.completions.create(model="any", prompt=prompt, extra_body=extra, **options)

    def events(self, path, **body):
        """A stream's chunks, as they are on the wire."""
        response = self.http.post(path, json=body | {"stream": True})
        assert response.headers["content-type"].startswith("text/event-stream"), response.text
        *events, done, rest = [each for each in response.text.split("\n\n") if each != ":"]
        assert (done, rest) == ("data: [DONE]", "")
        assert all(event.startswith("data: ") for event in events)
        return [json.loads(event.removeprefix("data: ")) for event in events]

    def named_events(self, path, **body):
        """The same, in a protocol that names each event and has no [DONE]."""
        response = self.http.post(path, json=body | {"stream": True})
        assert response.headers["content-type"].startswith("text/event-stream"), response.text
        return list(read_named_events(response.iter_lines()))

    def metric(self, name, **labels):
        families = text_string_to_metric_families(self.http.get("/metrics").text)
        samples = [each for family in families for each in family.samples if each.name == name]
        return sum(each.value for each in samples if labels.items() <= each.labels.items())

    def wait_for(self, running, waiting=0):
        until(lambda: (self.model.stats().running, self.model.stats().waiting) == (running, waiting))


def read_named_events(lines):
    for name, data, blank in zip(lines, lines, lines, strict=True):
        event = json.loads(data.removeprefix("data: "))
        assert (name, blank) == (f"event: {event['type']}", "")
        yield event


@contextmanager
def serving(model, wrap=lambda app: app, **settings):
    app, ready = create_app(model, Settings(**{"name": "tiny"} | settings)), threading.Event()
    server = Server(app, ready.set)
    server.config.app = wrap(app)
    with bind("127.0.0.1", 0) as listener:
        url, thread = address_of(listener), threading.Thread(target=server.run, args=([listener],), daemon=True)
        thread.start()
        assert ready.wait(60)
        plain = {"trust_env": False, "verify": False, "timeout": 120}  # no proxy, and no certificates to load
        client = openai.OpenAI(
            base_url=f"{url}/v1", api_key="none", max_retries=0, http_client=openai.DefaultHttpxClient(**plain)
        )
        try:
            with client, httpx.Client(base_url=url, **plain) as http:
                yield Served(url, model, client, http)
        finally:
            server.should_exit = True
            thread.join()


def until(condition):
    deadline = time.monotonic() + 120  # only so that a failure ends
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.005)


_adapter = cache(pydantic.TypeAdapter)


def strictly(kind, data, extras=()):
    """`data` as one of a client's types, with nothing coerced and no field that the type lacks but for `extras`."""

    def unknown(value):
        if isinstance(value, pydantic.BaseModel):
            return set(value.model_extra or ()).union(*(unknown(item) for _, item in value))
        return set().union(*map(unknown, value)) if isinstance(value, list) else set()

    parsed = _adapter(kind).validate_python(data, strict=True)
    assert unknown(parsed) <= set(extras)
    return parsed


def error_of(response, status):
    assert response.status_code == status, response.text
    assert response.headers["content-type"] == "application/json"
    assert set(response.json()) == {"error"}
    assert set(response.json()["error"]) == {"message", "type", "param", "code"}
    return strictly(openai.types.ErrorObject, response.json()["error"])
