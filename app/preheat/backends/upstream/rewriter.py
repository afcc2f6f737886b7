"""This module decides what a replica is sent: the client's body with a few fields changed, and few of its headers."""

from preheat.backends.relay import RawRequest
from preheat.backends.relaying.requests import dump_body, relayed_headers
from preheat.backends.upstream.replica import Replica
from preheat.backends.upstream.salt import Salts
from preheat.config import ModelSettings
from preheat.identity import CacheScope


class RequestRewriter:
    """The rewriter gives a request the upstream's name for the model, the namespace's salt and the tenant's key."""

    def __init__(self, pool_name: str | None, model: ModelSettings, salts: Salts) -> None:
        self._pool_name = pool_name
        self._upstream_model = model.upstream_model
        self._salts = salts
        self.tenant_authorizations: dict[str, str] = {}
        """This has the Authorization header of each tenant that has a key of its own at the upstream."""
        self.set_tenant_keys(model)

    def set_tenant_keys(self, model: ModelSettings) -> None:
        self.tenant_authorizations = {
            tenant: f"Bearer {key.get_secret_value()}" for tenant, key in model.tenant_keys.items()
        }

    def headers(self, request: RawRequest, tenant: str) -> dict[str, str]:
        """Returns the headers to send, with the tenant's key for the upstream if it has one."""
        headers = relayed_headers(request)
        if tenant in self.tenant_authorizations:
            headers["authorization"] = self.tenant_authorizations[tenant]
        return headers

    def body(self, request: RawRequest, replica: Replica, salt: str) -> bytes:
        """Returns the JSON to send to this replica. Fields that preheat does not know pass unchanged."""
        if request.rules.is_follow_up:
            return b""
        fields = dict(request.fields)
        model = self._model_name(fields.get("model"), replica)
        if model is not None:
            fields["model"] = model

        fields.pop("cache_salt", None)  # the client's value has already been hashed into `salt`
        salt_field = replica.traits.salt_field
        if salt_field and request.rules.takes_salt:
            if salt_field == "prompt_cache_key" and fields.get(salt_field):
                # The client's value steers the upstream's routing, so different values must stay different.
                salt = self._salts.derive(CacheScope(salt, fields[salt_field]), [])
            fields[salt_field] = salt

        return dump_body(fields, is_large=request.is_large)

    def _model_name(self, requested: object, replica: Replica) -> object:
        """Returns the name under which the replica knows the model. A replica with one model serves any name."""
        if self._upstream_model:
            return self._upstream_model
        name = self._pool_name or requested
        if name not in replica.models and len(replica.models) == 1:
            return replica.models[0]
        return name
