"""Relays requests to a pool of replicas."""

import asyncio
import json
from collections.abc import AsyncGenerator, Mapping
from contextlib import aclosing
from dataclasses import replace

import aiohttp

from preheat.backends.base import Backend, Capabilities, Isolation, RelayingBackend
from preheat.backends.relay import PromptPart, RawRequest, UsageReader
from preheat.backends.upstream.prefixes import prefix_keys
from preheat.backends.upstream.prompt_history import PromptHistory, parts_of
from preheat.backends.upstream.replica import CONNECTION_ERRORS, Replica, describe
from preheat.backends.upstream.router import Router
from preheat.backends.upstream.salt import Salts
from preheat.chat import sorted_keys, unknown_response
from preheat.config import ModelSettings, Settings
from preheat.errors import BadGateway, InvalidRequest, Unavailable
from preheat.events import Cause, Explanation, RelayedBody, RelayedEvent, RelayEvent, UpstreamUsage
from preheat.frontend.blocking import run_blocking
from preheat.frontend.text_model import TEXT_FILES, read_text_model
from preheat.identity import CacheScope
from preheat.utils.fair_lru import FairLRU
from preheat.utils.hub import find_model
from preheat.utils.safe_json import LARGE_BYTES, dump_large_json
from preheat.utils.sse import event_data, split_events

_CHECK_EVERY = 2.0
_REMEMBERED_RESPONSES = 100_000
_HEADERS_UP = ("accept", "openai-beta", "traceparent", "tracestate")
_HEADERS_DOWN = ("content-type", "retry-after", "retry-after-ms", "x-request-id")


def open_upstreams(models: Mapping[str, ModelSettings], settings: Settings) -> dict[str, Backend]:
    salts = Salts(settings)
    return {
        name: UpstreamBackend(name if name in settings.models else None, model, salts, settings)
        for name, model in models.items()
    }


class _Refused(Exception):
    """This replica gave nothing that the client has seen, so another may be tried."""

    def __init__(self, reason: str, answer: RelayedBody | None = None) -> None:
        super().__init__(reason)
        self.answer = answer


