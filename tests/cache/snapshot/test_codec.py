"""These tests encode a snapshot, and decode it both as it was written and with damage."""

import random

import numpy as np
import pytest

from preheat.cache.snapshot.codec import Snapshot, SnapshotEncoder, decode
from preheat.cache.snapshot.header import DamagedSnapshot, PageRun, encode_header
from preheat.cache.snapshot.snapshot_generated import KvCacheEntry
from preheat.kv_layout import RowLayout
from preheat.utils.tokens import pack_tokens
from tests.support.pages import namespace_of

LAYOUT = RowLayout("f16", ((4, 6), (2, 1)))
ROWS = np.random.default_rng(0).integers(256, size=(21, LAYOUT.token_bytes), dtype=np.uint8)
RUN = PageRun(namespace_of("Müller & Co"), bytes(range(32)), token_start=48, tokens=pack_tokens(range(70_000, 70_021)))
SNAPSHOT = Snapshot(RUN, LAYOUT, [ROWS[:16], ROWS[16:]], last_hidden_states={3: b"abc", 21: b"defg"})
HEADER, BODY = map(bytes, SnapshotEncoder().encode(SNAPSHOT))
ENCODED = HEADER + BODY


def test_a_snapshot_decodes_to_what_was_encoded():
    decoded = decode(ENCODED)
    assert (decoded.run, decoded.layout, decoded.last_hidden_states) == (RUN, LAYOUT, SNAPSHOT.last_hidden_states)
    np.testing.assert_array_equal(decoded.rows[0], ROWS)


def test_an_encoded_snapshot_is_within_its_size_bound():
    assert len(ENCODED) <= SNAPSHOT.size_bound


def test_the_body_is_a_plain_flatbuffer_with_rows_by_layer():
    entry = KvCacheEntry.GetRootAs(BODY)
    assert (entry.SeqLen(), entry.Tokens(0), entry.TokenStart(), entry.FormatVersion()) == (21, 70_000, 48, 1)
    np.testing.assert_array_equal(entry.Layers(0).VDataAsNumpy(), ROWS[:, 4:10].ravel())


def test_a_snapshot_that_is_cut_or_changed_at_any_byte_counts_as_damaged():
    for offset in range(len(ENCODED)):
        flipped = bytearray(ENCODED)
        flipped[offset] ^= 1 << (offset % 8)
        for damaged in (ENCODED[:offset], bytes(flipped)):
            with pytest.raises(DamagedSnapshot):
                decode(damaged)


def test_a_malformed_body_under_a_right_checksum_is_refused_or_has_the_right_shape():
    rng = random.Random(0)
    refused = 0
    for _ in range(4000):
        body = bytearray(BODY)
        for _ in range(rng.randint(1, 4)):
            offset = rng.randrange(len(body) - 4)
            body[offset : offset + 4] = rng.choice([b"\0\0\0\0", b"\xff\xff\xff\x7f", b"\xff" * 4, rng.randbytes(4)])
        try:
            decoded = decode(encode_header(RUN, memoryview(body)) + body)
        except DamagedSnapshot:
            refused += 1
        else:
            assert (decoded.run, decoded.rows[0].shape) == (RUN, (21, decoded.layout.token_bytes))
    assert 1000 < refused < 4000
