"""Tests the dashboard's figures, keys and warnings, in headless Chromium."""

import json
import re
import shutil
import signal
import socket

import pytest
from playwright.sync_api import expect

from preheat.api.routes import cache_warnings
from tests.support.chat import ask, user, words
from tests.support.dashboard import (
    MARKUP,
    PHONE,
    enter_key,
    next_refresh,
    overflowing,
    sign_in,
)
from tests.support.models import tiny
from tests.support.server import Server, wait_until
from tests.support.upstream import Upstream

PREFIX = words(200, 0)
LONG_NAME = "platform_engineering_continuous_integration_agents_eu_west_1"


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    """Serves a tenant that has sent one prompt twice, one that is at its quota, and one that has sent nothing."""
    config = tmp_path_factory.mktemp("dashboard") / "config.toml"
    config.write_text(f"""
        admin_key = 'admin'
        tenants.'{MARKUP}' = {{ keys = 'key', explain_cached_text = true }}
        tenants.{LONG_NAME} = {{ keys = 'full', cache_quota = '128KiB' }}
        tenants.idle.keys = 'idle'
    """)
    with Server(tiny("qwen3"), "--device", "cpu", "--config", config) as server:
        for _ in range(2):
            ask(server, "key", messages=user(f"{PREFIX}1{MARKUP}"))
        for seed in range(4):
            ask(server, "full", messages=user(words(100, seed)))
        yield server


def explain_changed_prompt(page):
    page.fill("#request", json.dumps({"messages": user(f"{PREFIX}2{MARKUP}")}))
    page.click("#explain")


def test_it_shows_the_figures_and_loads_nothing_from_elsewhere(page, server):
    requested_urls = []
    page.on("request", lambda request: requested_urls.append(request.url))
    page.goto(f"{server.url}/cache/")
    expect(page.locator("#status")).to_contain_text("Enter a key")
    enter_key(page, "key")
    expect(page.locator("#status")).to_contain_text(f"Only the tenant {MARKUP}")
    expect(page.locator("#rate")).to_have_text("50.0%")
    expect(page.locator("#history rect").first).to_be_visible()
    expect(page.locator("#latency td:first-child")).to_have_text(["warm", "cold"])
    expect(page.locator("#tiers tr").first).to_contain_text("of 4 GiB")
    expect(page.locator("#tenants td").first).to_have_text(MARKUP)
    expect(page.locator("#causes td").first).to_have_text("new")
    expect(page.locator("#warnings")).to_be_hidden()
    assert all(url.startswith(f"{server.url}/cache/") for url in requested_urls)


def test_it_explains_a_request_and_says_whose_cache_it_checked(page, server):
    sign_in(page, server, "admin")
    explain_changed_prompt(page)
    expect(page.locator("#verdict")).to_contain_text(re.compile("admin key.*Sent with key"))
    page.fill("#sender", "key")
    page.fill("#request", "{")
    page.click("#explain")
    expect(page.locator("#verdict")).to_contain_text("cannot be read as JSON")
    explain_changed_prompt(page)
    expect(page.locator("#verdict")).to_contain_text(f"In the cache of the tenant {MARKUP}")
    expect(page.locator("#verdict")).to_contain_text("messages[0].content, character 200")
    expect(page.locator("#quotes mark")).to_contain_text([f"2{MARKUP}", f"1{MARKUP}"])
    expect(page.locator("#quotes mark strong")).to_have_text(["2", "1"])


def test_an_old_keys_figures_and_text_go_and_its_slow_answers_are_never_shown(page, server):
    sign_in(page, server, "key")
    explain_changed_prompt(page)
    expect(page.locator("#quotes mark").first).to_be_visible()
    page.fill("#key", "")
    assert "onerror" not in page.locator("main").text_content()
    assert page.locator("#rate").text_content() == ""

    held = []

    def hold_the_old_keys_calls(route):
        if route.request.headers.get("authorization") == "Bearer key":
            held.append(route)
        else:
            route.continue_()

    page.route("**/cache/*", hold_the_old_keys_calls)
    enter_key(page, "key")
    with page.expect_request("**/cache/explain"):
        explain_changed_prompt(page)
    wait_until(lambda: page.title() and len(held) >= 3)  # playwright runs handlers only during a call
    enter_key(page, "idle")
    expect(page.locator("#status")).to_contain_text("idle")
    for route in held:
        route.fulfill(response=route.fetch())
    next_refresh(page)
    assert "onerror" not in page.locator("main").text_content()
    assert page.locator("#rate, #totals, #verdict").all_text_contents() == ["unknown", "No request yet.", ""]


def test_a_tenant_at_its_quota_has_full_bars(page, server):
    sign_in(page, server, "full")
    device = page.locator("#tiers tr").first
    expect(device).to_contain_text("of 128 KiB quota")
    track, filled = (part.bounding_box()["width"] for part in device.locator("div").all())
    assert filled > 0.75 * track


