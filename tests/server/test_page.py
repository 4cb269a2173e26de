"""The chat page in headless Chromium. SOLITON_SCREENSHOT=docs/chat.png saves a picture of a real reply."""

import base64
import json
import os
import re
import shutil
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import pytest
from harness import FIXTURES, PATIENCE, Server, eventually, serve, tiny
from playwright.sync_api import Browser, Locator, Page, expect, sync_playwright
from test_terminal import chat

expect.set_options(timeout=PATIENCE * 1000)

SCREENS: dict[str, Any] = {
    "desktop": {"viewport": {"width": 1000, "height": 560}},
    "phone": {"viewport": {"width": 360, "height": 640}, "is_mobile": True, "has_touch": True},
}
on_a_phone = pytest.mark.parametrize("page", ["phone"], indirect=True)
on_each_screen = pytest.mark.parametrize("page", SCREENS, indirect=True)

# Stands in for the models: the test writes the bytes of each reply, or queues a refusal.
MOCK = """
window.requests = [];
window.refusals = [];
window.models = [{ id: "embedder", task: "embed" }, { id: "small" }, { id: "<b>large</b>", task: "generate" }];
window.fetch = async (path, { body, signal }) => {
  if (path === "v1/models") return Response.json({ data: models });
  requests.push(JSON.parse(body));
  const [status, error] = refusals.shift() ?? [];
  if (status) return Response.json({ error }, { status });
  const start = (controller) => {
    window.stream = controller;
    signal.addEventListener("abort", () => controller.error(signal.reason));
  };
  return new Response(new ReadableStream({ start }));
};"""


@pytest.fixture(scope="module")
def browser() -> Iterator[Browser]:
    path = next(filter(None, map(shutil.which, ["chromium", "chromium-browser", "google-chrome"])), None)
    assert path, "install Chromium, and put it on PATH"
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=path, args=["--disable-gpu", "--disable-quic"])


@pytest.fixture(scope="module")
def server(tmp_path_factory: pytest.TempPathFactory) -> Iterator[Server]:
    with serve(tiny(tmp_path_factory.mktemp("page") / "model")) as server:
        yield server


@pytest.fixture
def page(browser: Browser, request: pytest.FixtureRequest) -> Iterator[Page]:
    """No tab may raise an exception, break a rule of its policy, or ask another host for anything."""
    faults: list[str] = []
    asked: list[str] = []
    screen = SCREENS[getattr(request, "param", "desktop")]
    with browser.new_context(**screen, permissions=["clipboard-read", "clipboard-write"]) as context:
        context.set_default_timeout(PATIENCE * 1000)
        context.on("weberror", lambda fault: faults.append(str(fault.error)))
        context.on("console", lambda line: faults.append(line.text) if "Policy" in line.text else None)
        context.on("request", lambda sent: asked.append(sent.url))
        page = context.new_page()
        # Playwright starts to catch these some time after the first listener is added.
        page.on("filechooser", lambda _: None)
        yield page
        assert faults == []
        assert [url for url in asked if not url.startswith((asked[0], "data:")) or ".png" in url] == []


@pytest.fixture
def mocked(page: Page, server: Server) -> Page:
    page.context.add_init_script(MOCK)
    return visit(page, server.url)


def visit(page: Page, url: str) -> Page:
    page.goto(url)
    expect(page.get_by_label("Model")).not_to_be_empty()
    return page


def box(page: Page) -> Locator:
    return page.get_by_label("Message", exact=True)


def button(scope: Page | Locator, name: str) -> Locator:
    return scope.get_by_role("button", name=name, exact=True)


def ask(page: Page, text: str) -> Locator:
    box(page).fill(text)
    box(page).press("Control+Enter")
    return page.locator(".assistant").last


def write(page: Page, data: str) -> None:
    """In pieces that split lines and characters."""
    script = """(text) => {
      const bytes = new TextEncoder().encode(text);
      for (let at = 0; at < bytes.length; at += 7) stream.enqueue(bytes.slice(at, at + 7));
    }"""
    page.evaluate(script, f": keep-alive\n\ndata: {data}\n\n")


def say(page: Page, tokens: int, finish: str | None = None, **delta: str) -> None:
    chunk = {"choices": [{"delta": delta, "finish_reason": finish}], "usage": {"completion_tokens": tokens}}
    write(page, json.dumps(chunk, ensure_ascii=False))


