"""The prefix index is a tree for each namespace, with a node for each page.

    namespace ── 16 tokens ── 16 tokens ─┬─ 16 tokens ── 5 tokens      only a leaf can be a partial page
                                         └─ 9 tokens                   siblings may start alike

A node's tokens never change. A node stays in the index while a tier holds it or one of its descendants. Tokens are
packed into bytes here, as `pack_tokens` gives them, because bytes are fast to compare and to hash.
"""

from bisect import bisect_left
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from itertools import takewhile
from operator import attrgetter

from preheat.cache.eviction.records import ReuseRecord
from preheat.cache.index.chain import PACKED_PAGE_BYTES, Chain
from preheat.cache.write_options import Retention
from preheat.identity import STATE_MARK, Key, Namespace, page_key
from preheat.kv_layout import PAGE_SIZE, pages_for
from preheat.utils.tokens import TOKEN_BYTES

_tokens_of = attrgetter("tokens")


def split_into_pages(tokens: bytes) -> list[bytes]:
    """Cuts packed tokens into pages, of which the last may be partial."""
    return [tokens[start : start + PACKED_PAGE_BYTES] for start in range(0, len(tokens), PACKED_PAGE_BYTES)]


class Node:
    """A node stands for one page of one prefix. It holds no KV: each tier's table says where that tier has the KV."""

    __slots__ = (
        "chain", "children", "depth", "holders", "key", "last_hidden_states", "last_used", "namespace", "parent",
        "pinned_until", "retention", "reuse", "tokens",
    )  # fmt: skip

    def __init__(self, namespace: Namespace, parent: "Node | None", tokens: bytes) -> None:
        self.namespace = namespace
        self.parent = parent
        self.depth: int = parent.depth + 1 if parent else -1
        """This is the page's position in a page table. A namespace's root is no page, and has -1."""
        self.tokens = tokens
        self.key: Key = page_key(parent.key, tokens) if parent else namespace.key
        self.children: list[Node] = []
        """They are sorted by tokens, so the child closest to any tokens is next to where those would be inserted."""
        self.chain: Chain[Node] | None = None
        """Only a whole page is in a chain, and only while it is in the index."""
        self.holders = 0
        """This counts the tiers that hold the page, and the callers of `PrefixIndex.retain`."""
        self.last_used = 0.0
        self.reuse: ReuseRecord | None = None
        self.retention: Retention | None = None
        """It is None until a request has finished with the page."""
        self.pinned_until = 0.0
        self.last_hidden_states: dict[int, bytes] | None = None
        """Each prompt that ended in this page left its last hidden state, under its number of tokens in the page."""

    @property
    def num_tokens(self) -> int:
        return len(self.tokens) // TOKEN_BYTES

    @property
    def token_start(self) -> int:
        """Returns the position of the page's first token in its prompt."""
        return self.depth * PAGE_SIZE

    @property
    def token_end(self) -> int:
        """Returns the length of the prefix that ends with this page."""
        return self.token_start + self.num_tokens

    @property
    def chain_start(self) -> "Node":
        """Returns the first page of this node's chain, or the node itself if it is in none."""
        return self.chain.pages[0] if self.chain else self

    @property
    def is_checkpoint(self) -> bool:
        """Says whether the node is a checkpoint or a part of one, and so has a label in place of tokens."""
        return self.tokens.startswith(STATE_MARK)

    def add_last_hidden_states(self, states: dict[int, bytes] | None) -> None:
        """Adds these last hidden states, except where the page already has one."""
        if states:
            self.last_hidden_states = states | (self.last_hidden_states or {})

    def extensions(self, tokens: bytes) -> Iterator["Node"]:
        """Yields the children that start with these tokens. One that has exactly these tokens comes first."""
        for position in range(bisect_left(self.children, tokens, key=_tokens_of), len(self.children)):
            child = self.children[position]
            if not child.tokens.startswith(tokens):
                return
            yield child

    def child(self, tokens: bytes) -> "Node | None":
        """Returns the child that has exactly these tokens, if there is one."""
        children = self.children
        position = bisect_left(children, tokens, key=_tokens_of) if len(children) > 1 else 0
        if position < len(children) and children[position].tokens == tokens:
            return children[position]
        return None

    def descendants_along(self, tokens: memoryview) -> list["Node"]:
        """Returns the whole pages after this one, for as long as they spell out the start of these tokens."""
        nodes: list[Node] = []
        parent = self
        while (child := parent.child(tokens[:PACKED_PAGE_BYTES].tobytes())) and child.chain:
            run = child.chain.matching(child.depth, tokens)
            nodes += run
            parent = run[-1]
            tokens = tokens[len(run) * PACKED_PAGE_BYTES :]
        return nodes

    def shorter_siblings(self) -> list["Node"]:
        """Returns the partial pages that this page extends, and so makes redundant."""
        if self.parent is None or len(self.parent.children) == 1:
            return []
        siblings = (self.parent.child(self.tokens[: count * TOKEN_BYTES]) for count in range(1, self.num_tokens))
        return [sibling for sibling in siblings if sibling]


