import os
import shutil
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace
from unittest.mock import Mock

import huggingface_hub
import pytest
from huggingface_hub import errors as hub_errors
from support import tiny, variants

from ggjit.errors import ArgumentError, FileError, NotFoundError, UnsupportedError
from ggjit.models.sources import resolve

CHECKPOINT_FILES = {"config.json", "tokenizer.json", "tokenizer_config.json", "model.safetensors"}


class FakeHub:
    """Serves one folder as every repository, into a cache laid out as huggingface_hub does it."""

    def __init__(self, remote):
        self.remote = remote
        self.commit = "a" * 40
        self.fetched = []
        self.failure = None
        self.files_before_failure = 0

    def add(self, *names):
        for name in names:
            (self.remote / name).parent.mkdir(parents=True, exist_ok=True)
            (self.remote / name).write_text(name)

    def model_info(self, repo, **options):
        if self.failure and not self.files_before_failure:
            raise self.failure
        names = [path.relative_to(self.remote).as_posix() for path in self.remote.rglob("*") if path.is_file()]
        return SimpleNamespace(sha=self.commit, siblings=[SimpleNamespace(rfilename=name) for name in names])

    def hf_hub_download(self, repo, name, revision, cache_dir):
        path = Path(cache_dir) / f"models--{repo.replace('/', '--')}" / "snapshots" / revision / name
        if not path.exists():
            if self.failure and len(self.fetched) >= self.files_before_failure:
                raise self.failure
            path.parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(self.remote / name, path)
            self.fetched.append(name)
        return str(path)


