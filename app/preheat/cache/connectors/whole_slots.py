"""Reads the whole llama.cpp slots that release 0.1.0 stored for hybrid and sliding-window models.

Each is one first page of its namespace, whose 16 "tokens" are a label: the prefix's length, the slot file's size, six
zeros, and the hash of the prefix's tokens.
"""

from collections.abc import Sequence

import numpy as np
from blake3 import blake3

from preheat.cache.connectors.paged import LoadedPages, PagedConnector
from preheat.cache.index.lookup import LookupResult
from preheat.cache.prefix_cache import PrefixCache
from preheat.cache.tiers.read_ahead import CostModel
from preheat.identity import Namespace
from preheat.kv_layout import OPAQUE, PAGE_SIZE, RowLayout
from preheat.utils.tokens import TOKEN_BYTES, pack_tokens


class WholeSlotReader:
    def __init__(self, cache: PrefixCache, cost_model: CostModel) -> None:
        self._cache = cache
        self._cost_model = cost_model

    def find(self, namespace: Namespace, tokens: Sequence[int]) -> LookupResult:
        for label in self._labels(namespace, tokens[:-1]):
            return LookupResult(dict.fromkeys(self._cache.find(namespace, label).tokens_by_tier, label[0]), label[0])
        return LookupResult()

    def fetch(self, namespace: Namespace, tokens: Sequence[int], held: int) -> LoadedPages | None:
        """Returns the slot file of the longest prefix of `tokens`, as flat bytes, if loading it beats computing."""
        for label in self._labels(namespace, tokens):
            length, size = label[:2]
            if length <= held or not self._cost_model.favour_loading(size, length - held):
                return None
            layout = RowLayout(OPAQUE, ((-(-size // PAGE_SIZE), 0),))
            if found := PagedConnector(self._cache, layout, self._cost_model).fetch(namespace, label, None):
                found.hits[next(iter(found.hits))] = length
                return LoadedPages(found.rows.reshape(-1)[:size], found.hits)
        return None

    def _labels(self, namespace: Namespace, tokens: Sequence[int]) -> list[list[int]]:
        """Returns the labels of the snapshots that `tokens` start with, the longest first."""
        context = self._cache.context
        with context.lock:
            nodes = list(filter(context.fresh(), context.index.first_pages(namespace)))
        if not nodes:
            return []
        labels = sorted(np.frombuffer(node.tokens, "<u4").tolist() for node in nodes)
        packed, hasher, hashed, found = pack_tokens(tokens), blake3(), 0, []
        for label in labels:
            if label[0] <= len(tokens):
                hasher.update(packed[hashed * TOKEN_BYTES : label[0] * TOKEN_BYTES])
                hashed = label[0]
                if hasher.digest() == pack_tokens(label[8:]):
                    found.append(label)
        return found[::-1]