class UpstreamBackend(RelayingBackend):
    kind = "upstream"

    def __init__(self, name: str | None, model: ModelSettings, salts: Salts, settings: Settings) -> None:
        """With no `name`, it offers the upstream's own models."""
        self._name = name
        self._upstream_model = model.upstream_model
        self._sort_tools = model.sort_tools
        self._salts = salts
        self.reload(model)
        self._history = PromptHistory(settings.cache_max_age)
        self._replicas = [Replica(url, model, settings.upstream_timeout) for url in dict.fromkeys(model.source)]
        self._router = Router(self._replicas)
        self._text = read_text_model(find_model(model.tokenizer, TEXT_FILES), 2**32) if model.tokenizer else None
        self.capabilities = Capabilities(
            tasks=("text", "embeddings", "rerank"),
            routes_by_tokens=self._text is not None and len(self._replicas) > 1,
            follows_purge_marks=True,
        )
        self._responses: FairLRU[str, Replica] = FairLRU(_REMEMBERED_RESPONSES)
        self._closed = False
        self._checks: list[asyncio.Task[None]] = []

    @property
    def isolation(self) -> Isolation:
        return "delegated" if all(r.traits.isolation == "delegated" for r in self._replicas) else "absent"

    @property
    def names(self) -> list[str] | None:
        return None if self._name else list(dict.fromkeys(name for r in self._replicas for name in r.models))

    @property
    def unavailable_reason(self) -> str | None:
        return f"No upstream is up: {self._replicas[0].fault}." if all(r.fault for r in self._replicas) else None

    @property
    def summary(self) -> str:
        replicas = ", ".join(f"{r.name} ({'down' if r.fault else r.kind})" for r in self._replicas)
        return f"{replicas}; isolation between tenants is {self.isolation}"

    @property
    def details(self) -> Mapping[str, object]:
        counts = ("kind", "fault", "in_flight", "requests", "failures")
        return {"replicas": {r.name: {name: getattr(r, name) for name in counts} for r in self._replicas}}

    def knows_response(self, tenant: str, response_id: str) -> bool:
        return self._responses.get(tenant, response_id) is not None

    async def start(self) -> None:
        await asyncio.gather(*(replica.check() for replica in self._replicas))
        self._checks = [asyncio.create_task(self._keep_checking(replica)) for replica in self._replicas]

    async def forget(self, tenant: str | None) -> None:
        self._router.forget(tenant)
        self._history.forget(tenant)
        self._responses.forget(tenant)

    async def purge_elsewhere(self, tenant: str | None) -> None:
        """A replica that is preheat knows a tenant only by a key of its own."""
        keys = {name: key for name, key in self._authorizations.items() if tenant in (None, name)}
        replicas = [replica for replica in self._replicas if replica.kind == "preheat" or not replica.can_be_salted]
        if faults := set(await asyncio.gather(*(r.purge(*pair) for r in replicas for pair in keys.items()))) - {None}:
            raise BadGateway(f"A replica was not purged: {faults.pop()}. Purge again.", code="upstream_failed")

    def reload(self, model: ModelSettings) -> None:
        self._authorizations = {name: f"Bearer {key.get_secret_value()}" for name, key in model.tenant_keys.items()}

    async def close(self) -> None:
        self._closed = True
        for task in self._checks:
            task.cancel()
        for replica in self._replicas:
            await replica.close()

    async def explain(self, request: RawRequest, scope: CacheScope) -> Explanation:
        request, parts = await run_blocking(self._read_prompt, request, inline=not request.is_large)
        return self._history.explain(scope.tenant, _root(request, self._salt(scope)), parts)

    async def relay(self, request: RawRequest, scope: CacheScope) -> AsyncGenerator[RelayEvent, None]:
        """Tries one replica after another, until one gives an answer that the client may see."""
        salt = self._salt(scope)
        purge_token = self.cache.prefixes.purge_token(scope.tenant)
        root = _root(request, salt)
        untried = self._candidates(request, scope.tenant)
        request, parts = await run_blocking(self._read_prompt, request, inline=not request.is_large)
        keys: list[bytes] = []
        has_prompt = request.rules.prompt_parts is not None
        if len(self._replicas) > 1 and has_prompt:
            is_quick = not request.is_large and request.conversation is None
            keys = await run_blocking(prefix_keys, root, parts, request.conversation, self._text, inline=is_quick)
        while True:
            replica = self._router.choose(keys, scope.tenant, [r for r in untried if not r.fault] or untried)
            self._router.record(keys, scope.tenant, replica)
            untried.remove(replica)
            replica.in_flight += 1
            try:
                async with aclosing(self._relay_to(replica, request, scope.tenant, salt)) as events:
                    async for event in events:
                        if isinstance(event, UpstreamUsage) and has_prompt and purge_token.is_current:
                            event = self._follow(parts, scope.tenant, root, replica, event)
                        yield event
                return
            except _Refused as refusal:
                if self._closed:
                    raise Unavailable("The server is shutting down.") from None
                if untried:
                    continue
                if refusal.answer is None:
                    raise BadGateway(f"The upstream gave no answer: {refusal}.", code="upstream_failed") from None
                yield refusal.answer
                return
            finally:
                replica.in_flight -= 1

    def _salt(self, scope: CacheScope) -> str:
        return self._salts.of(scope, self.cache.purger.marks_of(scope.tenant))

    def _read_prompt(self, request: RawRequest) -> tuple[RawRequest, list[PromptPart]]:
        """Returns the request as it is to be relayed, and the parts of its prompt."""
        if self._sort_tools and isinstance(tools := request.fields.get("tools"), list):
            request = replace(request, fields={**request.fields, "tools": sorted(sorted_keys(tools), key=_tool_order)})
        return request, parts_of(request)

    def _follow(
        self, parts: list[PromptPart], tenant: str, root: bytes, replica: Replica, usage: UpstreamUsage
    ) -> UpstreamUsage:
        """Add a prompt to the history. What the upstream computed gets one cause, since we know no tokens' places."""
        if usage.tokens is not None and usage.cached is not None and usage.tokens > usage.cached:
            cause: Cause = next(iter(self._history.explain(tenant, root, parts).lost), "recomputed")
            usage = replace(usage, lost={cause: usage.tokens - usage.cached})
        self._history.record(tenant, root, parts, self._replicas.index(replica))
        return usage

    async def _keep_checking(self, replica: Replica) -> None:
        while True:
            await asyncio.sleep(_CHECK_EVERY)
            self._history.expire()
            await replica.check()

    def _candidates(self, request: RawRequest, tenant: str) -> list[Replica]:
        _refuse_what_crosses_tenants(request)
        if request.response_id is not None:
            if (holder := self._responses.get(tenant, request.response_id)) is None:
                raise unknown_response(request.response_id)
            return [holder]
        model = request.fields.get("model")
        return [r for r in self._replicas if not self._name and model in r.models] or list(self._replicas)

    def _body(self, replica: Replica, request: RawRequest, salt: str) -> bytes:
        if request.rules.is_follow_up:
            return b""
        fields = dict(request.fields)
        name = self._upstream_model or self._name or fields.get("model")
        if not self._upstream_model and name not in replica.models and len(replica.models) == 1:
            name = replica.models[0]
        if name is not None:
            fields["model"] = name
        fields.pop("cache_salt", None)  # it is preheat's own field, and is in the salt
        if replica.traits.salt_field and request.rules.takes_salt:
            hint = replica.traits.salt_field == "prompt_cache_key" and fields.get("prompt_cache_key")
            fields[replica.traits.salt_field] = self._salts.of(CacheScope(salt, hint), []) if hint else salt
        return dump_large_json(fields) if request.is_large else json.dumps(fields, separators=(",", ":")).encode()

    async def _relay_to(
        self, replica: Replica, request: RawRequest, tenant: str, salt: str
    ) -> AsyncGenerator[RelayEvent, None]:
        if replica.may_be_starting:
            await replica.check()
            if not replica.can_be_salted:
                raise _Refused(replica.fault or "it does not list its models")
        headers = {name: request.headers[name] for name in _HEADERS_UP if _is_plain(request.headers.get(name))}
        if tenant in self._authorizations:
            headers["authorization"] = self._authorizations[tenant]
        reader = request.rules.usage_reader(request.choices)
        sent = counted = False
        body = await run_blocking(self._body, replica, request, salt, inline=not request.is_large)
        try:
            async with replica.request(request.method, request.path, body, headers) as response:
                replica.has_answered |= response.ok
                if not (response.status == 200 and response.content_type == "text/event-stream"):
                    answer = await _whole(response)
                    replica.requests += 1
                    if response.ok:
                        await run_blocking(reader.read_body, answer.content, inline=len(answer.content) <= LARGE_BYTES)
                        self._bind(tenant, reader, replica)
                        yield _usage(reader, request, replica)
                    yield answer
                    return
                async for event in split_events(response.content.iter_any()):
                    await run_blocking(reader.read_event, event, inline=len(event) <= LARGE_BYTES)
                    if reader.has_ended and not reader.is_complete:
                        break
                    self._bind(tenant, reader, replica)
                    if not sent and event_data(event):
                        sent = True
                        replica.requests += 1
                    if reader.has_ended and not counted:
                        counted = True
                        yield _usage(reader, request, replica)
                    yield RelayedEvent(event)
            problem = "its stream ended with no finish reason"
        except CONNECTION_ERRORS as error:
            replica.set_fault(problem := describe(error))
        if not sent:
            raise _Refused(problem)
        if not counted:
            yield _usage(reader, request, replica)
        if not reader.is_complete:
            raise BadGateway(f"The upstream did not finish its answer: {problem}.", code="upstream_failed")

    def _bind(self, tenant: str, reader: UsageReader, replica: Replica) -> None:
        if reader.response_id:
            self._responses.put(tenant, reader.response_id, replica)