@pytest.fixture(autouse=True)
def hub(tmp_path, monkeypatch):
    fake = FakeHub(tmp_path / "remote")
    monkeypatch.setenv("HF_HUB_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(huggingface_hub, "model_info", fake.model_info)
    monkeypatch.setattr(huggingface_hub, "hf_hub_download", fake.hf_hub_download)
    return fake


def test_local_paths(tmp_path, monkeypatch, hub):
    monkeypatch.chdir(tmp_path)
    hub.failure = AssertionError("the hub was asked")
    tiny.build("owner/name")
    hub.add("one/m-00001-of-00002.gguf", "one/m-00002-of-00002.gguf", "one/mmproj-f16.gguf", "two/a.gguf", "two/b.gguf")
    assert resolve("owner/name") == Path("owner/name")
    assert resolve("remote/two/a.gguf") == Path("remote/two/a.gguf")
    assert resolve(hub.remote / "one").name == "m-00001-of-00002.gguf"
    with pytest.raises(ArgumentError, match=r"'a\.gguf', 'b\.gguf'"):
        resolve(hub.remote / "two")


@pytest.mark.parametrize("source", ["absent", "models/absent.gguf", "./a/b", "a/b/c", "../a", Path("owner/name")])
def test_missing_paths_never_reach_the_hub(source):
    with pytest.raises(NotFoundError, match="does not exist"):
        resolve(source)


def test_a_checkpoint_downloads_only_what_it_needs_and_then_works_offline(hub):
    tiny.build(hub.remote)
    hub.add("README.md", "pytorch_model.bin", "consolidated.safetensors", "onnx/model.onnx", "m-Q4_0.gguf")
    folder = resolve("owner/name")
    assert set(hub.fetched) == set(os.listdir(folder)) == CHECKPOINT_FILES
    hub.failure = ConnectionError()
    assert resolve("owner/name") == folder


def test_a_cached_model_does_not_import_the_hub(hub):
    tiny.build(hub.remote)
    resolve("owner/name")
    code = (
        "import sys; sys.modules['huggingface_hub'] = None\n"
        "from ggjit.models.sources import resolve; resolve('owner/name')"
    )
    subprocess.run([sys.executable, "-c", code], check=True)


@pytest.mark.parametrize("variable", ["HF_HUB_CACHE", "HF_HOME", "XDG_CACHE_HOME"])
def test_the_cache_is_the_hubs_own(tmp_path, monkeypatch, hub, variable):
    for name in ("HF_HUB_CACHE", "HUGGINGFACE_HUB_CACHE", "HF_HOME"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setenv(variable, str(tmp_path / "elsewhere"))
    hub.add("m.gguf")
    code = "from huggingface_hub import constants; print(constants.HF_HUB_CACHE)"
    theirs = subprocess.run([sys.executable, "-c", code], check=True, capture_output=True, text=True).stdout
    assert resolve("owner/name").parents[3] == Path(theirs.strip())


@pytest.mark.parametrize("done", range(1, 7))
def test_a_download_stopped_anywhere_is_not_taken_for_whole(hub, done):
    tiny.build(hub.remote, shards=2)
    hub.add("chat_template.jinja")
    hub.failure, hub.files_before_failure = ConnectionError(), done
    for _ in range(2):
        with pytest.raises(FileError, match="not fully downloaded"):
            resolve("owner/name")
    hub.failure = None
    assert sorted(os.listdir(resolve("owner/name"))) == sorted(os.listdir(hub.remote))


@pytest.mark.parametrize("lost", ["tokenizer.json", "tokenizer_config.json"])
def test_another_programs_partial_download_is_completed(hub, lost):
    tiny.build(hub.remote)
    folder = resolve("owner/name")
    (folder / lost).unlink()
    if lost == "tokenizer_config.json":  # optional, so only a listing can show that it is missing
        (folder.parents[1] / "trees").mkdir()
        tiny.write_json(folder.parents[1] / "trees" / f"{hub.commit}.json", {"files": dict.fromkeys(CHECKPOINT_FILES)})
    assert (resolve("owner/name") / lost).exists()


def test_what_cannot_run_is_refused_before_its_weights_are_fetched(hub):
    tiny.build(hub.remote, config={"architectures": ["MadeUpForCausalLM"]})
    with pytest.raises(UnsupportedError, match="MadeUpForCausalLM"):
        resolve("owner/name")
    (hub.remote / "model.safetensors").rename(hub.remote / "pytorch_model.bin")
    with pytest.raises(UnsupportedError, match="pickle"):
        resolve("owner/name")
    assert hub.fetched == ["config.json"]


SHARDS = [f"Q6_K/m-Q6_K-0000{number}-of-00002.gguf" for number in (1, 2)]
GGUFS = ["m-Q4_0.gguf", "m-Q4_0_4_8.gguf", "m.q8_0.gguf", "m-BF16.gguf", "m-fp16.gguf", "mmproj-F16.gguf", *SHARDS]


@pytest.mark.parametrize(
    ("tag", "files"),
    [
        ("", ["m-Q4_0.gguf"]),
        (":q4_0", ["m-Q4_0.gguf"]),
        (":Q8_0", ["m.q8_0.gguf"]),
        (":F16", ["m-fp16.gguf"]),
        (":m-BF16.gguf", ["m-BF16.gguf"]),
        (":Q6_K", SHARDS),
    ],
)
def test_a_tag_picks_a_file_or_its_shards(hub, tag, files):
    hub.add("config.json", *GGUFS)
    path = resolve(f"owner/name-GGUF{tag}")
    assert path.read_text() == files[0]
    assert hub.fetched == files
    hub.failure = ConnectionError()
    assert resolve(f"owner/name-GGUF{tag}") == path


def test_with_no_tag_q4_k_m_comes_first(hub):
    hub.add(*GGUFS, "m-Q4_K_M.gguf")
    assert resolve("owner/name").read_text() == "m-Q4_K_M.gguf"


def test_a_missing_shard_is_fetched(hub):
    hub.add(*GGUFS)
    second = resolve("owner/name:Q6_K").with_name(Path(SHARDS[1]).name)
    second.unlink()
    resolve("owner/name:Q6_K")
    assert second.exists()


def test_a_file_from_an_older_commit_still_works_offline(hub):
    hub.add(*GGUFS)
    older = resolve("owner/name:Q4_0")
    hub.commit = "b" * 40
    assert resolve("owner/name:Q8_0").read_text() == "m.q8_0.gguf"
    hub.failure = ConnectionError()
    assert resolve("owner/name:Q4_0") == older


def test_tags_that_pick_nothing_or_too_much(hub):
    hub.add("small-Q4_0.gguf", "large-Q4_0.gguf")
    with pytest.raises(NotFoundError, match=r"'Q9'.*large-Q4_0"):
        resolve("owner/name:Q9")
    with pytest.raises(ArgumentError, match=r"large-Q4_0.*small-Q4_0"):
        resolve("owner/name:Q4_0")


def http(kind, status):
    return kind("refused", response=Mock(status_code=status, headers={}))


@pytest.mark.parametrize(
    ("failure", "error", "message"),
    [
        (http(hub_errors.GatedRepoError, 403), FileError, "gated"),
        (http(hub_errors.RepositoryNotFoundError, 401), NotFoundError, "spelling"),
        (http(hub_errors.HfHubHTTPError, 503), FileError, "503"),
        (hub_errors.OfflineModeIsEnabled(), FileError, "HF_HUB_OFFLINE"),
        (TimeoutError("timed out"), FileError, "check the network"),
        (OSError(28, "No space left on device"), FileError, "No space left"),
    ],
)
def test_hub_failures_give_one_line(hub, failure, error, message):
    hub.failure = failure
    with pytest.raises(error, match=f"owner/name.*{message}") as caught:
        resolve("owner/name")
    assert "\n" not in str(caught.value)


def test_an_embedding_model_comes_with_its_pooling(hub):
    variants.build(hub.remote, "bert")
    hub.add("1_Pooling/config.json", "vocab.txt", "sentence_bert_config.json", "openvino/config.json")
    tiny.write_json(hub.remote / "1_Pooling/config.json", {"pooling_mode": "cls"})
    tiny.write_json(hub.remote / "modules.json", [{"type": "Transformer"}, {"type": "Pooling", "path": "1_Pooling"}])
    for name in CHECKPOINT_FILES:  # as transformers leaves it in the cache
        hub.hf_hub_download("owner/name", name, hub.commit, os.environ["HF_HUB_CACHE"])
    folder = resolve("owner/name")
    assert set(hub.fetched) == CHECKPOINT_FILES | {"modules.json", "1_Pooling/config.json"}
    hub.failure = ConnectionError()
    assert resolve("owner/name") == folder


def test_an_encoder_without_pooling_works_offline(hub):
    variants.build(hub.remote, "bert")
    folder = resolve("owner/name")
    hub.failure = ConnectionError()
    assert resolve("owner/name") == folder
