"""Allocates a loaded model's store within its share of the device cache, and builds its engine."""

import logging

from preheat.backends.embedded.backend import LoadedModel
from preheat.backends.embedded.engine import Engine
from preheat.backends.embedded.models.base import Model
from preheat.backends.embedded.outbox import Outbox
from preheat.backends.embedded.runner import Runner
from preheat.backends.embedded.scheduler import Scheduler
from preheat.backends.embedded.store_size import StoreSize, has_only_convolutions, smallest_store, split_budget
from preheat.cache import ConvolutionStates, PrefixCache, RecurrentStates, SlidingWindows, StateKind
from preheat.devices.base import AnyDevice, AnyStore
from preheat.errors import OutOfDeviceMemory
from preheat.frontend.text_model import TextModel
from preheat.identity import ModelIdentity
from preheat.kv_layout import PAGE_SIZE
from preheat.kv_spec import CacheSpec

logger = logging.getLogger(__name__)

LAYOUT_VERSION = 1
"""This enters every namespace. Raise it only if the meaning of a stored row changes."""


def allocate(
    model: Model, text: TextModel, fingerprint: bytes, device: AnyDevice, budget: int, outbox: Outbox
) -> LoadedModel:
    """Allocates a loaded model's store within `budget` bytes, and warms the model up."""
    spec = model.cache_spec
    page_bytes = spec.page_bytes(device.kv_element_bytes)
    runner = start_runner(model, device, split_budget(spec, budget, device.kv_element_bytes, device.max_sequences))
    store = runner.store
    states = state_kind(store, spec, device.kv_element_bytes)
    layers = range(len(spec.attention_layers))
    identity = ModelIdentity(fingerprint, LAYOUT_VERSION, spec.dtype, layers, spec.identity)

    def make_engine(cache: PrefixCache) -> Engine:
        pool = cache.add_pool(store, page_bytes, spec.row_layout, states)
        if runner.measured_prefill:
            # Without this, the first prompts would be loaded even from a tier that is slower than computing.
            pool.cost_model.compute.record(*runner.measured_prefill)
        scheduler = Scheduler(cache, pool, device.max_batch_tokens, device.max_sequences)
        return Engine(runner, scheduler, outbox)

    return LoadedModel(make_engine, text, identity, model.context, store.pages * PAGE_SIZE, states)


def start_runner(model: Model, device: AnyDevice, size: StoreSize) -> Runner:
    """Returns a warmed-up runner on the largest store, of at most this size, beside which the model still runs."""
    smallest = smallest_store(model.cache_spec)
    while True:
        try:
            return _warmed_up_runner(model, device, size)
        except OutOfDeviceMemory:
            if size == smallest:
                raise
        device.release_unused_memory()
        size = size.shrunk().at_least(smallest)
        logger.warning("The device is short of memory; trying a pool of %d pages", size.pages)


def _warmed_up_runner(model: Model, device: AnyDevice, size: StoreSize) -> Runner:
    """Makes one attempt, in a frame of its own, so that a store that failed is freed before the next is allocated."""
    spec = model.cache_spec
    store = device.store(spec, *size)
    if StoreSize.of(store).at_least(smallest_store(spec)) != StoreSize.of(store):
        raise OutOfDeviceMemory("its buffers are too small for the state of one sequence")
    runner = Runner(model, device, store)
    runner.warm_up()
    if states := state_kind(store, spec, device.kv_element_bytes):
        states.warm_up()
    return runner


def state_kind(store: AnyStore, spec: CacheSpec, element_bytes: int) -> StateKind | None:
    """Describes to the cache what a store keeps besides its pages, if anything."""
    windows = spec.windows
    if store.windows and windows and windows.window:
        return SlidingWindows(store.windows, windows.page_bytes(element_bytes), windows.row_layout, windows.window)
    if not spec.state_layers:
        return None
    if has_only_convolutions(spec):
        # All layers are taken to be of one size. So far, devices refuse any spec in which they are not.
        return ConvolutionStates(store, spec.state_bytes, len(spec.state_layers))
    return RecurrentStates(store, spec.state_bytes)
