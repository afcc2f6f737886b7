"""Who is asking. The API key alone decides."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from blake3 import blake3

from preheat.config import Settings
from preheat.errors import Forbidden, Unauthorized
from preheat.identity import CacheScope

MAX_OPEN_TENANTS = 1024
ANONYMOUS = "anonymous"


@dataclass(frozen=True)
class Tenant:
    name: str
    partition_by: Sequence[str] = ()
    sees_cached_text: bool = False
    """Whether an explanation may quote its other prompts, which a colleague may have sent."""
    max_concurrent: int | None = None
    tokens_per_minute: int | None = None
    models: Sequence[str] | None = None
    """Those that it may use, if not all."""

    def scope(self, salt: str, labels: Mapping[str, str]) -> CacheScope:
        return CacheScope(self.name, salt, tuple((field, labels[field]) for field in self.partition_by))


class Tenants:
    """Keys are held and looked up as hashes, so a look-up's time tells nothing of them."""

    def __init__(self, settings: Settings) -> None:
        self.is_open = not settings.tenants
        self._admin = _digest(settings.admin_key.get_secret_value()) if settings.admin_key else None
        self.configured = {
            name: Tenant(
                name, own.partition_by, own.explain_cached_text, own.max_concurrent, own.tokens_per_minute, own.models
            )
            for name, own in settings.tenants.items()
        }
        self._by_key = {
            _digest(key.get_secret_value()): self.configured[name]
            for name, own in settings.tenants.items()
            for key in own.keys
        }

    def identify(self, key: str | None) -> Tenant:
        if key is None:
            if self.is_open:
                return Tenant(ANONYMOUS)
            raise Unauthorized("Send an API key, as `Authorization: Bearer KEY`.", code="invalid_api_key")
        digest = _digest(key)
        if digest not in self._by_key:
            if not self.is_open:
                what = "The admin key is for admin routes" if digest == self._admin else "This API key is unknown"
                raise Unauthorized(f"{what}. Use a tenant's key.", code="invalid_api_key")
            if len(self._by_key) >= MAX_OPEN_TENANTS:
                raise Forbidden(
                    f"Each API key is a tenant, and this server has its limit of {MAX_OPEN_TENANTS}. "
                    "Use a key that it knows, or configure tenants.",
                    code="too_many_tenants",
                )
            self._by_key[digest] = Tenant(f"key-{digest[:24]}")
        return self._by_key[digest]

    def admin_view(self, key: str | None) -> str | None:
        """The one tenant whose figures and pages this key may reach on admin routes. None means all."""
        if self._admin is None and self.is_open:
            return None
        if key is not None and _digest(key) == self._admin:
            return None
        return self.identify(key).name


def _digest(key: str) -> str:
    return blake3(key.encode(), derive_key_context="preheat API key v1").hexdigest()
