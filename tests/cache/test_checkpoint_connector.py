"""Tests what the checkpoint connector loads while another request is storing."""

import numpy as np

from preheat.cache import CheckpointConnector, CostModel, PrefixCache, WriteContext, WriteOptions
from preheat.cache.connectors.writing import TierWriter
from preheat.cache.context import CacheContext
from preheat.cache.tiers.ram import RamTier
from preheat.kv_layout import Chunks
from preheat.utils.units import MIB
from tests.support.pages import LAYOUT, namespace_of, pages


def test_a_checkpoint_that_is_still_being_written_gives_way_to_the_one_before_it(monkeypatch):
    context = CacheContext()
    cache = PrefixCache(context, [RamTier(context, MIB)])
    connector, namespace, tokens = CheckpointConnector(cache, LAYOUT, CostModel()), namespace_of("a"), pages(4, 1)
    rows = np.zeros((len(tokens), LAYOUT.token_bytes), np.uint8)
    states = {position: Chunks([np.full(100, position, np.uint8)]) for position in (32, 64)}
    loaded = []

    def load():
        if plan := connector.plan(namespace, tokens, held=None):
            state = plan.run(lambda _position, _rows: None).state
            loaded.append((plan.length, b"".join(state.arrays)))

    write = TierWriter.write
    monkeypatch.setattr(TierWriter, "write", lambda *arguments: load() or write(*arguments))
    write_context = WriteContext(namespace, WriteOptions(), cache.purge_token("a"))
    connector.store_with_checkpoints(write_context, tokens, rows.__getitem__, states)
    load()
    assert loaded == [(32, bytes([32] * 100)), (64, bytes([64] * 100))]
