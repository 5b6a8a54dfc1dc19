import itertools
import json
from functools import partial

import pytest
from support import scripted, smolvlm, tiny
from support.serving import serving

import ggjit as gg


@pytest.fixture(scope="session")
def folder(tmp_path_factory):
    return tiny.build(tmp_path_factory.mktemp("served") / "my modèl")


@pytest.fixture(scope="session")
def endless_folder(tmp_path_factory):
    return scripted.build(tmp_path_factory.mktemp("endless"), "abc", endless=True)


@pytest.fixture(scope="session")
def served(folder):
    """The model with random weights, for which transformers' results are known."""
    with gg.load(folder, device="cpu", threads=1) as model, serving(model) as server:
        yield server


@pytest.fixture(scope="session")
def endless(endless_folder):
    """It says "abcabc..." until it is stopped, for two requests at once. One more may wait."""
    with (
        gg.load(endless_folder, device="cpu", threads=1, parallel=2) as model,
        serving(model, queue_size=1, max_body=100_000) as server,
    ):
        yield server


@pytest.fixture(scope="session")
def thinker(tmp_path_factory):
    """Its template is of Qwen's family, and shows variables and earlier calls."""
    folder = tiny.build(tmp_path_factory.mktemp("thinker"), config=scripted.LONG)
    template = (
        "{# <tool_call> </think> #}{{ greeting }}{{ reasoning_effort }}{{ tools | tojson if tools }}"
        "{% for m in messages %}<|im_start|>{{ m.role }} {{ m.tool_call_id }}:{{ m.content }}"
        "{% for call in m.tool_calls %}{{ call.function.name }}({{ call.function.arguments | tojson }}){% endfor %}"
        "<|im_end|>{% endfor %}<|im_start|>assistant:"
    )
    settings = json.loads((folder / "tokenizer_config.json").read_text())
    tiny.write_json(folder / "tokenizer_config.json", settings | {"chat_template": template})
    with gg.load(folder, device="cpu", threads=1) as model, serving(model) as server:
        yield server


@pytest.fixture(scope="session")
def seeing(tmp_path_factory):
    folder = smolvlm.build(tmp_path_factory.mktemp("smolvlm"))
    with gg.load(folder, device="cpu", threads=1) as model, serving(model) as server:
        yield server


@pytest.fixture
def breaking(endless, monkeypatch):
    """`endless`, whose answers fail after two tokens."""

    def chat(**options):
        def fail(steps, ids, logits):
            if next(steps) == 2:
                raise gg.errors.DeviceError("the device is lost")

        return gg.Model.chat(endless.model, logits_processor=partial(fail, itertools.count()), **options)

    monkeypatch.setattr(endless.model, "chat", chat)
    return endless


@pytest.fixture
def dictate(thinker, monkeypatch):
    """Makes `thinker` say a text, a byte at a time. It gives a list, which gains the text of each prompt."""

    def start(text):
        script, prompts = [*scripted.byte_ids(text), scripted.END], []

        def chat(**options):
            return gg.Model.chat(thinker.model, logits_processor=partial(force, iter(enumerate(script))), **options)

        def force(steps, ids, logits):
            step, token = next(steps)
            if not step:
                prompts.append(thinker.model.tokenizer.decode(ids, special=True))
            logits[token] += 1000

        monkeypatch.setattr(thinker.model, "chat", chat)
        return prompts

    return start