def finish(page: Page, text: str, reason: str = "stop") -> Locator:
    reply = page.locator(".assistant").last
    expect(reply).to_have_attribute("aria-busy", "true")
    say(page, 9, reason, content=text)
    write(page, "[DONE]")
    expect(reply).to_have_attribute("aria-busy", "false")
    return reply.locator(".answer")


def talk(page: Page, question: str, answer: str) -> Locator:
    ask(page, question)
    return finish(page, answer)


def refuse(page: Page, status: int, code: str, message: str) -> None:
    page.evaluate("(refusal) => refusals.push(refusal)", [status, {"code": code, "message": message}])


def ban_end_tokens(page: Page) -> None:
    banned = {"logit_bias": {"257": -100, "258": -100}}
    page.route("**/completions", lambda to: to.continue_(post_data={**(to.request.post_data_json or {}), **banned}))


def last_sent(page: Page) -> list[Any]:
    return [message["content"] for message in page.evaluate("requests.at(-1).messages")]


def shows(page: Page, *texts: str) -> None:
    expect(page.locator(".text, .answer")).to_have_text(list(texts))


def chats(page: Page) -> Locator:
    if button(page, "Chats").is_visible() and not page.get_by_role("navigation").is_visible():
        button(page, "Chats").click()
    return page.get_by_role("navigation").get_by_role("link")


def configure(page: Page, values: dict[str, str]) -> None:
    page.get_by_role("button", name="Settings").press("Enter")
    for label, value in values.items():
        page.get_by_label(label).fill(value)
    page.keyboard.press("Escape")


def export(page: Page) -> Any:
    chats(page)
    with page.expect_download() as download:
        button(page, "Export").click()
    return json.loads(download.value.path().read_text())


def clipboard(page: Page) -> str:
    return page.evaluate("Clipboard.prototype.readText.call(window.clipboard ?? navigator.clipboard)")


def tab_to(page: Page, target: Locator) -> None:
    for _ in range(40):
        if target.evaluate("(node) => node === document.activeElement"):
            return
        page.keyboard.press("Shift+Tab")
    pytest.fail(f"the keyboard does not reach {target}")


def test_a_real_model_replies_with_its_speed(page: Page, smollm2: Server) -> None:
    visit(page, smollm2.url)
    expect(box(page)).to_be_focused()
    page.keyboard.type("Write a one-line Python function that reverses a string.\n")
    reply = page.locator(".assistant")
    expect(reply).to_have_attribute("aria-busy", "false")
    expect(reply.locator(".status")).to_have_text(re.compile(r"^\d+ tokens · [\d.]+ tokens/s · \S+Instruct$"))
    expect(reply.locator("pre .hljs-keyword").first).to_have_text("def")
    if path := os.environ.get("SOLITON_SCREENSHOT"):
        page.screenshot(path=path)


def render(page: Page, text: str) -> dict[str, str]:
    script = """async (text) => {
      const node = document.createElement("div");
      (await import("./page/markdown.js")).drawMarkdown(node, text);
      const tex = [...node.querySelectorAll("math")].map((part) => part.getAttribute("display") ?? "inline");
      return { html: node.innerHTML.replaceAll(' dir="auto"', ""), text: node.textContent, maths: tex.join() };
    }"""
    return page.evaluate(script, text)


def test_markdown_becomes_elements(mocked: Page) -> None:
    code = '<div class="code"><button type="button">Copy</button><pre><code>{}</code></pre></div>'.format
    for text, html in {
        "# T\na *b* **c *d* e** ~~f~~ `<g>*` \\*é\\*": (
            "<h2>T</h2><p>a <em>b</em> <strong>c <em>d</em> e</strong> <s>f</s> <code>&lt;g&gt;*</code> *é*</p>"
        ),
        "_a_ **2*3**, 这是**粗体**字": "<p><em>a</em> <strong>2*3</strong>, 这是<strong>粗体</strong>字</p>",
        "3. a\n   - b\n\n4. c\n   ```\n   d\n   ```": (
            f'<ol start="3"><li><p>a</p><ul><li><p>b</p></li></ul></li><li><p>c</p>{code("d")}</li></ol>'
        ),
        "> a\n\n---\n```unknown\n# b\n\n  *c*": "<blockquote><p>a</p></blockquote><hr>" + code("# b\n\n  *c*"),
        "    __a__ = *b* + $c$": code("__a__ = *b* + $c$"),
        "```Python\nif 1": code('<span class="hljs-keyword">if</span> <span class="hljs-number">1</span>'),
        "| a | b |\n|---|--:|\n| `c\\|d` | 1 |": (
            '<table><thead><tr><th>a</th><th class="right">b</th></tr></thead>'
            '<tbody><tr><td><code>c|d</code></td><td class="right">1</td></tr></tbody></table>'
        ),
    }.items():
        assert render(mocked, text)["html"] == html


