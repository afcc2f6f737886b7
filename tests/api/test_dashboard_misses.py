"""Tests the dashboard's lists of misses, in headless Chromium."""

import json
import re

import pytest
from playwright.sync_api import expect

from tests.support.chat import fresh_key, post, user, words
from tests.support.dashboard import (
    MARKUP,
    PHONE,
    REMOTE_HOST,
    enter_key,
    next_refresh,
    overflowing,
    sign_in,
)
from tests.support.models import tiny
from tests.support.server import Server

TENANTS = ("reader", "copier", "busy", "salted", "phone")


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    """Serves a tenant for each test, whose key is its name."""
    config = tmp_path_factory.mktemp("dashboard") / "config.toml"
    tenants = [f"tenants.{name}.keys = '{name}'" for name in TENANTS]
    config.write_text("\n".join(["admin_key = 'admin'", *tenants, "tenants.reader.explain_cached_text = true"]))
    with Server(tiny("qwen3"), "--device", "cpu", "--config", config) as server:
        yield server


def stamped(minute):
    """Returns a conversation whose system prompt starts with the time."""
    return [{"role": "system", "content": f"Current time: 09:{minute}\n{MARKUP}\n{words(600, 1)}"}, *user("Hello")]


def send_stamped(server, key, *minutes, **fields):
    """Sends a request for each minute, and returns the id of the last."""
    responses = [post(server, key, messages=stamped(minute), **fields).raise_for_status() for minute in minutes]
    return responses[-1].headers["x-request-id"]


def open_changed_row(page, list_id):
    page.locator(f"#{list_id} summary", has_text="changed").first.click()
    return page.locator(f"#{list_id} details[open]")


def test_a_miss_is_explained_in_both_lists_by_its_id_and_by_its_body(page, server):
    request_id = send_stamped(server, "reader", 15, 47)
    sign_in(page, server, "reader")
    page.fill("#request-id", "req_none/?")
    page.press("#request-id", "Enter")
    expect(page.locator("#lookup .error")).to_be_visible()
    page.fill("#request-id", f" {request_id} ")
    page.press("#request-id", "Enter")
    page.fill("#request", json.dumps({"messages": stamped(47)}))
    page.click("#explain")
    opened = [open_changed_row(page, "costliest"), open_changed_row(page, "recent")]
    for row in [*opened, page.locator("#lookup details"), page.locator("#quotes details")]:
        expect(row).to_contain_text("messages[0].content, character 17")
        expect(row).to_contain_text(request_id)
        expect(row.locator("mark")).to_contain_text([f"47↵{MARKUP}", f"15↵{MARKUP}"])
        expect(row.locator("mark strong")).to_have_text(["47", "15"])
        expect(row.locator(".suggestion code")).to_have_text(re.compile("defer = .*Current time"))

    enter_key(page, "admin")
    row = open_changed_row(page, "recent")
    expect(row).to_contain_text("Its text is shown only for the key")
    assert "Current time" not in page.locator("main").text_content()


@pytest.mark.parametrize("host", ["localhost", REMOTE_HOST])
def test_a_suggestion_is_copied_over_plain_http_too(page, server, host):
    send_stamped(server, "copier", 15, 47)
    sign_in(page, server, "copier", server.url.replace("127.0.0.1", host))
    assert page.evaluate("isSecureContext") == (host == "localhost")
    row = open_changed_row(page, "costliest")
    row.locator("button").click()
    expect(row.locator("button")).to_have_text("Copied")
    page.press("#request", "ControlOrMeta+v")
    expect(page.locator("#request")).to_have_value(row.locator(".suggestion code").text_content())


def test_open_rows_the_selection_and_the_focus_survive_while_the_lists_change(page, server):
    send_stamped(server, "busy", 15, 47)
    sign_in(page, server, "busy")
    recent, costliest = open_changed_row(page, "recent"), open_changed_row(page, "costliest")
    costliest.locator("mark").first.select_text()
    costliest.locator("button").evaluate("button => button.focus()")
    selected = page.evaluate("getSelection().toString()")

    send_stamped(server, "busy", 52)
    for seed in range(2, 9):  # these outrank the open row in one list, and push it out of the other
        post(server, "busy", messages=user(words(700, seed)))
    next_refresh(page)
    expect(costliest.locator("summary")).to_contain_text("2 requests")
    expect(page.locator("#recent details")).to_have_count(6)
    expect(recent.locator("mark").first).to_contain_text("47")
    expect(costliest.locator("button")).to_be_focused()
    assert page.evaluate("getSelection().toString()") == selected != ""

    page.click("#recent-more")
    expect(page.locator("#recent details")).to_have_count(10)
    expect(page.locator("#recent details").nth(8)).to_have_attribute("open", "")


def test_a_salted_requests_text_is_shown_only_while_its_salt_is_entered(page, server):
    salt = f"{fresh_key()} &+é"
    send_stamped(server, "salted", 15, 47, cache_salt=salt)
    sign_in(page, server, "salted")
    expect(open_changed_row(page, "recent")).to_contain_text("Its text is shown only for the key and the salt")
    page.click(".namespace summary")
    page.fill("[name=cache_salt]", salt)
    expect(open_changed_row(page, "recent").locator("mark")).to_contain_text(["47"])
    page.fill("[name=cache_salt]", "")
    assert page.locator("mark").count() == 0


def test_an_open_miss_fits_a_phone(page, server):
    send_stamped(server, "phone", 15, 47)
    page.set_viewport_size(PHONE)
    sign_in(page, server, "phone")
    expect(open_changed_row(page, "costliest").locator("button")).to_be_visible()
    assert overflowing(page) == []
