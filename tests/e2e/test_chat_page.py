"""The chat page, in Chromium, against a real server."""

import json
import shutil

import pytest
from conftest import unavailable
from playwright.sync_api import expect, sync_playwright
from server_support import CHAT, PATIENCE, Server

MARKDOWN = """# Title
Some **bold**, *slanted* and `a < b` text, 2 * 3 * 4, snake_case_name and [a link](https://a.test/).

1. one
   - inner
2. two

| x | y |
| - | - |
| 1 | 2 |

```python
print("<b>" + "wide " * 99)  # and a comment that makes this line wider than any phone's screen
"""
HOSTILE = (
    "<img src=x onerror='window.ran=1'><script>window.ran=1</script>\n"
    "[click](javascript:window.ran=1) ![picture](https://a.test/x.png)\n"
    "```<i>\n</code><iframe>\n```\n" + "> " * 5000 + "deep\n" + "**a [" * 20000
)


@pytest.fixture(scope="module")
def browser():
    path = shutil.which("chromium") or shutil.which("chromium-browser")
    if not path:
        unavailable("Chromium is not installed")
    expect.set_options(timeout=PATIENCE * 1000)
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=path)


@pytest.fixture(scope="module")
def server(kamerton, scripted):
    cue = json.dumps({"cue": "@think@"})
    flags = ["-c", 4096, "-a", "Scripted", "--no-disk-cache", "--chat-template-kwargs", cue]
    with Server(kamerton, "-m", scripted, *flags) as running:
        yield running


@pytest.fixture
def page(browser):
    with browser.new_context() as context:
        page = context.new_page()
        page.set_default_timeout(PATIENCE * 1000)
        errors, requests = [], []
        page.on("pageerror", lambda error: errors.append(error))
        page.on("request", lambda request: requests.append(request.url))
        yield page
    assert not errors
    assert all(url.startswith("http://127.0.0.1:") for url in requests)


def say(page, text):
    page.get_by_label("Message", exact=True).fill(text)
    page.keyboard.press("Enter")


def answer_with(page, server, text):
    chunk = json.dumps({"choices": [{"delta": {"content": text}}]})
    page.route(f"**{CHAT}", lambda route: route.fulfill(body=f"data: {chunk}\n\ndata: [DONE]\n\n"))
    page.goto(server.url)
    say(page, "Hi")
    expect(page.get_by_role("button", name="Retry")).to_be_visible()
    return page.locator(".content")


def test_a_chat_streams_with_folded_reasoning_and_figures(page, server):
    page.goto(server.url)
    expect(page.get_by_role("heading")).to_have_text("Scripted")
    say(page, "What is <b>2 + 2</b>?")
    expect(page.locator(".content")).to_have_text("It is four")
    expect(page.locator(".user")).to_have_text("What is <b>2 + 2</b>?")
    expect(page.get_by_text("Add </think> them")).to_be_hidden()
    page.get_by_text("Reasoning").click()
    expect(page.get_by_text("Add </think> them")).to_be_visible()
    expect(page.locator(".figures")).to_contain_text("9 tokens at")
    say(page, "Again")
    expect(page.locator(".figures").nth(1)).to_contain_text("cached")
    expect(page.locator(".figures").nth(1)).not_to_contain_text("prompt: 0 cached")


def test_history_survives_a_reload_and_a_damaged_entry(page, server):
    page.goto(server.url)
    for text in ["First", "Second"]:
        page.get_by_text("New chat").click()
        say(page, text)
        expect(page.get_by_text("Send")).to_be_visible()
        expect(page.locator(".figures")).to_contain_text("tokens")
    page.evaluate("localStorage.setItem('kamerton.1.chat.bad', '{')")
    page.reload()
    expect(page.locator(".title")).to_have_text(["Second", "First"])
    page.get_by_text("First").click()
    expect(page.locator(".content")).to_have_text("It is four")
    page.on("dialog", lambda dialog: dialog.accept())
    page.get_by_label("Delete").last.click()
    expect(page.locator(".title")).to_have_text(["Second"])
    expect(page.locator("article")).to_have_count(0)


def test_the_first_releases_storage_opens(page, server, shared_data):
    stored = json.loads((shared_data / "stored" / "browser-storage.json").read_text())
    page.goto(server.url)
    page.evaluate("stored => Object.assign(localStorage, stored)", stored)
    page.reload()
    page.get_by_text("Назови три реки.").click()
    expect(page.locator(".content")).to_have_text("Волга, Обь и Лена.")
    expect(page.locator(".content strong")).to_have_text("Обь")
    page.get_by_text("Reasoning").click()
    expect(page.get_by_text("Three rivers.")).to_be_visible()
    with page.expect_request(f"**{CHAT}") as sent:
        say(page, "More")
    messages = sent.value.post_data_json["messages"]
    assert [message["role"] for message in messages] == ["system", "user", "assistant", "user"]
    assert messages[0]["content"] == "Answer briefly."


def test_the_key_is_asked_for_and_stop_keeps_the_text(page, kamerton, scripted):
    flags = ["-c", 500000, "--no-disk-cache", "--api-key", "k"]
    with Server(kamerton, "-m", scripted, *flags) as server:
        page.goto(server.url)
        say(page, "Hi")
        expect(page.get_by_role("alert")).to_contain_text("API key")
        expect(page.get_by_label("Message", exact=True)).to_have_value("Hi")
        page.get_by_role("button", name="Settings").click()
        page.get_by_label("API key").fill("k")
        page.get_by_text("Done").click()
        page.get_by_text("Send").click()
        expect(page.locator(".content")).to_contain_text("aaa")
        page.get_by_role("button", name="Stop").click()
        expect(page.locator(".figures")).to_have_text("stopped")
        expect(page.locator(".content")).to_contain_text("aaa")


def test_markdown_fits_a_phone(page, server):
    page.set_viewport_size({"width": 360, "height": 640})
    content = answer_with(page, server, MARKDOWN)
    shown = {"h2": "Title", "strong": "bold", "em": "slanted", "p code": "a < b", "a": "a link"}
    for selector, text in (shown | {"ol ul li": "inner", "td >> nth=1": "2"}).items():
        expect(content.locator(selector)).to_have_text(text)
    expect(content.locator("pre")).to_contain_text('print("<b>"')
    assert page.evaluate("[document.body, messages].every(node => node.scrollWidth <= 360)")
    expect(page.get_by_text("New chat")).to_be_hidden()
    page.get_by_role("button", name="Chats").click()
    expect(page.get_by_text("New chat")).to_be_visible()
    page.mouse.click(350, 300)
    expect(page.get_by_text("New chat")).to_be_hidden()


def test_retry_replaces_the_last_reply_unless_it_fails(page, server):
    content = answer_with(page, server, "Wrong")
    page.route(f"**{CHAT}", lambda route: route.abort())
    page.get_by_role("button", name="Retry").click()
    expect(page.get_by_role("alert")).to_contain_text("cannot be reached")
    expect(content).to_have_text("Wrong")
    page.unroute(f"**{CHAT}")
    page.get_by_role("button", name="Retry").click()
    expect(content).to_have_text("It is four")


def test_a_reply_is_never_html(page, server):
    content = answer_with(page, server, HOSTILE)
    expect(content).to_contain_text("<script>window.ran=1</script>")
    expect(content.locator("pre")).to_have_text("</code><iframe>")
    expect(content.locator("img, script, iframe, i")).to_have_count(0)
    expect(content.locator("a")).to_have_attribute("href", "https://a.test/x.png")
    assert page.evaluate("window.ran") is None
