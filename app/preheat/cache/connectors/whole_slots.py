"""The `WholeSlotReader` reads the whole llama.cpp slots that release 0.1.0 stored for models that need checkpoints."""

from collections import Counter
from collections.abc import Sequence

from blake3 import blake3

from preheat.cache.connectors.paged import LoadedPages, PagedConnector
from preheat.cache.index.labels import WholeSlotLabel
from preheat.cache.index.lookup import LookupResult
from preheat.cache.prefix_cache import PrefixCache
from preheat.cache.tiers.cost_model import CostModel
from preheat.identity import Namespace
from preheat.utils.tokens import TOKEN_BYTES, pack_tokens


class WholeSlotReader:
    """Each slot file is one page under a `WholeSlotLabel`. Nothing writes this format any more."""

    def __init__(self, cache: PrefixCache, cost_model: CostModel) -> None:
        self._cache = cache
        self._cost_model = cost_model

    def find(self, namespace: Namespace, tokens: Sequence[int]) -> LookupResult:
        """Reports the longest stored slot that leaves the engine at least the prompt's last token to compute."""
        labels = self._labels_along(namespace, tokens[:-1])
        if not labels:
            return LookupResult()
        longest = labels[0]
        tier_names = self._cache.find(namespace, longest.as_tokens()).tokens_by_tier
        return LookupResult(dict.fromkeys(tier_names, longest.length), longest.length)

    def fetch(self, namespace: Namespace, tokens: Sequence[int], held: int) -> LoadedPages | None:
        """Returns the slot file of the longest prefix as flat bytes, if that beats computing on from `held` tokens."""
        for label in self._labels_along(namespace, tokens):
            if label.length <= held or not self._cost_model.favour_loading(label.file_bytes, label.length - held):
                return None
            connector = PagedConnector(self._cache, label.layout, self._cost_model)
            if loaded := connector.fetch(namespace, label.as_tokens(), held=None):
                tier_name = next(iter(loaded.hits))
                return LoadedPages(loaded.rows.reshape(-1)[: label.file_bytes], Counter({tier_name: label.length}))
        return None

    def _labels_along(self, namespace: Namespace, tokens: Sequence[int]) -> list[WholeSlotLabel]:
        """Returns the labels of the stored slots that are prefixes of `tokens`, the longest first."""
        context = self._cache.context
        with context.lock:
            nodes = list(filter(context.usable_filter(), context.index.first_pages(namespace)))
        if not nodes:
            return []
        packed = pack_tokens(tokens)
        hasher = blake3()
        hashed_tokens = 0
        matching = []
        # With the shortest first, one pass of the hash over the prompt serves every label.
        for label in sorted(WholeSlotLabel.unpack(node.tokens) for node in nodes):
            if label.length <= len(tokens):
                hasher.update(packed[hashed_tokens * TOKEN_BYTES : label.length * TOKEN_BYTES])
                hashed_tokens = label.length
                if hasher.digest() == label.tokens_digest:
                    matching.append(label)
        return matching[::-1]
