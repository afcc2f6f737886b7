"""Tests the dashboard at /cache, in headless Chromium."""

import json
import shutil

import pytest
from playwright.sync_api import expect, sync_playwright

from tests.support.chat import ask, user, words
from tests.support.models import tiny
from tests.support.needs import missing
from tests.support.server import Server

# The test puts this in a tenant's name and in prompts. A page that failed to escape it would gain an <img>.
MARKUP = "<img src=x onerror=alert(1)>"


def find_chromium():
    for name in ("chromium", "chromium-browser", "google-chrome"):
        if program := shutil.which(name):
            return program
    return missing("chromium is not on PATH")


@pytest.fixture
def page():
    """Opens a blank page in a new browser."""
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=find_chromium()).new_page()


def test_the_dashboard_shows_the_figures_explains_a_miss_and_escapes_markup(page, tmp_path):
    config = f"admin_key = 'admin'\ntenants.'{MARKUP}' = {{ keys = 'key', explain_cached_text = true }}"
    (tmp_path / "config.toml").write_text(config)
    prefix = words(200, 0)
    requested_urls = []
    script_errors = []
    page.on("request", lambda request: requested_urls.append(request.url))
    page.on("pageerror", lambda error: script_errors.append(error))
    expect.set_options(timeout=60_000)
    with Server(tiny("qwen3"), "--device", "cpu", "--config", tmp_path / "config.toml") as server:
        for _ in range(2):
            ask(server, "key", messages=user(f"{prefix}1{MARKUP}"))

        page.goto(f"{server.url}/cache")
        expect(page.locator("#status")).to_contain_text("Enter a key")
        page.fill("#key", "admin")
        page.press("#key", "Enter")
        expect(page.locator("#rate")).to_have_text("50.0%")
        expect(page.locator("#history rect").first).to_be_visible()
        expect(page.locator("#latency td:first-child")).to_have_text(["warm", "cold"])
        expect(page.locator("#tiers tr").first).to_contain_text("of 4 GiB")
        expect(page.locator("#tenants td").first).to_have_text(MARKUP)
        expect(page.locator("#causes td").first).to_have_text("new")

        page.fill("#sender", "key")
        page.fill("#request", "{")
        page.click("#explain")
        expect(page.locator("#verdict")).to_contain_text("cannot be read as JSON")
        page.fill("#request", json.dumps({"messages": user(f"{prefix}2{MARKUP}")}))
        page.click("#explain")
        expect(page.locator("#verdict")).to_contain_text("messages[0].content, character 200")
        expect(page.locator("mark")).to_contain_text([f"2{MARKUP}", f"1{MARKUP}"])
    assert (page.locator("img").count(), script_errors) == (0, [])
    assert all(url.startswith(f"{server.url}/cache") for url in requested_urls)
