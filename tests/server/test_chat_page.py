"""The chat page, in headless Chromium."""

import base64
import io
import json
import re
import shutil
from contextlib import closing, contextmanager
from functools import partial

import pytest
from PIL import Image
from playwright.sync_api import expect, sync_playwright
from support import devices, scripted, smolvlm, variants, whisper
from support.serving import serving

import ggjit as gg
from ggjit.server.pool import ModelPool, ServedModel
from ggjit.weights.convert import open_model

pytestmark = pytest.mark.xdist_group("server")

expect.set_options(timeout=60_000)
CHAT = "**/chat/completions"
MARKUP = '<img src=x onerror="document.title=1"><b>bold</b>'
OFFLINE = [
    "--disable-background-networking",
    "--disable-component-update",
    "--no-proxy-server",
    "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1",
]
DESKTOP = {"viewport": {"width": 1000, "height": 600}, "permissions": ["clipboard-read", "clipboard-write"]}
PHONE = {"viewport": {"width": 360, "height": 640}, "has_touch": True, "is_mobile": True}
AT_END = "scroller.scrollTop > 0 && scroller.scrollHeight - scroller.scrollTop - scroller.clientHeight < 2"


@pytest.fixture(scope="module")
def browser():
    if (program := shutil.which("chromium")) is None:
        devices.absent("Chromium is not installed")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=program, args=OFFLINE)


@contextmanager
def opened(browser, device):
    """A script's error, or anything that the page's policy had to block, fails the test."""
    with browser.new_context(**device) as context:
        problems = []
        context.set_default_timeout(60_000)
        context.on("weberror", lambda error: problems.append(error.error))
        context.on("console", lambda message: "Security Policy" in message.text and problems.append(message.text))
        yield context.new_page()
    assert not problems


@pytest.fixture
def page(browser):
    with opened(browser, DESKTOP) as page:
        yield page


@pytest.fixture(scope="module")
def brief(tmp_path_factory):
    """It answers "Fine." Its context holds 128 tokens, of a byte each."""
    folder = scripted.build(tmp_path_factory.mktemp("brief"), "Fine.")
    with gg.load(folder, device="cpu", threads=1, context=128) as model, serving(model) as server:
        yield server


def visit(page, url=None):
    """Opens the page, or reloads it, and waits until it knows its model."""
    response = page.goto(url) if url else page.reload()
    expect(page).to_have_title(re.compile(" · ggjit$"))
    return response


def button(page, name):
    return page.get_by_role("button", name=name, exact=True)


def field(page):
    return page.get_by_label("Message", exact=True)


def request_after(page, act):
    with page.expect_request(CHAT) as sent:
        act()
    return sent.value.post_data_json


def send(page, text):
    expect(button(page, "Send")).to_be_enabled()
    field(page).fill(text)
    return request_after(page, lambda: page.keyboard.press("Enter"))


def contents(body):
    return [each["content"] for each in body["messages"]]


def shows(page, *texts):
    """Waits until these are the turns, and no answer is running."""
    expect(page.locator(".content")).to_have_text(texts)
    expect(button(page, "Send")).to_be_enabled()


def configure(page, **values):
    button(page, "Settings").click()
    for name, value in values.items():
        page.locator(f"[name={name}]").fill(value)
    button(page, "Done").click()


def downloaded(page, name):
    with page.expect_download() as download:
        button(page, name).click()
    return download.value.path().read_text("utf-8")


def stream(*deltas, ending="data: [DONE]\n\n"):
    body = "".join(f"data: {json.dumps({'choices': [{'delta': delta}]})}\n\n" for delta in deltas) + ending
    return {"content_type": "text/event-stream", "body": body}


def answer_once(page, **response):
    page.route(CHAT, lambda route: route.fulfill(**response), times=1)


def hold_once(page):
    page.route(CHAT, lambda route: None, times=1)


