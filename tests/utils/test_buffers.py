"""Tests when the buffer pool lends memory again."""

import numpy as np

from preheat.utils.buffers import BufferPool
from preheat.utils.units import MIB


def test_a_buffer_is_lent_again_only_once_every_view_of_it_has_gone():
    pool = BufferPool(max_idle=2)
    view = np.frombuffer(pool.take(3 * MIB)[16:], np.uint8).reshape(16, -1)[:1]
    view[0, :8] = list(b"the same")
    other = np.frombuffer(pool.take(3 * MIB), np.uint8)
    assert not np.shares_memory(view, other)
    del view
    assert bytes(pool.take(3 * MIB)[16:24]) == b"the same"
