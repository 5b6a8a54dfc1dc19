import numpy as np
import pytest
from support import docs, hub
from support.serving import serving

SPECIAL = {"docs/tensors.md", "docs/server.md", "docs/scaling.md"}  # the last is run in tests/distributed


@pytest.fixture(autouse=True)
def in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def test_the_tensor_examples():
    names = docs.run("docs/tensors.md")
    assert np.flatnonzero(names["cache"].numpy().any(-1)).tolist() == [4, 5, 6]


@pytest.mark.exhaustive
@pytest.mark.slow
@pytest.mark.parametrize("page", sorted(docs.EXAMPLES.keys() - SPECIAL))
def test_a_page_s_examples(page, capsys):
    hub.load(docs.MODEL).close()
    docs.run(page)
    assert bool(capsys.readouterr().out.strip()) == ("print(" in "".join(docs.EXAMPLES[page]))


@pytest.mark.exhaustive
@pytest.mark.slow
def test_the_server_s_example():
    with hub.load(docs.MODEL) as model, serving(model, defaults={"max_tokens": 8, "temperature": 0}) as served:
        names = docs.run("docs/server.md", {"http://127.0.0.1:8080": served.url})
        wanted = model.chat([{"role": "user", "content": "Name three rivers."}], 8, 0).content
    assert names["answer"].choices[0].message.content == wanted


@pytest.mark.parametrize("page", docs.PAGES)
def test_every_relative_link_and_anchor_resolves(page):
    assert docs.broken_links(docs.ROOT / page) == []


def test_a_broken_link_is_found(tmp_path):
    (tmp_path / "other.md").write_text("# The `top_k` option, and llama.cpp's\n```sh\n# comment\n```\n")
    good = ["other.md", "other.md#the-top_k-option-and-llamacpps", "#title", ".", "https://example.com/#top"]
    broken = ["missing.md", "other.md#title", "other.md#comment", "#missing"]
    (tmp_path / "page.md").write_text("# Title\n" + " ".join(f"[two\nlines]({link})" for link in good + broken))
    assert docs.broken_links(tmp_path / "page.md") == broken
