"""The chat page, in Chromium."""

import threading
import time
from dataclasses import replace

import pytest
from selenium.webdriver import ActionChains, Keys
from starlette.responses import HTMLResponse

from quantkit.opening import open_engine
from quantkit.runtime.generate.batch import Batch
from quantkit.runtime.options.settings import Settings
from quantkit.serve.catalog import Card
from quantkit.serve.http import server
from tests.images.checkpoints import noise
from tests.images.conftest import seeing  # noqa: F401
from tests.serve.browsing import DONE, HANG, LAST, Faults, Page, chromium, stream
from tests.serve.common import CHAT, ENDLESS, LONG, dictate, wait_for

MARKUP = '<img src=x onerror="document.title=1"><b>🙂</b><script>document.title=1</script>'
CODE = "if a < b:\n    print('<b>')"
REPLY = f"**Bold** {MARKUP} ![pic](ORIGIN/pic) [js](javascript:x) [own](/health)\n\n```py\n{CODE}\n```"
STATUS, PROBLEM = f"{LAST} .status", f"{LAST} .problem"


@pytest.fixture(scope="module")
def browser():
    with chromium() as browser:
        yield browser


@pytest.fixture
def page(browser, start):
    """It leaves before the server ends, which would wait for its open requests."""
    page = Page(browser)
    page.resize(1200, 700)
    yield page
    for handle in browser.window_handles[:0:-1]:
        browser.switch_to.window(handle)
        browser.close()
    browser.switch_to.window(browser.window_handles[0])
    page.run("document.getElementById('stop')?.click()")
    browser.get("about:blank")


@pytest.fixture
def faults(monkeypatch):
    faults, new_app = Faults(), server.new_app
    monkeypatch.setattr(server, "new_app", lambda pool: faults.around(new_app(pool)))
    return faults


def test_markdown_is_shown_and_markup_is_text(page, start, tiny, monkeypatch, last_prompt):
    page.open(start(context=1024))
    dictate(monkeypatch, tiny, reply := "<think><i>Hm</i></think>" + REPLY.replace("ORIGIN", page.origin))
    page.say("<u>*one*</u>")
    page.until(lambda: page.all("pre") == [CODE + "\n"])
    assert page.all(".user .content, .reasoning, strong") == ["<u>*one*</u>", "<i>Hm</i>", "Bold"]
    assert page.all(".assistant p") == [f"Bold {MARKUP} pic [js](javascript:x) own"]
    assert page.all("#log a", "href") == [f"{page.origin}/pic"]
    assert not page.all("#log :is(img, b, i, u, script, details[open])")
    assert page.browser.title == "tiny"

    for _ in range(2):  # then as over plain HTTP, where there is no navigator.clipboard
        page.click(".code button")
        page.shows(".code button", "Copied")
        page.find("#input").send_keys(Keys.CONTROL, "v")
        assert page.all("#input", "value") == [CODE]
        page.find("#input").send_keys(Keys.CONTROL, "a", Keys.NULL, "x", Keys.CONTROL, "a", "x")
        page.run("delete Navigator.prototype.clipboard")
    page.say("two")
    assert reply.partition("</think>")[2] in last_prompt()
    fetched = page.run("return performance.getEntriesByType('resource').map(one => one.name)")
    assert all(url.startswith((f"{page.origin}/page/", f"{page.origin}/v1/")) for url in fetched)
    # Whatever the page's policy blocked would show here.
    assert not [entry for entry in page.browser.get_log("browser") if entry["level"] == "SEVERE"]


def test_chats_drafts_edits_and_settings_are_kept(page, start, tiny, monkeypatch, last_prompt):
    dictate(monkeypatch, tiny, "first", "second", "third")
    page.open(start())
    page.click("#open-settings")
    page.find("#system").send_keys("Be brief.", Keys.ESCAPE)
    page.say("one")
    page.settle()
    page.find("#input").send_keys("draft")
    ActionChains(page.browser).double_click(page.find(".edit")).perform()
    page.find(".user textarea").send_keys(" more")
    page.visit()
    assert page.all("textarea", "value") == ["one more", "draft", "Be brief."]
    page.find(".user textarea").send_keys(Keys.ENTER)
    page.shows(f"{LAST} p", "second")
    assert all(text in last_prompt() for text in ("Be brief.", "one more"))
    assert "first" not in last_prompt()
    page.settle()

    page.click("#new")
    page.find("#input").send_keys("other")
    assert (page.all("article"), page.all("#chats a")) == ([], ["Draft: other", "one more"])
    page.browser.back()
    page.until(lambda: page.all(".content") == ["one more", "second"])
    assert page.all("#input", "value") == ["draft"]
    page.click("#chats li:last-child button")
    page.browser.switch_to.alert.accept()
    page.until(lambda: not page.all("article"))
    page.settle()
    page.visit()
    assert page.all("#chats a") == ["Draft: other"]


