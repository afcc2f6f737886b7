"""These tests grow and prune random trees, and check what works a chain at a time against a page-by-page answer."""

import random
from collections import Counter

import pytest

from preheat.cache.eviction.protection import Protection
from preheat.cache.index.tree import PrefixIndex
from preheat.kv_layout import PAGE_SIZE
from preheat.utils.tokens import common_prefix, pack_tokens, unpack_tokens
from tests.support.pages import namespace_of

NAMESPACE = namespace_of("a")


def tokens_of(path):
    return unpack_tokens(b"".join(node.tokens for node in path))


def branch_off(rng, paths):
    """Returns the start of one of these paths, or nothing, and then up to 12 pages of new tokens."""
    earlier = tokens_of(rng.choice(paths)) if paths else []
    shared = rng.choice([len(earlier), rng.randint(0, len(earlier))])
    return earlier[:shared] + rng.choices(range(2), k=rng.randint(1, 12 * PAGE_SIZE))


def add_path(index, tokens):
    path = index.add_pages(index.root(NAMESPACE), pack_tokens(tokens))
    index.retain(path[-1])
    return path


@pytest.mark.parametrize("seed", range(4))
def test_the_match_is_the_longest_as_chains_grow_branch_and_shrink(seed):
    rng = random.Random(seed)
    index = PrefixIndex(lambda node, size: None)
    paths = []
    for _ in range(200):
        tokens = branch_off(rng, paths)
        longest = max((common_prefix(tokens, tokens_of(path)) for path in paths), default=0)
        match = index.match(NAMESPACE, pack_tokens(tokens), lambda node: True)
        assert match.length == longest
        assert tokens_of(match.nodes)[:longest] == tokens[:longest]

        paths.append(add_path(index, tokens))
        assert tokens_of(paths[-1]) == tokens
        if len(paths) > 8:
            index.release(paths.pop(rng.randrange(len(paths)))[-1])
        assert index.size == len({node for path in paths for node in path})


@pytest.mark.parametrize("seed", range(4))
def test_a_page_is_protected_for_as_long_as_any_prefix_with_it_is(seed):
    rng = random.Random(seed)
    index = PrefixIndex(lambda node, size: None)
    paths = []
    for _ in range(12):
        paths.append(add_path(index, branch_off(rng, paths)))
    protection = Protection()
    prefixes = []
    counts = Counter()
    for _ in range(200):
        protected_before = len(counts)
        if prefixes and rng.random() < len(prefixes) / 8:
            prefix = prefixes.pop(rng.randrange(len(prefixes)))
            counts -= Counter(prefix)
            assert protection.remove(prefix[-1]) == protected_before - len(counts)
        else:
            path = rng.choice(paths)
            prefix = path[: rng.randint(1, len(path))]
            prefixes.append(prefix)
            counts += Counter(prefix)
            assert protection.add(prefix[-1]) == len(counts) - protected_before
        assert {node for node in index if node in protection} == set(counts)