def test_text_that_only_looks_like_markup_is_unchanged(mocked: Page) -> None:
    for text in [
        "2*3*4, 2 * 3 * 4, (a+b)*c*(d), x**2+y**2 and 2*-3*4",
        "snake_case_name in __init__.py and main.py",
        "def f(*args, **kwargs):\n    return __name__*2 \\\n        + a*b",
        "It costs $5 and $10, or US$3-US$4, in $HOME/$USER",
        "[1]: a note",
        "$\\frac{1}{$ and \\(\\unknown\\)",
        "| a |\n|---|\n| b | c |",
        ">" * 20000 + " end",
        "- " * 10000 + "end",
        "[a](" * 5000 + "end",
        "$a *b " * 3000 + "end",
    ]:
        assert render(mocked, text)["html"] == f"<p>{text.replace('>', '&gt;')}</p>"


def test_tex_becomes_maths(mocked: Page) -> None:
    for text, maths, shown in [
        ("So $x_1*y_1*2$ and \\( z \\).", "inline,inline", "So x1∗y1∗2 and z."),
        ("Then\n$$\na\n=\n- b\n$$\nholds", "block", "Thena=−bholds"),
        ("1. \\[\n   \\frac{a}{b}\n   \\]", "block", "ab"),
        ("$$a$$ is first.\n\nAnd \\[b\\].", "block,block", "a is first.And b."),
        ("$\\pmb{x}$ in list\\[0\\]", "inline", "𝒙 in list[0]"),
        ("$$\\unknown$$", "", "$$\\unknown$$"),
        ("$$\nunfinished\n\n**text**", "", "$$\nunfinishedtext"),
    ]:
        made = render(mocked, text)
        assert (made["maths"], made["text"]) == (maths, shown)


def test_model_text_never_becomes_html(mocked: Page, server: Server) -> None:
    tags = '<img src=x onerror="document.title=1"><script>document.title=1</script></p><style>p{}</style>'
    links = "[a](javascript:document.title=1) [b](JaVaScRiPt:1) [c](data:text/html,x) [d](/health)"
    tex = r"$\href{/health}{a}$ $\includegraphics{e.png}$ $\style{color:red}{a}$ $\ref{log}$ $$a\tag{1}\label{log}$$"
    reply = ask(mocked, tags)
    say(mocked, 1, reasoning_content=tags)
    places = f"{tags}\n# {tags}\n- **a {tags} b**\n\n|{tags}|\n|-|\n\n```html {tags}\n{tags}\n```"
    say(mocked, 2, content=f'{places}\n{links} ![e]({server.url}/e.png) [f]({server.url}/"onclick="1) {tex}')
    write(mocked, json.dumps({"error": {"message": tags}}))
    expect(mocked.get_by_role("alert")).to_have_text(tags)
    assert (mocked.locator("main").text_content() or "").count(tags) == 8
    expect(reply).to_contain_text(links)
    expect(mocked.locator("body").locator("img, script, style, b, [onclick], [onerror], article [id]")).to_have_count(0)
    found = reply.locator("[href]").evaluate_all("links => links.map((link) => [link.origin, link.rel])")
    assert found == [[server.url, "noopener noreferrer"]] * 2
    assert mocked.title() == "Soliton"
    refused = "() => { try { document.body.innerHTML = '<b>'; } catch (error) { return error.name; } }"
    assert mocked.evaluate(refused) == "TypeError"