def test_two_tabs_lose_nothing(page, faults, start, tiny, monkeypatch):
    dictate(monkeypatch, tiny, "other")
    page.open(start())
    faults.answers.append(stream("slow", go_on := threading.Event(), " reply", DONE))
    page.say("one", f"{LAST} .content", "slow")
    url, first = page.browser.current_url, page.browser.current_window_handle
    page.browser.switch_to.new_window("tab")
    page.visit(url)
    page.shows(f"{LAST} .content", "slow")
    page.say("two")
    page.settle()
    go_on.set()
    page.until(lambda: len(page.all("#chats a")) == 2)
    assert page.all(".content") == ["one", "slow", "two", "other"]
    page.browser.switch_to.window(first)
    page.until(lambda: page.all(".content") == ["one", "slow reply"] and page.browser.current_url != url)


def test_storage_that_is_full_or_refused(page, start, tiny, monkeypatch):
    dictate(monkeypatch, tiny, "yes")
    page.open(start())
    page.cdp("Storage.overrideQuotaForOrigin", origin=page.origin, quotaSize=1)
    page.say("one")
    page.shows("#storage", "storage is full")
    page.cdp("Storage.overrideQuotaForOrigin", origin=page.origin)
    page.say("two")
    page.until(lambda: page.all("#storage") == [""])
    page.settle()

    source = """for (const name of ['localStorage', 'sessionStorage', 'indexedDB'])
        Object.defineProperty(window, name, {get() { throw new DOMException('', 'SecurityError') }})"""
    script = page.cdp("Page.addScriptToEvaluateOnNewDocument", source=source)
    page.visit()
    page.cdp("Page.removeScriptToEvaluateOnNewDocument", **script)
    page.say("three")
    page.find("#input").send_keys("draft")
    page.click("#new")
    page.click("#chats a")
    page.until(lambda: page.all(".content") == ["three", "yes"])
    assert page.all("#input", "value") == ["draft"]
    page.shows("#storage", "refuses to store")


def test_a_key_a_full_queue_a_double_click_and_stop(page, start, monkeypatch):
    step = Batch.step
    monkeypatch.setattr(Batch, "step", lambda batch: time.sleep(0.05) or step(batch))  # a real model's pace
    client = start(context=LONG, api_keys=("sécret",), defaults={"ignore_eos": True}, slots=1, max_queue=0)
    page.open(client)
    page.shows("dialog[open] #key-problem", "needs an API key")
    page.find("#key").send_keys("“sécret”", Keys.TAB)
    page.shows("#key-problem", r"contains “ \(U\+201C\)")
    page.find("#key").send_keys(Keys.CONTROL, "a", Keys.NULL, "sécret", Keys.ENTER)
    page.shows("#model", "tiny")
    page.visit()
    page.shows("#model", "tiny")
    assert "sécret" not in page.run("return Object.values(localStorage)")

    client = replace(client, key="sécret".encode().decode("latin-1"))
    with client.sent(CHAT, ENDLESS):
        wait_for(client, requests_processing=1)
        page.say("Hi", PROBLEM, "busy")
    wait_for(client, requests_processing=0, disconnects_total=1)
    page.find("#input").send_keys("Ho")
    ActionChains(page.browser).double_click(page.find("#send")).perform()
    page.shows(f"{LAST} .speed", r"^\S+ tokens/s")
    page.click("#stop")
    page.shows(STATUS, "Stopped")
    wait_for(client, requests_processing=0, disconnects_total=2)
    assert page.all(".user .content") == ["Hi", "Ho"]


