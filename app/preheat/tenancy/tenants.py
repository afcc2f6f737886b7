"""Finds the tenant that a request belongs to, which its API key alone decides."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from blake3 import blake3

from preheat.config import Settings
from preheat.errors import Forbidden, Unauthorized
from preheat.identity import CacheScope

MAX_OPEN_TENANTS = 1024
ANONYMOUS = "anonymous"

_NAME_DIGITS = 24  # in open mode, a tenant is named after so many hex digits of its key's hash


@dataclass(frozen=True)
class Tenant:
    """A tenant has a cache and limits of its own, and shares nothing with any other."""

    name: str
    partition_by: Sequence[str] = ()
    """The values of these request fields divide the tenant's cache into separate namespaces."""
    explain_cached_text: bool = False
    """Says whether an explanation may quote the tenant's other prompts, which a colleague may have sent."""
    max_concurrent: int | None = None
    tokens_per_minute: int | None = None
    models: Sequence[str] | None = None
    """The tenant may use only these models, or all of them if this is None."""
    defer: Sequence[str] = ()
    """The lines of a system text that match these patterns move to the first user message."""

    def scope(self, salt: str, fields: Mapping[str, str]) -> CacheScope:
        """Returns the part of the cache for a request with this `cache_salt` and these partition fields."""
        return CacheScope(self.name, salt, tuple((field, fields[field]) for field in self.partition_by))

    def may_use(self, model: str) -> bool:
        return self.models is None or model in self.models


class Tenants:
    """Maps API keys to tenants. With no tenants configured the server is in open mode, where each key is a tenant.

    Keys are held and looked up as hashes, so the time that a look-up takes tells nothing of them.
    """

    def __init__(self, settings: Settings) -> None:
        self.is_open = not settings.tenants
        self.configured: dict[str, Tenant] = {}
        self._admin_digest = _digest(settings.admin_key.get_secret_value()) if settings.admin_key else None
        self._by_key_digest: dict[str, Tenant] = {}
        for name, tenant_settings in settings.tenants.items():
            tenant = Tenant(
                name,
                partition_by=tenant_settings.partition_by,
                explain_cached_text=tenant_settings.explain_cached_text,
                max_concurrent=tenant_settings.max_concurrent,
                tokens_per_minute=tenant_settings.tokens_per_minute,
                models=tenant_settings.models,
                defer=tenant_settings.defer,
            )
            self.configured[name] = tenant
            for key in tenant_settings.keys:
                self._by_key_digest[_digest(key.get_secret_value())] = tenant

    def identify(self, key: str | None) -> Tenant:
        """Returns the key's tenant. In open mode a new key makes a new tenant, and requests with no key share one."""
        if key is None:
            if self.is_open:
                return Tenant(ANONYMOUS)
            raise Unauthorized(
                "Send an API key, as `Authorization: Bearer KEY` or `x-api-key: KEY`.", code="invalid_api_key"
            )
        digest = _digest(key)
        if digest in self._by_key_digest:
            return self._by_key_digest[digest]
        if self.is_open:
            return self._add_open_tenant(digest)
        problem = "The admin key is for admin routes" if digest == self._admin_digest else "This API key is unknown"
        raise Unauthorized(f"{problem}. Use a tenant's key.", code="invalid_api_key")

    def known_tenant(self, key: str | None) -> Tenant | None:
        """Returns the key's tenant if it has one. Unlike `identify`, this neither refuses a key nor makes a tenant."""
        if key is None:
            return Tenant(ANONYMOUS) if self.is_open else None
        return self._by_key_digest.get(_digest(key))

    def admin_view(self, key: str | None) -> str | None:
        """Returns the one tenant whose figures and pages this key may reach on admin routes, or None for all."""
        if self._admin_digest is None and self.is_open:
            return None
        if key is not None and _digest(key) == self._admin_digest:
            return None
        return self.identify(key).name

    def _add_open_tenant(self, key_digest: str) -> Tenant:
        if len(self._by_key_digest) >= MAX_OPEN_TENANTS:
            raise Forbidden(
                f"Each API key is a tenant, and this server has its limit of {MAX_OPEN_TENANTS}. "
                "Use a key that it knows, or configure tenants.",
                code="too_many_tenants",
            )
        tenant = Tenant(f"key-{key_digest[:_NAME_DIGITS]}")
        self._by_key_digest[key_digest] = tenant
        return tenant


def _digest(key: str) -> str:
    return blake3(key.encode(), derive_key_context="preheat API key v1").hexdigest()
