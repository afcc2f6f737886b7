"""Every family against transformers' logits, on both devices."""

import numpy as np
import pytest

from tests.support.engine import Rig
from tests.support.models import FAMILIES, tiny

# The reference is float32 throughout; we round KV to float16. Logits have a spread of about 1.
TOLERANCE = 0.02

pytestmark = pytest.mark.parametrize("family", FAMILIES)


class Reference:
    def __init__(self, family):
        data = np.load(tiny(family) / "reference.npz")
        self.tokens = data["tokens"].tolist()
        self.logits = dict(zip(data["positions"].tolist(), data["logits"], strict=True))

    def submit(self, rig, prompt, reply=1, tenant="a"):
        """A prompt of so many of the reference's tokens, and a reply of the next ones."""
        return rig.submit(self.tokens[:prompt], [*self.tokens, 0][prompt : prompt + reply], tenant)

    def check(self, *sequences):
        for sequence in sequences:
            assert len(sequence.reply.logits) == len(sequence.reply.script)
            for position, logits in enumerate(sequence.reply.logits, sequence.prompt_length - 1):
                np.testing.assert_allclose(logits, self.logits[position], atol=TOLERANCE, rtol=0)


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
    for prompt, reply, cached in [(127, 5, 41), (127, 9, 127), (140, 3, 135), (64, 1, 63), (64, 1, 64)]:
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
