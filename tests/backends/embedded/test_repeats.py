"""On the GPU, a step of streams is recorded while the one before it runs."""

from unittest.mock import patch

import pytest

from tests.support.engine import Reference, Rig
from tests.support.models import HYBRID

pytestmark = pytest.mark.parametrize("device", ["gpu"], indirect=True)


@pytest.mark.parametrize("family", ["qwen3", HYBRID])
def test_the_model_is_walked_only_when_the_batch_changes(device, family):
    reference, rig = Reference(family), Rig(family, device)
    sequences = [reference.submit(rig, 127, reply, tenant) for reply, tenant in [(5, "a"), (9, "b")]]
    walked = []
    for _ in range(9):
        with patch.object(device, "add_linear", wraps=device.add_linear) as operation:
            rig.engine.step()
        walked.append(operation.called)
    assert walked == [True, True, False, False, False, True, False, False, False]
    reference.check(*sequences)


def test_pages_that_move_between_steps_do_not_move_again(device):
    reference, rig = Reference("qwen3"), Rig("qwen3", device)
    sequence, store = reference.submit(rig, 127, reply=6), rig.store
    rig.engine.step(), rig.engine.step()
    store.write_pages([63], store.read_pages([0], [16])())
    rig.engine.step()
    store.copy_page(1, 61)  # a scatter that ran again would now land on page 1
    rig.run()
    reference.check(sequence)
