"""The routes under /cache/misses, and the rule of who may read how much of a miss."""

import asyncio
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Annotated, Self

from fastapi import APIRouter, Depends, Request
from fastapi.responses import JSONResponse

from preheat.api.auth import api_key
from preheat.api.openai.fields import Envelope
from preheat.api.routes.mends import mend_from_settings, mend_from_text
from preheat.api.translator import Json
from preheat.errors import NotFound
from preheat.events import Divergence
from preheat.gateway import Gateway
from preheat.identity import CacheScope
from preheat.telemetry.misses import CostlyPlace, Miss, scope_key
from preheat.tenancy.tenants import Tenant

_MAX_RECENT_ROWS = 100
_MAX_COSTLIEST_ROWS = 20


@dataclass(frozen=True)
class MissView:
    """Writes misses for one reader. Places and counts are in every row, and text only in those of the reader's own."""

    gateway: Gateway
    reader: Tenant | None
    """This is the tenant of the reader's key. The admin has none, and so reads no one's text."""
    reader_key: bytes | None
    """This is the `scope_key` of the namespace that the reader has named."""
    capacities: Mapping[str, int]

    @classmethod
    async def open(cls, gateway: Gateway, reader: Tenant | None, scope: CacheScope | None) -> Self:
        holdings = await asyncio.to_thread(gateway.cache.prefixes.holdings, [None])
        capacities = {name: usage.capacity_bytes for name, usage in holdings[None].tiers.items()}
        return cls(gateway, reader, scope_key(scope) if scope else None, capacities)

    def recent_row(self, miss: Miss) -> Json:
        divergence = miss.divergence
        row: Json = {
            "request_id": miss.request_id,
            "time": round(miss.time, 3),
            "tenant": miss.tenant,
            "model": miss.model,
            "reason": miss.reason,
            "place": miss.place,
            "character": divergence.character if divergence else None,
            "lost_tokens": miss.lost_tokens,
            "prompt_tokens": miss.prompt_tokens,
        }
        mend = mend_from_settings(self.gateway, miss, self.capacities)
        if divergence and self.reader and self._may_read_text(miss, self.reader):
            row["quote"] = quote_json(divergence, self.reader)
            if divergence.finding:
                mend = mend_from_text(self.gateway, miss, divergence.finding) or mend
        if mend:
            row |= {name: value for name, value in mend._asdict().items() if value}
        return row

    def costliest_row(self, place: CostlyPlace) -> Json:
        row = self.recent_row(place.latest)
        del row["prompt_tokens"]
        return row | {"requests": place.requests, "lost_tokens": place.lost_tokens}

    def _may_read_text(self, miss: Miss, reader: Tenant) -> bool:
        return miss.scope_key == self.reader_key or (miss.tenant == reader.name and reader.explain_cached_text)


def quote_json(divergence: Divergence, reader: Tenant) -> Json:
    """Quotes a prompt around its divergence. The other one may be a colleague's, so a tenant must opt in to that."""
    cached_after = divergence.cached_after if reader.explain_cached_text else None
    return {"before": divergence.before, "after": divergence.after, "cached_after": cached_after}


def _named_scope(
    cache_salt: str = "", prompt_cache_key: str = "", user: str = "", safety_identifier: str = ""
) -> Envelope:
    """Reads the query parameters that name the reader's namespace, as the same fields of a request's body do."""
    fields = {"cache_salt": cache_salt, "prompt_cache_key": prompt_cache_key, "user": user}
    return Envelope.read(fields | {"safety_identifier": safety_identifier})


_NamedScope = Annotated[Envelope, Depends(_named_scope)]


def miss_routes(gateway: Gateway) -> APIRouter:
    """Returns the routes. The endpoints have no docstrings, which FastAPI would publish."""
    router = APIRouter()

    async def open_view(request: Request, named: Envelope) -> tuple[str | None, MissView]:
        """Returns the one tenant whose rows the key may see, or None for all, and the writer of those rows."""
        key = api_key(request.headers)
        viewer = gateway.tenants.admin_view(key)
        reader = gateway.tenants.known_tenant(key)
        if reader is None:
            return viewer, await MissView.open(gateway, None, None)
        await gateway.cache.purger.apply_remote_purges(reader.name)
        return viewer, await MissView.open(gateway, reader, reader.scope(named.cache_salt, named.partition_fields))

    @router.get("/cache/misses", summary="The latest misses, and the places that lose the most tokens")
    async def list_misses(request: Request, named: _NamedScope) -> JSONResponse:
        viewer, view = await open_view(request, named)
        recent = gateway.misses.recent(viewer, _MAX_RECENT_ROWS)
        costliest = gateway.misses.costliest(viewer, _MAX_COSTLIEST_ROWS, view.reader_key)
        return JSONResponse(
            {"recent": list(map(view.recent_row, recent)), "costliest": list(map(view.costliest_row, costliest))}
        )

    @router.get("/cache/misses/{request_id}", summary="Why one request missed")
    async def find_miss(request: Request, request_id: str, named: _NamedScope) -> JSONResponse:
        viewer, view = await open_view(request, named)
        miss = gateway.misses.find(request_id, viewer)
        if miss is None:
            raise NotFound(
                f"No miss of the request {request_id[:200]!r} is on record for this key. It hit in full, went to "
                "another replica, or is too old.",
                code="miss_not_found",
            )
        return JSONResponse(view.recent_row(miss))

    return router
