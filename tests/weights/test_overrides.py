import json

import numpy as np
import pytest
from support import tiny

import ggjit as gg
from ggjit import convert

CHAT = [{"role": "user", "content": "Hi"}]
TEMPLATE = "{% for m in messages %}[{{ m.content }}]{% endfor %}"
YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": tiny.CONTEXT}


def load(source, **options):
    return gg.load(source, device="cpu", threads=1, **options)


@pytest.mark.parametrize("converted", [False, True])
def test_overrides_give_what_the_same_config_gives(tmp_path, converted):
    plain = tiny.build(tmp_path / "plain")
    keys = {
        "llama.rope.freq_base": 700,
        "{arch}.rope.scaling.type": "yarn",
        "{arch}.rope.scaling.factor": np.float32(4),
    }
    keys |= {"general.sampling.temp": 0, "tokenizer.ggml.add_bos_token": True}
    with (
        load(convert(plain, tmp_path / "m.gguf") if converted else plain, kv_overrides=keys) as model,
        load(tiny.build(tmp_path / "other", config={"rope_theta": 700.0, "rope_scaling": YARN})) as other,
    ):
        np.testing.assert_array_equal(model.logits(tiny.IDS), other.logits(tiny.IDS))
        assert model.context == 4 * tiny.CONTEXT
        assert model.generate("Hello", 8).tokens == other.generate([1, *other.tokenizer.encode("Hello")], 8, 0).tokens


def test_a_template_replaces_all_of_the_models(tmp_path):
    settings = json.loads((tiny.build(tmp_path) / "tokenizer_config.json").read_text())
    named = [{"name": name, "template": tiny.CHAT_TEMPLATE} for name in ("default", "tool_use")]
    tiny.write_json(tmp_path / "tokenizer_config.json", settings | {"chat_template": named})
    with load(tmp_path, chat_template=TEMPLATE) as model:
        assert model.tokenizer.render_chat(CHAT) == model.tokenizer.render_chat(CHAT, tools=[]) == "[Hi]"


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"tokenizer.ggml.add_bos_tokn": True}, "did you mean 'tokenizer.ggml.add_bos_token'"),
        ({"qwen2.rope.freq_base": 1.0}, "did you mean 'llama.rope.freq_base'"),
        ({"rope.freq_base": 1.0}, "did you mean 'llama.rope.freq_base'"),
        ({"llama.rope.freq_bse": 1.0}, "llama.rope.freq_bse"),
        ({"llama.context_length": 1.5}, "must be an int"),
        ({"llama.rope.scaling.factor": "2"}, "rope.scaling.factor"),
        ({"tokenizer.ggml.add_eos_token": "false"}, "must be a bool"),
        ({"tokenizer.ggml.eot_token_id": 10**6}, "eot_token_id must be an integer from"),
        ({"tokenizer.ggml.pre": "llama3"}, "tokenizer.json"),
        ({"general.name": None}, "an override maps"),
        (["a=int:1"], "must be a dict"),
    ],
)
def test_a_bad_override_is_named(folder, keys, message):
    with pytest.raises(gg.Error, match=message):
        load(folder, kv_overrides=keys)


@pytest.mark.parametrize(
    ("template", "message"),
    [
        ("llama3", "Jinja text"),
        ("{% for m in messages %}\n{{ .Prompt }}", "not valid Jinja at line 2"),
        (json.dumps({"chat_template": TEMPLATE}), "is JSON"),
        ("{{ prompt }}", "never reads `messages`"),
    ],
)
def test_a_bad_template_is_refused_before_a_model_is_opened(tmp_path, template, message):
    with pytest.raises(gg.ArgumentError, match=message):
        load(tmp_path / "absent.gguf", chat_template=template)
