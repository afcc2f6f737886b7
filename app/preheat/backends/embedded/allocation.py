"""Allocates a loaded model's store within its share of the device cache, and builds its engine."""

import logging

from preheat.backends.embedded.backend import LoadedModel
from preheat.backends.embedded.engine import Engine
from preheat.backends.embedded.models.base import Model
from preheat.backends.embedded.outbox import Outbox
from preheat.backends.embedded.runner import Runner
from preheat.backends.embedded.scheduler import Scheduler
from preheat.cache import PagePool, PrefixCache, StatePoolSize
from preheat.devices.base import AnyDevice, AnyStore
from preheat.errors import OutOfDeviceMemory, StartupError
from preheat.frontend.text_model import TextModel
from preheat.identity import ModelIdentity
from preheat.kv_layout import PAGE_SIZE
from preheat.kv_spec import CacheSpec
from preheat.utils.units import format_size

logger = logging.getLogger(__name__)

LAYOUT_VERSION = 1
"""This enters every namespace. Raise it only if the meaning of a stored row changes."""

_MIN_PAGES = 2
_CHECKPOINT_SHARE = 8  # A hybrid model's checkpoints get one part in this many of its device cache.


def allocate(
    model: Model, text: TextModel, fingerprint: bytes, device: AnyDevice, budget: int, outbox: Outbox
) -> LoadedModel:
    """Allocates a loaded model's store within `budget` bytes, and warms the model up."""
    spec = model.cache_spec
    page_bytes = spec.page_bytes(device.kv_element_bytes)
    if spec.windows:
        page_bytes += spec.windows.page_bytes(device.kv_element_bytes)
    if budget < _MIN_PAGES * page_bytes:
        raise StartupError(
            f"A device cache of {format_size(budget)} is too small: each {PAGE_SIZE} tokens take "
            f"{format_size(page_bytes)}. Raise --device-cache."
        )
    checkpoint_bytes = budget // _CHECKPOINT_SHARE if spec.state_layers else 0
    runner = start_runner(model, device, max((budget - checkpoint_bytes) // page_bytes, _MIN_PAGES))
    store = runner.store
    layers = range(len(spec.attention_layers))
    identity = ModelIdentity(fingerprint, LAYOUT_VERSION, spec.dtype, layers, spec.identity)

    def make_engine(cache: PrefixCache) -> Engine:
        pool = add_pool(cache, store, spec, page_bytes, checkpoint_bytes)
        if runner.measured_prefill:
            # Without this, the first prompts would be loaded even from a tier that is slower than computing.
            pool.cost_model.compute.record(*runner.measured_prefill)
        scheduler = Scheduler(cache, pool, store, device.max_batch_tokens, device.max_sequences)
        return Engine(runner, scheduler, outbox)

    return LoadedModel(make_engine, text, identity, model.context, store.pages * PAGE_SIZE)


def start_runner(model: Model, device: AnyDevice, pages: int) -> Runner:
    """Returns a warmed-up runner on the largest store, of at most `pages`, beside which the model still runs."""
    while True:
        try:
            return _warmed_up_runner(model, device, pages)
        except OutOfDeviceMemory:
            if pages <= _MIN_PAGES:
                raise
        device.release_unused_memory()
        pages = max(pages * 2 // 3, _MIN_PAGES)
        logger.warning("The device is short of memory; trying a pool of %d pages", pages)


def _warmed_up_runner(model: Model, device: AnyDevice, pages: int) -> Runner:
    """Makes one attempt, in a frame of its own, so that a store that failed is freed before the next is allocated."""
    runner = Runner(model, device, device.store(model.cache_spec, pages, device.max_sequences, pages + 1))
    runner.warm_up()
    return runner


def add_pool(cache: PrefixCache, store: AnyStore, spec: CacheSpec, page_bytes: int, checkpoint_bytes: int) -> PagePool:
    """Adds a store to the cache's device tier, with `checkpoint_bytes` for the checkpoints of a hybrid model."""
    state_pool_size = None
    if layers := len(spec.state_layers):
        # The state pool takes all layers to be of one size. So far, devices refuse any spec in which they are not.
        state_pool_size = StatePoolSize(checkpoint_bytes, layers, spec.state_bytes // layers)
    return cache.add_pool(store, page_bytes, spec.row_layout, state_pool_size)
