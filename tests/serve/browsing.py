"""Drives the chat page in Chromium, and stands between it and the server to cause faults."""

import asyncio
import json
import os
import re
import shutil
from collections import deque

import pytest
from selenium import webdriver
from selenium.webdriver import Keys
from selenium.webdriver.support.wait import WebDriverWait
from starlette.requests import Request
from starlette.responses import StreamingResponse

from tests.serve.common import CHAT

_FLAGS = (
    "headless disable-gpu disable-quic no-first-run disable-background-networking disable-component-update "
    "disable-sync disable-dev-shm-usage window-size=1200,800"
)
LAST = "article:last-child"
HANG, DONE = object(), "[DONE]"


def chromium():
    program, driver = shutil.which("chromium") or shutil.which("google-chrome"), shutil.which("chromedriver")
    if not (program and driver):
        pytest.skip("needs chromium and chromedriver on the path")
    options = webdriver.ChromeOptions()
    options.binary_location = program
    options.set_capability("goog:loggingPrefs", {"browser": "ALL"})
    is_root = hasattr(os, "geteuid") and os.geteuid() == 0
    for name in [*_FLAGS.split(), *["no-sandbox"] * is_root]:
        options.add_argument(f"--{name}")
    return webdriver.Chrome(options, webdriver.ChromeService(driver))


class Page:
    def __init__(self, browser):
        self.browser, self.run = browser, browser.execute_script

    def open(self, client):
        self.origin = f"http://127.0.0.1:{client.port}"
        self.cdp("Storage.clearDataForOrigin", origin=self.origin, storageTypes="local_storage,indexeddb")
        self.browser.get_log("browser")
        self.visit(self.origin)

    def visit(self, url=None):
        """Without a URL, it reloads."""
        self.browser.get(url) if url else self.browser.refresh()
        self.shows("body[data-ready]", ".")

    def cdp(self, command, **parameters):
        return self.browser.execute_cdp_cmd(command, parameters)

    def resize(self, width, height):
        size = {"width": width, "height": height, "deviceScaleFactor": 1, "mobile": False}
        self.cdp("Emulation.setDeviceMetricsOverride", **size)

    def find(self, selector):
        return self.browser.find_element("css selector", selector)

    def click(self, selector):
        self.find(selector).click()

    def all(self, selector, name="textContent"):
        script = "return [...document.querySelectorAll(arguments[0])].map(one => one[arguments[1]])"
        return self.run(script, selector, name)

    def until(self, condition):
        try:
            return WebDriverWait(self.browser, 120, 0.1).until(lambda _: condition())
        except Exception as error:
            raise AssertionError((self.all("body", "innerText"), self.browser.get_log("browser"))) from error

    def shows(self, selector, pattern):
        return self.until(lambda: re.search(pattern, "\n".join(self.all(selector))))

    def say(self, text, selector=f"{LAST} .speed", pattern=r"tokens, \S+ tokens/s"):
        count = len(self.all("article"))
        self.find("#input").send_keys(text, Keys.ENTER)
        self.until(lambda: len(self.all("article")) == count + 2)
        self.shows(selector, pattern)

    def settle(self):
        """Waits until the reply has ended, and what the page has saved is committed."""
        self.until(lambda: self.all("#stop", "hidden") == [True])
        self.run("return import('./page/chats.js').then(chats => chats.load())")


class Faults:
    """Answers each chat request with the next of `answers`. With none left, the real server does."""

    def __init__(self):
        self.answers, self.bodies = deque(), []

    def around(self, app):
        async def faulty(scope, receive, send):
            if scope["path"] != CHAT or not self.answers:
                return await app(scope, receive, send)
            answer = self.answers.popleft()
            self.bodies.append(await Request(scope, receive).json())
            await (receive() if answer is HANG else answer(scope, receive, send))

        return faulty


def stream(*items):
    """Of texts, chunks, DONE, HANG, and threading's events, for which it waits."""

    async def events():
        for item in items:
            if item is HANG:
                await asyncio.Event().wait()
            elif hasattr(item, "wait"):
                await asyncio.to_thread(item.wait, 120)
            elif item is DONE:
                yield f"data: {DONE}\n\n"
            else:
                chunk = {"choices": [{"delta": {"content": item}}]} if isinstance(item, str) else item
                yield f": ping\n\ndata: {json.dumps(chunk)}\n\n"

    return StreamingResponse(events(), media_type="text/event-stream")
