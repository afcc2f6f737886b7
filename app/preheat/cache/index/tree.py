"""The prefix index: for each namespace, a tree with a node for each page.

    namespace ── 16 tokens ── 16 tokens ─┬─ 16 tokens ── 5 tokens      only a leaf can be a partial page
                                         └─ 9 tokens                   siblings may start alike

A node's tokens never change. It stays while a tier holds it, or one of its descendants.
"""

from bisect import bisect_left
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from operator import attrgetter

from preheat.cache.write_options import Retention
from preheat.identity import STATE_MARK, Key, Namespace, page_key
from preheat.kv_layout import PAGE_SIZE, pages_for
from preheat.utils.tokens import TOKEN_BYTES

PAGE_BYTES = PAGE_SIZE * TOKEN_BYTES
_TOKENS = attrgetter("tokens")


@dataclass(eq=False, slots=True)
class Use:
    """One request's use of a run of pages, as the eviction policy records it."""

    tenant: str
    time: float
    kind: int
    reuses: int
    pages: int
    was_last: bool
    """Whether the request's whole pages ended here."""
    returns: list[tuple[float, int]] = field(default_factory=list)
    """Each later request that took some of the pages over: after how long, and how many."""

    @property
    def waiting(self) -> int:
        return self.pages - sum(pages for _, pages in self.returns)


class Node:
    __slots__ = (
        "activations", "children", "depth", "holders", "key", "namespace", "parent", "pinned_until", "retention",
        "tokens", "use", "used",
    )  # fmt: skip

    def __init__(self, namespace: Namespace, parent: "Node | None", tokens: bytes) -> None:
        self.namespace = namespace
        self.parent = parent
        self.depth: int = parent.depth + 1 if parent else -1  # its place in a page table
        self.tokens = tokens
        self.key: Key = page_key(parent.key, tokens) if parent else namespace.key
        # Sorted by tokens, so that the closest to any tokens is next to where they would go.
        self.children: list[Node] = []
        self.holders = 0
        self.used = 0.0
        self.use: Use | None = None
        self.retention: Retention | None = None
        self.pinned_until = 0.0
        # The last activation of each prompt that ended in this page, by how many of its tokens it took.
        self.activations: dict[int, bytes] | None = None

    @property
    def width(self) -> int:
        return len(self.tokens) // TOKEN_BYTES

    @property
    def is_state(self) -> bool:
        return self.tokens.startswith(STATE_MARK)

    @property
    def kind(self) -> int:
        """Its class, for the eviction policy."""
        return self.use.kind if self.use else 0

    def keep_activations(self, activations: dict[int, bytes] | None) -> None:
        if activations:
            self.activations = activations | (self.activations or {})

    def extensions(self, tokens: bytes) -> Iterator["Node"]:
        """The children that start with these tokens, the shortest first."""
        for at in range(bisect_left(self.children, tokens, key=_TOKENS), len(self.children)):
            if not self.children[at].tokens.startswith(tokens):
                return
            yield self.children[at]

    def child(self, tokens: bytes) -> "Node | None":
        children = self.children
        at = bisect_left(children, tokens, key=_TOKENS) if len(children) > 1 else 0
        return children[at] if at < len(children) and children[at].tokens == tokens else None

    def shorter_siblings(self) -> list["Node"]:
        """The partial pages that this one extends."""
        if self.parent is None or len(self.parent.children) == 1:
            return []
        found = (self.parent.child(self.tokens[: width * TOKEN_BYTES]) for width in range(1, self.width))
        return [node for node in found if node]


Usable = Callable[[Node], bool]


@dataclass(frozen=True)
class Match:
    nodes: list[Node]
    """Whole pages. Of the last, only the tokens up to `length` may match."""
    length: int
    last_hidden_state: bytes | None = None
    """The last token's, if all the tokens matched and a prompt has ended there."""

    def tokens_to_skip(self, prompt_length: int) -> int:
        """Returns how many tokens need no computing. The last one must run, unless its activation is cached."""
        return self.length if self.last_hidden_state is not None else min(self.length, prompt_length - 1)

    def up_to(self, length: int) -> "Match":
        return self if length == self.length else Match(self.nodes[: pages_for(length)], length)


