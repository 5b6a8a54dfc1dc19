"""Downloads through the real huggingface_hub, from a hub on loopback."""

import io
import logging
import socket

import pytest
from huggingface_hub import constants
from support import local_hub, tiny

from ggjit.errors import FileError, NotFoundError
from ggjit.weights.checkpoint import read_checkpoint
from ggjit.weights.sources import resolve


@pytest.fixture
def hub(tmp_path, monkeypatch):
    with local_hub.serving(tiny.build(tmp_path / "remote", shards=2), monkeypatch) as server:
        yield server


@pytest.fixture
def log(monkeypatch):
    stream = io.StringIO()
    monkeypatch.setattr(logging.getLogger("huggingface_hub"), "handlers", [logging.StreamHandler(stream)])
    return stream


@pytest.mark.parametrize(
    ("fault", "value", "message"),
    [
        ("refusal", (401, "GatedRepo"), "gated: accept its terms"),
        ("refusal", (401, "RepoNotFound"), "check the spelling"),
        ("page", b"<html>Sign in to this network</html>", "check the network"),
        ("page", b'{"sha": "../../elsewhere"}', "names no commit"),
        ("page", b"[]", "check the network"),
        ("refusal", (503, ""), "status 503; try again later"),
        ("refusal", (429, ""), "status 429; try again later"),
    ],
)
def test_a_refusal_comes_with_its_remedy(hub, fault, value, message):
    setattr(hub, fault, value)
    with pytest.raises(FileError, match=f"owner/name.*{message}") as caught:
        resolve("owner/name")
    assert "\n" not in str(caught.value)


@pytest.mark.parametrize("status", [429, 503])
def test_a_busy_hub_is_asked_again(hub, log, status):
    hub.busy = status
    assert len(read_checkpoint(resolve("owner/name")).tensors) == len(tiny.weights(tiny.VARIANTS["untied"]))
    assert min(hub.tries[key] for key in [("GET", ""), ("HEAD", "config.json"), ("GET", "config.json")]) >= 3
    assert log.getvalue() == ""


def test_a_cache_that_cannot_be_written(hub):
    hub.folder.with_name("cache").touch()
    with pytest.raises(FileError, match="cannot store owner/name in"):
        resolve("owner/name")


def test_no_network(hub, monkeypatch):
    with socket.socket() as deaf:
        deaf.bind(("127.0.0.1", 0))
        monkeypatch.setattr(constants, "ENDPOINT", f"http://127.0.0.1:{deaf.getsockname()[1]}")
        with pytest.raises(FileError, match="check the network"):
            resolve("owner/name")


def test_a_download_that_breaks_off_is_one_message_and_is_finished_later(hub, log):
    hub.broken = "model-00002-of-00002.safetensors"
    with pytest.raises(FileError, match=r"not fully downloaded.*try again"):
        resolve("owner/name")
    assert "resume" not in log.getvalue()
    hub.broken = None
    assert len(read_checkpoint(resolve("owner/name")).tensors) == len(tiny.weights(tiny.VARIANTS["untied"]))


def test_a_servers_warning_cannot_act_on_the_terminal(hub, log):
    hub.headers = {"X-HF-Warning": "of this test; mind \x1b[2J"}
    resolve("owner/name")
    assert "mind \\x1b[2J" in log.getvalue()


def test_listed_names_that_are_not_plain_are_never_fetched(hub):
    hub.also_listed = [
        *(f"{start}-Q4_0.gguf" for start in ("../up", "/root", "a\\..\\b", "C:x", "\x1b[2J", "\u202e")),
        "additional_chat_templates/../../x.jinja",
        "additional_chat_templates/\x9b.jinja",
    ]
    with pytest.raises(NotFoundError, match="no GGUF files"):
        resolve("owner/name:Q4_0")
    resolve("owner/name")
    assert set(hub.asked) == {"", *(path.name for path in hub.folder.iterdir())}


def test_a_repository_that_lacks_a_shard(hub):
    (hub.folder / "model-00002-of-00002.safetensors").unlink()
    with pytest.raises(NotFoundError, match="lacks its own file 'model-00002"):
        resolve("owner/name")
