"""This module has the backend that relays requests to a pool of replicas, and fails over between them."""

import asyncio
from collections.abc import AsyncGenerator, Mapping
from contextlib import aclosing
from dataclasses import replace

from preheat.backends.base import Backend, Capabilities, Isolation, RelayingBackend
from preheat.backends.relay import PromptPart, RawRequest
from preheat.backends.relaying.requests import check_isolation, with_sorted_tools
from preheat.backends.upstream.attempt import Attempt, AttemptFailed
from preheat.backends.upstream.prefixes import prefix_keys, prompt_root
from preheat.backends.upstream.prompt_history import PromptHistory, prompt_parts
from preheat.backends.upstream.replica import Replica
from preheat.backends.upstream.rewriter import RequestRewriter
from preheat.backends.upstream.router import Router
from preheat.backends.upstream.salt import Salts
from preheat.chat import unknown_response
from preheat.config import ModelSettings, Settings
from preheat.config.settings import UpstreamKind
from preheat.errors import BadGateway, Unavailable
from preheat.events import Cause, Explanation, RelayEvent, UpstreamUsage
from preheat.frontend.blocking import run_blocking
from preheat.frontend.text_model import TEXT_FILES, TextModel, read_text_model
from preheat.identity import CacheScope
from preheat.utils.fair_lru import FairLRU
from preheat.utils.hub import find_model

_HEALTH_CHECK_INTERVAL_SECONDS = 2.0
_MAX_REMEMBERED_RESPONSES = 100_000


def open_upstreams(models: Mapping[str, ModelSettings], settings: Settings) -> dict[str, Backend]:
    """Returns a backend for each pool. A pool that the config file does not name offers its replicas' own models."""
    salts = Salts(settings)
    backends: dict[str, Backend] = {}
    for name, model in models.items():
        configured_name = name if name in settings.models else None
        backends[name] = UpstreamBackend(configured_name, model, salts, settings)
    return backends


