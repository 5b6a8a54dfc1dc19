"""The tree that the chat page is given for an answer, and the route that gives it."""

import pytest
from support.serving import error_of

from ggjit.server.markdown import MAX_CHARACTERS, parse


def node(tag, *children, **attributes):
    return {"tag": tag, "children": list(children)} | attributes


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("", []),
        ("a\r\nb `c`", [node("p", "a", node("br"), "b ", node("code", "c"))]),
        ("3. a\n4. b", [node("ol", node("li", "a"), node("li", "b"), start=3)]),
        ("```py title\nx < 1\n", [node("pre", "x < 1\n", language="py")]),
        ("<script>x</script> &lt;", [node("p", "<script>x</script> <")]),
        ("![](https://a.test/b)", [node("p", node("a", "https://a.test/b", href="https://a.test/b"))]),
        ("[a](javascript:b)", [node("p", "[a](javascript:b)")]),
        ("[1]: https://a.test", [node("p", "[1]: https://a.test")]),
    ],
)
def test_the_tree(text, expected):
    assert parse(text) == expected


@pytest.mark.parametrize(
    "text",
    [
        "a" * (MAX_CHARACTERS + 1),
        ">" * 200 + "a",
        "*" * 400 + "a" + "*" * 400,
        ("|a" * 100 + "\n" + "|-" * 100 + "\n|" * 120 + "\n\n") * 99,
    ],
    ids=["long", "deep blocks", "deep emphasis", "padded tables"],
)
def test_too_much_is_refused(served, text):
    assert error_of(served.http.post("/markdown", json={"text": text}), 413).code == "request_too_large"


def test_a_slow_parse_is_given_up(served, monkeypatch):
    monkeypatch.setattr("ggjit.server.markdown.MAX_SECONDS", 0.05)
    error_of(served.http.post("/markdown", json={"text": "[" * MAX_CHARACTERS}), 413)
    assert served.http.post("/markdown", json={"text": "["}).json() == {"tree": [node("p", "[")]}
