"""What the cache knows of a prompt: how much it holds, how much it has lost, and what it holds instead."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import ClassVar, Literal

import numpy as np

from preheat.cache.index.tree import PAGE_BYTES, Match, Node, Usable
from preheat.identity import Key, Namespace, page_key
from preheat.kv_layout import PAGE_SIZE
from preheat.utils.fair_lru import FairLRU
from preheat.utils.tokens import TOKEN_BYTES

Loss = Literal["evicted", "expired", "no_snapshot"]

_REMEMBERED_PAGES = 1 << 18


@dataclass(frozen=True)
class LookupResult:
    OTHER_TOKENS: ClassVar[int] = 128
    """About this many tokens of another prompt are reported."""

    tokens_by_tier: Mapping[str, int] = field(default_factory=dict)
    """The tokens that could hit, by the first tier that has them."""
    known_tokens: int = 0
    """How many of its tokens the cache has, or has had."""
    loss: Loss = "evicted"
    """Why those that it has had are of no use."""
    other_continuation: tuple[int, ...] = ()
    """Some of what follows them in another prompt."""

    @property
    def cached(self) -> int:
        return sum(self.tokens_by_tier.values())


class EvictionLog:
    """Why pages left the cache. It holds their hashes, and none of their tokens."""

    def __init__(self) -> None:
        self._pages: FairLRU[Key, Loss] = FairLRU(_REMEMBERED_PAGES)
        self.forget = self._pages.forget

    def record(self, node: Node, loss: Loss) -> None:
        assert node.parent
        prompt_ends = (page_key(node.parent.key, node.tokens[: n * TOKEN_BYTES]) for n in node.activations or ())
        for key in (node.key, *prompt_ends):
            self._pages.put(node.namespace.tenant, key, loss)

    def follow(self, namespace: Namespace, tokens: bytes, match: Match) -> tuple[int, Loss] | None:
        """How many tokens there were pages for, if more than `match` of the whole index has; and why the first left."""
        pages = match.length // PAGE_SIZE
        key, at = match.nodes[pages - 1].key if pages else namespace.key, pages * PAGE_BYTES
        first = None
        while at < len(tokens):
            page = tokens[at : at + PAGE_BYTES]
            widths = range(len(page), 0, -TOKEN_BYTES)
            keys = ((width, page_key(key, page[:width])) for width in widths)
            width, key = next((pair for pair in keys if self._pages.get(namespace.tenant, pair[1])), (0, key))
            if width:
                first, at = first or self._pages.get(namespace.tenant, key), at + width
            elif first and len(page) < PAGE_BYTES:  # its last page went on with a reply, so that hash is unknown
                at = len(tokens)
            if width < PAGE_BYTES:
                break
        return (at // TOKEN_BYTES, first) if first and at // TOKEN_BYTES > match.length else None


def continuation(match: Match, first_pages: list[Node], usable: Usable) -> tuple[int, ...]:
    """Tokens that follow the match in the index."""

    def is_page(node: Node) -> bool:
        return usable(node) and not node.is_state

    tokens, children = b"", first_pages
    if match.nodes:
        last = match.nodes[-1]
        tokens, children = last.tokens[(match.length - last.depth * PAGE_SIZE) * TOKEN_BYTES :], last.children
    while len(tokens) < LookupResult.OTHER_TOKENS * TOKEN_BYTES and (node := next(filter(is_page, children), None)):
        tokens, children = tokens + node.tokens, node.children
    return tuple(np.frombuffer(tokens, "<u4").tolist())
