"""Answers the routes under /v1/responses/ID, for a response that preheat itself has stored."""

from typing import Literal

from fastapi import Request
from pydantic import Field

from preheat.api.openai.fields import WireModel, invalid
from preheat.api.openai.responses.request import input_item_json
from preheat.api.openai.responses.store import ResponseStore, StoredResponse
from preheat.api.translator import Json
from preheat.errors import InvalidRequest

STORED_ROUTES = {
    ("GET", ""): "Get a response",
    ("DELETE", ""): "Delete a response",
    ("POST", "/cancel"): "Cancel an upstream's background response",
    ("GET", "/input_items"): "List a response's input",
}
"""Maps each route under /v1/responses/ID, by its method and the rest of its path, to its summary."""


class _Query(WireModel):
    """These routes take these parameters in their query string."""

    stream: bool = False
    after: str | None = None
    limit: int = Field(20, ge=1, le=100)
    order: Literal["asc", "desc"] = "desc"


def answer_stored(request: Request, action: str, store: ResponseStore, tenant: str, stored: StoredResponse) -> Json:
    """Returns, deletes or lists the input of a response. `action` is the part of the path after the response's id."""
    assert stored.body
    response_id = stored.body["id"]
    query = _Query.read(dict(request.query_params))
    if request.method == "DELETE":
        store.discard(tenant, response_id)
        return {"id": response_id, "object": "response.deleted", "deleted": True}
    if action == "/cancel" or query.stream:
        raise InvalidRequest("Only a background response can be cancelled or streamed again, and this one has ended.")
    if action == "/input_items":
        return _list_input_items(stored, query)
    return stored.body


def _list_input_items(stored: StoredResponse, query: _Query) -> Json:
    """Returns one page of a response's input items. An item that came without an id is named by its index."""
    items = [input_item_json(item, item.id or f"item_{index}") for index, item in enumerate(stored.inputs)]
    if query.order == "desc":
        items.reverse()
    if query.after is not None:
        ids = [item["id"] for item in items]
        if query.after not in ids:
            raise invalid("after", "this response has no such item")
        items = items[ids.index(query.after) + 1 :]
    page = items[: query.limit]
    return {
        "object": "list",
        "data": page,
        "has_more": len(items) > len(page),
        "first_id": page[0]["id"] if page else "",
        "last_id": page[-1]["id"] if page else "",
    }
