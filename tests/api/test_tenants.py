"""Tests how API keys map to tenants, and what each tenant may see.

A server with no tenants in its configuration is in open mode, where every key is a tenant of its own.
"""

import pytest

from preheat.config import Settings
from preheat.errors import Forbidden
from preheat.tenancy.tenants import MAX_OPEN_TENANTS, Tenants
from tests.support.chat import ask, cached, fresh_key, post, prompt_tokens, user
from tests.support.models import tiny
from tests.support.server import Server, bearer, wait_until

CONFIG = """
admin_key = "env:ADMIN"
device = "cpu"

[tenants.acme]
keys = ["acme-1", "acme-2"]

[tenants.shop]
keys = ["shop-1"]
partition_by = ["user"]
"""


@pytest.fixture
def server(tmp_path):
    """Starts a new server with the tenants of CONFIG, whose admin key is "root"."""
    (tmp_path / "preheat.toml").write_text(CONFIG)
    with Server(tiny("qwen3"), "--config", tmp_path / "preheat.toml", env={"ADMIN": "root"}) as server:
        yield server


def test_only_a_known_key_gets_in(server):
    for key in (None, "unknown", "root"):
        response = post(server, key)
        assert (response.status_code, response.json()["error"]["code"]) == (401, "invalid_api_key")
    for path in ("/v1/models", "/cache/stats"):
        assert server.http.get(path).status_code == 401
    assert server.http.get("/health").status_code == 200
    assert server.http.get("/v1/models", headers=bearer("acme-1") | {"Host": "llm.example"}).status_code == 200


def test_a_tenants_keys_share_a_cache_that_a_request_can_only_narrow(server):
    length = prompt_tokens(ask(server, "acme-1"))
    assert cached(ask(server, "acme-2", user="ignored")) == length
    assert cached(ask(server, "shop-1", cache_salt="acme", tenant="acme")) == 0
    assert [cached(ask(server, "shop-1", user=name)) for name in ("x", "y", None, "x")] == [0, 0, 0, length]


def test_the_admin_sees_all_figures_and_a_tenant_only_its_own(server):
    def acme_is_offloaded():
        tiers = server.stats("acme-1")["tiers"]
        return 0 < tiers["ram"]["bytes"] <= tiers["disk"]["bytes"]

    ask(server, "acme-1")
    length = prompt_tokens(ask(server, "acme-1"))
    wait_until(acme_is_offloaded)  # until then, the tenant's figures still change by themselves
    acme = server.stats("acme-1")
    ask(server, "shop-1", messages=user("Something else, and rather longer than a page."))
    assert server.stats("acme-1") == acme
    assert list(acme["tenants"]) == ["acme"]
    assert (acme["requests"], acme["prompt_tokens"], acme["hit_rate"]) == (2, 2 * length, 0.5)
    assert acme["tiers"]["device"]["hit_tokens"] == acme["cached_tokens"] == length

    everything = server.stats("root")
    pages = everything["pages"]
    assert everything["requests"] == everything["models"]["qwen3"]["requests"] == 3
    assert everything["models"]["qwen3"]["kind"] == "embedded"
    assert pages["total"] == pages["free"] + pages["cached"]
    assert pages["cached"] == sum(tenant["pages"]["cached"] for tenant in everything["tenants"].values())
    assert everything["tiers"].keys() == {"device", "ram", "disk", "shared"}


def test_open_mode_names_tenants_by_a_hash_and_never_by_the_key(tiny_server):
    key = fresh_key()
    known = tiny_server.stats()["tenants"].keys() | {"anonymous"}
    ask(tiny_server, key)
    ask(tiny_server)
    stats = tiny_server.stats()
    assert len(stats["tenants"].keys() - known) == 1
    assert stats["tenants"]["anonymous"]["requests"]
    assert key[:8] not in str(stats) + tiny_server.log


def test_open_mode_has_a_limit_on_tenants():
    tenants = Tenants(Settings())
    first, *_ = (tenants.identify(str(number)) for number in range(MAX_OPEN_TENANTS))
    with pytest.raises(Forbidden, match="limit of 1024"):
        tenants.identify("one more")
    assert tenants.identify("0") == first


def test_in_open_mode_an_admin_key_limits_other_callers_to_their_own_figures():
    tenants = Tenants(Settings(admin_key="root"))
    # `admin_view` returns the one tenant whose figures the caller may see, or None for all of them.
    assert [tenants.admin_view(key) for key in ("root", None)] == [None, "anonymous"]


@pytest.mark.parametrize(
    ("headers", "status"),
    [
        ({"Origin": "https://shop.example"}, 403),
        ({"Origin": "null"}, 403),
        ({"Origin": "http://localhost.example"}, 403),
        ({"Host": "host.docker.internal:8000"}, 403),
        ({"Host": "[broken"}, 403),
        ({"Origin": "http://localhost:3000", "Host": "[::1]:8000"}, 200),
    ],
)
def test_open_mode_refuses_a_foreign_origin_or_host(tiny_server, headers, status):
    response = tiny_server.http.get("/v1/models", headers=headers)
    assert response.status_code == status
    advice = "--cors-origins" if "Origin" in headers else "--allow-remote"
    assert (advice in response.text) == (status == 403)


def test_allow_remote_lets_a_foreign_host_in():
    with Server(tiny("qwen3"), "--device", "cpu", "--allow-remote") as server:
        assert server.http.get("/v1/models", headers={"Host": "host.docker.internal"}).status_code == 200
