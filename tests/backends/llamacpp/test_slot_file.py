"""Tests reading and writing slot files of version 4, which CI's llama-server does not write.

The llama-server in llama-cpp-python 0.3.38's source saved the fixtures from the tiny llama, with `-np 2`, and with
flash attention on ("rows") and off ("transposed"). They hold tokens 40 to 60 in slot 1, and the same cut back to 18
tokens in slot 0.
"""

import random
from contextlib import suppress

import numpy as np
import pytest

from preheat.backends.llamacpp.slot_file.parser import UnknownSlotFile, parse_slot_file
from preheat.backends.llamacpp.slot_file.writer import SlotWriter
from tests.support.models import FIXTURES

pytestmark = pytest.mark.parametrize("kind", ["rows", "transposed"])


def slot_file(kind, length):
    """Returns the bytes of the fixture that holds `length` tokens."""
    return np.fromfile(FIXTURES / "slots-v4" / f"{kind}-{length}.slot", np.uint8)


def test_a_file_is_rebuilt_byte_for_byte(kind):
    saved = parse_slot_file(slot_file(kind, 18))
    assert (saved.format.version, saved.tokens) == (4, list(range(40, 58)))
    assert saved.format.layout.layers == ((128, 128), (128, 128))
    writer = SlotWriter(saved.format, saved.tokens, saved.state.size)
    rebuilt = np.zeros(writer.size, np.uint8)
    writer.write_all(rebuilt, saved.rows(slice(None)), saved.state)
    assert rebuilt.tobytes() == slot_file(kind, 18).tobytes()


def test_a_prefix_cut_from_another_slot_has_the_same_rows(kind):
    long, short = parse_slot_file(slot_file(kind, 21)), parse_slot_file(slot_file(kind, 18))
    assert long.format == short.format
    np.testing.assert_array_equal(long.rows(slice(17)), short.rows(slice(17)))  # the 18th was computed again


def test_cells_out_of_order_are_sorted_by_position(kind):
    data = slot_file(kind, 18)
    rows = parse_slot_file(data).rows(slice(None))
    cells_start = 4 * (3 + 22 + 2)  # after the header, the wrapped tokens, and the counts of streams and cells
    cells = data[cells_start : cells_start + 18 * 12].view("<i4").reshape(18, 3)
    positions = cells[:, 0]
    positions[:] = positions[::-1].copy()
    np.testing.assert_array_equal(parse_slot_file(data).rows(slice(None)), rows[::-1])


def test_bytes_after_the_attention_section_are_taken_for_a_recurrent_state(kind):
    data = slot_file(kind, 18)
    assert parse_slot_file(np.append(data, data[:8])).format.needs_checkpoints


def test_a_truncated_file_is_refused(kind):
    data = slot_file(kind, 18)
    for length in range(0, len(data), 7):
        with pytest.raises(UnknownSlotFile):
            parse_slot_file(data[:length])


def test_a_file_with_a_changed_byte_is_refused_or_keeps_its_shape(kind):
    data = slot_file(kind, 18)
    rng = random.Random(0)
    for _ in range(2000):
        changed = data.copy()
        changed[rng.randrange(400)] = rng.randrange(256)
        with suppress(UnknownSlotFile):
            assert parse_slot_file(changed).rows(slice(None)).shape == (18, 512)
