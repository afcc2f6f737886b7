"""A look-up reports how much of a prompt the cache holds, how much it has lost, and what it holds instead."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import ClassVar, Literal

from preheat.cache.index.chain import PACKED_PAGE_BYTES
from preheat.cache.index.tree import Match, Node, NodeFilter
from preheat.identity import Key, Namespace, page_key
from preheat.kv_layout import PAGE_SIZE
from preheat.utils.fair_lru import FairLRU
from preheat.utils.tokens import TOKEN_BYTES, unpack_tokens

Loss = Literal["evicted", "expired", "no_snapshot", "other_adapters"]
"""A loss says why tokens that were cached cannot hit. `no_snapshot` means that no checkpoint follows them.

Only a backend can tell that the loss is `other_adapters`, since those tokens are in another namespace.
"""

_MAX_LOGGED_PAGES = 1 << 18


@dataclass(frozen=True)
class LookupResult:
    """This is what the cache knows of one prompt. The miss report is made from it."""

    OTHER_TOKENS: ClassVar[int] = 128
    """`other_continuation` ends with the page that brings it to this many tokens."""

    tokens_by_tier: Mapping[str, int] = field(default_factory=dict)
    """This counts the tokens that could hit, each for the fastest tier that has it."""
    known_tokens: int = 0
    """The cache has, or once had, this many of the prompt's leading tokens."""
    loss: Loss = "evicted"
    """This says why the known tokens after the cached ones cannot hit."""
    other_continuation: tuple[int, ...] = ()
    """These tokens follow the known ones in another cached prompt, which shows where the two diverge."""

    @property
    def cached(self) -> int:
        """Returns how many tokens could hit."""
        return sum(self.tokens_by_tier.values())


class EvictionLog:
    """The log remembers why pages left the cache. It holds their keys, and none of their tokens."""

    def __init__(self) -> None:
        self._losses: FairLRU[Key, Loss] = FairLRU(_MAX_LOGGED_PAGES)

    def record(self, node: Node, loss: Loss) -> None:
        """Logs a page, and also each shorter start of it with which a prompt ended."""
        assert node.parent
        tenant = node.namespace.tenant
        self._losses.put(tenant, node.key, loss)
        for num_tokens in node.last_hidden_states or ():
            self._losses.put(tenant, page_key(node.parent.key, node.tokens[: num_tokens * TOKEN_BYTES]), loss)

    def forget(self, tenant: str | None) -> None:
        """Drops one tenant's entries, or all."""
        self._losses.forget(tenant)

    def follow(self, namespace: Namespace, tokens: bytes, match: Match) -> tuple[int, Loss] | None:
        """Follows a prompt through the log, from where its `match` in the whole index ends.

        Returns how many of its tokens once had pages, and why the first logged page left. Returns None if the log
        reaches no further than the match.
        """
        whole_pages = match.length // PAGE_SIZE
        key = match.nodes[whole_pages - 1].key if whole_pages else namespace.key
        offset = whole_pages * PACKED_PAGE_BYTES
        first_loss = None
        while offset < len(tokens):
            page = tokens[offset : offset + PACKED_PAGE_BYTES]
            logged = self._longest_logged_start(namespace.tenant, key, page)
            if logged is None:
                if first_loss and len(page) < PACKED_PAGE_BYTES:
                    # The prompt's last page went on with a reply, so it was logged under a key that is unknown here.
                    offset = len(tokens)
                break
            size, key, loss = logged
            first_loss = first_loss or loss
            offset += size
            if size < PACKED_PAGE_BYTES:
                break
        known_tokens = offset // TOKEN_BYTES
        return (known_tokens, first_loss) if first_loss and known_tokens > match.length else None

    def _longest_logged_start(self, tenant: str, parent: Key, page: bytes) -> tuple[int, Key, Loss] | None:
        """Returns the size in bytes, the key and the loss of the longest start of a page that the log has."""
        for size in range(len(page), 0, -TOKEN_BYTES):
            key = page_key(parent, page[:size])
            if loss := self._losses.get(tenant, key):
                return size, key, loss
        return None


def continuation(match: Match, first_pages: list[Node], is_usable: NodeFilter) -> tuple[int, ...]:
    """Returns tokens that follow a match in the index. Where the tree branches, it takes the first usable page."""
    tokens = b""
    children = first_pages
    if match.nodes:
        last = match.nodes[-1]
        tokens = last.tokens[(match.length - last.token_start) * TOKEN_BYTES :]
        children = last.children
    while len(tokens) < LookupResult.OTHER_TOKENS * TOKEN_BYTES:
        page = next((child for child in children if is_usable(child) and not child.is_checkpoint), None)
        if page is None:
            break
        tokens += page.tokens
        children = page.children
    return tuple(unpack_tokens(tokens))
