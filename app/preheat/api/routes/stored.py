"""The routes of a response that preheat itself has stored."""

from typing import Literal

from fastapi import Request
from pydantic import Field

from preheat.api.openai.fields import Wire, invalid
from preheat.api.openai.responses.request import listed
from preheat.api.openai.responses.store import ResponseStore, Stored
from preheat.api.translator import Json
from preheat.errors import InvalidRequest

STORED_ROUTES = {
    ("GET", ""): "Get a response",
    ("DELETE", ""): "Delete a response",
    ("POST", "/cancel"): "Cancel an upstream's background response",
    ("GET", "/input_items"): "List a response's input",
}
"""Maps each route under /v1/responses/ID, by its method and the rest of its path, to its summary."""


class _Query(Wire):
    stream: bool = False
    after: str | None = None
    limit: int = Field(20, ge=1, le=100)
    order: Literal["asc", "desc"] = "desc"


def answer_stored(request: Request, action: str, store: ResponseStore, tenant: str, stored: Stored) -> Json:
    assert stored.body
    response_id, query = stored.body["id"], _Query.read(dict(request.query_params))
    if request.method == "DELETE":
        store.discard(tenant, response_id)
        return {"id": response_id, "object": "response.deleted", "deleted": True}
    if action == "/cancel" or query.stream:
        raise InvalidRequest("Only a background response can be cancelled or streamed again, and this one has ended.")
    if not action:
        return stored.body

    items = [listed(item, item.id or f"item_{at}") for at, item in enumerate(stored.inputs)]
    items = items[::-1] if query.order == "desc" else items
    if query.after is not None:
        if query.after not in (ids := [item["id"] for item in items]):
            raise invalid("after", "this response has no such item")
        items = items[ids.index(query.after) + 1 :]
    page = items[: query.limit]
    ends = {"first_id": page[0]["id"] if page else "", "last_id": page[-1]["id"] if page else ""}
    return {"object": "list", "data": page, "has_more": len(items) > len(page)} | ends