def test_a_conversation(page, endless):
    fetched = []
    page.on("request", lambda request: fetched.append(request.url))
    assert "default-src 'none'" in visit(page, endless.url).headers["content-security-policy"]
    send(page, "Hello")
    expect(page.locator(".assistant .content")).to_contain_text("abc" * 30)  # of an answer that never ends
    expect(page.locator(".stats")).to_contain_text("tokens/s")
    page.keyboard.press("Escape")
    expect(page.locator(".stats")).to_have_text(re.compile(r"\d+ tokens · [\d.]+ tokens/s · stopped"))
    endless.wait_for(running=0)

    configure(page, max_tokens="4", temperature="0", system="Be brief.")
    body = send(page, "Again")
    assert (body["max_tokens"], body["temperature"]) == (4, 0)
    assert contents(body)[:2] == ["Be brief.", "Hello"]
    shows(page, *contents(body)[1:], "abca")
    expect(page.locator(".stats").last).to_have_text(re.compile("^4 tokens.*cut short by the token limit"))

    button(page, "New chat").click()
    configure(page, max_tokens="")
    assert contents(send(page, "Anew")) == ["Be brief.", "Anew"]
    expect(page.locator(".assistant .content")).to_contain_text("abc")
    visit(page)
    expect(page.get_by_role("alert")).to_contain_text("interrupted")
    expect(page.locator(".assistant .content")).to_contain_text("abc")
    endless.wait_for(running=0)
    assert all(url.startswith(endless.url) for url in fetched)


def test_chats_and_drafts_are_kept(page, brief):
    visit(page, brief.url)
    send(page, "First")
    shows(page, "First", "Fine.")
    field(page).fill("Half a thought")
    visit(page)
    shows(page, "First", "Fine.")
    expect(field(page)).to_have_value("Half a thought")

    button(page, "New chat").click()
    field(page).fill("Never sent")
    expect(page.get_by_role("link")).to_have_text(["Draft Never sent", "First"])
    page.get_by_role("link", name="First").click()
    shows(page, "First", "Fine.")
    assert downloaded(page, "Export “First”") == "## You\n\nFirst\n\n## tiny\n\nFine.\n\n## Draft\n\nHalf a thought\n\n"

    button(page, "Delete “First”").click()
    shows(page)
    button(page, "Undo").click()
    shows(page, "First", "Fine.")
    visit(page)
    unsent, first = json.loads(downloaded(page, "Export all"))
    assert (unsent["draft"]["content"], first["draft"]["content"]) == ("Never sent", "Half a thought")
    assert [turn["content"] for turn in first["turns"]] == ["First", "Fine."]

    page.get_by_role("link", name="Never sent").hover()
    button(page, "Delete “Never sent”").dblclick(delay=50)
    expect(button(page, "Undo")).to_be_visible()
    visit(page)
    expect(page.get_by_role("link")).to_have_text(["First"])


def test_turns_keep_their_order_whatever_the_clock_says(page, brief):
    visit(page, brief.url)
    for question, now in {"One": "2030-01-01T12:00:00", "Two": "2030-01-01T11:00:00"}.items():
        page.clock.set_fixed_time(now)  # a question and its answer share a millisecond; then the clock is set back
        send(page, question)
    shows(page, "One", "Fine.", "Two", "Fine.")
    (chat,) = json.loads(downloaded(page, "Export all"))
    assert [turn["content"] for turn in chat["turns"]] == ["One", "Fine.", "Two", "Fine."]


def test_two_tabs(page, brief):
    visit(page, brief.url)
    other = page.context.new_page()
    visit(other, brief.url)
    configure(page, system="Be brief.")
    configure(other, top_k="3")
    expect(page.locator("[name=top_k]")).to_have_value("3")
    field(other).fill("Mine")
    body = send(page, "One")
    assert (contents(body), body["top_k"]) == (["Be brief.", "One"], 3)
    other.get_by_role("link", name="One").click()
    shows(other, "One", "Fine.")
    assert contents(send(other, "Two")) == ["Be brief.", "One", "Fine.", "Two"]
    shows(page, "One", "Fine.", "Two", "Fine.")
    visit(page)
    expect(page.get_by_role("link")).to_have_text(["One", "Draft Mine"])


