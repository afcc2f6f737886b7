"""Compares every family's logits with those of transformers, on each device."""

import pytest

from preheat.devices import open_device
from tests.support.engine import EngineRig, Reference
from tests.support.models import CHECKPOINTED, FAMILIES

pytestmark = pytest.mark.parametrize("family", FAMILIES)


@pytest.mark.parametrize("max_batch_tokens", [256, 23])
def test_cold_prefill_and_decode_give_the_reference_logits(family, device, max_batch_tokens):
    reference = Reference(family)
    rig = EngineRig(family, device, max_batch_tokens=max_batch_tokens)
    sequence = reference.submit(rig, 127, reply=24)
    rig.run()
    reference.check(sequence)
    assert sequence.prefilled.usage.cached == 0


def test_cached_prefixes_give_the_reference_logits(family, device):
    reference = Reference(family)
    rig = EngineRig(family, device)
    rig.answer([*reference.tokens[:41], 7, 7, 7])
    # The prompts are a branch inside a page, its exact repeat, an extension through the reply, and twice a prefix.
    # A hybrid model has no checkpoint at a branch until it has seen it.
    hits = [0, 127, 135, 41, 64] if family in CHECKPOINTED else [41, 127, 135, 63, 64]
    for prompt, reply, cached in zip([127, 127, 140, 64, 64], [5, 9, 3, 1, 1], hits, strict=True):
        sequence = reference.submit(rig, prompt, reply)
        rig.run()
        reference.check(sequence)
        assert sequence.prefilled.usage.cached == cached


def test_a_batch_of_prefills_and_decodes_gives_the_reference_logits(family, device):
    reference = Reference(family)
    rig = EngineRig(family, device, pages=256)
    decoding = [reference.submit(rig, length, reply=12, tenant=f"d{length}") for length in (127, 128, 129)]
    rig.engine.step()
    lengths = [1, 15, 16, 17, 37, 64, 65, 100]
    prefilling = [reference.submit(rig, length, tenant=f"p{length}") for length in lengths]
    rig.run()
    reference.check(*decoding, *prefilling)


def test_many_decodes_on_one_prefix_give_the_reference_logits(family, device):
    reference = Reference(family)
    rig = EngineRig(family, device)
    sequences = [reference.submit(rig, 127, reply=3) for _ in range(20)]
    rig.run()
    reference.check(*sequences)


def test_preempted_sequences_give_the_reference_logits(family, device):
    reference = Reference(family)
    rig = EngineRig(family, device, pages=17)
    sequences = [reference.submit(rig, 127, reply=24, tenant=tenant) for tenant in "abc"]
    rig.run()
    reference.check(*sequences)
    assert rig.scheduler.preemptions > 0


def test_prefixes_from_ram_and_from_disk_give_the_reference_logits(family, tmp_path):
    Reference(family).check_from_lower_tiers(open_device("cpu"), tmp_path)
