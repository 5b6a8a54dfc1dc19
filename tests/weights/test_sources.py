import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from huggingface_hub import constants, hf_hub_download, snapshot_download, try_to_load_from_cache
from support import local_hub, tiny, variants
from support.local_hub import COMMIT

from ggjit.errors import ArgumentError, FileError, NotFoundError, UnsupportedError
from ggjit.weights.sources import resolve

CHECKPOINT_FILES = {"config.json", "tokenizer.json", "tokenizer_config.json", "model.safetensors"}
SHARDS = [f"Q6_K/m-Q6_K-0000{number}-of-00002.gguf" for number in (1, 2)]
GGUFS = ["m-Q4_K_M.gguf", "m-Q8_0.gguf", "mtp-m-Q8_0.gguf", *SHARDS]


@pytest.fixture(autouse=True)
def hub(tmp_path, monkeypatch):
    with local_hub.serving(tmp_path / "remote", monkeypatch) as server:
        yield server


@pytest.fixture
def unasked(hub):
    """Resolves a name, which must take no request."""

    def run(source):
        hub.asked.clear()
        path = resolve(source)
        assert hub.asked == []
        return path

    return run


@pytest.fixture
def offline(monkeypatch):
    def run(source):
        with monkeypatch.context() as patch:
            patch.setattr(constants, "HF_HUB_OFFLINE", True)
            return resolve(source)

    return run


def test_local_paths(tmp_path, monkeypatch, hub, unasked):
    monkeypatch.chdir(tmp_path)
    tiny.build("owner/name")
    hub.add("one/m-00001-of-00002.gguf", "one/m-00002-of-00002.gguf", "two/a.gguf", "two/b.gguf")
    hub.add(*(f"one/{side}-m.gguf" for side in ("mmproj", "mtp", "dflash", "eagle3", "dspark", "imatrix")))
    assert unasked("owner/name") == Path("owner/name")
    assert unasked("remote/two/a.gguf") == Path("remote/two/a.gguf")
    assert unasked(hub.folder / "one").name == "m-00001-of-00002.gguf"
    with pytest.raises(ArgumentError, match=r"'a\.gguf', 'b\.gguf'"):
        resolve(hub.folder / "two")


@pytest.mark.parametrize(
    "source",
    [
        *("absent", "models/absent.gguf", "./a/b", "a/b/c", "../a", Path("owner/name"), "a/b@../x", "a/b@c/../x"),
        *("https://example.org/a/b", "https://huggingface.co/datasets/a/b", "hf.co/a/b/tree/..%2Fx"),
    ],
)
def test_what_is_no_hub_name_never_reaches_the_hub(hub, source):
    with pytest.raises(NotFoundError, match="does not exist"):
        resolve(source)
    assert hub.asked == []


def test_every_spelling_of_a_name(hub, unasked):
    hub.add(*GGUFS)
    hub.commit("b", "v1.0")
    hub.add(*GGUFS)
    hub.refs["refs/pr/7"] = "b" * 40
    site = "https://huggingface.co/o/n"
    spellings = {
        "m-Q4_K_M.gguf@c": ["o/n", "o/n:latest", "hf.co/o/n", "HF.co/o/n:latest", "hf://o/n", " o/n\n", f"{site}/"],
        "m-Q8_0.gguf@c": ["o/n@main:q8_0", "huggingface.co/o/n:Q8_0", f"{site}?show_file_info=m-Q8_0.gguf"],
        "m-Q4_K_M.gguf@b": ["o/n@v1.0", f"o/n@{'b' * 40}", "o/n@refs/pr/7", f"{site}/tree/refs%2Fpr%2F7"],
        "m-Q8_0.gguf@b": ["o/n@v1.0:Q8_0", "o/n:Q8_0@v1.0", f"{site}/resolve/v1.0/m-Q8_0.gguf?download=true"],
        f"{SHARDS[0]}@c": ["o/n:Q6_K", f"{site}/blob/main/{SHARDS[1]}", f"{site}/tree/main/Q6_K"],
    }
    for find in (resolve, unasked):
        for content, sources in spellings.items():
            assert {source: find(source).read_text() for source in sources} == dict.fromkeys(sources, content)
    with pytest.raises(NotFoundError, match="no such branch"):
        resolve("o/n@v2")


