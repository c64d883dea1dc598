"""The chat page, in Chromium, against a real server."""

import base64
import io
import json
import shutil

import pytest
from commands_support import rewrite
from conftest import unavailable
from PIL import Image
from playwright.sync_api import Error, expect, sync_playwright
from seeing_support import image_part, picture, seeing, text_part  # noqa: F401
from server_support import CHAT, PATIENCE, Server, wait_until
from stores_support import hub, link  # noqa: F401

MARKDOWN = """# Title
Some **bold**, *slanted* and `a < b` text, 2 * 3 * 4, snake_case_name and [a link](https://a.test/).

1. one
   - inner
2. two

| x | y |
| - | - |
| 1 | 2<br>3 |

```python
print("<b>" + "wide " * 99)  # and a comment that makes this line wider than any phone's screen
"""
HOSTILE = (
    "<img src=x onerror='window.ran=1'><script>window.ran=1</script>\n"
    "[click](javascript:window.ran=1) ![picture](https://a.test/x.png)\n"
    "```<i>\n</code><iframe>\n```\n"
    '```html\n<img src="x">&lt;</span>\n```\n'
    r"$\href{https://a.test/}{x}$ $\includegraphics{https://a.test/x.png}$ $\def\a{\a\a}\a$"
    "\n\n" + "> " * 5000 + "deep\n\n" + "**a [" * 20000
)
FORMULAS = r"""So \(a_1 * b_1\), $c_2$ and $ d $ give
\[
x
- y
=
\vec{z}
\]
It costs $5 or $6, $7-$8, 5 $ or 6 $, ~1 to 2~3, in $HOME/$USER; `$e$` and $\frac{1}$ stay."""
RECIPE = "all:\n\tcc -o a 'a.c' && echo \"<done>\" # now"

# Streams `text` into one view in pieces, and shows it whole in another.
STREAM = """async ([text, step]) => {
  const { MarkdownView } = await import("./markdown_view.js");
  const { lex } = marked.Lexer.prototype;
  let read = 0;
  marked.Lexer.prototype.lex = function (source) {
    read += source.length;
    return lex.call(this, source);
  };
  const [streamed, whole] = [new MarkdownView(), new MarkdownView()];
  for (let at = 0; at < text.length; at += step) {
    streamed.append(text.slice(at, at + step));
  }
  marked.Lexer.prototype.lex = lex;
  whole.show(text);
  return { read, streamed: streamed.node.outerHTML, whole: whole.node.outerHTML };
}"""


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
        page.on("console", lambda line: "Security Policy" in line.text and errors.append(line.text))
        context.on("request", lambda request: requests.append(request.url))
        yield page
    assert not errors
    assert all(url.startswith("http://127.0.0.1:") for url in requests)


def say(page, text):
    page.get_by_label("Message", exact=True).fill(text)
    page.keyboard.press("Enter")


def button(page, name):
    return page.get_by_role("button", name=name, exact=True)


def request_of(page, act):
    """The request that `act` sends, once its reply is complete."""
    with page.expect_request(f"**{CHAT}") as sent:
        act()
    sent.value.response()
    expect(button(page, "Send")).to_be_visible()
    return sent.value.post_data_json


def turn(page, text):
    return request_of(page, lambda: say(page, text))


def contents(request):
    return [message["content"] for message in request["messages"]]


def fulfil(route, text):
    chunk = json.dumps({"choices": [{"delta": {"content": text}}]})
    route.fulfill(body=f"data: {chunk}\n\ndata: [DONE]\n\n")