def test_faults_are_explained_and_lose_nothing(page, faults, start, tiny, monkeypatch):
    dictate(monkeypatch, tiny, "whole")
    servers, startup = [], server.Server.startup
    monkeypatch.setattr(server.Server, "startup", lambda one, **rest: servers.append(one) or startup(one))
    page.open(start())
    faults.answers.append(HANG)
    page.say("one", STATUS, "Waiting")
    page.run("const now = Date.now; Date.now = () => now() + 60000")
    page.shows(STATUS, "No sign from the server")
    page.find("#input").send_keys("two")
    page.click("#stop")
    page.shows(STATUS, "Stopped")
    assert page.all(".user .content") + page.all("#input", "value") == ["one", "two"]

    faults.answers.append(stream("half", {"error": {"message": "<b>It failed.</b>"}}, DONE))
    page.say("", PROBLEM, "<b>It failed.</b>")
    assert faults.bodies[-1]["messages"] == [{"role": "user", "content": "one\n\ntwo"}]
    for answer, problem, text in [
        (HTMLResponse("<h1>Bad Gateway</h1>", 502), r"proxy could not reach the server \(HTTP 502\)", "half"),
        (HTMLResponse("<h1>Log in</h1>"), "login page", "half"),
        (stream("part"), "connection broke", "part"),
        (None, "^$", "whole"),
    ]:
        faults.answers.extend(filter(None, [answer]))
        page.click(f"{LAST} .retry")
        page.settle()
        page.shows(PROBLEM, problem)
        assert page.all(f"{LAST} .content") == [text]

    (model,) = servers[0]._pool.models
    model.card = replace(model.card, names=("restarted",))
    page.run("dispatchEvent(new Event('focus'))")
    page.shows("#model", "restarted")
    servers[0].should_exit = True
    page.until(lambda: page.run("return fetch('health').then(() => false, () => true)"))
    page.say("three", PROBLEM, "cannot be reached")
    assert page.all(".user .content") == ["one", "two", "three"]


def test_a_full_context_offers_ways_on(page, start, tiny, monkeypatch, last_prompt):
    dictate(monkeypatch, tiny, "ok", "~" * 200, "ok")
    page.open(start(context=160))
    page.say("#" * 170, PROBLEM, "message alone is too long")
    page.say("@@@")
    page.say("two", PROBLEM, "conversation is full")
    page.shows(STATUS, "Cut off")
    page.settle()
    page.say("a", PROBLEM, "conversation is full")
    page.click(".move")
    page.until(lambda: page.all("#input", "value") == ["a"] and not page.all("article"))
    page.browser.back()
    page.shows(".trim", "without the oldest")
    page.click(".trim")
    page.shows(f"{LAST} .content", "ok")
    assert "@" not in last_prompt()
    assert page.all(".user .content")[1:] == ["@@@", "two", "a"]
    assert page.find("#trimming").is_displayed()


def test_models_and_images(page, start, tiny, seeing, prompts, tmp_path):  # noqa: F811
    settings = Settings(context=512, threads=1, parallel=4)
    engines = open_engine(tiny, settings), open_engine(seeing("smolvlm"), replace(settings, mmproj=True))
    cards = [Card.of((name,), engine) for name, engine in zip(("blind", "seer"), engines, strict=True)]
    page.open(start(cards=cards, defaults={"max_tokens": 2}))
    page.shows("#choice", "blindseer")
    assert not page.find("#attach").is_displayed()
    page.click("#choice [value=seer]")
    noise(200, 150).save(good := tmp_path / "good.png")
    (bad := tmp_path / "bad.png").write_text("no image")
    page.find("#files").send_keys(f"{bad}\n{good}")
    page.shows("#problem", "bad.png cannot be read")
    page.until(lambda: page.all("#attached img", "alt") == ["good.png"])
    paste = """const clipboardData = new DataTransfer();
        clipboardData.items.add(new File([new Uint8Array(arguments[1])], 'pasted', {type: 'image/png'}));
        arguments[0].dispatchEvent(new ClipboardEvent('paste', {clipboardData}))"""
    noise(8, 8).save(good)
    page.run(paste, page.find("#input"), list(good.read_bytes()))
    page.until(lambda: len(page.all("#attached img")) == 2)
    page.settle()
    page.visit()
    page.shows("#model", "seer")
    page.say("What?", f"{LAST} .speed", "^seer · ")
    assert min(prompts[-1]) < 0
    page.until(lambda: page.all("#log img", "naturalWidth") == [200, 8])


def test_a_phone_on_its_side(page, start):
    page.resize(844, 390)
    page.open(start())
    (low,) = page.all("#input", "offsetHeight")
    page.find("#input").send_keys(Keys.SHIFT, Keys.ENTER * 12)
    assert page.all("#input", "offsetHeight")[0] > 3 * low
    page.click("#open-settings")
    assert page.all("main", "offsetHeight")[0] > 150
    assert page.run("return [document.body.scrollWidth, document.body.scrollHeight]") == [844, 390]
    page.click("#done")
    page.click("#menu")
    assert page.find("nav").is_displayed()
