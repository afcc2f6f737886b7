"""What decides the bytes that llama-server computes. Stored snapshots depend on every string here."""

import json
from itertools import pairwise

from preheat.backends.llamacpp.flags import SLOTS, UNIFIED, Flags, with_files_hashed
from preheat.backends.llamacpp.gguf import ModelFacts
from preheat.backends.llamacpp.slot_file import SlotFormat
from preheat.identity import ModelIdentity

_LAYOUT_VERSION = 2

_FIRST_RELEASE_SLOTS, _FIRST_RELEASE_CONTEXT = 4, 8192
_FIRST_RELEASE_CONTEXT_FLAGS = ("-c", "--ctx-size")
_FIRST_RELEASE_IGNORED = (*SLOTS, "-c", "--ctx-size", "-t", "--threads", "-tb", "--threads-batch", "--threads-http")


def model_identity(
    fingerprint: bytes, build: str, format_: SlotFormat | None, flags: Flags, *, is_long_rope: bool, slots: int | None
) -> ModelIdentity:
    """The build is in it because builds have changed what a row means, with no sign in the file.

    `slots` is given only for a state that preheat cannot fit to another number of them.
    """
    settings: dict[str, object] = {
        "build": build,
        "planes": [plane.head.hex() for plane in format_.planes] if format_ else None,
        "flags": flags.state_settings(),
    }
    if is_long_rope:
        settings["long_rope"] = True
    if slots is not None:
        settings["slots"] = slots
    return ModelIdentity(fingerprint, _LAYOUT_VERSION, "ggml", range(0), json.dumps(settings))


def uses_long_rope(facts: ModelFacts, context: int) -> bool:
    return facts.long_rope_after is not None and context > facts.long_rope_after


def first_release_identity(
    fingerprint: bytes, build: str, format_: SlotFormat, flags: Flags, facts: ModelFacts, context: int, *, whole: bool
) -> ModelIdentity | None:
    """Returns the identity that release 0.1.0 had under these flags, unless its keys were rotated differently.

    `whole` says that it could not cut this model's slots into pages.
    """
    given = dict(pairwise(word.replace("_", "-") for word in flags.words))
    slot_count = next((given[flag] for flag in SLOTS if flag in given), "")
    slots = int(slot_count) if slot_count.isdigit() else _FIRST_RELEASE_SLOTS
    its_context = context
    if not any(flag in given for flag in _FIRST_RELEASE_CONTEXT_FLAGS):
        trained = facts.context or _FIRST_RELEASE_CONTEXT
        is_unified = flags.has(*UNIFIED) or slot_count == "-1"
        its_context = min(trained, _FIRST_RELEASE_CONTEXT * (slots if is_unified else 1))
    if uses_long_rope(facts, its_context) != uses_long_rope(facts, context):
        return None
    counted = [
        word
        for before, word in pairwise(["", *flags.words])
        if word not in _FIRST_RELEASE_IGNORED and before not in _FIRST_RELEASE_IGNORED
    ]
    layout = slots if whole else [plane.head.hex() for plane in format_.planes]
    settings = json.dumps([build, its_context, layout, with_files_hashed(counted)])
    return ModelIdentity(fingerprint, 1, "whole snapshots" if whole else "pages", range(0), settings)
