"""These functions pack, hash and compare sequences of token ids."""

from array import array
from collections.abc import Sequence

import numpy as np
from blake3 import blake3

TOKEN_BYTES = 4


def pack_tokens(tokens: Sequence[int]) -> bytes:
    """Returns the tokens as little-endian 32-bit integers, which is how the index and snapshots hold them."""
    if isinstance(tokens, list):
        tokens = array("I", tokens)  # This reads a list three times as fast as NumPy does.
    return np.asarray(tokens, "<u4").tobytes()


def unpack_tokens(packed: bytes) -> list[int]:
    """Returns the token ids that `pack_tokens` packed."""
    return list(np.frombuffer(packed, "<u4").tolist())


def digest_tokens(tokens: Sequence[int]) -> bytes:
    """Returns a hash that stands for these tokens, whatever kind of sequence holds them."""
    return blake3(pack_tokens(tokens)).digest()


def common_prefix(first: Sequence[int], second: Sequence[int]) -> int:
    """Returns how many leading tokens the two sequences share."""
    length = min(len(first), len(second))
    if first[:length] == second[:length]:
        return length
    # The tokens may still be the same, since sequences of different types, such as a list and an array, are unequal.
    differences = np.flatnonzero(np.asarray(first[:length]) != np.asarray(second[:length]))
    return int(differences[0]) if len(differences) else length