def test_full_storage(page, brief):
    devtools = page.context.new_cdp_session(page)
    devtools.send("Storage.overrideQuotaForOrigin", {"origin": brief.url, "quotaSize": 1})
    visit(page, brief.url)
    send(page, "Hello")
    shows(page, "Hello", "Fine.")
    expect(page.get_by_role("alert")).to_contain_text("storage is full")
    assert "Hello" in downloaded(page, "Export all")
    devtools.send("Storage.overrideQuotaForOrigin", {"origin": brief.url})
    button(page, "Save again").click()
    expect(page.get_by_role("alert")).to_have_count(0)
    visit(page)
    shows(page, "Hello", "Fine.")


def test_forbidden_storage(page, brief):
    page.add_init_script("""for (const name of ["indexedDB", "localStorage", "sessionStorage"])
        Object.defineProperty(window, name, {get() { throw new DOMException("", "SecurityError"); }});""")
    visit(page, brief.url)
    configure(page, system="Be brief.")
    assert contents(send(page, "Hello")) == ["Be brief.", "Hello"]
    shows(page, "Hello", "Fine.")
    expect(page.get_by_role("alert")).to_contain_text(["does not let this page save", "did not save that setting"])


def test_a_message_that_is_sent_before_the_storage_has_opened(page, brief):
    page.add_init_script("""Object.defineProperty(IDBRequest.prototype, "onsuccess", {set(listener) {
        window.opening = new Promise(done => this.addEventListener("success", () => done(listener)));
    }});""")
    visit(page, brief.url)
    field(page).fill("Early")
    field(page).press("Escape")
    field(page).press("Enter")
    page.evaluate("opening.then(listener => listener())")
    shows(page, "Early", "Fine.")


def test_markdown(page, brief):
    code = "if a < b:\n    print('<b>')"
    text = f"""# Title
1. **one**
2. `two`

```python
{code}
```
| a | b |
|---|--:|
| 1 | 2 |

{MARKUP} ![cat](https://a.test/cat.png) [good](https://a.test/) [script](javascript:alert(1)) [ours](/metrics)"""
    page.clock.install(time="2030-01-01T12:00:00")
    visit(page, brief.url)
    answer_once(page, **stream(*({"content": each} for each in text)))
    send(page, "*Show* me")
    answer = page.locator(".assistant .content")
    expect(answer.locator("ol > li > :is(strong, code)")).to_have_text(["one", "two"])
    expect(answer.get_by_role("heading")).to_have_text("Title")
    expect(answer.get_by_role("cell", name="2")).to_have_css("text-align", "right")
    expect(answer.locator("pre code")).to_have_css("font-family", re.compile("monospace"))
    expect(answer).to_contain_text(MARKUP)
    assert answer.locator("img, b").count() == 0
    links = answer.locator("a").evaluate_all("links => links.map(link => link.href)")
    assert links == ["https://a.test/cat.png", "https://a.test/"]
    page.clock.pause_at("2030-01-01T13:00:00")  # a button says "Copied" only for a moment
    for name, copied in {"Copy the code": code, "Copy the answer": text, "Copy the question": "*Show* me"}.items():
        button(page, name).click()
        expect(button(page, name)).to_have_text("Copied")
        assert page.evaluate("navigator.clipboard.readText()") == copied
    page.clock.resume()

    page.add_init_script("delete Navigator.prototype.clipboard")  # as over plain HTTP
    page.route("**/markdown", lambda route: route.abort())
    visit(page)
    button(page, "Copy the answer").click()
    field(page).press("ControlOrMeta+v")
    expect(field(page)).to_have_value(text)
    assert answer.text_content() == text
    page.unroute("**/markdown")
    configure(page)  # as after entering a key
    expect(answer.get_by_role("table")).to_be_visible()


