"""Runs a model for all the rows of a batch, which scoring a prompt needs."""

from typing import Any, cast

from preheat.devices.base import AnyStep, AnyTensor, Stages


def forward_all_rows(model: Stages, step: AnyStep) -> AnyTensor:
    """Runs the layers, and returns the last hidden state of every row, and not only of the logit rows."""
    return model.forward(model.embed(step), cast(AnyStep, _StepWithAllRows(step)))


class _StepWithAllRows:
    """Stands in for a step, and differs from it only in that it selects every row."""

    def __init__(self, step: AnyStep) -> None:
        self._step = step

    def __getattr__(self, name: str) -> Any:
        return getattr(self._step, name)

    def select_rows(self, x: AnyTensor) -> AnyTensor:
        return x
