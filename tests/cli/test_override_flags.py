import json

import pytest

import ggjit as gg

TEMPLATE = "{% for m in messages %}é\n{{ m.content }}{% endfor %} \n\n"


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_flags_reach_the_model(ggjit, folder, tmp_path, encoding):
    (tmp_path / "t.jinja").write_text(TEMPLATE, encoding, newline="\r\n")
    flags = ["--override-kv", "general.name=str:a,b,general.sampling.top_k=int:2", "--rope-freq-base", 9]
    flags += ["--rope-scaling", "yarn", "--rope-scale", 4, "--yarn-orig-ctx", 32]
    result = ggjit(
        "run", folder, "-p", "Hi", "-n", 30, "-s", 1, "--json", "--chat-template-file", tmp_path / "t.jinja", *flags
    )
    keys = {"freq_base": 9, "scaling.type": "yarn", "scaling.factor": 4, "scaling.original_context_length": 32}
    with gg.load(folder, device="cpu", kv_overrides={f"llama.rope.{key}": x for key, x in keys.items()}) as model:
        assert json.loads(result.out)["tokens"] == model.generate("é\nHi", 30, top_k=2, seed=1).tokens


@pytest.mark.parametrize("entry", ["a.b", "a.b=1", "a.b=int:x", "a.b=bool:yes", "a.b=u32:1"])
def test_a_malformed_override(ggjit, tmp_path, entry):
    result = ggjit("run", tmp_path / "absent.gguf", "-p", "Hi", "--override-kv", entry)
    assert (result.code, "KEY=TYPE:VALUE" in result.err) == (2, True)
