"""Builds a GGUF model's identity: all that decides the bytes of the KV that llama-server computes for it.

The identity is hashed into every namespace. So a change to any string here orphans the snapshots that are stored.
"""

import json
from itertools import pairwise

from preheat.backends.llamacpp.model.gguf import ModelFacts
from preheat.backends.llamacpp.server.flags import SLOTS, UNIFIED, Flags, with_files_hashed
from preheat.backends.llamacpp.slot_file.format import SlotFormat
from preheat.identity import ModelIdentity

_LAYOUT_VERSION = 2

# These describe release 0.1.0, whose snapshots are still read.
_FIRST_RELEASE_LAYOUT_VERSION = 1
_FIRST_RELEASE_SLOTS = 4
_FIRST_RELEASE_CONTEXT = 8192
_FIRST_RELEASE_CONTEXT_FLAGS = ("-c", "--ctx-size")
_FIRST_RELEASE_IGNORED = (*SLOTS, "-c", "--ctx-size", "-t", "--threads", "-tb", "--threads-batch", "--threads-http")


def model_identity(
    fingerprint: bytes,
    build: str,
    slot_format: SlotFormat | None,
    flags: Flags,
    *,
    is_long_rope: bool,
    slot_count: int | None,
) -> ModelIdentity:
    """Returns the identity of the weights with this `fingerprint`, on one build of llama-server with these flags.

    The build is in it because builds have changed what a row means, with no sign in the slot file. `slot_count` is
    given only for a state that preheat cannot fit to another number of slots.
    """
    settings: dict[str, object] = {
        "build": build,
        "planes": _plane_headers(slot_format) if slot_format else None,
        "flags": flags.state_settings(),
    }
    if is_long_rope:
        settings["long_rope"] = True
    if slot_count is not None:
        settings["slots"] = slot_count
    return ModelIdentity(fingerprint, _LAYOUT_VERSION, "ggml", range(0), json.dumps(settings))


def uses_long_rope(facts: ModelFacts, context: int) -> bool:
    """Says whether a LongRoPE model uses its long factors with this context, which changes every key."""
    return facts.long_rope_after is not None and context > facts.long_rope_after


def first_release_identity(
    fingerprint: bytes,
    build: str,
    slot_format: SlotFormat,
    flags: Flags,
    facts: ModelFacts,
    context: int,
    *,
    stored_whole: bool,
) -> ModelIdentity | None:
    """Returns the identity that release 0.1.0 had under these flags, or None if it rotated its keys differently.

    `stored_whole` says that the release could not cut this model's slots into pages.
    """
    following_word = dict(pairwise(word.replace("_", "-") for word in flags.words))
    slots_value = next((following_word[flag] for flag in SLOTS if flag in following_word), "")
    former_slots = int(slots_value) if slots_value.isdigit() else _FIRST_RELEASE_SLOTS
    former_context = context
    if not any(flag in following_word for flag in _FIRST_RELEASE_CONTEXT_FLAGS):
        is_unified = flags.has(*UNIFIED) or slots_value == "-1"  # then each slot may use the context of them all
        default_context = _FIRST_RELEASE_CONTEXT * former_slots if is_unified else _FIRST_RELEASE_CONTEXT
        former_context = min(facts.context or _FIRST_RELEASE_CONTEXT, default_context)
    if uses_long_rope(facts, former_context) != uses_long_rope(facts, context):
        return None

    # The release counted every word but the ignored flags and their values.
    counted_words = [
        word
        for previous, word in pairwise(["", *flags.words])
        if word not in _FIRST_RELEASE_IGNORED and previous not in _FIRST_RELEASE_IGNORED
    ]
    layout = former_slots if stored_whole else _plane_headers(slot_format)
    settings = json.dumps([build, former_context, layout, with_files_hashed(counted_words)])
    kind = "whole snapshots" if stored_whole else "pages"
    return ModelIdentity(fingerprint, _FIRST_RELEASE_LAYOUT_VERSION, kind, range(0), settings)


def _plane_headers(slot_format: SlotFormat) -> list[str]:
    """Returns each plane's header in hex. A header gives the type and the size of one layer's keys or values."""
    return [plane.header.hex() for plane in slot_format.planes]