def test_reasoning_is_folded(page, thinker, dictate):
    dictate("<think>Let <b>me</b> see.</think>Paris.")
    visit(page, thinker.url)
    send(page, "Where?")
    shows(page, "Where?", "Paris.")
    expect(page.get_by_text("Let <b>me</b> see.")).to_be_hidden()
    page.locator(".assistant summary").click()
    expect(page.get_by_text("Let <b>me</b> see.")).to_be_visible()


def test_a_full_context(page, brief):
    visit(page, brief.url)
    send(page, "x" * 200)
    expect(page.get_by_role("alert")).to_contain_text(re.compile("too long by itself.*holds 128"))
    first, second = "a" * 60, "b" * 60
    assert contents(send(page, first)) == [first]  # the long one does not block it
    send(page, second)
    expect(page.get_by_role("alert")).to_contain_text("no longer fits")
    assert contents(request_after(page, button(page, "Leave out the oldest turns").click)) == [second]
    expect(page.locator(".divider + .user .content")).to_have_text(second)
    assert contents(send(page, first)) == [second, "Fine.", first]  # which is refused, and trimmed without asking
    shows(page, "x" * 200, "", first, "Fine.", second, "Fine.", first, "Fine.")


def test_an_answer_that_fills_the_context(page, brief):
    visit(page, brief.url)
    send(page, "Hello")
    turns = [
        {"role": role, "content": text} for role, text in [("user", "Hello"), ("assistant", "Fine."), ("user", "")]
    ]
    question = "x" * (126 - brief.model.chat(turns, 1).prompt_tokens)
    send(page, question)
    expect(page.get_by_role("alert")).to_contain_text("context is full")
    expect(page.locator(".stats").last).not_to_contain_text("token limit")
    button(page, "Leave out the oldest turns").click()
    shows(page, "Hello", "Fine.", question, "Fine.")


def test_stopping_before_the_first_token_and_double_clicks(page, brief):
    visit(page, brief.url)
    hold_once(page)
    field(page).fill("A long message")
    request_after(page, lambda: button(page, "Send").dblclick(delay=50))
    field(page).fill("A draft")
    page.keyboard.press("Enter")
    expect(page.locator("[aria-busy=true]")).to_have_count(1)
    button(page, "Stop").dblclick(delay=50)
    expect(field(page)).to_have_value("A long message\nA draft")
    shows(page)
    assert contents(send(page, "Short")) == ["Short"]
    shows(page, "Short", "Fine.")

    hold_once(page)
    request_after(page, button(page, "Regenerate").click)
    button(page, "Stop").click()
    shows(page, "Short", "Fine.")


def test_failures_can_be_retried(page, brief):
    part = {"content": "So far"}
    failures = {
        "busy. Try again in 7 seconds": {"status": 429, "headers": {"Retry-After": "7"}, "json": {"error": {}}},
        "status 502": {"status": 502, "body": "<h1>Bad Gateway</h1>"},
        "closed before the answer ended": stream(part, ending='data: {"choi'),
        "shutting down": stream(part, ending='data: {"error": {"message": "shutting down"}}\n\n'),
    }
    visit(page, brief.url)
    page.route(CHAT, lambda route: route.abort(), times=1)
    send(page, "Hello")
    expect(page.get_by_role("alert")).to_contain_text("cannot be reached")
    field(page).fill("A draft")
    for message, response in failures.items():
        answer_once(page, **response)
        button(page, "Retry").click()
        expect(page.get_by_role("alert")).to_contain_text(message)
        shows(page, "Hello", "" if "status" in response else "So far")
    assert contents(request_after(page, button(page, "Retry").click)) == ["Hello"]
    shows(page, "Hello", "Fine.")
    expect(page.get_by_role("alert")).to_have_count(0)
    expect(field(page)).to_have_value("A draft")


