"""Chooses the number of slots and their context from the free memory, where the operator has not set them."""

from collections.abc import Mapping
from typing import NamedTuple

from preheat.utils.units import GIB

AGENT_CONTEXT = 32768
"""A coding agent needs a context of about this many tokens. Slots are given up to keep it."""
MAX_SLOTS = 4
"""preheat starts no more slots than this unless the operator asks for them."""
SMALL_CONTEXT = 8192
"""A model whose own context is no longer than this gets all of it in every slot, with no measuring."""

_GPU_MARGIN_BYTES = 3 * GIB // 2  # for each GPU; llama-server moves layers off one that has under 1 GiB to spare
_HOST_SHARE = 0.5  # the rest of the host's memory is for the RAM tier, slot files and other programs
_COMPUTE_OVERHEAD = 1.1  # attention masks and scratch buffers grow with the context too
_CONTEXT_STEP = 1024  # a context that is cut is a multiple of this
_MIN_CONTEXT = 4096


class SlotSize(NamedTuple):
    slots: int
    context: int
    """The number of tokens that each slot can hold."""


class KVBudget(NamedTuple):
    """The bytes that are left for KV once the weights are loaded."""

    device: int | None
    """The total over all GPUs, or None if the model runs on the CPU."""
    host: int

    @classmethod
    def after_loading(
        cls, gpus_before: Mapping[str, int], gpus_after: Mapping[str, int], host_before: int, weight_bytes: int
    ) -> "KVBudget":
        """Works out the budget from the free bytes of each GPU and of the host, before and after loading the model."""
        if not gpus_after:
            return cls(None, int((host_before - weight_bytes) * _HOST_SHARE))
        total_before = sum(gpus_before.values())
        # Some drivers do not count another process's memory, so the weights are taken off in any case.
        device_free = min(sum(gpus_after.values()), total_before - weight_bytes)
        weights_on_host = max(weight_bytes - total_before, 0)
        return cls(
            device_free - _GPU_MARGIN_BYTES * len(gpus_after), int((host_before - weights_on_host) * _HOST_SHARE)
        )

    def without(self, weight_bytes: int) -> "KVBudget":
        """Returns the budget that is left once so many more bytes of weights are loaded."""
        if self.device is None:
            return KVBudget(None, self.host - weight_bytes)
        return KVBudget(self.device - weight_bytes, self.host)


def choose_size(model_context: int, token_bytes: int, budget: KVBudget, slots: int | None) -> SlotSize:
    """Gives each slot the model's own context if memory allows. `slots` is the operator's number, if there is one.

    Slots are given up before the context is cut, but a second slot is kept as long as both fit an agent.
    """
    bytes_per_token = max(token_bytes, 1) * _COMPUTE_OVERHEAD
    needed_context = min(model_context, AGENT_CONTEXT)
    total_tokens = int(budget.host / bytes_per_token)
    if budget.device is not None:
        # Where the GPU cannot hold the needed context and the host can, llama-server moves layers to the CPU.
        tokens_with_host = min(total_tokens, needed_context * (slots or 1))
        total_tokens = max(int(budget.device / bytes_per_token), tokens_with_host)

    if slots is None:
        fits_two_agents = total_tokens >= 2 * needed_context
        slots = min(max(total_tokens // model_context, 2), MAX_SLOTS) if fits_two_agents else 1
    slot_tokens = total_tokens // slots
    if slot_tokens >= model_context:
        return SlotSize(slots, model_context)
    rounded_down = slot_tokens // _CONTEXT_STEP * _CONTEXT_STEP
    return SlotSize(slots, min(max(rounded_down, _MIN_CONTEXT), model_context))