class UpstreamBackend(RelayingBackend):
    """This backend sends each request to the replica that is likeliest to have the prompt's prefix cached."""

    kind = "upstream"

    def __init__(self, name: str | None, model: ModelSettings, salts: Salts, settings: Settings) -> None:
        """If `name` is None, the backend offers whichever models its replicas list."""
        self._name = name
        self._salts = salts
        self._sorts_tools = model.sort_tools
        self._rewriter = RequestRewriter(name, model, salts)
        self._history = PromptHistory(settings.cache_max_age)
        distinct_urls = dict.fromkeys(model.source)
        self._replicas = [Replica(url, model, settings.upstream_timeout) for url in distinct_urls]
        self._router = Router(self._replicas)
        self._text_model: TextModel | None = None
        if model.tokenizer:
            self._text_model = read_text_model(find_model(model.tokenizer, TEXT_FILES))
        self.capabilities = Capabilities(
            tasks=("text", "embeddings", "rerank"),
            media=("image_url",),  # the upstream refuses one that its model cannot read
            routes_by_tokens=self._text_model is not None and len(self._replicas) > 1,
            follows_purge_marks=True,
        )
        self._response_holders: FairLRU[str, Replica] = FairLRU(_MAX_REMEMBERED_RESPONSES)
        """This maps the id of each stored response to the replica that stored it."""
        self._is_closed = False
        self._health_checks: list[asyncio.Task[None]] = []

    @property
    def isolation(self) -> Isolation:
        if all(replica.traits.isolation == "delegated" for replica in self._replicas):
            return "delegated"
        return "absent"

    @property
    def names(self) -> list[str] | None:
        if self._name:
            return None
        return list(dict.fromkeys(name for replica in self._replicas for name in replica.models))

    @property
    def unavailable_reason(self) -> str | None:
        if all(replica.fault for replica in self._replicas):
            return f"No upstream is up: {self._replicas[0].fault}."
        return None

    @property
    def summary(self) -> str:
        states = [f"{replica.name} ({'down' if replica.fault else replica.kind})" for replica in self._replicas]
        return f"{', '.join(states)}; isolation between tenants is {self.isolation}"

    @property
    def details(self) -> Mapping[str, object]:
        return {"replicas": {replica.name: replica.details for replica in self._replicas}}

    @property
    def server_kinds(self) -> set[UpstreamKind]:
        return {replica.kind for replica in self._replicas}

    def knows_response(self, tenant: str, response_id: str) -> bool:
        return self._response_holders.get(tenant, response_id) is not None

    async def start(self) -> None:
        await asyncio.gather(*(replica.check_health() for replica in self._replicas))
        self._health_checks = [asyncio.create_task(self._check_periodically(replica)) for replica in self._replicas]

    async def forget(self, tenant: str | None) -> None:
        self._router.forget(tenant)
        self._history.forget(tenant)
        self._response_holders.forget(tenant)

    async def purge_elsewhere(self, tenant: str | None) -> None:
        """Passes the purge on to each replica that is a preheat server, or has not yet said what it is.

        Such a replica knows a tenant only by that tenant's key in `tenant_keys`, so no other tenant is purged there.
        """
        authorizations = self._rewriter.tenant_authorizations
        purged_tenants = [name for name in authorizations if tenant is None or name == tenant]
        replicas = [replica for replica in self._replicas if replica.kind == "preheat" or not replica.can_be_salted]
        purges = [replica.purge(name, authorizations[name]) for replica in replicas for name in purged_tenants]
        faults = set(await asyncio.gather(*purges)) - {None}
        if faults:
            raise BadGateway(f"A replica was not purged: {faults.pop()}. Purge again.", code="upstream_failed")

    def reload(self, model: ModelSettings) -> None:
        self._rewriter.set_tenant_keys(model)

    async def close(self) -> None:
        self._is_closed = True
        for health_check in self._health_checks:
            health_check.cancel()
        for replica in self._replicas:
            await replica.close()

    async def explain(self, request: RawRequest, scope: CacheScope) -> Explanation:
        request, parts = await run_blocking(self._read_prompt, request, inline=not request.is_large)
        return self._history.explain(scope.tenant, prompt_root(request, self._current_salt(scope)), parts)

    async def relay(self, request: RawRequest, scope: CacheScope) -> AsyncGenerator[RelayEvent, None]:
        """Tries one replica after another, until one gives an answer that the client may see."""
        tenant = scope.tenant
        salt = self._current_salt(scope)
        purge_token = self.cache.prefixes.purge_token(tenant)
        root = prompt_root(request, salt)
        check_isolation(request)
        untried = self._candidates(request, tenant)
        request, parts = await run_blocking(self._read_prompt, request, inline=not request.is_large)
        has_prompt = request.rules.prompt_parts is not None
        keys: list[bytes] = []
        if has_prompt and len(self._replicas) > 1:
            is_quick = not request.is_large and request.conversation is None
            keys = await run_blocking(prefix_keys, root, parts, request.conversation, self._text_model, inline=is_quick)

        while True:
            # A replica that was down at its last health check may be back, so it is tried when no other is left.
            healthy = [replica for replica in untried if not replica.fault]
            replica = self._router.choose(keys, tenant, healthy or untried)
            self._router.record(keys, tenant, replica)
            untried.remove(replica)
            attempt = Attempt(replica, request, tenant, salt, self._rewriter, self._response_holders)
            replica.in_flight += 1
            try:
                async with aclosing(attempt.events()) as events:
                    async for event in events:
                        if isinstance(event, UpstreamUsage) and has_prompt and purge_token.is_current:
                            event = self._with_miss_cause(event, tenant, root, parts)
                            self._history.record(tenant, root, parts, self._replicas.index(replica))
                        yield event
                return
            except AttemptFailed as failure:
                if self._is_closed:
                    raise Unavailable("The server is shutting down.") from None
                if untried:
                    continue
                if failure.answer is None:
                    raise BadGateway(f"The upstream gave no answer: {failure}.", code="upstream_failed") from None
                yield failure.answer
                return
            finally:
                replica.in_flight -= 1

    def _current_salt(self, scope: CacheScope) -> str:
        return self._salts.derive(scope, self.cache.purger.marks_of(scope.tenant))

    def _candidates(self, request: RawRequest, tenant: str) -> list[Replica]:
        """Returns a new list of the replicas that can answer the request.

        A request that refers to a stored response must go to the replica that stored it. In a pool without a name, a
        request goes to the replicas that list its model, if any do.
        """
        if request.response_id is not None:
            holder = self._response_holders.get(tenant, request.response_id)
            if holder is None:
                raise unknown_response(request.response_id)
            return [holder]
        if not self._name:
            model = request.fields.get("model")
            if listing_the_model := [replica for replica in self._replicas if model in replica.models]:
                return listing_the_model
        return list(self._replicas)

    def _read_prompt(self, request: RawRequest) -> tuple[RawRequest, list[PromptPart]]:
        """Returns the request with its tools in the order in which they will be sent, and the parts of its prompt."""
        if self._sorts_tools:
            request = with_sorted_tools(request)
        return request, prompt_parts(request)

    def _with_miss_cause(
        self, usage: UpstreamUsage, tenant: str, root: bytes, parts: list[PromptPart]
    ) -> UpstreamUsage:
        """Adds to the usage why the upstream had to prefill what it did.

        All those tokens get one cause, since the history holds text and cannot say where in it a token lies.
        """
        explanation = self._history.explain(tenant, root, parts)
        usage = replace(usage, explanation=explanation)
        if usage.tokens is None or usage.cached is None or usage.tokens <= usage.cached:
            return usage
        cause: Cause = next(iter(explanation.lost), "recomputed")
        return replace(usage, lost={cause: usage.tokens - usage.cached})

    async def _check_periodically(self, replica: Replica) -> None:
        """Checks the replica's health until the backend closes, and drops expired prompts on the same schedule."""
        while True:
            await asyncio.sleep(_HEALTH_CHECK_INTERVAL_SECONDS)
            self._history.expire()
            await replica.check_health()