def _usage(reader: UsageReader, request: RawRequest, replica: Replica) -> UpstreamUsage:
    """Returns the answer's usage, without the count of cached tokens where this kind of upstream's means nothing."""
    if replica.kind in request.rules.kinds_without_hit_counts:
        return replace(reader.usage, cached=None)
    return reader.usage


async def _whole(response: aiohttp.ClientResponse) -> RelayedBody:
    status, headers = response.status, response.headers
    answer = RelayedBody(
        status, {name: headers[name] for name in _HEADERS_DOWN if _is_plain(headers.get(name))}, await response.read()
    )
    if status == 401 or 300 <= status < 400:  # no fault of the client's, and its text may quote our key
        raise _Refused("it refuses preheat's key" if status == 401 else "it redirects elsewhere")
    if status == 429 or status >= 500:
        raise _Refused(f"it answers {status}", answer)
    return answer


def _refuse_what_crosses_tenants(request: RawRequest) -> None:
    fields = request.fields
    extra = fields.get("vllm_xargs")
    if fields.get("kv_transfer_params") or (isinstance(extra, dict) and extra.get("kv_transfer_params")):
        message = "kv_transfer_params would reach the upstream's KV connector, which serves every tenant. Leave it out."
        raise InvalidRequest(message, param="kv_transfer_params")
    request.rules.check_isolation(fields)


def _is_plain(header: str | None) -> bool:
    return header is not None and header.isascii() and header.isprintable()


def _root(request: RawRequest, salt: str) -> bytes:
    return json.dumps([salt, request.fields.get("model"), request.response_id]).encode()


def _tool_order(tool: object) -> str:
    function = tool.get("function", tool) if isinstance(tool, dict) else None
    return f"{function.get('name') if isinstance(function, dict) else ''}\0{tool}"
