"""The `EncoderConnector` caches cross-attention KV, which depends on an encoder's whole input and never grows."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from preheat.cache.connectors.paged import PagedConnector
from preheat.cache.connectors.writing import WriteContext
from preheat.cache.index.labels import EncoderLabel
from preheat.cache.prefix_cache import PrefixCache
from preheat.cache.tiers.cost_model import CostModel
from preheat.identity import Namespace
from preheat.kv_layout import PAGE_SIZE, RowLayout, Rows
from preheat.utils.units import GIB

_MAX_STATE_BYTES = 1 * GIB
"""Larger state is not stored, since it must fit in one snapshot, and a FlatBuffer ends at 2 GiB."""


class LoadedEncoderKV(NamedTuple):
    """This is the cross-attention KV of one input, and the tier that it came from."""

    size: int
    planes: list[Rows]
    """These are each layer's keys and then its values. Each array is flat, and padded with zeros at its end."""
    tier: str


class EncoderConnector:
    """This connector stores the state of each input as one page, under an `EncoderLabel` with the input's hash."""

    def __init__(self, cache: PrefixCache, layout_for: Callable[[int], RowLayout]) -> None:
        """`layout_for` returns the layout of state of a given size. The caller chooses the unit, such as frames."""
        self._cache = cache
        self._layout_for = layout_for

    @staticmethod
    def label_start(digest: bytes) -> list[int]:
        """Returns the tokens under which the input with this hash is looked up, as `Cache.discover` needs them."""
        return EncoderLabel.leading_tokens(digest)

    def fetch(self, namespace: Namespace, digest: bytes) -> LoadedEncoderKV | None:
        """Loads the state of the input with this hash, if any tier has it."""
        label_start = self.label_start(digest)
        match = self._cache.match(namespace, label_start)
        if match.length < len(label_start):
            return None
        label = EncoderLabel.unpack(match.nodes[0].tokens)
        layout = self._layout_for(label.size)
        loaded = PagedConnector(self._cache, layout, CostModel()).fetch(namespace, label.as_tokens(), held=None)
        if loaded is None:
            return None
        planes = [loaded.rows[:, columns].ravel() for columns in layout.columns]
        return LoadedEncoderKV(label.size, planes, tier=next(iter(loaded.hits)))

    def store(self, write_context: WriteContext, digest: bytes, size: int, planes: Sequence[Rows]) -> None:
        """Records a use of the input with this hash, and writes its state to the tiers that lack it."""
        layout = self._layout_for(size)
        if layout.token_bytes * PAGE_SIZE <= _MAX_STATE_BYTES:
            connector = PagedConnector(self._cache, layout, CostModel())
            connector.store(write_context, EncoderLabel(digest, size).as_tokens(), lambda _: _as_page(planes, layout))


def _as_page(planes: Sequence[Rows], layout: RowLayout) -> Rows:
    """Pads each flat plane to fill its columns of a page's 16 rows, and returns that page."""
    blocks = []
    for plane, columns in zip(planes, layout.columns, strict=True):
        padding = (columns.stop - columns.start) * PAGE_SIZE - plane.size
        blocks.append(np.pad(plane, (0, padding)).reshape(PAGE_SIZE, -1))
    return np.concatenate(blocks, axis=1)