class PrefixIndex:
    def __init__(self, on_forget: Callable[[Node, int], None]) -> None:
        """`on_forget` hears of each page that leaves, and of how many are left."""
        self.size = 0
        self._on_forget = on_forget
        self._roots: dict[Key, Node] = {}

    def match(self, namespace: Namespace, tokens: bytes, usable: Usable, known: Sequence[Node] = ()) -> Match:
        """The longest prefix of `tokens` whose pages are all usable. It has `known`, and goes on after them."""
        parent = known[-1] if known else self._roots.get(namespace.key)
        if parent is None or not tokens:
            return Match([], 0)
        nodes = list(known)
        last_page = (len(tokens) - 1) // PAGE_BYTES * PAGE_BYTES
        for at in range(len(nodes) * PAGE_BYTES, last_page, PAGE_BYTES):
            page, children = tokens[at : at + PAGE_BYTES], parent.children
            node = children[0] if children and children[0].tokens == page else parent.child(page)  # most have one
            if node is None or not usable(node):
                break
            nodes.append(parent := node)

        at = len(nodes) * PAGE_BYTES
        rest = tokens[at : at + PAGE_BYTES]
        if at == last_page:
            for node in parent.extensions(rest):
                if usable(node) and (found := (node.activations or {}).get(len(rest) // TOKEN_BYTES)):
                    return Match([*nodes, node], len(tokens) // TOKEN_BYTES, found)
        node, shared = _closest_child(parent, rest, usable)
        return Match([*nodes, node] if node else nodes, len(nodes) * PAGE_SIZE + shared)

    def root(self, namespace: Namespace) -> Node:
        if namespace.key not in self._roots:
            self._roots[namespace.key] = Node(namespace, None, b"")
        return self._roots[namespace.key]

    def first_pages(self, namespace: Namespace) -> list[Node]:
        return self._roots[namespace.key].children if namespace.key in self._roots else []

    def add(self, parent: Node, tokens: bytes) -> Node:
        """The child with these tokens, made if need be. The caller has a tier hold it."""
        node = parent.child(tokens)
        if node is None:
            node = Node(parent.namespace, parent, tokens)
            parent.children.insert(bisect_left(parent.children, tokens, key=_TOKENS), node)
            self.size += 1
        return node

    def prune(self, node: Node) -> None:
        """Forget a node, and then its ancestors, while no tier holds them and nothing hangs below."""
        while not node.holders and not node.children:
            if node.parent is None:
                if self._roots.get(node.key) is node:
                    del self._roots[node.key]
                return
            siblings = node.parent.children
            del siblings[bisect_left(siblings, node.tokens, key=_TOKENS)]
            self.size -= 1
            self._on_forget(node, self.size)
            node = node.parent

    def detach(self, tenant: str | None) -> list[Node]:
        """Put a tenant's nodes, or all, beyond any match. Returns them, parents first."""
        roots = [root for root in self._roots.values() if tenant in (None, root.namespace.tenant)]
        for root in roots:
            del self._roots[root.key]
        return list(_descend(roots))

    def __iter__(self) -> Iterator[Node]:
        return _descend(list(self._roots.values()))


def _descend(stack: list[Node]) -> Iterator[Node]:
    while stack:
        yield (node := stack.pop())
        stack += node.children


def _closest_child(parent: Node, tokens: bytes, usable: Usable) -> tuple[Node | None, int]:
    children = parent.children
    middle = bisect_left(children, tokens, key=_TOKENS)
    best: tuple[Node | None, int] = (None, 0)
    for outwards in (range(middle, len(children)), range(middle - 1, -1, -1)):
        for at in outwards:
            shared = _shared_tokens(children[at].tokens, tokens)
            if shared <= best[1]:
                break
            if usable(children[at]):
                best = (children[at], shared)
    return best


def _shared_tokens(a: bytes, b: bytes) -> int:
    differs = (at for at, (x, y) in enumerate(zip(a, b, strict=False)) if x != y)
    return next(differs, min(len(a), len(b))) // TOKEN_BYTES
