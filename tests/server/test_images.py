"""Images through OpenAI's own client. The server takes them only as data."""

import numpy as np
from PIL import Image
from support.serving import CHAT, error_of, serving
from support.smolvlm import data_url, noise, saved, user


def test_an_answer(seeing):
    for seed in (0, 1):
        messages = [user("Hello", data_url(saved(noise(90, 70, seed))), "What is it")]
        answer = seeing.chat(messages, max_tokens=8, temperature=0, n=2)
        expected = seeing.model.chat([user("Hello", noise(90, 70, seed), "What is it")], 8, 0)
        assert [each.message.content for each in answer.choices] == [expected.content] * 2
        assert answer.usage.prompt_tokens == expected.prompt_tokens


def test_no_part_has_it_open_a_path_or_a_url(seeing, tmp_path, monkeypatch):
    (path := tmp_path / "a.png").write_bytes(saved(noise(9, 9)))
    monkeypatch.delattr("ggjit.engine.images.ImageFile")  # so that an image which got through would be a 500
    for url in (str(path), path.as_uri(), f"{seeing.url}/icon.svg", f"data:{path}"):
        for kind in ("image_url", "input_image", "image", "file", None):
            for key in ("image_url", "image", "url", "path"):
                for value in (url, {"url": url}):
                    body = {"messages": [{"role": "user", "content": [{"type": kind, key: value}]}]}
                    error_of(seeing.http.post(CHAT, json=body), 400)
    hidden = {"type": "image", "image": str(path)}
    thought = {"role": "assistant", "content": [{"type": "thinking", "thinking": [hidden], "image": str(path)}]}
    assert seeing.http.post(CHAT, json={"messages": [user("a"), thought, user("b")], "max_tokens": 1}).is_success
    error_of(seeing.http.post(CHAT, json={"messages": [user("a") | {"images": [str(path)]}]}), 400)


def test_bad_images(seeing):
    assert "not a JPEG" in error_of(seeing.http.post(CHAT, json={"messages": [user(data_url(b"text"))]}), 400).message
    many = user(*[data_url(saved(noise(90, 70)))] * 20)
    assert error_of(seeing.http.post(CHAT, json={"messages": [many]}), 400).code == "context_length_exceeded"


def test_a_photo_may_be_larger_than_a_text(seeing, model):
    photo = data_url(saved(Image.fromarray(np.zeros((1500, 1500, 3), np.uint8)), "BMP"))
    assert len(photo) > 8 << 20
    assert seeing.chat([user(photo)], max_tokens=1).usage.prompt_tokens < 200
    error_of(seeing.http.post(CHAT, json={"messages": [user("a" * len(photo))]}), 413)
    for served, limit in ((model, None), (seeing.model, 1 << 20)):
        with serving(served, max_body=limit) as server:
            error_of(server.http.post(CHAT, json={"messages": [user(photo)]}), 413)