@on_each_screen
def test_reasoning_is_folded_and_wide_replies_fit_the_screen(mocked: Page) -> None:
    reply = ask(mocked, "Hi" * 200)
    say(mocked, 1, reasoning_content="Let me see")
    expect(reply.locator(".status")).to_have_text("1 token · small")
    expect(reply.get_by_text("Let me see")).to_be_hidden()
    reply.get_by_text("Reasoning").press("Enter")
    finish(mocked, f"{'w' * 300}\n```\n{'w' * 300}\n```\n{'|head' * 40}\n{'|-' * 40}\n\n$${'a+' * 90}b$$")
    expect(reply.locator(".status")).to_have_text(re.compile(r"9 tokens · [\d.]+ tokens/s"))
    expect(reply.get_by_text("Let me see")).to_be_visible()
    expect(button(mocked, "Send")).to_be_in_viewport(ratio=1)
    expect(button(mocked, "New chat")).to_be_in_viewport(ratio=1)
    assert mocked.locator("html, main").evaluate_all("nodes => nodes.every((it) => it.scrollWidth <= it.clientWidth)")


@on_each_screen
def test_a_busy_server_and_a_broken_stream_can_be_retried(mocked: Page) -> None:
    refuse(mocked, 429, "queue_full", "the queue is full")
    reply = ask(mocked, "Hi")
    expect(mocked.get_by_role("alert")).to_have_text("The server is busy: the queue is full")
    button(reply, "Retry").click()
    say(mocked, 1, content="Half")
    write(mocked, json.dumps({"error": {"message": "the device was lost"}}))
    expect(mocked.get_by_role("alert")).to_have_text("the device was lost")
    shows(mocked, "Hi", "Half")
    button(reply, "Retry").click()
    mocked.evaluate("stream.close()")
    expect(mocked.get_by_role("alert")).to_contain_text("connection was lost")
    button(reply, "Retry").click()
    finish(mocked, "Whole")
    assert last_sent(mocked) == ["Hi"]
    expect(mocked.get_by_role("alert")).to_have_count(0)
    expect(reply).to_contain_text("2 of 2")


@on_each_screen
def test_chats_outlast_a_reload_and_are_renamed_exported_and_deleted(mocked: Page) -> None:
    talk(mocked, "One", "Uno")
    ask(mocked, "Two")
    say(mocked, 1, content="Do")
    box(mocked).fill("A draft")
    shows(mocked, "One", "Uno", "Two", "Do")
    mocked.reload()
    shows(mocked, "One", "Uno", "Two", "Do")
    expect(box(mocked)).to_have_value("A draft")

    for draft in ["Never sent", ""]:
        button(mocked, "New chat").click()
        shows(mocked)
        expect(box(mocked)).to_have_value("")
        box(mocked).fill(draft)
    expect(chats(mocked)).to_have_text(["Never sent", "One"])
    chats(mocked).last.click()
    expect(box(mocked)).to_have_value("A draft")
    saved = export(mocked)
    assert [message["content"] for message in saved["messages"]] == ["One", "Uno", "Two", "Do"]
    assert saved["draft"] == "A draft"

    mocked.once("dialog", lambda dialog: dialog.accept("<i>Numbers"))
    button(mocked, "Rename").click()
    mocked.once("dialog", lambda dialog: dialog.dismiss())
    button(mocked, "Delete").click()
    expect(chats(mocked)).to_have_text(["Never sent", "<i>Numbers"])
    mocked.once("dialog", lambda dialog: dialog.accept())
    button(mocked, "Delete").click()
    expect(chats(mocked)).to_have_text(["Never sent"])
    assert "Uno" not in mocked.evaluate("JSON.stringify(localStorage)")


def test_the_terminal_loads_an_export(mocked: Page, tmp_path: Path) -> None:
    configure(mocked, {"System prompt": "Be brief."})
    talk(mocked, "One", "Uno")
    (tmp_path / "export.json").write_text(json.dumps(export(mocked)))
    with chat(tmp_path) as enter:
        assert enter("/load export.json").startswith("> /system Be brief.\n> One\nUno\n")


