"""Images in the engine: the caches, preemption, taking turns, and prompts."""

from dataclasses import replace

import numpy as np
import pytest
from support import smolvlm, tiny
from support.smolvlm import last_logits, noise, saved, user

import ggjit as gg
from ggjit import convert
from ggjit.engine import images
from ggjit.engine.drafters import Lookup
from ggjit.engine.image_files import ImageFile
from ggjit.engine.stream import finish_all
from ggjit.runtime.executor import LocalExecutor
from ggjit.runtime.tower import TowerRunner
from ggjit.towers import idefics3

FIRST, SECOND = ([user(noise(90, 70, seed), "What is it")] for seed in (0, 1))


@pytest.fixture(scope="module")
def checkpoint(tmp_path_factory):
    return smolvlm.build(tmp_path_factory.mktemp("smolvlm"))


@pytest.fixture
def seeing(checkpoint):
    with gg.load(checkpoint, device="cpu") as model:
        yield model


@pytest.fixture(scope="module")
def alone(checkpoint):
    """The logits and the answer for each of the two chats, from a model that caches nothing."""
    with gg.load(checkpoint, device="cpu", cache_ram=0, draft=None) as model:
        return [
            (last_logits(model, each)[0], model.chat(each, 40, 0, ignore_eos=True).tokens) for each in (FIRST, SECOND)
        ]


@pytest.fixture
def encoded(monkeypatch):
    """An item for each image that is encoded."""
    calls, encode = [], TowerRunner.encode
    monkeypatch.setattr(TowerRunner, "encode", lambda self, runs: calls.append(len(runs)) or encode(self, runs))
    return calls


def test_two_images_are_never_confused_and_each_is_encoded_once(seeing, alone, encoded, tmp_path):
    assert not np.allclose(alone[0][0], alone[1][0], atol=1e-2)
    (path := tmp_path / "a.png").write_bytes(data := saved(noise(90, 70)))
    for messages, (expected, _) in zip((FIRST, SECOND), alone, strict=True):
        assert np.array_equal(last_logits(seeing, messages)[0], expected)
    for source in (data, path, str(path), smolvlm.data_url(data)):
        part = {"type": "image_url", "image_url": {"url": source}}
        logits, answer = last_logits(seeing, [{"role": "user", "content": [part, FIRST[0]["content"][1]]}])
        assert np.array_equal(logits, alone[0][0])
        assert answer.cached_tokens == answer.prompt_tokens - 1
    assert seeing.chat([user("Another prefix", data, noise(90, 70, 1))], 1).cached_tokens < 10
    assert len(encoded) == 2
    path.write_bytes(saved(noise(90, 70, 1)))
    assert np.array_equal(last_logits(seeing, [user(path, "What is it")])[0], alone[1][0])


def test_an_image_in_the_kv_cache_is_not_encoded(seeing, encoded, monkeypatch):
    monkeypatch.setattr(images, "CACHE_BYTES", 0)
    seeing.chat(FIRST, 1)
    seeing.generate("Hello", 1)  # after which the engine has let go of that request
    seeing.chat([*FIRST, {"role": "assistant", "content": "it"}, user("and")], 1)
    assert len(encoded) == 1
    seeing.chat([user("Hello", noise(90, 70))], 1)
    assert len(encoded) == 2


def test_prompts_on_disk_belong_to_their_image_and_their_encoder(checkpoint, alone, encoded, tmp_path):
    path = convert(checkpoint, tmp_path / "a.gguf")
    convert(smolvlm.build(tmp_path / "other", seed=1), tmp_path / "b.gguf")

    def ask(messages, **options):
        with gg.load(path, device="cpu", cache_dir=tmp_path / "cache", **options) as model:
            return last_logits(model, messages)

    ask(FIRST)
    logits, answer = ask(FIRST)
    assert np.array_equal(logits, alone[0][0])
    assert (answer.cached_tokens, len(encoded)) == (answer.prompt_tokens - 1, 1)
    assert np.array_equal(ask(SECOND)[0], alone[1][0])
    assert ask(FIRST, mmproj=tmp_path / "mmproj-b.gguf")[1].cached_tokens == 0