def test_editing_and_regenerating_lose_nothing(page, brief):
    visit(page, brief.url)
    send(page, "One")
    send(page, "Two")
    shows(page, "One", "Fine.", "Two", "Fine.")
    answer_once(page, **stream({"content": "Better."}))
    assert contents(request_after(page, button(page, "Regenerate").last.click)) == ["One", "Fine.", "Two"]
    shows(page, "One", "Fine.", "Two", "Better.")

    field(page).fill("A draft")
    button(page, "Edit").first.click()
    page.keyboard.type(" more")
    visit(page)
    expect(field(page)).to_have_value("One more")
    assert contents(request_after(page, button(page, "Send").click)) == ["One more"]
    shows(page, "One more", "Fine.")
    expect(field(page)).to_have_value("A draft")
    button(page, "Previous version").click()
    shows(page, "One", "Fine.", "Two", "Better.")
    expect(button(page, "Previous version").first).to_be_focused()
    button(page, "Previous version").last.click()
    shows(page, "One", "Fine.", "Two", "Fine.")


def test_invalid_settings_are_not_kept(page, brief):
    visit(page, brief.url)
    page.evaluate("Object.assign(localStorage, {'ggjit.system': 'Old', 'ggjit.top_p': '0.5', 'ggjit.min_p': '5'})")
    visit(page)  # with settings as the first release of the page stored them
    button(page, "Settings").click()
    page.get_by_label("Top-p").clear()
    page.keyboard.type("15")
    page.keyboard.press("Escape")
    expect(page.get_by_role("alert")).to_contain_text("Top-p was not changed")
    visit(page)
    body = send(page, "Hello")
    assert (contents(body), body["top_p"], body.get("min_p")) == (["Old", "Hello"], 0.5, None)


def test_the_key_and_markup_from_everywhere(page, brief):
    with serving(brief.model, name=MARKUP, api_key="secret") as server:
        page.goto(server.url)
        expect(page.get_by_role("alert")).to_contain_text("needs an API key")
        send(page, MARKUP)
        expect(button(page, "Retry")).to_be_visible()
        button(page, "Settings").click()
        expect(page.get_by_label("API key")).to_be_focused()
        page.keyboard.type("secret\n")
        visit(page)
        expect(page.get_by_label("Model", exact=True)).to_have_value(MARKUP)
        button(page, "Retry").click()
        shows(page, MARKUP, "Fine.")
        assert page.locator("img[src=x], b").count() == 0
        assert "secret" not in page.evaluate("JSON.stringify(localStorage)")


def test_the_view_follows_the_end(page, brief):
    visit(page, brief.url)
    answer_once(page, **stream({"content": "A line\n\n" * 60}))
    send(page, "Hello")
    expect(page.locator(".assistant p")).to_have_count(60)
    field(page).fill("A tall draft\n" * 9)
    page.wait_for_function(f"() => {AT_END}")
    page.set_viewport_size({"width": 400, "height": 400})
    page.wait_for_function(f"() => {AT_END}")

    page.evaluate("scroller.scrollTop = 100")
    expect(button(page, "Go to the end")).to_be_visible()
    page.set_viewport_size({"width": 400, "height": 380})
    page.evaluate("new Promise(done => requestAnimationFrame(() => requestAnimationFrame(done)))")
    assert page.evaluate("scroller.scrollTop") == 100
    button(page, "Go to the end").click()
    assert page.evaluate(AT_END)


def test_a_composition_keeps_its_enter(page, brief):
    visit(page, brief.url)
    field(page).fill("にほん")
    for key in ({"isComposing": True}, {"keyCode": 229}):
        field(page).dispatch_event("keydown", {"key": "Enter"} | key)
    page.keyboard.press("Shift+Enter")
    assert contents(request_after(page, lambda: page.keyboard.type("go\n"))) == ["にほん\ngo"]