def test_a_reply_goes_on_behind_a_new_chat_and_two_tabs_lose_nothing(mocked: Page) -> None:
    ask(mocked, "One")
    say(mocked, 1, content="Un")
    other = visit(mocked.context.new_page(), mocked.url)
    talk(other, "Two", "Dos")
    box(other).fill("A draft")
    expect(box(mocked)).to_have_value("A draft")
    button(mocked, "New chat").click()
    say(mocked, 2, content="o")
    write(mocked, "[DONE]")
    shows(other, "One", "Uno", "Two", "Dos")
    shows(mocked)
    mocked.go_back()
    shows(mocked, "One", "Uno", "Two", "Dos")

    ask(mocked, "Three")
    expect(other.locator(".assistant")).to_have_count(3)
    other.once("dialog", lambda dialog: dialog.accept())
    button(other, "Delete").click()
    shows(mocked)
    say(mocked, 1, content="Tres")
    expect(button(mocked, "Stop")).to_be_hidden()
    assert mocked.evaluate("localStorage.length") == 0


def test_full_storage_is_reported_and_catches_up_once_there_is_room(mocked: Page) -> None:
    fill = """() => {
      for (let size = 1 << 23; size; size >>= 1) {
        try { localStorage.filler = (localStorage.filler ?? "") + "x".repeat(size); } catch {}
      }
    }"""
    mocked.evaluate(fill)
    talk(mocked, "One", "Uno")
    expect(mocked.get_by_role("alert")).to_contain_text("storage is full")
    assert not mocked.evaluate("dispatchEvent(new Event('beforeunload', { cancelable: true }))")
    mocked.evaluate("localStorage.removeItem('filler')")
    box(mocked).fill("Two")
    expect(mocked.get_by_role("alert")).to_have_count(0)
    mocked.evaluate("localStorage['soliton.1.chat/broken'] = '{'")
    mocked.reload()
    shows(mocked, "One", "Uno")
    expect(mocked.get_by_role("alert")).to_contain_text("damaged")


def test_a_browser_that_blocks_storage_and_the_clipboard_api_still_chats(page: Page, server: Server) -> None:
    block = """
    for (const name of ["localStorage", "sessionStorage"]) {
      Object.defineProperty(window, name, { get() { throw new DOMException("", "SecurityError"); } });
    }
    window.clipboard = navigator.clipboard;
    delete Navigator.prototype.clipboard;"""
    page.add_init_script(MOCK + block)
    talk(visit(page, server.url), "One", "Uno")
    expect(page.get_by_role("alert")).to_contain_text("blocks storage")
    assert len(export(page)["messages"]) == 2
    button(page, "Copy").last.click()
    expect(button(page, "Copied")).to_be_visible()
    assert clipboard(page) == "Uno"


def test_the_keyboard_copies_edits_and_regenerates_and_old_versions_stay(mocked: Page) -> None:
    def press(name: str, scope: str) -> None:
        tab_to(mocked, button(mocked.locator(scope).last, name).last)
        mocked.keyboard.press("Enter")

    source = "**Uno**\n```py\nx = 1\n```"
    talk(mocked, "One", source)
    for scope, copied in [(".assistant", source), (".code", "x = 1"), (".user", "One")]:
        press("Copy", scope)
        eventually(lambda copied=copied: clipboard(mocked) == copied)
    press("Raw", ".assistant")
    expect(mocked.get_by_text("**Uno**")).to_be_visible()
    press("Raw", ".assistant")
    press("Regenerate", ".assistant")
    finish(mocked, "Eins")
    expect(button(mocked, "Regenerate")).to_be_focused()

    press("Edit", ".user")
    mocked.keyboard.press("End")
    mocked.keyboard.type(" more")
    mocked.reload()
    mocked.get_by_label("Edited text").press("Enter")
    finish(mocked, "Noch eins")
    assert last_sent(mocked) == ["One more"]
    press("Previous version", ".user")
    shows(mocked, "One", "Eins")
    press("Previous version", ".assistant")
    expect(mocked.locator("strong")).to_have_text("Uno")
    ask(mocked, "Two")
    assert last_sent(mocked) == ["One", source, "Two"]


