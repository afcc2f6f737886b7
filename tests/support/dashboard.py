"""Drives the dashboard in headless Chromium."""

import shutil
from contextlib import contextmanager

from playwright.sync_api import expect, sync_playwright

from tests.support.needs import missing

MARKUP = "<img src=x onerror=alert(1)>"
"""Tests put this in tenants' names and in prompts. A page that failed to escape it would gain an <img>."""
REMOTE_HOST = "preheat.test"
"""The browser finds this name on loopback, but does not trust it, just as with another machine over plain HTTP."""
PHONE = {"width": 390, "height": 800}
REFRESH_MS = 3000


def find_chromium():
    for name in ("chromium", "chromium-browser", "google-chrome"):
        if program := shutil.which(name):
            return program
    return missing("chromium is not on PATH")


@contextmanager
def open_browser():
    expect.set_options(timeout=60_000)
    flags = [f"--host-resolver-rules=MAP {REMOTE_HOST} 127.0.0.1", "--no-proxy-server"]
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=find_chromium(), args=flags)


@contextmanager
def open_page(browser):
    """Opens a page whose clock a test can put forward. In the end it must have no script error, and no injection."""
    errors = []
    with browser.new_page() as page:
        page.clock.install()
        page.on("pageerror", lambda error: errors.append(error))
        page.on("console", lambda message: "Content Security Policy" in message.text and errors.append(message.text))
        yield page
        assert (page.locator("img").count(), errors) == (0, [])


def enter_key(page, key):
    page.fill("#key", key)
    page.press("#key", "Enter")


def sign_in(page, server, key, url=None):
    """Opens the dashboard, and waits until it shows the figures for this key."""
    page.goto(f"{url or server.url}/cache")
    enter_key(page, key)
    expect(page.locator("#figures")).to_be_visible()


def next_refresh(page):
    """Puts the clock forward to the page's next refresh, and waits until that has asked the server."""
    with page.expect_request("**/cache/stats"):
        page.clock.fast_forward(REFRESH_MS)


def overflowing(page):
    """Returns the text of each element that reaches past its card, or past the screen."""
    return page.evaluate("""() => [...document.querySelectorAll("body *")].filter((node) => {
        const card = node.parentElement.closest("section") ?? document.documentElement;
        return node.checkVisibility() && node.getBoundingClientRect().right > card.getBoundingClientRect().right;
    }).map((node) => node.textContent)""")
