"""Version 4, which CI's llama-server does not write.

The llama-server in llama-cpp-python 0.3.38's source saved these from the tiny llama, with `-np 2` and flash
attention on and off: tokens 40 to 60 in slot 1, and the same cut back to 18 in slot 0.
"""

import random
from contextlib import suppress

import numpy as np
import pytest

from preheat.backends.llamacpp.slot_file import UnknownSlotFile, parse_slot_file
from preheat.backends.llamacpp.slot_writer import SlotWriter
from tests.support.models import FIXTURES

pytestmark = pytest.mark.parametrize("kind", ["rows", "transposed"])


def saved(kind, length):
    return np.fromfile(FIXTURES / "slots-v4" / f"{kind}-{length}.slot", np.uint8)


def test_a_file_is_rebuilt_byte_for_byte(kind):
    state = parse_slot_file(saved(kind, 18))
    assert (state.format.version, state.tokens) == (4, list(range(40, 58)))
    assert state.format.layout.layers == ((128, 128), (128, 128))
    writer = SlotWriter(state.format, state.tokens, state.state.size)
    rebuilt = np.zeros(writer.size, np.uint8)
    writer.write_all(rebuilt, state.rows(slice(None)), state.state)
    assert rebuilt.tobytes() == saved(kind, 18).tobytes()


def test_a_prefix_cut_from_another_slot_has_the_same_rows(kind):
    long, short = parse_slot_file(saved(kind, 21)), parse_slot_file(saved(kind, 18))
    assert long.format == short.format
    np.testing.assert_array_equal(long.rows(slice(17)), short.rows(slice(17)))  # the 18th was computed again


def test_cells_out_of_order_are_sorted_by_position(kind):
    data = saved(kind, 18)
    rows = parse_slot_file(data).rows(slice(None))
    positions = data[12 + 4 * 22 + 8 :][: 18 * 12].view("<i4")[::3]
    positions[:] = positions[::-1].copy()
    np.testing.assert_array_equal(parse_slot_file(data).rows(slice(None)), rows[::-1])


def test_anything_else_is_refused_and_never_misread(kind):
    data, chance = saved(kind, 18), random.Random(0)
    assert parse_slot_file(np.append(data, data[:8])).format.needs_checkpoints
    for length in range(0, len(data), 7):
        with pytest.raises(UnknownSlotFile):
            parse_slot_file(data[:length])
    for _ in range(2000):
        changed = data.copy()
        changed[chance.randrange(400)] = chance.randrange(256)
        with suppress(UnknownSlotFile):
            assert parse_slot_file(changed).rows(slice(None)).shape == (18, 512)
