"""Brings the embedded models up: their files, their weights on the device, and their pools."""

import logging
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass

from preheat.backends.embedded.backend import EmbeddedBackend, LoadedModel
from preheat.backends.embedded.engine import Engine
from preheat.backends.embedded.models import describe_model
from preheat.backends.embedded.models.base import Model
from preheat.backends.embedded.outbox import Outbox
from preheat.backends.embedded.scheduler import Scheduler
from preheat.backends.embedded.weights import ModelWeights
from preheat.backends.embedded.worker import Worker
from preheat.cache import PagePool, PrefixCache, StatePoolSize
from preheat.config import ModelSettings, Settings
from preheat.devices import open_device
from preheat.devices.base import (
    MAX_SEQUENCES,
    PAGE_SIZE,
    AnyDevice,
    AnyStore,
    AttentionShape,
    SamplingStep,
    SequenceChunk,
)
from preheat.errors import DeviceError, OutOfDeviceMemory, StartupError
from preheat.frontend.text_model import TEXT_FILES, TextModel, read_text_model
from preheat.identity import ModelIdentity
from preheat.kv_layout import RowLayout, pages_for
from preheat.utils.hub import find_model, read_json
from preheat.utils.units import format_size

logger = logging.getLogger(__name__)

LAYOUT_VERSION = 1
_WEIGHT_FILES = ("model*.safetensors", "model.safetensors.index.json")
_MIN_PAGES = 2
_SHARE_FOR_STATES = 8  # an eighth of a hybrid model's budget


@dataclass(frozen=True)
class _Files:
    model: Model
    text: TextModel
    checkpoint: ModelWeights


def open_embedded(models: Mapping[str, ModelSettings], settings: Settings) -> dict[str, EmbeddedBackend]:
    files: dict[str, _Files] = {}
    for name, model in models.items():
        with _blaming(name):
            files[name] = _fetch(model.source[0])
    device = open_device(settings.device)

    budget = settings.device_cache
    parameters = sum(own.checkpoint.parameters for own in files.values())
    room = device.room_for_pages(parameters)
    if room is not None and room <= 0:
        raise StartupError(
            f"{', '.join(models)} does not fit in this machine's free memory: the CPU holds weights as "
            f"float32, {format_size(parameters * 4)}. Use a GPU, or a smaller model."
        )
    if room is not None and room < budget:
        logger.warning("Memory is short: the device cache is %s, not %s", format_size(room), format_size(budget))
        budget = room

    # Weights come first, so that only the pools have to shrink.
    for name, own in files.items():
        with _blaming(name):
            own.model.load(own.checkpoint, device)
    loaded, outbox = {}, Outbox()
    for name, own in files.items():
        with _blaming(name):
            loaded[name] = _allocate(own, device, budget // len(files), outbox)
    worker = Worker()
    return {
        name: EmbeddedBackend(model, worker, device.name, sort_tools=models[name].sort_tools)
        for name, model in loaded.items()
    }


@contextmanager
def _blaming(name: str) -> Iterator[None]:
    try:
        yield
    except (OutOfDeviceMemory, MemoryError) as error:
        raise StartupError(f"{name} does not fit on the device: {error}. Use a smaller model.") from error
    except DeviceError as error:
        raise StartupError(f"{name} cannot run on this GPU: {error}. Try --device cpu.") from error
    except StartupError as error:
        raise StartupError(f"{name}: {error}") from error


def _fetch(source: str) -> _Files:
    """Whatever can be refused is refused before the weights are downloaded."""
    folder = find_model(source, TEXT_FILES)
    model = describe_model(read_json(folder / "config.json"))
    text = read_text_model(folder, model.vocabulary)
    return _Files(model, text, ModelWeights(find_model(source, TEXT_FILES + _WEIGHT_FILES)))


def _allocate(files: _Files, device: AnyDevice, budget: int, outbox: Outbox) -> LoadedModel:
    model = files.model
    page_bytes = model.shape.page_elements * device.kv_element_bytes
    if budget < _MIN_PAGES * page_bytes:
        raise StartupError(
            f"A device cache of {format_size(budget)} is too small: each {PAGE_SIZE} tokens take "
            f"{format_size(page_bytes)}. Raise --device-cache."
        )
    for_states = budget // _SHARE_FOR_STATES if model.shape.convolutions else 0
    store = allocate_store(model, device, max((budget - for_states) // page_bytes, _MIN_PAGES))
    layers = range(model.shape.layers)
    identity = ModelIdentity(files.checkpoint.fingerprint(), LAYOUT_VERSION, "f16", layers, model.kv_settings)

    def make_engine(cache: PrefixCache) -> Engine:
        pool = add_pool(cache, store, model.shape, page_bytes, for_states)
        return Engine(model, store, Scheduler(cache, pool, store, device.max_rows, MAX_SEQUENCES), outbox)

    return LoadedModel(make_engine, files.text, identity, model.context, store.pages * PAGE_SIZE)


def add_pool(cache: PrefixCache, store: AnyStore, shape: AttentionShape, page_bytes: int, for_states: int) -> PagePool:
    states = None
    if convolutions := shape.convolutions:
        states = StatePoolSize(for_states, convolutions.layers, convolutions.state_bytes // convolutions.layers)
    return cache.add_pool(store, page_bytes, row_layout(shape), states)


def row_layout(shape: AttentionShape) -> RowLayout:
    return RowLayout("f16", ((shape.kv_heads * shape.head_size * 2,) * 2,) * shape.layers)


def allocate_store(model: Model, device: AnyDevice, pages: int) -> AnyStore:
    """The largest store, up to `pages`, beside which the model still runs."""
    while True:
        try:
            return _warmed_up(model, device.store(model.shape, pages), device)
        except OutOfDeviceMemory:
            if pages <= _MIN_PAGES:
                raise
        pages = max(pages * 2 // 3, _MIN_PAGES)
        logger.warning("The device is short of memory; trying a pool of %d pages", pages)


def _warmed_up(model: Model, store: AnyStore, device: AnyDevice) -> AnyStore:
    """Compile kernels and allocate scratch and staging memory now, rather than during the first requests."""
    draw = SamplingStep(model.vocabulary, 0.0, 0, 1.0, 0.0, {}, 0.0)
    for sequences, length in device.warm_up_batches:
        # Nothing reads these results, so all the rows may share one page.
        model.forward([SequenceChunk([0] * length, 0, [0] * pages_for(length), True, draw)] * sequences, store)
    run = range(min(row_layout(model.shape).run_pages, store.pages))
    for collect in [store.read_pages(run, [PAGE_SIZE] * len(run)) for _ in range(PagePool.COPIES_AHEAD)]:
        store.write_pages(run, collect())
    return store
