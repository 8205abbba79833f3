"""The chat page, in Chromium."""

import os
import re
import shutil
import time
from dataclasses import replace

import pytest
from selenium import webdriver
from selenium.webdriver import Keys
from selenium.webdriver.support.wait import WebDriverWait

from quantkit.runtime.generate.batch import Batch
from tests.serve.common import LONG, dictate, wait_for

MARKUP = '<img src=x onerror="document.title=1"><b>🙂</b>\n  <script>document.title=1</script>'
QUIET = (
    "headless disable-gpu disable-quic no-first-run disable-background-networking disable-component-update"
)


@pytest.fixture(scope="module")
def browser():
    program, driver = shutil.which("chromium") or shutil.which("google-chrome"), shutil.which("chromedriver")
    if not (program and driver):
        pytest.skip("needs chromium and chromedriver on the path")
    options = webdriver.ChromeOptions()
    options.binary_location = program
    options.set_capability("goog:loggingPrefs", {"browser": "ALL"})
    is_root = hasattr(os, "geteuid") and os.geteuid() == 0
    for name in [*QUIET.split(), "disable-sync", "disable-dev-shm-usage", *["no-sandbox"] * is_root]:
        options.add_argument(f"--{name}")
    with webdriver.Chrome(options, webdriver.ChromeService(driver)) as browser:
        yield browser


def find(browser, selector):
    return browser.find_element("css selector", selector)


def shown(browser, selector, pattern):
    def matching(browser):
        script = "return document.querySelector(arguments[0])?.textContent ?? ''"
        return re.search(pattern, browser.execute_script(script, selector))

    return WebDriverWait(browser, 120, 0.05).until(matching)


def test_a_chat_shows_markup_as_text_and_its_speed(browser, start, tiny, monkeypatch, prompts):
    dictate(monkeypatch, tiny, f"<think><i>Hm</i></think>{MARKUP}")
    client = start()
    browser.get_log("browser")
    browser.get(origin := f"http://127.0.0.1:{client.port}/")
    for turn, text in enumerate(["<u>one</u>", "two"], 1):
        find(browser, "#input").send_keys(text, Keys.ENTER)
        assert (
            float(shown(browser, f"article:nth-child({2 * turn}) .speed", r"tokens, (\S+) tokens/s")[1]) > 0
        )
        shown(browser, "#send", "Send")
    parts = (find(browser, selector) for selector in (".user", ".reasoning", ".assistant .content"))
    assert [part.get_property("innerText") for part in parts] == ["<u>one</u>", "<i>Hm</i>", MARKUP]
    assert not browser.find_elements("css selector", "#log :is(img, b, i, u, script)")
    assert browser.title == "tiny"
    assert MARKUP in client.ask("/detokenize", {"tokens": prompts[-1]})[1]["content"]
    fetched = browser.execute_script("return performance.getEntriesByType('resource').map(one => one.name)")
    assert all(url.startswith(origin) for url in fetched)
    # A request that the page's policy blocked would show here.
    assert not [entry for entry in browser.get_log("browser") if entry["level"] == "SEVERE"]


def test_the_key_and_the_stop_button(browser, start, monkeypatch):
    step = Batch.step
    monkeypatch.setattr(Batch, "step", lambda batch: time.sleep(0.01) or step(batch))  # a real model's pace
    client = start(context=LONG, api_keys=("secret",), defaults={"ignore_eos": True})
    browser.get(f"http://127.0.0.1:{client.port}/")
    shown(browser, "#problem", "API key")
    find(browser, "#key").send_keys("secret", Keys.TAB)
    shown(browser, "#model", "tiny")
    find(browser, "#input").send_keys("Hi", Keys.ENTER)
    shown(browser, ".speed", r"^\S+ tokens/s")
    find(browser, "#send").click()
    shown(browser, "#send", "Send")
    wait_for(replace(client, key="secret"), requests_processing=0, disconnects_total=1)
    find(browser, "#clear").click()
    assert not find(browser, "#log").text
