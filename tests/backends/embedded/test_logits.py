"""Every family against transformers' logits, on both devices."""

import pytest

from tests.support.engine import Reference, Rig
from tests.support.models import FAMILIES, HYBRID

pytestmark = pytest.mark.parametrize("family", FAMILIES)


@pytest.mark.parametrize("max_rows", [256, 23])
def test_cold_prefill_and_decode_match(family, device, max_rows):
    reference, rig = Reference(family), Rig(family, device, max_rows=max_rows)
    sequence = reference.submit(rig, 127, reply=24)
    rig.run()
    reference.check(sequence)
    assert sequence.prefilled.usage.cached == 0


def test_warm_runs_match(family, device):
    reference, rig = Reference(family), Rig(family, device)
    rig.answer([*reference.tokens[:41], 7, 7, 7])
    # A branch inside a page, its exact repeat, an extension through the reply, and a prefix of it all.
    # A hybrid model has no snapshot at a branch until it has seen it.
    hits = [0, 127, 135, 41, 64] if family == HYBRID else [41, 127, 135, 63, 64]
    for prompt, reply, cached in zip([127, 127, 140, 64, 64], [5, 9, 3, 1, 1], hits, strict=True):
        sequence = reference.submit(rig, prompt, reply)
        rig.run()
        reference.check(sequence)
        assert sequence.prefilled.usage.cached == cached


def test_a_mixed_batch_matches(family, device):
    reference, rig = Reference(family), Rig(family, device, pages=256)
    decoding = [reference.submit(rig, 127 + n, reply=12, tenant=f"d{n}") for n in range(3)]
    rig.engine.step()
    lengths = [1, 15, 16, 17, 37, 64, 65, 100]
    prefilling = [reference.submit(rig, length, tenant=f"p{length}") for length in lengths]
    rig.run()
    reference.check(*decoding, *prefilling)


def test_many_streams_on_one_prefix_match(family, device):
    reference, rig = Reference(family), Rig(family, device)
    sequences = [reference.submit(rig, 127, reply=3) for _ in range(20)]
    rig.run()
    reference.check(*sequences)


def test_preempted_runs_match(family, device):
    reference, rig = Reference(family), Rig(family, device, pages=17)
    sequences = [reference.submit(rig, 127, reply=24, tenant=tenant) for tenant in "abc"]
    rig.run()
    reference.check(*sequences)
    assert rig.scheduler.preemptions > 0
