"""The chat page, in headless Chromium."""

import json
import re
import shutil

import pytest
from playwright.sync_api import expect, sync_playwright
from support import devices
from support.serving import serving

pytestmark = pytest.mark.xdist_group("server")

expect.set_options(timeout=60_000)
MARKUP = '<img src=x onerror="document.title=1"><b>bold</b>'
OFFLINE = [
    "--disable-background-networking",
    "--disable-component-update",
    "--no-proxy-server",
    "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1",
]


@pytest.fixture(scope="module")
def browser():
    if (program := shutil.which("chromium")) is None:
        devices.absent("Chromium is not installed")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=program, args=OFFLINE)


@pytest.fixture
def page(browser):
    """Of a phone's size. A script's error, or anything that the page's policy had to block, fails the test."""
    with browser.new_context(viewport={"width": 360, "height": 640}) as context:
        page, problems = context.new_page(), []
        page.set_default_timeout(60_000)
        page.on("pageerror", lambda error: problems.append(error))
        page.on("console", lambda message: "Security Policy" in message.text and problems.append(message.text))
        yield page
    assert not problems


def send(page, text):
    page.get_by_label("Message").fill(text)
    with page.expect_request("**/chat/completions") as sent:
        page.keyboard.press("Enter")
    return sent.value.post_data_json


def configure(page, **values):
    page.get_by_role("button", name="Settings").click()
    for name, value in values.items():
        page.locator(f"[name={name}]").fill(value)
    page.get_by_role("button", name="Done").click()


def test_a_conversation(page, endless):
    fetched = []
    page.on("request", lambda request: fetched.append(request.url))
    assert "default-src 'none'" in page.goto(endless.url).headers["content-security-policy"]
    send(page, "Hello")
    expect(page.locator(".assistant .content")).to_contain_text("abc" * 30)  # of an answer that never ends
    page.get_by_role("button", name="Stop").click()
    expect(page.locator(".assistant .stats")).to_have_text(re.compile(r"\d+ tokens · [\d.]+ tokens/s · stopped"))
    endless.wait_for(running=0)
    assert page.evaluate("[document.documentElement, scroller].every(each => each.scrollWidth <= innerWidth)")
    kept = page.locator(".assistant .content").text_content()

    configure(page, max_tokens="4", temperature="0", system="Be brief.")
    body = send(page, "Again")
    assert [each["content"] for each in body["messages"]] == ["Be brief.", "Hello", kept, "Again"]
    assert (body["max_tokens"], body["temperature"]) == (4, 0)
    expect(page.locator(".assistant .stats").last).to_have_text(re.compile("^4 tokens.*cut short"))
    expect(page.locator(".assistant .content").last).to_have_text("abca")

    page.get_by_role("button", name="New chat").click()
    configure(page, max_tokens="")
    assert len(send(page, "Anew")["messages"]) == 2
    expect(page.locator(".assistant .content")).to_contain_text("abc")
    page.keyboard.press("Escape")
    expect(page.get_by_role("button", name="Send")).to_be_visible()
    endless.wait_for(running=0)
    assert all(url.startswith(endless.url) for url in fetched)


def test_the_key_and_markup_from_everywhere(page, served):
    with serving(
        served.model, name=MARKUP, api_key="secret", defaults={"grammar": f"root ::= {json.dumps(MARKUP)}"}
    ) as server:
        page.goto(server.url)
        expect(page.get_by_role("alert")).to_contain_text("needs an API key")
        configure(page, key="secret")
        page.reload()
        expect(page.locator("#model")).to_have_text(MARKUP)

        send(page, "x" * 300)
        expect(page.get_by_role("alert")).to_contain_text("309 tokens")
        expect(page.get_by_label("Message")).to_have_value("x" * 300)

        assert len(send(page, MARKUP)["messages"]) == 1
        expect(page.locator(".content")).to_have_text([MARKUP, MARKUP])
        assert page.locator("img, b").count() == 0
        assert "secret" not in page.evaluate("JSON.stringify(localStorage)")


def test_reasoning_is_kept_apart(page, thinker, dictate):
    dictate("<think>Let <b>me</b> see.</think>Paris.")
    page.goto(thinker.url)
    send(page, "Where?")
    expect(page.locator(".assistant .content")).to_have_text("Paris.")
    expect(page.get_by_text("Let <b>me</b> see.")).to_be_hidden()
    page.locator(".assistant summary").click()
    expect(page.get_by_text("Let <b>me</b> see.")).to_be_visible()