@on_each_screen
def test_the_model_and_the_settings_reach_the_request(mocked: Page) -> None:
    talk(mocked, "One", "Uno")
    assert set(mocked.evaluate("requests[0]")) == {"model", "messages", "stream", "stream_options"}
    mocked.get_by_label("Model").select_option("<b>large</b>")
    configure(mocked, {"System prompt": "Be brief.", "Temperature": "3", "Max tokens": "9"})
    ask(mocked, "Two")
    expect(mocked.get_by_label("Temperature")).to_be_focused()
    mocked.get_by_label("Temperature").fill("0")
    mocked.get_by_label("Thinking").select_option("off")
    button(mocked, "Done").click()
    mocked.reload()
    expect(box(mocked)).to_have_value("Two")
    button(mocked, "New chat").click()
    reply = ask(mocked, "Three")
    finish(mocked, "Tr", "length")
    expect(reply).to_contain_text("cut off at Max tokens · <b>large</b>")
    wanted = {
        "model": "<b>large</b>",
        "messages": [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "Three"}],
        "temperature": 0,
        "max_tokens": 9,
        "chat_template_kwargs": {"enable_thinking": False},
    }
    assert wanted.items() <= mocked.evaluate("requests[0]").items()


def test_the_picker_follows_the_servers_chat_models(page: Page, tmp_path: Path) -> None:
    models = [f"--model=embed={FIXTURES}/encoders/bert", *(f"--model={name}={tiny(tmp_path / name)}" for name in "ab")]
    with serve(None, *models, "--max-batch", "1") as server:
        server.call("/api/generate", {"model": "b"})
        picker = visit(page, server.url).get_by_label("Model")
        expect(picker.get_by_role("option")).to_have_text(["a", "b"])
        expect(picker).to_have_value("b")
        configure(page, {"Max tokens": "2"})
        for name in "ab":
            picker.select_option(name)
            expect(ask(page, "Hi").locator(".status")).to_have_text(re.compile(f"cut off.* · {name}$"))


def test_a_model_that_has_gone_leaves_the_picker(mocked: Page) -> None:
    mocked.evaluate("models.splice(1, 1)")
    refuse(mocked, 404, "model_not_found", "not found")
    ask(mocked, "Hi")
    expect(mocked.get_by_label("Model").get_by_role("option")).to_have_text(["<b>large</b>"])


def drawing(page: Page, width: int, height: int, kind: str = "png") -> str:
    script = """([width, height, kind]) => {
      const canvas = Object.assign(document.createElement("canvas"), { width, height });
      Object.assign(canvas.getContext("2d"), { fillStyle: "teal" }).fillRect(0, 0, width / 2, height);
      return canvas.toDataURL(`image/${kind}`);
    }"""
    return page.evaluate(script, [width, height, kind])


def attach(page: Page, **urls: str) -> None:
    """By the keyboard."""
    tab_to(page, button(page, "Attach pictures"))
    with page.expect_file_chooser() as chooser:
        page.keyboard.press("Enter")
    parts = {name: re.split("[:;,]", url) for name, url in urls.items()}
    chooser.value.set_files([{"name": k, "mimeType": v[1], "buffer": base64.b64decode(v[3])} for k, v in parts.items()])


def as_parts(text: str, *urls: str) -> list[Any]:
    return [*({"type": "image_url", "image_url": {"url": url}} for url in urls), {"type": "text", "text": text}]


def stored_pictures(page: Page) -> int:
    script = """() => new Promise((resolve) => {
      indexedDB.open("soliton").onsuccess = ({ target }) => {
        const request = target.result.transaction("pictures").objectStore("pictures").count();
        request.onsuccess = () => resolve(request.result);
      };
    })"""
    return page.evaluate(script)


