"""On the GPU, the runner replays a decode step from the recording of the step before."""

from unittest.mock import patch

import numpy as np
import pytest

from tests.support.engine import EngineRig, Reference
from tests.support.models import HYBRID

pytestmark = pytest.mark.parametrize("device", ["gpu"], indirect=True)


def step_runs_the_model(rig, device):
    """Takes one step, and returns whether that called the device's operations rather than replayed them."""
    calls = []
    linear = device.linear

    def counted_linear(*arguments):
        calls.append("linear")  # A mock would keep the tensors alive, and so prevent a replay.
        return linear(*arguments)

    with patch.object(device, "linear", counted_linear):
        rig.engine.step()
    return bool(calls)


@pytest.mark.parametrize(
    "family",
    ["qwen3", HYBRID, *(pytest.param(family, marks=pytest.mark.slow) for family in ("qwen3.5", "gemma4-small"))],
)
def test_the_models_code_runs_only_when_the_batch_changes_shape(device, family):
    reference = Reference(family)
    rig = EngineRig(family, device)
    sequences = [reference.submit(rig, 127, reply, tenant) for reply, tenant in [(5, "a"), (9, "b")]]
    ran_the_model = [step_runs_the_model(rig, device) for _ in range(9)]
    assert ran_the_model == [True, True, False, False, False, True, False, False, False]
    reference.check(*sequences)


def test_pages_that_move_between_steps_do_not_move_again(device):
    reference = Reference("qwen3")
    rig = EngineRig("qwen3", device)
    sequence = reference.submit(rig, 127, reply=6)
    rig.engine.step()
    rig.engine.step()
    rig.store.write_pages([63], rig.store.read_pages([0], [16])())
    rig.engine.step()
    rig.store.copy_page(1, 61)  # If the write were replayed, it would now land on page 1.
    rig.run()
    reference.check(sequence)


def test_a_replay_does_not_overwrite_a_tensor_that_was_made_after_the_recording(device):
    reference = Reference("qwen3")
    rig = EngineRig("qwen3", device)
    sequence = reference.submit(rig, 127, reply=6)
    for _ in range(3):
        rig.engine.step()
    values = np.ones((1, 64), np.float32)  # as wide as the model's hidden state
    tensor = device.upload(values)
    rig.run()
    np.testing.assert_array_equal(device.download(tensor)[0], values)
    reference.check(sequence)


def test_two_models_on_one_device_replay_in_turn(device):
    references = {family: Reference(family) for family in ("qwen3", HYBRID)}
    rigs = {family: EngineRig(family, device) for family in references}
    sequences = {family: references[family].submit(rig, 127, reply=8) for family, rig in rigs.items()}
    for step in range(8):
        for rig in rigs.values():
            assert step_runs_the_model(rig, device) == (step < 2)
    for family, reference in references.items():
        reference.check(sequences[family])