NodeFilter = Callable[[Node], bool]


@dataclass(frozen=True)
class Match:
    """A match is a cached prefix of a prompt."""

    nodes: list[Node]
    """These are the prefix's pages. The last may go on with other tokens after `length`."""
    length: int
    last_hidden_state: bytes | None = None
    """It is set if the whole prompt matched, and an earlier prompt ended at the same token. It gives the logits."""

    def tokens_to_skip(self, prompt_length: int) -> int:
        """Returns how many tokens need no computing. The last one must run, unless its hidden state is cached."""
        return self.length if self.last_hidden_state is not None else min(self.length, prompt_length - 1)

    def up_to(self, length: int) -> "Match":
        """Returns the match cut to `length` tokens."""
        return self if length == self.length else Match(self.nodes[: pages_for(length)], length)


class PrefixIndex:
    """The index holds every namespace's tree. All the tiers share one."""

    def __init__(self, on_removed: Callable[[Node, int], None]) -> None:
        """`on_removed` is called with each page that leaves the index, and the number of pages that are left."""
        self.size = 0
        self._on_removed = on_removed
        self._roots: dict[Key, Node] = {}

    def match(self, namespace: Namespace, tokens: bytes, is_usable: NodeFilter, known: Sequence[Node] = ()) -> Match:
        """Returns the longest prefix of `tokens` whose pages are all usable.

        `known` are whole pages that the caller has matched already. The search goes on after them.
        """
        parent = known[-1] if known else self._roots.get(namespace.key)
        if parent is None or not tokens:
            return Match([], 0)
        last_page_start = (len(tokens) - 1) // PACKED_PAGE_BYTES * PACKED_PAGE_BYTES
        indexed = parent.descendants_along(memoryview(tokens)[len(known) * PACKED_PAGE_BYTES : last_page_start])
        nodes = [*known, *takewhile(is_usable, indexed)]
        if nodes:
            parent = nodes[-1]

        start = len(nodes) * PACKED_PAGE_BYTES
        page = tokens[start : start + PACKED_PAGE_BYTES]
        if start == last_page_start:
            # Of the pages that complete the prompt, prefer one where the same prompt has ended before.
            for node in parent.extensions(page):
                last_hidden_state = (node.last_hidden_states or {}).get(len(page) // TOKEN_BYTES)
                if last_hidden_state and is_usable(node):
                    return Match([*nodes, node], len(tokens) // TOKEN_BYTES, last_hidden_state)
        closest, shared_tokens = _closest_child(parent, page, is_usable)
        return Match([*nodes, closest] if closest else nodes, len(nodes) * PAGE_SIZE + shared_tokens)

    def root(self, namespace: Namespace) -> Node:
        """Returns the parent of a namespace's first pages, and creates it if the namespace is new."""
        if namespace.key not in self._roots:
            self._roots[namespace.key] = Node(namespace, None, b"")
        return self._roots[namespace.key]

    def first_pages(self, namespace: Namespace) -> list[Node]:
        """Returns the children of a namespace's root, without creating the root."""
        return self._roots[namespace.key].children if namespace.key in self._roots else []

    def add(self, parent: Node, tokens: bytes) -> Node:
        """Returns the child with these tokens, which may be new. The caller must have a tier hold it, or prune it."""
        return parent.child(tokens) or self._add_child(parent, tokens)

    def add_pages(self, parent: Node, tokens: bytes) -> list[Node]:
        """Does as `add` for each page of these tokens, each under the one before. Returns the pages in order."""
        nodes = parent.descendants_along(memoryview(tokens))
        node = nodes[-1] if nodes else parent
        for page in split_into_pages(tokens[len(nodes) * PACKED_PAGE_BYTES :]):
            node = self.add(node, page) if node.children else self._add_child(node, page)
            nodes.append(node)
        return nodes

    def retain(self, node: Node) -> None:
        """Keeps a node and its ancestors in the index until `release`, even if no tier holds them."""
        node.holders += 1

    def release(self, node: Node) -> None:
        """Undoes `retain`, and prunes the node if no tier has taken it meanwhile."""
        node.holders -= 1
        self.prune(node)

    def prune(self, node: Node) -> None:
        """Removes a node, and then its ancestors in turn, as long as they have no holder and no child."""
        while not node.holders and not node.children:
            if node.parent is None:
                if self._roots.get(node.key) is node:  # After a purge, the namespace may have a new root.
                    del self._roots[node.key]
                return
            siblings = node.parent.children
            del siblings[bisect_left(siblings, node.tokens, key=_tokens_of)]
            if node.chain:
                node.chain.pop()
                node.chain = None
            self.size -= 1
            self._on_removed(node, self.size)
            node = node.parent

    def detach(self, tenant: str | None) -> list[Node]:
        """Takes a tenant's trees, or all, out of reach of any match. Returns their nodes, parents first."""
        roots = [root for root in self._roots.values() if tenant in (None, root.namespace.tenant)]
        for root in roots:
            del self._roots[root.key]
        return list(_walk(roots))

    def __iter__(self) -> Iterator[Node]:
        return _walk(list(self._roots.values()))

    def _add_child(self, parent: Node, tokens: bytes) -> Node:
        node = Node(parent.namespace, parent, tokens)
        parent.children.insert(bisect_left(parent.children, tokens, key=_tokens_of), node)
        if len(tokens) == PACKED_PAGE_BYTES:
            chain = parent.chain
            node.chain = chain if chain and chain.pages[-1] is parent else Chain(node.depth)
            node.chain.append(node, tokens)
        self.size += 1
        return node


def _walk(stack: list[Node]) -> Iterator[Node]:
    """Yields these nodes and their descendants, parents first. It empties the list."""
    while stack:
        node = stack.pop()
        yield node
        stack += node.children


def _closest_child(parent: Node, tokens: bytes, is_usable: NodeFilter) -> tuple[Node | None, int]:
    """Returns the usable child that shares the most leading tokens with `tokens`, and how many it shares.

    The children are sorted, so that number only falls with the distance from where `tokens` would be inserted.
    """
    children = parent.children
    middle = bisect_left(children, tokens, key=_tokens_of)
    closest = None
    most_shared = 0
    for outwards in (range(middle, len(children)), range(middle - 1, -1, -1)):
        for position in outwards:
            shared = _count_shared_tokens(children[position].tokens, tokens)
            if shared <= most_shared:
                break
            if is_usable(children[position]):
                closest = children[position]
                most_shared = shared
    return closest, most_shared


def _count_shared_tokens(first: bytes, second: bytes) -> int:
    for offset, (first_byte, second_byte) in enumerate(zip(first, second, strict=False)):
        if first_byte != second_byte:
            return offset // TOKEN_BYTES
    return min(len(first), len(second)) // TOKEN_BYTES