@on_each_screen
def test_pictures_are_attached_kept_sent_and_deleted_with_their_chat(mocked: Page) -> None:
    small, other = drawing(mocked, 900, 300), drawing(mocked, 20, 20, "jpeg")
    attach(mocked, small=small, notes="data:image/png;base64,bm90ZXM=", unwanted=small, other=other)
    expect(mocked.get_by_role("alert")).to_have_text("This browser cannot read notes as a picture.")
    button(mocked, "Remove unwanted").press("Enter")
    eventually(lambda: stored_pictures(mocked) == 2)
    mocked.reload()
    expect(mocked.locator("footer img")).to_have_count(2)
    talk(mocked, "What?", "Teal")
    assert last_sent(mocked) == [as_parts("What?", small, other)]
    expect(mocked.locator("footer img")).to_have_count(0)

    mocked.reload()
    expect(mocked.locator(".user").get_by_alt_text("small")).to_have_js_property("naturalWidth", 900)
    assert mocked.locator("html, main").evaluate_all("nodes => nodes.every((it) => it.scrollWidth <= it.clientWidth)")
    button(mocked, "Edit").click()
    button(mocked, "Remove small").click()
    button(mocked, "Send edit").click()
    finish(mocked, "Black")
    talk(mocked, "Sure?", "Yes")
    assert last_sent(mocked) == [as_parts("What?", other), "Black", "Sure?"]
    saved = export(mocked)
    assert saved["messages"][0]["content"] == as_parts("What?", other)
    assert list(saved["pictures"].values()) == [small, other]
    mocked.once("dialog", lambda dialog: dialog.accept())
    button(mocked, "Delete").click()
    eventually(lambda: stored_pictures(mocked) == 0)


def test_a_pasted_picture_needs_no_text_and_a_large_one_is_scaled(mocked: Page) -> None:
    copy = """(bytes) => navigator.clipboard.write([
      new ClipboardItem({ "image/png": new Blob([new Uint8Array(bytes)], { type: "image/png" }) }),
    ])"""
    mocked.evaluate(copy, list(base64.b64decode(drawing(mocked, 4096, 100).split(",")[1])))
    box(mocked).press("Control+V")
    box(mocked).press("Enter")
    finish(mocked, "Teal")
    [[part]] = last_sent(mocked)
    expect(mocked.locator(".user img")).to_have_attribute("src", part["image_url"]["url"])
    expect(mocked.locator(".user img")).to_have_js_property("naturalWidth", 2048)
    expect(chats(mocked)).to_have_text(["image.png"])


def test_a_picture_that_was_not_stored_is_never_left_out_in_silence(page: Page, server: Server) -> None:
    page.add_init_script(MOCK + "IDBObjectStore.prototype.put = () => { throw new DOMException('full'); };")
    attach(visit(page, server.url), lost=drawing(page, 8, 8))
    expect(page.get_by_role("alert")).to_contain_text("would not store a picture")
    talk(page, "What?", "Teal")
    page.on("dialog", lambda dialog: dialog.accept())
    page.reload()
    expect(page.locator(".user")).to_contain_text("lost is no longer stored")
    expect(ask(page, "Sure?").get_by_role("alert")).to_contain_text("no longer has lost")
    assert page.evaluate("requests") == []


def test_a_growing_reply_leaves_the_scroll_the_selection_and_the_focus_alone(mocked: Page) -> None:
    def grow(text: str) -> None:
        say(mocked, 1, content=text)
        expect(reply).to_contain_text(text.split()[-1])

    reply = ask(mocked, "Hi")
    grow("line\n\n" * 40 + "first")
    assert mocked.evaluate("log.scrollHeight - log.scrollTop - log.clientHeight") <= 1
    top = mocked.evaluate("log.scrollTop -= 5")
    grow("\n\nsecond")
    assert mocked.evaluate("log.scrollTop") == top
    mocked.evaluate("log.scrollTop = log.scrollHeight")
    grow("\n\nline\n\nline\n\nthird")
    assert mocked.evaluate("log.scrollHeight - log.scrollTop - log.clientHeight") <= 1

    reply.get_by_text("third").dblclick(position={"x": 10, "y": 10})
    grow(" and fourth")
    finish(mocked, " and **last**")
    assert mocked.evaluate("getSelection().toString()") == "third"
    expect(mocked.get_by_role("main")).to_be_focused()


def test_a_double_click_sends_once_and_escape_stops(mocked: Page) -> None:
    mocked.keyboard.type("Two")
    mocked.keyboard.press("Shift+Enter")
    mocked.keyboard.type("lines")
    button(mocked, "Send").dblclick()
    say(mocked, 1, content="Half")
    shows(mocked, "Two lines", "Half")
    mocked.keyboard.type("Next\n")
    expect(mocked.locator(".assistant")).to_have_attribute("aria-busy", "true")
    mocked.keyboard.press("Escape")
    expect(mocked.locator(".status")).to_contain_text("stopped")
    mocked.keyboard.press("Enter")
    assert last_sent(mocked) == ["Two\nlines", "Half", "Next"]
    assert mocked.evaluate("requests.length") == 2


