"""`ggjit pull`, `list` and `rm`, against a hub on loopback and a cache of the test's own."""

import hashlib
import json
import shutil
import sys
from pathlib import Path

import pytest
from huggingface_hub import constants, hf_hub_download, scan_cache_dir, snapshot_download
from support import local_hub, smolvlm

import ggjit as gg
from ggjit import convert
from ggjit.weights import ollama_store
from ggjit.weights.convert import open_model

SHARDS = [f"Q6_K/m-Q6_K-0000{number}-of-00002.gguf" for number in (1, 2)]
COPY = shutil.copyfile  # Wine 8 lacks the call that copytree would make


@pytest.fixture(autouse=True)
def hub(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(ollama_store, "_folders", lambda: [tmp_path / "store"])
    (tmp_path / "remote").mkdir()
    with local_hub.serving(tmp_path / "remote", monkeypatch) as server:
        yield server


@pytest.fixture(scope="module")
def vision(tmp_path_factory):
    folder = tmp_path_factory.mktemp("vision")
    return convert(smolvlm.build(folder / "checkpoint"), folder / "m.gguf")


@pytest.fixture
def publish(hub, vision):
    def write(*names, **keys):
        """Real models, each with bytes of its own unless `keys` makes them the same."""
        file = gg.GGUF(vision)
        tensors = list(file.tensors.items())
        for name in names:
            (hub.folder / name).parent.mkdir(parents=True, exist_ok=True)
            metadata, part = {**file.metadata, "general.description": name, **keys}, tensors
            if name in SHARDS:
                at = SHARDS.index(name)
                metadata |= {"split.no": at, "split.count": 2, "split.tensors.count": len(tensors)}
                part = tensors[at::2]
            if "mmproj" in name:
                shutil.copy(vision.with_name("mmproj-m.gguf"), hub.folder / name)
            else:
                gg.save_gguf(hub.folder / name, dict(part), metadata)

    return write


@pytest.fixture
def listed(ggjit, hub, monkeypatch):
    def run():
        """The names, each of which must load its own path with no network."""
        hub.asked.clear()
        models = json.loads(ggjit("list", "--json").out)
        assert hub.asked == []
        with monkeypatch.context() as patch:
            patch.setattr(constants, "HF_HUB_OFFLINE", True)
            for each in models:
                assert open_model(each["name"]).paths[0].samefile(each["path"])
        return [each["name"] for each in models]

    return run


def cached():
    revisions = (one for repo in scan_cache_dir(constants.HF_HUB_CACHE).repos for one in repo.revisions)
    return sorted(file.file_name for one in revisions for file in one.files)


def test_pull_fetches_the_shards_and_the_encoder_and_nothing_else(ggjit, hub, publish, listed, monkeypatch):
    publish("m-Q4_0.gguf", *SHARDS, "mmproj-m-F16.gguf", "mmproj-m-F32.gguf")
    hub.add("README.md")
    assert ggjit("pull", "owner/name:Q6_K", "--no-mmproj").code == 0
    assert hub.fetched == set(SHARDS)
    assert Path(ggjit("pull", "hf.co/owner/name:q6_k").out.strip()).name == Path(SHARDS[0]).name
    assert hub.fetched == {*SHARDS, "mmproj-m-F16.gguf"}
    assert listed() == ["owner/name:Q6_K"]
    size = sum((hub.folder / name).stat().st_size for name in SHARDS)
    assert ggjit("list").out.split() == ["name", "size", "store", "owner/name:Q6_K", f"{size / 1e6:.1f}", "MB", "hub"]

    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert open_model("owner/name:Q6_K").mmproj().paths[0].name == "mmproj-m-F16.gguf"
    again = ggjit("pull", "owner/name:Q6_K")
    assert (again.code, "cannot say if it is the latest" in again.err) == (0, True)
    assert ggjit("pull", "owner/name:Q4_0").code == 1


def test_a_checkpoint_and_a_gguf_file_of_one_repository(ggjit, hub, vision, publish, listed):
    shutil.copytree(vision.with_name("checkpoint"), hub.folder, copy_function=COPY, dirs_exist_ok=True)
    publish("m-Q8_0.gguf")
    hub.add("onnx/model.onnx")
    assert ggjit("pull", "owner/name").code == 0
    assert {"model.safetensors", "preprocessor_config.json"} <= hub.fetched
    assert not {"m-Q8_0.gguf", "onnx/model.onnx"} & hub.fetched
    ggjit("pull", "owner/name:Q8_0")
    assert listed() == ["owner/name", "owner/name:Q8_0"]
    assert ggjit("rm", "owner/name").code == 0
    assert (listed(), cached()) == (["owner/name:Q8_0"], ["m-Q8_0.gguf"])
    assert "it has 'owner/name:Q8_0'" in ggjit("rm", "owner/name").err


def test_rm_leaves_other_quants_and_takes_the_encoder_with_the_last(ggjit, publish, listed, tmp_path):
    publish("m-Q4_0.gguf", "m-Q4_0_4_8.gguf", *SHARDS, "mmproj-m-F16.gguf")
    for name in ("owner/name:Q4_0", "owner/name:Q4_0_4_8", "owner/name:Q6_K", "fork/name:Q4_0"):  # one commit
        ggjit("pull", name)
    assert "several models" in ggjit("rm", "owner/name").err
    assert "is not in the hub's cache" in ggjit("rm", "fork/name:Q6_K").err
    assert ggjit("rm", "owner/name:Q6_K").code == ggjit("rm", "owner/name:q4_0").code == 0
    assert listed() == ["fork/name:Q4_0", "owner/name:Q4_0_4_8"]
    assert cached() == ["m-Q4_0.gguf", "m-Q4_0_4_8.gguf", "mmproj-m-F16.gguf", "mmproj-m-F16.gguf"]
    assert ggjit("rm", "owner/name").code == 0
    assert [each.name for each in (tmp_path / "cache").glob("models--*")] == ["models--fork--name"]
    ggjit("pull", "owner/name:Q4_0")
    assert listed() == ["fork/name:Q4_0", "owner/name:Q4_0"]


def test_a_blob_that_another_name_shares_stays(ggjit, hub, publish, listed):
    publish("m-Q4_0.gguf", "m-Q8_0.gguf", **{"general.description": "same"})
    hub.refs["v1"] = hub.refs["main"]
    ggjit("pull", "owner/name@v1:Q4_0")
    hub.commit("d")
    publish("m-Q4_0.gguf", "m-Q8_0.gguf", **{"general.description": "same"})
    for tag in ("Q4_0", "Q8_0"):
        ggjit("pull", f"owner/name:{tag}")
    ggjit("rm", "owner/name:Q4_0")
    assert listed() == ["owner/name:Q8_0", "owner/name@v1:Q4_0"]
    ggjit("rm", "owner/name@v1")
    assert listed() == ["owner/name:Q8_0"]


@pytest.mark.parametrize("used", [False, True])
def test_pull_updates_and_rm_takes_the_older_copy_unless_it_is_pinned(ggjit, hub, publish, listed, used):
    publish("m-Q4_0.gguf")
    ggjit("pull", "owner/name")
    hub.commit("d")
    publish("m-Q4_0.gguf", **{"general.description": "newer"})
    ggjit("pull", "owner/name")
    assert open_model("owner/name").metadata["general.description"] == "newer"
    pinned = f"owner/name@{local_hub.COMMIT}:Q4_0"
    assert ggjit("list").out.split()[3::4] == ["owner/name:Q4_0", pinned]
    if used:
        open_model(pinned)
    ggjit("rm", "owner/name:Q4_0")
    assert (listed(), cached()) == ([pinned] * used, ["m-Q4_0.gguf"] * used)


def test_list_has_what_other_programs_downloaded_and_only_what_loads(ggjit, hub, publish, listed, folder):
    assert (ggjit("list").out, listed()) == ("", [])
    publish("m-Q4_0.gguf", "m-UD-Q4_0.gguf", "plain.gguf", *SHARDS)
    publish("odd-Q8_0.gguf", **{"general.architecture": "unheard-of"})
    snapshot_download("all/name")
    for name in ("m-Q4_0.gguf", SHARDS[0]):
        hf_hub_download("some/name", name)
    hub.commit("d")
    shutil.copytree(folder, hub.folder, copy_function=COPY)
    snapshot_download("owner/checkpoint")
    hf_hub_download("owner/settings", "config.json")
    tags = ["plain.gguf", "Q4_0", "Q6_K", "UD-Q4_0"]
    assert listed() == [*(f"all/name:{tag}" for tag in tags), "owner/checkpoint", "some/name:m-Q4_0.gguf"]
    for name in ("all/name:Q8_0", "some/name:Q6_K", "owner/settings", *listed()):
        assert ggjit("rm", name).code == 0
    assert cached() == []


@pytest.mark.filterwarnings("ignore:the hub cannot confirm")
def test_rm_spares_other_commits_that_a_program_pinned(ggjit, hub, listed, folder):
    shutil.copytree(folder, hub.folder, copy_function=COPY, dirs_exist_ok=True)
    snapshot_download("owner/name", revision=hub.refs["main"])
    hub.commit("d")
    shutil.copytree(folder, hub.folder, copy_function=COPY)
    snapshot_download("owner/name", revision=hub.refs["main"])
    named, pinned = json.loads(ggjit("list", "--json").out)
    assert (named["name"], ggjit("rm", "owner/name").code) == ("owner/name", 0)
    assert (Path(named["path"]).exists(), len(listed())) == (False, 1)
    assert open_model(pinned["name"])


def test_a_download_that_broke_off_can_be_removed(ggjit, hub, publish, listed, tmp_path):
    publish("m-Q4_0.gguf")
    hub.broken = "m-Q4_0.gguf"
    assert (ggjit("pull", "owner/name").code, listed()) == (1, [])
    assert ggjit("rm", "owner/name").code == 0
    assert not list((tmp_path / "cache").glob("models--*"))


def test_paths_and_ollamas_store_are_never_touched(ggjit, publish, listed, vision, tmp_path):
    data = vision.read_bytes()
    digest = hashlib.sha256(data).hexdigest()
    layers = [{"mediaType": "application/vnd.ollama.image.model", "digest": f"sha256:{digest}"}]
    manifest = json.dumps({"layers": layers}).encode()
    files = {f"store/blobs/sha256-{digest}": data, "owner/name/m.gguf": data}
    files |= {f"store/manifests/{name}": manifest for name in ("registry.ollama.ai/library/eye/3b", "hf.co/a/b/Q8_0")}
    for name, content in files.items():
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Path(name).write_bytes(content)
    publish("m-Q4_0.gguf")
    ggjit("pull", "hf.co/owner/name")
    assert listed() == ["owner/name:Q4_0", "eye:3b", "hf.co/a/b:Q8_0"]
    assert ggjit("list").out.count("ollama") == 2
    for command, name, message in [
        ("rm", "eye:3b", "Ollama's store"),
        ("rm", "hf.co/a/b:Q8_0", "Ollama's store"),
        ("rm", "owner/name", "is a path"),
        ("rm", tmp_path / "owner/name/m.gguf", "is a path"),
        ("rm", "", "not a name"),
        ("pull", "owner/name", "is a path"),
        ("pull", "llama3", "not a name"),
    ]:
        result = ggjit(command, name)
        assert (result.code, message in result.err) == (1, True), result.err
    assert {name: Path(name).read_bytes() for name in files} == files
    assert cached() == ["m-Q4_0.gguf"]


@pytest.mark.skipif(sys.platform == "win32", reason="needs symbolic links")
def test_links_in_the_cache(ggjit, hub, publish, listed, tmp_path):
    (tmp_path / "disk").mkdir()
    (tmp_path / "cache").symlink_to(tmp_path / "disk")
    publish("m-Q4_0.gguf", "m-Q8_0.gguf")
    link, other = (Path(ggjit("pull", f"owner/name:{tag}").out.strip()) for tag in ("Q4_0", "Q8_0"))
    link.unlink()
    link.symlink_to(hub.folder / "m-Q4_0.gguf")
    assert ggjit("rm", "owner/name:Q4_0").code == 0
    assert (listed(), (hub.folder / "m-Q4_0.gguf").exists()) == (["owner/name:Q8_0"], True)
    other.resolve().unlink()
    assert "damaged" in ggjit("list").err
    assert "damaged" in ggjit("rm", "owner/name:Q8_0").err