def answer_with(page, server, text):
    page.route(f"**{CHAT}", lambda route: fulfil(route, text))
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
    page.get_by_label("Message", exact=True).fill("Half a")
    page.reload()
    expect(page.locator(".title")).to_have_text(["Second", "First"])
    expect(page.locator(".user")).to_have_text("Second")
    expect(page.get_by_label("Message", exact=True)).to_have_value("Half a")
    page.get_by_text("First").click()
    page.reload()
    expect(page.locator(".user")).to_have_text("First")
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
    assert page.evaluate("({...localStorage})") == stored
    messages = turn(page, "More")["messages"]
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
        say(page, "More")
        expect(page.locator(".content").nth(1)).to_contain_text("aaa")
        page.reload()
        expect(page.locator(".figures")).to_have_text(["stopped", "stopped"])
        expect(page.locator(".content").nth(1)).to_contain_text("aaa")


def test_markdown_fits_a_phone(page, server):
    page.set_viewport_size({"width": 360, "height": 640})
    content = answer_with(page, server, MARKDOWN)
    shown = {"h2": "Title", "strong": "bold", "em": "slanted", "p code": "a < b", "a": "a link"}
    for selector, text in (shown | {"ol ul li": "inner", "td:has(br)": "23"}).items():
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
    expect(content.locator("pre")).to_have_text(["</code><iframe>", '<img src="x">&lt;</span>'])
    expect(content.locator("img, script, iframe, i")).to_have_count(0)
    expect(content.locator("a")).to_have_attribute("href", "https://a.test/x.png")
    assert page.evaluate("window.ran") is None
    with pytest.raises(Error, match="TrustedHTML"):
        page.evaluate("messages.innerHTML = '<b>'")


def test_code_is_highlighted_and_copied_as_written(page, server):
    page.context.grant_permissions(["clipboard-read", "clipboard-write"])
    spaced = RECIPE.replace("\t", "    ")
    nested = "1. Run\n   ```python\n   if x:\n   \treturn 1\n   ```"
    text = f"```make\n{spaced}\n```\n```make\n{RECIPE}\n```\n{nested}"
    content = answer_with(page, server, text)
    assert content.locator("pre").all_text_contents() == [spaced, RECIPE, "if x:\n\treturn 1"]
    expect(content.locator("li .hljs-keyword")).to_have_text(["if", "return"])
    content.get_by_text("Copy").nth(1).click()
    assert page.evaluate("navigator.clipboard.readText()") == RECIPE


def test_formulas_are_typeset_and_prices_are_not(page, server):
    content = answer_with(page, server, FORMULAS)
    sources = ["a_1 * b_1", "c_2", "d", r"x - y = \vec{z}"]
    expect(content.locator("annotation")).to_have_text(sources)
    expect(content.locator(".katex-display")).to_have_count(1)
    expect(content.locator("p").last).to_have_text(FORMULAS.splitlines()[-1].replace("`", ""))
    assert page.evaluate("async () => (await document.fonts.load('1em KaTeX_Main')).length") == 1


def test_links_keep_their_addresses_and_definitions_stay_visible(page, server):
    address = "https://a.test/?a=1&b='2'"
    content = answer_with(page, server, f"[`a&b`]({address}) <{address}>\n\n[1]: Smith")
    expect(content.locator("p")).to_have_text([f"a&b {address}", "[1]: Smith"])
    assert [link.get_attribute("href") for link in content.locator("a").all()] == [address] * 2


def test_a_streamed_reply_looks_as_a_whole_one_does(page, server):
    page.goto(server.url)
    loose = "1. a\n\n2. b\n\n   more\n\n10. c\n\n    code\n\nTitle\n===\n\n> q\n\n> r\r\n\r\n"
    text = f"{loose}{FORMULAS}\n\n```make\n{RECIPE}\n\n```\n{MARKDOWN}"
    for step in [1, 7]:
        views = page.evaluate(STREAM, [text, step])
        assert views["streamed"] == views["whole"]


