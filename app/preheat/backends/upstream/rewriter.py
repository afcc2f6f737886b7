"""This module decides what a replica is sent: the client's body with a few fields changed, and few of its headers."""

import json
from collections.abc import Iterable, Mapping
from dataclasses import replace

from preheat.backends.relay import RawRequest
from preheat.backends.upstream.replica import Replica
from preheat.backends.upstream.salt import Salts
from preheat.chat import sorted_keys
from preheat.config import ModelSettings
from preheat.errors import InvalidRequest
from preheat.identity import CacheScope
from preheat.utils.safe_json import dump_large_json

_RELAYED_REQUEST_HEADERS = ("accept", "openai-beta", "traceparent", "tracestate")


class RequestRewriter:
    """The rewriter gives a request the upstream's name for the model, the namespace's salt and the tenant's key."""

    def __init__(self, pool_name: str | None, model: ModelSettings, salts: Salts) -> None:
        self._pool_name = pool_name
        self._upstream_model = model.upstream_model
        self._sorts_tools = model.sort_tools
        self._salts = salts
        self.tenant_authorizations: dict[str, str] = {}
        """This has the Authorization header of each tenant that has a key of its own at the upstream."""
        self.set_tenant_keys(model)

    def set_tenant_keys(self, model: ModelSettings) -> None:
        self.tenant_authorizations = {
            tenant: f"Bearer {key.get_secret_value()}" for tenant, key in model.tenant_keys.items()
        }

    def with_sorted_tools(self, request: RawRequest) -> RawRequest:
        """Sorts the tools and their keys if `sort_tools` is set, so that the same tools make the same prefix."""
        tools = request.fields.get("tools")
        if not self._sorts_tools or not isinstance(tools, list):
            return request
        sorted_tools = sorted(sorted_keys(tools), key=_tool_sort_key)
        return replace(request, fields={**request.fields, "tools": sorted_tools})

    def headers(self, request: RawRequest, tenant: str) -> dict[str, str]:
        """Returns the headers to send. The client's own key and cookies are never among them."""
        headers = select_headers(request.headers, _RELAYED_REQUEST_HEADERS)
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

        if request.is_large:
            return dump_large_json(fields)
        return json.dumps(fields, separators=(",", ":")).encode()

    def _model_name(self, requested: object, replica: Replica) -> object:
        """Returns the name under which the replica knows the model. A replica with one model serves any name."""
        if self._upstream_model:
            return self._upstream_model
        name = self._pool_name or requested
        if name not in replica.models and len(replica.models) == 1:
            return replica.models[0]
        return name


def check_isolation(request: RawRequest) -> None:
    """Refuses a request with a field that could reach another tenant's state in the upstream."""
    fields = request.fields
    vllm_arguments = fields.get("vllm_xargs")
    has_nested_transfer = isinstance(vllm_arguments, dict) and vllm_arguments.get("kv_transfer_params")
    if fields.get("kv_transfer_params") or has_nested_transfer:
        message = "kv_transfer_params would reach the upstream's KV connector, which serves every tenant. Leave it out."
        raise InvalidRequest(message, param="kv_transfer_params")
    request.rules.check_isolation(fields)


def select_headers(headers: Mapping[str, str], names: Iterable[str]) -> dict[str, str]:
    """Returns those of the named headers that are present, and safe to send on because they are printable ASCII."""
    selected = {}
    for name in names:
        value = headers.get(name)
        if value is not None and value.isascii() and value.isprintable():
            selected[name] = value
    return selected


def _tool_sort_key(tool: object) -> str:
    """Orders tools by name, and then by their whole text. The body is not validated, so a tool can be any JSON."""
    function = tool.get("function", tool) if isinstance(tool, dict) else None
    name = function.get("name") if isinstance(function, dict) else ""
    return f"{name}\0{tool}"
