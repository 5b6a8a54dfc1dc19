import hashlib
import json

import numpy as np
import pytest
from support import adapters, local_hub, tiny

import ggjit as gg
from ggjit import convert
from ggjit.weights import ollama_store
from ggjit.weights.convert import open_model
from ggjit.weights.sources import resolve

LIBRARY = "registry.ollama.ai/library"
HELLO = [{"role": "user", "content": "Hello"}]


@pytest.fixture(scope="module")
def weights(tmp_path_factory):
    folder = tmp_path_factory.mktemp("ollama")
    return convert(tiny.build(folder / "checkpoint"), folder / "model.gguf")


@pytest.fixture(autouse=True)
def hub(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("OLLAMA_MODELS", str(tmp_path / "store"))
    for name in ("HOME", "USERPROFILE"):
        monkeypatch.setenv(name, str(tmp_path / "home"))
    monkeypatch.setattr(ollama_store, "SERVICE_FOLDERS", (str(tmp_path / "service"),))
    with local_hub.serving(tmp_path / "remote", monkeypatch) as server:
        yield server


@pytest.fixture
def add(tmp_path, weights):
    def run(name, store="store", **layers):
        """Writes a manifest and its blobs, and returns the model's blob."""
        listed, blobs, manifest = [], tmp_path / store / "blobs", tmp_path / store / "manifests" / name
        for folder in (blobs, manifest.parent):
            folder.mkdir(parents=True, exist_ok=True)
        for kind, value in ({"model": weights.read_bytes()} | layers).items():
            data = value if isinstance(value, bytes) else json.dumps(value).encode()
            digest = hashlib.sha256(data).hexdigest()
            (blobs / f"sha256-{digest}").write_bytes(data)
            listed.append({"mediaType": f"application/vnd.ollama.image.{kind}", "digest": f"sha256:{digest}"})
        manifest.write_text(json.dumps({"schemaVersion": 2, "layers": listed}))
        return blobs / listed[0]["digest"].replace(":", "-")

    return run


def test_names_in_each_of_the_stores(add, hub, tmp_path):
    places = {"store": "llama3.2/3b", "home/.ollama/models": "gemma3/latest", "service": "qwen3/8b-q4_K_M"}
    first, second, third = (add(f"{LIBRARY}/{name}", store) for store, name in places.items())
    assert resolve("llama3.2:3b") == resolve("registry.ollama.ai/library/llama3.2:3b") == first
    assert resolve("gemma3") == resolve("https://ollama.com/library/gemma3:latest") == second
    assert resolve("Qwen3:8B-Q4_K_M") == third
    with pytest.raises(gg.NotFoundError, match=r"has 'gemma3:latest', 'llama3.2:3b', 'qwen3:8b-q4_K_M'$"):
        resolve("llama3.2")
    (tmp_path / "gemma3").write_bytes(b"")
    assert resolve("gemma3").name == "gemma3"
    assert hub.asked == []


def test_a_name_keeps_its_meaning_on_the_hub(add, hub):
    blob = add("registry.ollama.ai/owner/name/Q8_0")
    hub.refusal = (404, "RepoNotFound")
    assert resolve("owner/name:Q8_0") == blob
    with pytest.raises(gg.NotFoundError, match="store has 'owner/name:Q8_0'"):
        resolve("owner/name:Q4_0")
    hub.refusal = None
    hub.add("m-Q8_0.gguf")
    assert resolve("owner/name:Q8_0").name == "m-Q8_0.gguf"
    assert resolve("ollama.com/owner/name:Q8_0") == blob


def test_ollamas_copy_of_a_hub_model_saves_the_download(add, hub):
    hub.add("m-Q8_0.gguf")
    blob = add("hf.co/owner/name/Q8_0")
    assert resolve("hf.co/owner/name:Q8_0") == blob
    assert hub.asked == []
    downloaded = resolve("owner/name:Q8_0")
    assert resolve("hf.co/owner/name:Q8_0") == downloaded != blob


def test_what_a_modelfile_adds(add, weights, tmp_path):
    example = [{"role": "user", "content": "Q"}, {"role": "assistant", "content": "A"}]
    params = {"temperature": 0, "repeat_penalty": 1.5, "stop": ["<|im_start|>", "User:"], "num_gpu": 3}
    add(f"{LIBRARY}/mine/latest", params=params, system=b"Be {{ brief }}<|im_end|>", messages=example)
    with gg.load("mine", threads=1, device="cpu") as model, gg.load(weights, threads=1, device="cpu") as plain:
        for given, first in ([], "Be {{ brief }}<|im_end|>"), ([{"role": "system", "content": "S"}], "S"):
            whole = [{"role": "system", "content": first}, *example, *HELLO]
            assert model.tokenizer.encode_chat([*given, *HELLO]) == plain.tokenizer.encode_chat(whole)
        assert model.tokenizer.stop_tokens == plain.tokenizer.stop_tokens | {1} != plain.tokenizer.stop_tokens
        assert model.metadata["general.sampling.stop_strings"] == ["User:"]
        expected = plain.generate("Hello", max_tokens=12, temperature=0, repeat_penalty=1.5).tokens
        assert model.generate("Hello", max_tokens=12).tokens == expected


@pytest.mark.exhaustive
@pytest.mark.slow
def test_an_adapter_layer(add, weights, tmp_path):
    tensors = adapters.random_tensors({"blk.0.attn_q.weight": gg.GGUF(weights).infos["blk.0.attn_q.weight"].shape})
    adapter = adapters.write(tmp_path / "adapter.gguf", "llama", tensors)
    add(f"{LIBRARY}/tuned/latest", adapter=adapter.read_bytes())
    sources = [("tuned", None), (weights, adapter), (weights, None)]
    stored, given, plain = (gg.load(each, lora=lora, threads=1).logits(tiny.IDS) for each, lora in sources)
    assert np.array_equal(stored, given)
    assert not np.allclose(stored, plain)
    with pytest.raises(gg.UnsupportedError, match="has an adapter"):
        convert("tuned", tmp_path / "out.gguf")


def test_chat_with_only_a_go_template_says_what_to_do(add, weights, tmp_path):
    file = gg.GGUF(weights)
    del file.metadata["tokenizer.chat_template"]
    gg.save_gguf(tmp_path / "bare.gguf", file.tensors, file.metadata)
    add(f"{LIBRARY}/go/latest", model=(tmp_path / "bare.gguf").read_bytes(), template=b"[INST] {{ .Prompt }} [/INST]")
    with pytest.raises(gg.UnsupportedError, match=r"Go template.*--chat-template-file"):
        gg.Tokenizer(open_model("go").metadata).encode_chat(HELLO)


@pytest.mark.parametrize(
    ("layers", "message"),
    [
        ([], "has no weights on this machine"),
        ([{"mediaType": "application/vnd.ollama.image.tensor", "digest": "sha256:" + "0" * 64}], "for MLX"),
        ([{"mediaType": "application/vnd.ollama.image.model", "digest": "sha256:" + "0" * 64}], "pull it again"),
        ([{"mediaType": "application/vnd.ollama.image.model", "digest": "../../model.gguf"}], "a sha256 digest"),
        ("model", "must be a list"),
    ],
)
def test_a_manifest_without_a_gguf_file(add, tmp_path, layers, message):
    add(f"{LIBRARY}/odd/latest")
    (tmp_path / "store/manifests" / LIBRARY / "odd/latest").write_text(json.dumps({"layers": layers}))
    with pytest.raises(gg.Error, match=message):
        gg.load("odd")