def test_a_checkpoint_downloads_only_what_it_needs_and_a_warm_start_does_not_import_the_client(hub):
    tiny.build(hub.folder)
    hub.add("README.md", "pytorch_model.bin", "consolidated.safetensors", "onnx/model.onnx", "m-Q4_0.gguf")
    folder = resolve("https://huggingface.co/owner/name/blob/main/model.safetensors")
    assert hub.fetched == set(os.listdir(folder)) == CHECKPOINT_FILES
    assert try_to_load_from_cache("owner/name", "config.json") == str(folder / "config.json")  # through the ref
    code = (
        "import sys; sys.modules['huggingface_hub.utils'] = None\n"
        "from ggjit.weights.sources import resolve; print(resolve('owner/name').name)"
    )
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == COMMIT


@pytest.mark.parametrize("name", ["chat_template.jinja", "tokenizer_config.json", "model-00002-of-00002.safetensors"])
def test_a_download_that_stopped_is_not_taken_for_whole(hub, offline, name):
    tiny.build(hub.folder, shards=2)
    hub.add("chat_template.jinja")
    hub.broken = name
    for find in (resolve, offline):
        with pytest.raises(FileError, match="not fully downloaded"):
            find("owner/name")
    hub.broken = None
    assert sorted(os.listdir(resolve("owner/name"))) == sorted(os.listdir(hub.folder))


def test_what_cannot_run_is_refused_before_its_weights_are_fetched(hub):
    tiny.build(hub.folder, config={"architectures": ["MadeUpForCausalLM"]})
    with pytest.raises(UnsupportedError, match="MadeUpForCausalLM"):
        resolve("owner/name")
    (hub.folder / "model.safetensors").rename(hub.folder / "pytorch_model.bin")
    with pytest.raises(UnsupportedError, match="pickle"):
        resolve("owner/name")
    assert hub.fetched == CHECKPOINT_FILES - {"model.safetensors"}


def test_a_missing_shard_is_fetched(hub):
    hub.add(*GGUFS)
    second = resolve("owner/name:Q6_K").with_name(Path(SHARDS[1]).name)
    assert hub.fetched == set(SHARDS)
    second.unlink()
    resolve("owner/name:Q6_K")
    assert second.exists()


@pytest.mark.parametrize("by_us", [True, False])
@pytest.mark.parametrize(("tag", "meant"), [(":Mini", "m-Mini.gguf"), ("", "m-Q4_K_M.gguf")])
def test_a_tag_does_not_mean_another_file_because_that_one_is_cached(hub, offline, by_us, tag, meant):
    hub.add("m-I-Mini.gguf", "m-Mini.gguf", "m-Q4_K_M.gguf")
    if by_us:
        resolve("owner/name:I-Mini")
        with pytest.raises(FileError, match="HF_HUB_OFFLINE"):
            offline(f"owner/name{tag}")
    else:
        hf_hub_download("owner/name", "m-I-Mini.gguf")
    assert resolve(f"owner/name{tag}").name == meant


@pytest.mark.parametrize("by_us", [True, False])
@pytest.mark.parametrize("revision", ["old", "b" * 40])
def test_a_cached_revision_is_not_taken_for_main(hub, offline, by_us, revision):
    hub.add("m.gguf")
    hub.commit("b", "old")
    hub.add("m.gguf")
    resolve(f"owner/name@{revision}") if by_us else hf_hub_download("owner/name", "m.gguf", revision=revision)
    if by_us or revision == "old":
        with pytest.raises(FileError, match="HF_HUB_OFFLINE"):
            offline("owner/name")
    assert resolve("owner/name").read_text() == "m.gguf@c"


def test_a_model_stays_as_it_is_until_another_download_updates_it(hub, unasked):
    hub.add(*GGUFS)
    resolve("owner/name")
    hub.commit("b")
    hub.add(*GGUFS)
    assert resolve("owner/name:Q8_0").read_text() == "m-Q8_0.gguf@b"
    assert unasked("owner/name").read_text() == "m-Q4_K_M.gguf@c"
    hub.commit("a")
    hub.add(*GGUFS)
    snapshot_download("owner/name", allow_patterns="m-Q4*")
    assert unasked("owner/name").read_text() == "m-Q4_K_M.gguf@a"


