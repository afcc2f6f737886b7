"""These tests spell out the bytes of each kind of label, which are a stored format."""

import struct

from blake3 import blake3

from preheat.cache.index.labels import EncoderLabel, PartLabel, SmallCheckpointLabel, WholeSlotLabel
from preheat.utils.tokens import pack_tokens

MARK = 0xFFFFFFFF
PROMPT = pack_tokens(range(100, 140))
DIGEST_TOKENS = list(range(1, 9))
DIGEST = pack_tokens(DIGEST_TOKENS)


def test_a_small_checkpoints_label_is_its_tail_between_marks():
    label = SmallCheckpointLabel.for_position(PROMPT, 35)
    assert label.pack() == pack_tokens([MARK, 132, 133, 134, *[MARK] * 12])
    assert SmallCheckpointLabel.unpack(label.pack()).tail_length == 3
    assert not PartLabel.is_part(label.pack())


def test_a_parts_label_has_two_marks_and_then_its_fields():
    first, last = PartLabel.for_all_parts(PROMPT, 35, b"c" * 16, total_bytes=1500, part_bytes=1000)
    tail_digest = blake3(pack_tokens([132, 133, 134])).digest(16)
    expected = pack_tokens([MARK, MARK - 1, 3]) + tail_digest + b"c" * 16 + struct.pack("<QQI", 1500, 1000, 1)
    assert last.pack() == expected
    assert PartLabel.unpack(expected) == last
    assert [(part.start, part.size) for part in (first, last)] == [(0, 1000), (1000, 500)]


def test_an_encoders_label_is_the_inputs_hash_the_size_and_zeros():
    tokens = [*DIGEST_TOKENS, 1500, *[0] * 7]
    assert EncoderLabel(DIGEST, 1500).as_tokens() == tokens
    assert EncoderLabel.unpack(pack_tokens(tokens)) == (DIGEST, 1500)


def test_a_whole_slots_label_is_the_length_the_size_zeros_and_the_tokens_hash():
    tokens = [40, 9000, *[0] * 6, *DIGEST_TOKENS]
    assert WholeSlotLabel(40, 9000, DIGEST).as_tokens() == tokens
    assert WholeSlotLabel.unpack(pack_tokens(tokens)) == (40, 9000, DIGEST)