def test_a_phone(browser, brief):
    with opened(browser, PHONE) as page:
        visit(page, brief.url)
        wide = "w" * 200
        answer_once(page, **stream({"content": f"{wide}\n```\n{wide}\n```\n|{wide}|\n|-|"}))
        field(page).tap()
        page.keyboard.type("One\nTwo")
        assert contents(request_after(page, button(page, "Send").tap)) == ["One\nTwo"]
        expect(page.get_by_role("table")).to_be_visible()
        assert page.evaluate("[document.documentElement, scroller].every(each => each.scrollWidth <= 360)")
        button(page, "New chat").tap()
        button(page, "Chats").tap()
        page.get_by_role("link", name="One Two").tap()
        expect(page.get_by_role("navigation")).to_be_hidden()
        expect(page.get_by_role("table")).to_be_visible()


@pytest.mark.exhaustive
@pytest.mark.slow
def test_the_model_picker(page, tmp_path):
    folders = {"embedder": variants.build(tmp_path / "bert", "bert"), "speech": whisper.build(tmp_path / "whisper")}
    folders |= {name: scripted.build(tmp_path / name, name) for name in ("one", "two")}
    load = partial(gg.load, device="cpu", threads=1)
    models = [ServedModel(name, partial(open_model, path), partial(load, path)) for name, path in folders.items()]
    with closing(ModelPool(models)) as pool, serving(pool) as server:
        visit(page, server.url)
        expect(page).to_have_title("one · ggjit")
        expect(page.locator("#model option")).to_have_text(["one", "two"])
        send(page, "Who?")
        page.get_by_label("Model", exact=True).select_option("two")
        shows(page, "Who?", "one")
        visit(page)
        expect(page).to_have_title("two · ggjit")
        button(page, "Regenerate").click()
        shows(page, "Who?", "two")
        expect(page.locator(".stats")).to_contain_text("two · ")
        expect(button(page, "Attach images")).to_be_hidden()


@pytest.mark.exhaustive
@pytest.mark.slow
def test_images(page, tmp_path):
    small, large = (smolvlm.saved(smolvlm.noise(*size)) for size in [(30, 30), (3000, 300)])
    give = """(field, [how, bytes]) => {
        const data = new DataTransfer();
        data.items.add(new File([new Uint8Array(bytes)], `${how}.png`, {type: "image/png"}));
        const Event = how === "paste" ? ClipboardEvent : DragEvent;
        field.dispatchEvent(new Event(how, {bubbles: true, clipboardData: data, dataTransfer: data}));
    }"""
    with gg.load(smolvlm.build(tmp_path), device="cpu", threads=1) as model, serving(model) as server:
        visit(page, server.url)
        configure(page, max_tokens="1")
        with page.expect_file_chooser() as chooser:
            button(page, "Attach images").click()
        files = {"large.png": large, "broken.png": b"text"}
        chooser.value.set_files([{"name": name, "mimeType": "image/png", "buffer": files[name]} for name in files])
        expect(page.get_by_role("alert")).to_contain_text("broken.png is not an image")
        for how in ("paste", "drop"):
            field(page).evaluate(give, [how, list(small)])
        expect(page.locator("#attachments img")).to_have_count(3)
        visit(page)
        button(page, "Remove paste.png").click()
        *images, text = contents(send(page, "What is it"))[0]
        scaled, kept = (base64.b64decode(each["image_url"]["url"].partition(",")[2]) for each in images)
        assert (sorted(Image.open(io.BytesIO(scaled)).size), kept, text["text"]) == ([205, 2048], small, "What is it")
        expect(page.locator(".stats")).to_contain_text("1 token")
        expect(page.locator(".user img")).to_have_count(2)

        visit(page)
        expect(page.locator(".user img")).to_have_count(2)
        expect(button(page, "Attach images")).to_be_visible()
        page.route("**/props?*", lambda route: route.fulfill(json={"modalities": {"vision": False}}))
        configure(page)  # which asks the server again
        expect(button(page, "Attach images")).to_be_hidden()
        field(page).evaluate(give, ["drop", list(small)])
        expect(page.get_by_role("alert")).to_contain_text("does not take images")
        assert contents(send(page, "And now"))[0] == "What is it"