def test_another_programs_download_needs_no_request(hub, unasked):
    tiny.build(hub.folder)
    hub.add(*GGUFS)
    for name in CHECKPOINT_FILES:
        folder = Path(hf_hub_download("owner/name", name)).parent
    assert unasked("owner/name") == folder
    file = Path(hf_hub_download("owner/gguf", "m-Q8_0.gguf"))
    assert unasked("owner/gguf:m-Q8_0.gguf") == file


@pytest.mark.parametrize("lost", ["tokenizer.json", "tokenizer_config.json", "model.safetensors"])
def test_another_programs_partial_download_is_completed(hub, lost):
    tiny.build(hub.folder)
    for name in CHECKPOINT_FILES - {lost}:
        hf_hub_download("owner/name", name)
    assert (resolve("owner/name") / lost).exists()


@pytest.mark.parametrize("revision", ["main", COMMIT])  # by commit, as earlier releases downloaded
@pytest.mark.parametrize("tag", ["", ":Q6_K"])
def test_files_that_came_with_no_listing_work_offline_and_are_not_fetched_again(hub, offline, unasked, revision, tag):
    tiny.build(hub.folder)
    hub.add(*GGUFS)
    for name in SHARDS if tag else CHECKPOINT_FILES - {"tokenizer_config.json"}:
        hf_hub_download("owner/name", name, revision=revision)
    with pytest.warns(UserWarning, match="cannot confirm"):
        path = offline(f"owner/name{tag}")
    hub.asked.clear()
    assert resolve(f"owner/name{tag}") == path
    assert hub.fetched <= {"tokenizer_config.json"}
    assert unasked(f"owner/name{tag}") == path


@pytest.mark.parametrize("content", [b"", b"[1]", b"null", b"\xff"])
def test_damaged_listings_are_made_again(hub, unasked, content):
    hub.add(*GGUFS)
    path = resolve("owner/name")
    next(Path(constants.HF_ASSETS_CACHE).rglob("*.json")).write_bytes(content)
    assert resolve("owner/name") == path == unasked("owner/name")


def test_a_deleted_model_is_downloaded_again(hub):
    hub.add(*GGUFS)
    resolve("owner/name")
    shutil.rmtree(constants.HF_HUB_CACHE)
    assert resolve("owner/name").read_text() == "m-Q4_K_M.gguf@c"


def write_modules(folder, transformer):
    paths = {"Transformer": transformer, "Pooling": "1_Pooling"}
    modules = [{"type": f"sentence_transformers.models.{kind}", "path": path} for kind, path in paths.items()]
    tiny.write_json(folder / "modules.json", modules)


def test_an_embedding_model_comes_with_its_pooling(hub, offline, unasked):
    variants.build(hub.folder, "bert")
    hub.add("1_Pooling/config.json", "vocab.txt", "openvino/config.json")
    tiny.write_json(hub.folder / "1_Pooling/config.json", {"pooling_mode": "cls"})
    tiny.write_json(hub.folder / "sentence_bert_config.json", {"max_seq_length": 8})
    write_modules(hub.folder, "")
    for name in CHECKPOINT_FILES:  # as transformers leaves it in the cache
        hf_hub_download("owner/name", name)
    with pytest.raises(FileError, match="not fully downloaded"):
        offline("owner/name")
    for name in ("modules.json", "1_Pooling/config.json"):  # all that earlier releases added
        hf_hub_download("owner/name", name)
    folder = resolve("owner/name")
    assert hub.fetched == CHECKPOINT_FILES | {"modules.json", "1_Pooling/config.json", "sentence_bert_config.json"}
    assert unasked("owner/name") == folder


def test_an_embedding_model_with_its_transformer_in_a_subfolder(hub, unasked):
    variants.build(hub.folder / "0_Transformer", "bert")
    hub.add("1_Pooling/config.json")
    write_modules(hub.folder, "0_Transformer")
    folder = resolve("owner/name")
    assert set(os.listdir(folder / "0_Transformer")) == CHECKPOINT_FILES
    assert unasked("owner/name") == folder


def test_an_encoder_without_pooling_works_offline(hub, unasked):
    variants.build(hub.folder, "bert")
    assert resolve("owner/name") == unasked("owner/name")