@pytest.mark.parametrize("loss", ["preemption", "widening"])
def test_a_request_keeps_its_embeddings_when_it_loses_its_cache(seeing, alone, encoded, monkeypatch, loss):
    monkeypatch.setattr(images, "CACHE_BYTES", 0)
    stream = seeing.chat(FIRST, 40, 0, ignore_eos=True, stream=True)
    next(stream.deltas())
    scheduler = seeing._engine._open()
    scheduler.admission.reclaim(()) if loss == "preemption" else scheduler.executor.widen()
    assert stream.finish().tokens[:10] == alone[0][1][:10]
    assert len(encoded) == 1


def test_others_go_on_while_an_image_is_encoded(seeing, alone, monkeypatch):
    order, advance = [], images.Images.advance
    monkeypatch.setattr(images.Images, "advance", lambda *args: order.append("stage") or advance(*args))
    text = seeing.stream("Hello", 300, 0, ignore_eos=True, logits_processor=lambda *_: order.append("token"))
    chats = [seeing.chat(each, 40, 0, ignore_eos=True, stream=True) for each in (FIRST, SECOND)]
    assert [each.tokens for each in finish_all([text, *chats])[1:]] == [tokens for _, tokens in alone]
    assert "token" in order[order.index("stage") : order.index("stage") + 3]


def test_a_short_request_does_not_wait_for_all_of_another_s_images(seeing):
    system = {"role": "system", "content": "it is " * 40}
    album = seeing.chat([system, user(*(noise(90, 70, seed) for seed in range(2, 8)))], 1, stream=True)
    album._submit()
    for question in (user("Hello"), *FIRST):
        seeing.chat([system, question], 1)
        assert album._request.unencoded
    album.close()
    seeing.generate("Hello", 1)
    assert not seeing._engine.get_images()._encodings