@pytest.mark.parametrize(
    ("start", "piece"),
    [("", "A **word**.\n\n"), ("```\n", "x = 1 + 2\n"), ("", "- An item of a list\n"), ("", "a ")],
)
def test_streaming_takes_work_in_proportion_to_the_reply(page, server, start, piece):
    page.goto(server.url)
    short, long = (
        page.evaluate(STREAM, [start + piece * (size // len(piece)), 100])["read"]
        for size in [10_000, 40_000]
    )
    assert long < 6 * short  # Reading all of it for each piece would take 16 times as much.


def test_without_its_libraries_the_page_shows_plain_text(page, server):
    page.route("**/lib/**", lambda route: route.fulfill(status=404))
    assert answer_with(page, server, MARKDOWN).text_content() == MARKDOWN


def test_sampling_settings_reach_the_server(page, server):
    page.goto(server.url)
    assert set(turn(page, "Hi")) == {"model", "messages", "stream"}
    button(page, "Settings").click()
    expect(page.get_by_label("Top P")).to_have_attribute("placeholder", "0.95")
    for label, value in {"Temperature": "0", "Most tokens": "3", "Top P": "2"}.items():
        page.get_by_label(label).fill(value)
    button(page, "Done").click()
    expect(page.get_by_label("Top P")).to_be_focused()
    page.get_by_label("Top P").fill("0.5")
    button(page, "Done").click()
    page.reload()
    request = turn(page, "Again")
    assert [request[name] for name in ["temperature", "max_tokens", "top_p"]] == [0, 3, 0.5]
    expect(page.locator(".figures").last).to_contain_text("3 tokens at")
    button(page, "Settings").click()
    button(page, "Reset sampling").click()
    button(page, "Done").click()
    assert "max_tokens" not in turn(page, "More")


def test_editing_loses_no_later_turn(page, server):
    def edit(index, text, action):
        button(page, "Edit").nth(index).click()
        page.get_by_label("Edited message").fill(text)
        button(page, action).click()

    page.goto(server.url)
    turn(page, "One")
    edit(1, "It is *five*", "Save")
    expect(page.locator(".content em")).to_have_text("five")
    turn(page, "Two")
    request = request_of(page, lambda: edit(2, "Three", "Ask again"))
    assert contents(request) == ["One", "It is *five*", "Three"]
    expect(page.locator(".title")).to_have_text(["One"])

    page.route(f"**{CHAT}", lambda route: route.abort())
    edit(0, "Four", "Ask again")
    expect(page.get_by_role("alert")).to_contain_text("cannot be reached")
    expect(page.get_by_label("Edited message")).to_have_value("Four")
    page.unroute(f"**{CHAT}")
    assert contents(request_of(page, button(page, "Ask again").click)) == ["Four"]
    expect(page.locator(".user")).to_have_text(["Four"])
    expect(page.locator(".title")).to_have_text(["Four", "One"])
    button(page, "One").click()
    edit(0, "Five", "Cancel")
    expect(page.locator(".user")).to_have_text(["One", "Three"])


def test_two_tabs_lose_nothing_of_each_other(page, server):
    page.goto(server.url)
    turn(page, "One")
    other = page.context.new_page()
    other.goto(page.url)
    turn(other, "Two")
    expect(page.locator(".content")).to_have_count(2)

    held = []
    page.route(f"**{CHAT}", lambda route: held.append(route))
    say(page, "Slow")
    expect(other.locator(".user")).to_have_count(3)
    turn(other, "Quick")
    fulfil(held[0], "Late")
    expect(page.get_by_role("alert")).to_contain_text("Both versions")
    expect(other.locator(".title")).to_have_count(2)
    for tab in [page, other]:
        tab.reload()
    expect(page.locator(".content").last).to_have_text("Late")
    expect(other.locator(".user").last).to_have_text("Quick")


@pytest.mark.usefixtures("hub")
def test_a_chat_model_is_chosen_under_a_prefix(page, kamerton, scripted, tmp_path):
    folder = link(tmp_path / "models", {"a.gguf": scripted, "b & c.gguf": scripted})
    rewrite(scripted, folder / "embedder.gguf", {"general.architecture": "bert"})
    flags = ["--api-prefix", "/ai", "-c", 512, "-n", 2, "--no-disk-cache"]
    statuses = set()
    page.on("response", lambda response: statuses.add(response.status))
    with Server(kamerton, "--models-dir", folder, *flags) as server:
        page.goto(f"{server.url}/ai")
        choice = page.get_by_label("Model")
        expect(choice.locator("option")).to_have_text(["a", "b & c"])
        choice.select_option("b & c")
        assert turn(page, "Hi")["model"] == "b & c"
        expect(page.locator(".figures")).to_contain_text("b & c · 2 tokens")
        button(page, "New chat").click()
        choice.select_option("a")
        page.reload()
        expect(choice).to_have_value("a")
        button(page, "Hi").click()
        expect(choice).to_have_value("b & c")
        button(page, "Settings").click()
        expect(page.get_by_label("Most tokens")).to_have_attribute("placeholder", "2")
    assert max(statuses) < 400


# Gives the page a file, as pasting or dropping it does.
GIVE = """([kind, bytes, type]) => {
  const data = new DataTransfer();
  data.items.add(new File([new Uint8Array(bytes)], "given", { type }));
  const options = { bubbles: true, cancelable: true, clipboardData: data, dataTransfer: data };
  document.body.dispatchEvent(new (kind === "paste" ? ClipboardEvent : DragEvent)(kind, options));
}"""
STORED_IMAGES = """() => new Promise((resolve) => {
  indexedDB.open("kamerton.1").onsuccess = ({ target }) => {
    const count = target.result.transaction("images").objectStore("images").count();
    count.onsuccess = () => resolve(count.result);
  };
})"""


def test_images_are_pasted_dropped_and_kept(page, kamerton, seeing):  # noqa: F811
    red, blue = picture("red"), picture("blue", "JPEG")
    flags = ["-mm", seeing[1], "-c", 1024, "-n", 2, "--no-disk-cache"]
    with Server(kamerton, "-m", seeing[0], *flags) as server:
        page.goto(server.url)
        expect(button(page, "Add images")).to_be_visible()
        page.evaluate(GIVE, ["paste", list(b"Not an image"), "text/plain"])
        expect(page.get_by_role("alert")).to_contain_text("is no image")
        page.evaluate(GIVE, ["paste", list(red), "image/png"])
        page.evaluate(GIVE, ["drop", list(blue), "image/jpeg"])
        large = picture("green", "BMP", (3000, 300))
        page.set_input_files("#picker", {"name": "l", "mimeType": "image/bmp", "buffer": large})
        expect(page.locator("#tray img")).to_have_count(3)
        page.reload()
        button(page, "Remove image").nth(1).click()
        [[first, second, text]] = contents(turn(page, "What?"))
        assert (first, text) == (image_part(red), text_part("What?"))
        redrawn = base64.b64decode(second["image_url"]["url"].split(",")[1])
        assert Image.open(io.BytesIO(redrawn)).size == (2048, 205)
        expect(page.locator(".assistant .content")).to_have_text("aa")

        page.reload()
        expect(page.locator(".question img").first).to_have_js_property("naturalWidth", 40)
        assert contents(turn(page, "And?")) == [[first, second, text], "aa", "And?"]
        assert len(page.evaluate("JSON.stringify(localStorage)")) < 2000
        page.once("dialog", lambda dialog: dialog.accept())
        button(page, "Delete").click()
        # The one that was removed from the tray waits for a day.
        wait_until(lambda: page.evaluate(STORED_IMAGES) == 1)


def test_a_model_that_takes_no_images_says_so(page, server):
    page.goto(server.url)
    expect(page.get_by_role("heading")).to_have_text("Scripted")
    expect(button(page, "Add images")).to_be_hidden()
    page.evaluate(GIVE, ["drop", list(picture("red")), "image/png"])
    expect(page.get_by_role("alert")).to_contain_text("takes no images")