@on_a_phone
def test_enter_starts_a_line_on_a_phone(mocked: Page) -> None:
    box(mocked).tap()
    mocked.keyboard.type("Two\nlines")
    button(mocked, "Send").tap()
    expect(button(mocked, "Stop")).to_be_visible()
    assert last_sent(mocked) == ["Two\nlines"]


def test_a_silent_server_is_reported_until_it_speaks(page: Page, server: Server) -> None:
    page.clock.install()
    page.add_init_script(MOCK)
    ask(visit(page, server.url), "Hi")
    page.clock.fast_forward(16_000)
    expect(page.get_by_role("alert")).to_contain_text("sent nothing")
    say(page, 1, content="Hello")
    expect(page.get_by_role("alert")).to_have_count(0)
    page.evaluate("fetch = () => new Promise(() => {}); dispatchEvent(new Event('focus'))")
    write(page, "[DONE]")
    page.clock.fast_forward(16_000)
    expect(page.locator("footer").get_by_role("alert")).to_contain_text("sent nothing")


def test_a_full_context_goes_on_without_the_earliest_messages(page: Page, tmp_path: Path) -> None:
    def send(text: str, wanted: str) -> None:
        expect(ask(page, text)).to_contain_text(wanted)
        expect(button(page, "Stop")).to_be_hidden()

    with serve(tiny(tmp_path / "short", context=512)) as server:
        visit(page, server.url)
        ban_end_tokens(page)
        send("a" * 600, "Edit your message")
        configure(page, {"Max tokens": "2"})
        button(page, "Edit").click()
        page.get_by_label("Edited text").fill("a" * 10)
        button(page, "Send edit").click()
        expect(page.locator(".status")).to_contain_text("cut off at Max tokens")
        send("b" * 300, "cut off at Max tokens")
        send("c" * 300, "512")
        room = button(page, "Leave out earlier messages and retry")
        room.click()
        expect(page.locator(".status").last).to_contain_text("cut off at Max tokens · without the first 4 messages")
        configure(page, {"Max tokens": ""})
        send("d", "context is full")
        expect(page.locator(".status").last).to_contain_text("without the first 4 messages")
        expect(room).to_be_visible()


def test_the_stop_button_frees_the_server(page: Page, server: Server) -> None:
    visit(page, server.url)
    ban_end_tokens(page)
    reply = ask(page, "Hi")
    expect(reply).to_contain_text("tokens/s")
    button(page, "Stop").click()
    expect(reply).to_contain_text("stopped")
    eventually(lambda: server.metric("sequences_running") == 0)


def test_the_key_is_asked_for_and_kept_for_the_tab_alone(page: Page, tmp_path: Path) -> None:
    with serve(tiny(tmp_path / "locked"), "--api-key", "sesame", "--name", "locked") as server:
        page.goto(server.url)
        for key, alert in [("wrong", "needs an API key"), ("sesame", "refused")]:
            expect(page.get_by_role("alert")).to_contain_text(alert)
            expect(page.get_by_label("API key")).to_be_focused()
            page.keyboard.type(f"{key}\n")
        expect(page.get_by_label("API key")).to_be_hidden()
        page.reload()
        expect(page.get_by_label("Model")).to_have_value("locked")
        configure(page, {"Max tokens": "2"})
        expect(ask(page, "Hi").locator(".status")).to_contain_text(re.compile(r"\d token"))
        assert "sesame" not in page.url + page.evaluate("JSON.stringify(localStorage)") + json.dumps(export(page))
        other = page.context.new_page()
        other.goto(server.url)
        expect(other.get_by_role("alert")).to_contain_text("needs an API key")


def test_colours_follow_the_system_and_the_licences_are_served(mocked: Page) -> None:
    expect(mocked.locator("body")).to_have_css("background-color", "rgb(255, 255, 255)")
    mocked.emulate_media(color_scheme="dark")
    expect(mocked.locator("body")).to_have_css("background-color", "rgb(22, 24, 29)")
    notices = mocked.request.get(mocked.locator("dialog a").evaluate("(link) => link.href")).text()
    assert all(f"\n{name} " in notices for name in ["markdown-it", "temml", "highlight.js"])