def test_nothing_is_cut_off_on_a_phone(page, server):
    page.set_viewport_size(PHONE)
    sign_in(page, server, "admin")
    expect(page.locator("#tenants tr", has_text=LONG_NAME).locator("td:visible")).to_have_count(5)
    assert overflowing(page) == []


def test_a_refused_key_is_told_why(page, server):
    page.goto(f"{server.url}/cache")
    for key, cause in [("“admin”", "curly quote"), ("admin\u200b", "\\u{200b}"), ("admim", "neither the admin key")]:
        enter_key(page, key)
        expect(page.locator("#status")).to_contain_text(cause)


def test_a_proxys_error_page_and_a_frozen_server_dim_the_figures_until_it_is_back(page, server):
    figures, warnings = page.locator("#figures"), page.locator("#warnings")
    sign_in(page, server, "admin")
    bad_gateway = {"status": 502, "content_type": "text/html", "body": "<h1>Bad Gateway</h1>"}
    page.route("**/cache/stats", lambda route: route.fulfill(**bad_gateway), times=1)
    next_refresh(page)
    expect(warnings).to_contain_text(re.compile("A proxy answered .* HTTP 502"))
    expect(figures).not_to_have_css("opacity", "1")

    server.process.send_signal(signal.SIGSTOP)
    try:
        next_refresh(page)
        page.clock.fast_forward(5000)
        expect(warnings).to_contain_text("has not answered in 5 seconds. These figures are from")
    finally:
        server.process.send_signal(signal.SIGCONT)
    next_refresh(page)
    expect(figures).to_have_css("opacity", "1")
    expect(warnings).to_be_hidden()


@pytest.mark.slow
def test_a_failing_disk_is_a_warning(page):
    with Server(tiny("qwen3"), "--device", "cpu") as server:
        shutil.rmtree(server.cache_dir)
        server.cache_dir.write_text("This file stands where the folder was.")
        ask(server, messages=user(PREFIX))
        wait_until(lambda: server.stats()["warnings"])
        page.goto(f"{server.url}/cache")
        expect(page.locator("#warnings")).to_contain_text(re.compile("disk tier is failing.*Failed writes"))


def test_a_tiers_warning_ends_some_time_after_its_last_fault_and_gives_a_tenant_no_counts(monkeypatch):
    tier_warnings = cache_warnings.TierWarnings()

    def warnings_at(minute, write_errors, is_admin=True):
        monkeypatch.setattr(cache_warnings, "monotonic", lambda: 60 * minute)
        tiers = {"disk": {"writable": True, "faults": {"write_errors": write_errors, "foreign_files": 3}}}
        return "".join(tier_warnings.describe(tiers, is_admin=is_admin))

    assert warnings_at(0, 0) == ""
    assert warnings_at(1, 7).endswith("Failed writes: 7.")
    assert warnings_at(15, 7, is_admin=False).endswith("costs hits. The admin can see why.")
    assert warnings_at(17, 7) == ""
    assert warnings_at(18, 8).endswith("Failed writes: 8.")


@pytest.mark.slow
def test_in_open_mode_it_names_the_viewer_and_shows_upstreams_that_are_silent_or_dead(page, tmp_path):
    with Upstream() as silent, socket.socket() as unused_port:
        silent.answer = lambda _: (200, {"choices": [{"finish_reason": "stop"}], "usage": {"prompt_tokens": 9}})
        unused_port.bind(("127.0.0.1", 0))
        dead_url = f"http://127.0.0.1:{unused_port.getsockname()[1]}/v1"
        (tmp_path / "config.toml").write_text(f"""
            admin_key = 'admin'
            models.limping.source = ['{silent.url}', '{dead_url}']
            models.dead.source = '{dead_url}'
        """)
        with Server("--config", tmp_path / "config.toml") as server:
            ask(server, model="limping")
            sign_in(page, server, "admim")
            expect(page.locator("#status")).to_contain_text(re.compile("Only the tenant key-.*not the admin key"))
            expect(page.locator("#warnings p")).to_contain_text(["The model dead cannot answer"])

            enter_key(page, "admin")
            expect(page.locator("#status")).to_contain_text("All tenants")
            expect(page.locator("#warnings p")).to_contain_text([f"{dead_url} of limping is down", "dead cannot"])
            expect(page.locator("#rate")).to_have_text("unknown")
            expect(page.locator("#tenants tr", has_text="anonymous")).to_contain_text("unknown")
            page.fill("#request", json.dumps({"model": "limping", "messages": user("Hello")}))
            page.click("#explain")
            expect(page.locator("#verdict")).to_contain_text("In the cache of the tenant key-")
