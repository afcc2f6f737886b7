import random

import numpy as np
import pytest

from preheat.cache.snapshot.codec import Snapshot, SnapshotEncoder, decode
from preheat.cache.snapshot.header import DamagedSnapshot, PageRun, encode_header
from preheat.cache.snapshot.snapshot_generated import KvCacheEntry
from preheat.kv_layout import RowLayout
from preheat.utils.tokens import pack_tokens
from tests.support.pages import namespace

ROWS = np.random.default_rng(0).integers(256, size=(21, 13), dtype=np.uint8)
RUN = PageRun(namespace("Müller & Co"), bytes(range(32)), 48, pack_tokens(range(70_000, 70_021)))
SNAPSHOT = Snapshot(RUN, RowLayout("f16", ((4, 6), (2, 1))), [ROWS[:16], ROWS[16:]], {3: b"abc", 21: b"defg"})
HEADER, BODY = map(bytes, SnapshotEncoder().encode(SNAPSHOT))


def test_a_snapshot_comes_back_as_it_was():
    decoded = decode(HEADER + BODY)
    assert (decoded.run, decoded.layout, decoded.last_hidden_states) == (
        RUN,
        SNAPSHOT.layout,
        SNAPSHOT.last_hidden_states,
    )
    np.testing.assert_array_equal(decoded.rows[0], ROWS)
    assert len(HEADER + BODY) <= SNAPSHOT.size_bound


def test_the_body_is_a_plain_flatbuffer_with_rows_by_layer():
    entry = KvCacheEntry.GetRootAs(BODY)
    assert (entry.SeqLen(), entry.Tokens(0), entry.TokenStart(), entry.FormatVersion()) == (21, 70_000, 48, 1)
    np.testing.assert_array_equal(entry.Layers(0).VDataAsNumpy(), ROWS[:, 4:10].ravel())


def test_any_changed_or_missing_byte_is_noticed():
    data = HEADER + BODY
    for at in range(len(data)):
        for changed in (data[:at], data[:at] + bytes([data[at] ^ 1 << at % 8]) + data[at + 1 :]):
            with pytest.raises(DamagedSnapshot):
                decode(changed)


def test_the_reader_survives_a_malformed_body_under_a_right_checksum():
    chance, refused = random.Random(0), 0
    for _ in range(4000):
        body = bytearray(BODY)
        for _ in range(chance.randint(1, 4)):
            at = chance.randrange(len(body) - 4)
            body[at : at + 4] = chance.choice([b"\0\0\0\0", b"\xff\xff\xff\x7f", b"\xff" * 4, chance.randbytes(4)])
        try:
            decoded = decode(encode_header(RUN, memoryview(body)) + body)
        except DamagedSnapshot:
            refused += 1
        else:
            assert (decoded.run, decoded.rows[0].shape) == (RUN, (21, decoded.layout.token_bytes))
    assert 1000 < refused < 4000