def test_an_interrupted_encoding_starts_again(seeing, alone, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(TowerRunner, "_converted", lambda *_: (_ for _ in ()).throw(KeyboardInterrupt))
        with pytest.raises(KeyboardInterrupt):
            seeing.chat(FIRST, 1)
    assert np.array_equal(last_logits(seeing, FIRST)[0], alone[0][0])


def test_a_span_that_sees_both_ways_is_never_cut(checkpoint, monkeypatch):
    load, run, passes = idefics3.load, LocalExecutor._run, []

    def both_ways(weights):
        tower = load(weights)
        return replace(tower, decoder=replace(tower.decoder, bidirectional="all"))

    def watched(self, entries, *args):
        passes.extend((len(each.sequence.tokens) + len(each.tokens), each.spans) for each in entries)
        return run(self, entries, *args)

    monkeypatch.setattr(idefics3, "load", both_ways)
    monkeypatch.setattr(LocalExecutor, "_run", watched)
    monkeypatch.setattr("ggjit.engine.engine.ChunkSize.get", lambda *_: 32)
    with gg.load(checkpoint, device="cpu") as model:
        finish_all([model.chat([user("it " * n, noise(90, 70, n))], 2, stream=True) for n in range(5)])
    assert len(passes) > 20
    assert not any(span.start < end < span.end for end, spans in passes for span in spans)


def test_samplers_and_drafters_see_no_image(checkpoint, folder, alone):
    assert [token for token, _ in Lookup().propose([5, 6, 7, -9, -9, 5, 6], 4)] == [7]
    with gg.load(checkpoint, device="cpu", draft=folder) as model:
        assert model.chat(FIRST, 40, 0, ignore_eos=True).tokens == alone[0][1]
        seen, penalties = [], {"repeat_penalty": 1.5, "repeat_last_n": -1, "dry_multiplier": 1.0}
        model.chat(FIRST, 4, 0, logits_processor=lambda ids, _: seen.extend(ids), **penalties)
        assert min(seen) >= 0


def prompt_of(model, messages):
    """The prompt's text, with a # for each span."""
    count = model.chat(messages, 1).prompt_tokens
    ids, (mark,) = model.save_state().tokens[:count], model.tokenizer.encode("#", add_special=False)
    ids = [mark if token < 0 else token for at, token in enumerate(ids) if token >= 0 or ids[at - 1] >= 0]
    return model.tokenizer.decode(ids, special=True), ids


def test_text_that_spells_a_marker_stays_text(seeing):
    text, ids = prompt_of(seeing, [user("<image><global-img>", noise(90, 70), "<image>")])
    image, whole = seeing.tokenizer.encode("<image><global-img>", False, True)
    assert (text.count("<image>"), ids.count(image), ids.count(whole), text.count("#")) == (2, 0, 1, 5)


@pytest.mark.parametrize("template", [None, tiny.CHAT_TEMPLATE])
def test_images_that_the_template_would_not_show(checkpoint, template):
    call = {"id": "1", "type": "function", "function": {"name": "shot", "arguments": "{}"}}
    result = user("Here", noise(9, 2)) | {"role": "tool", "tool_call_id": "1"}
    with gg.load(checkpoint, device="cpu", chat_template=template) as model:
        text, _ = prompt_of(model, [user(noise(90, 70), "Look"), {"role": "assistant", "tool_calls": [call]}, result])
        assert [each.count("#") for each in text.split("Look")] == [5, 3]
        assert "Here<fake_token_around_image>" in text


def test_too_many_images_are_refused_before_any_is_decoded(seeing, monkeypatch):
    monkeypatch.delattr(ImageFile, "decode")
    with pytest.raises(gg.ContextError, match="context holds 1024"):
        seeing.chat([user(*[saved(noise(90, 70))] * 13)])


@pytest.mark.parametrize("size", [(1, 1), (10000, 1), (1, 10000)])
def test_odd_sizes(seeing, size):
    assert seeing.chat([user(noise(*size))], 1, ignore_eos=True).tokens


def test_text_loads_nothing_of_the_tower(checkpoint, monkeypatch):
    monkeypatch.delattr("ggjit.weights.mmproj_choice.read_tower")
    with gg.load(checkpoint, device="cpu") as model:
        model.chat([user("Hello")], 2)
        assert not model._engine.get_executor().runner.images


def test_a_model_without_a_tower_says_so(model, checkpoint):
    with gg.load(checkpoint, device="cpu", mmproj=False) as blind:
        for each in (model, blind):
            assert not each.takes_images
            for part in (FIRST[0]["content"][0], {"type": "image"}, {"image": "a.png"}):
                with pytest.raises(gg.UnsupportedError, match="only text"):
                    each.chat([{"role": "user", "content": [part]}])


def test_an_adapter_of_the_encoder_is_not_silently_left_out(checkpoint, tmp_path):
    modules = "model.text_model.layers.0.self_attn.k_proj", "model.vision_model.encoder.layers.0.self_attn.k_proj"
    halves = {"A": np.ones((2, 64), np.float32), "B": np.ones((64, 2), np.float32) / 100}
    arrays = {f"base_model.model.{each}.lora_{half}.weight": x for each in modules for half, x in halves.items()}
    tiny.write_safetensors(tmp_path / "adapter_model.safetensors", arrays)
    tiny.write_json(tmp_path / "adapter_config.json", {"peft_type": "LORA", "r": 2, "lora_alpha": 2})
    with gg.load(checkpoint, device="cpu", lora=tmp_path) as model:
        with pytest.raises(gg.UnsupportedError, match="merge it"):
            model.chat(FIRST, 1)
        assert model.chat(FIRST, 0, lora={}).prompt_tokens > 80


def test_other_media_are_not_dropped(seeing):
    with pytest.raises(gg.UnsupportedError, match="video_url"):
        seeing.chat([{"role": "user", "content": [{"type": "video_url", "video_url": {"url": "a.mp4"}}]}])
    with pytest.raises(gg.ArgumentError, match="belong in its content"):
        seeing.chat([{"role": "user", "content": "Hello", "images": ["a.png"]}])
