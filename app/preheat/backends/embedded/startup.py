"""Starts the embedded models: fetches their files, puts their weights on the device, and allocates their stores."""

import logging
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from typing import get_args

from preheat.backends.embedded.allocation import allocate
from preheat.backends.embedded.backend import EmbeddedBackend, LoadedModel
from preheat.backends.embedded.models import describe_model
from preheat.backends.embedded.outbox import Outbox
from preheat.backends.embedded.weights import ModelWeights, read_quantization
from preheat.backends.embedded.worker import Worker
from preheat.config import ModelSettings, Settings
from preheat.config.settings import QuantizeChoice
from preheat.devices import open_device, open_without_cuda
from preheat.devices.base import AnyDevice
from preheat.devices.uniform import UnsupportedSpec
from preheat.errors import DeviceError, OutOfDeviceMemory, StartupError
from preheat.frontend.text_model import TEXT_FILES, TextModel, read_text_model
from preheat.utils.hub import INDEX_FILE, find_model, read_json, weight_patterns
from preheat.utils.units import format_size

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class _FetchedModel:
    """A model whose files are on this machine, and whose weights are not on a device."""

    text: TextModel
    weights: ModelWeights


def open_embedded(models: Mapping[str, ModelSettings], settings: Settings) -> dict[str, EmbeddedBackend]:
    """Returns a backend for each model. They share one device and its thread, and split --device-cache evenly."""
    fetched_models: dict[str, _FetchedModel] = {}
    for name, model_settings in models.items():
        with _startup_errors(name):
            fetched_models[name] = _fetch(model_settings.source[0], model_settings.quantize or settings.quantize)
    device, loaded_models = _load_on_chosen_device(fetched_models, settings)
    worker = Worker()
    return {name: EmbeddedBackend(loaded, worker, device.name) for name, loaded in loaded_models.items()}


def _load_on_chosen_device(
    models: Mapping[str, _FetchedModel], settings: Settings
) -> tuple[AnyDevice, dict[str, LoadedModel]]:
    """Loads the models on the device that --device names. For `auto`, that is another if CUDA cannot run them.

    Triton compiles a model's kernels in its warm-up, so only then is it known whether CUDA works.
    """
    device = open_device(settings.device)
    try:
        return device, _load(models, device, settings.device_cache)
    except StartupError as error:
        cause = error.__cause__
        is_fault_of_cuda = device.name.startswith("cuda") and isinstance(cause, DeviceError)
        # wgpu would find no more memory on the same card.
        if settings.device != "auto" or not is_fault_of_cuda or isinstance(cause, OutOfDeviceMemory):
            raise
        logger.warning("Not using CUDA: %s", cause)
        del cause  # Its traceback holds on to the weights.
    with suppress(DeviceError):  # After a kernel's fault, every call to CUDA fails.
        device.release_unused_memory()
    device = open_without_cuda()
    return device, _load(models, device, settings.device_cache)


def _load(models: Mapping[str, _FetchedModel], device: AnyDevice, cache_bytes: int) -> dict[str, LoadedModel]:
    """Puts the models' weights on the device, and then their stores, so that only those shrink if memory is short."""
    advice = _advice_on_size(models, device)
    with _startup_errors(", ".join(models)):
        budget = _cache_budget(models, device, cache_bytes)
    on_device = {}
    for name, fetched in models.items():
        _log_precision(name, fetched.weights, device)
        with _startup_errors(name, advice):
            fetched.weights.begin_loading(name)
            on_device[name] = describe_model(fetched.weights.config)
            on_device[name].load(fetched.weights, device)
            device.release_unused_memory()
    outbox = Outbox()
    loaded_models = {}
    for name, fetched in models.items():
        with _startup_errors(name, advice):
            fingerprint = fetched.weights.fingerprint()
            share = budget // len(models)
            loaded_models[name] = allocate(on_device[name], fetched.text, fingerprint, device, share, outbox)
    return loaded_models


@contextmanager
def _startup_errors(name: str, advice_on_size: str = "Use a smaller model.") -> Iterator[None]:
    """Turns any failure to start a model into a `StartupError` that names the model and says what to try."""
    try:
        yield
    except (OutOfDeviceMemory, MemoryError) as error:
        raise StartupError(f"{name} does not fit on the device: {error}. {advice_on_size}") from error
    except UnsupportedSpec as error:
        raise StartupError(f"{name} cannot run on this device: {error}. Name a GGUF of it instead.") from error
    except DeviceError as error:
        raise StartupError(f"{name} cannot run on this GPU: {error}. Try another --device.") from error
    except StartupError as error:
        raise StartupError(f"{name}: {error}") from error


def _fetch(source: str, quantize: QuantizeChoice | None) -> _FetchedModel:
    """Finds or downloads a model's files. Whatever can be refused is refused before the weights are downloaded."""
    small_files = [*TEXT_FILES, INDEX_FILE]
    folder = find_model(source, small_files)
    config = read_json(folder / "config.json")
    read_quantization(config, quantize)
    model = describe_model(config)
    text = read_text_model(folder, model.vocabulary)
    folder = find_model(source, [*small_files, *weight_patterns(folder)])
    return _FetchedModel(text, ModelWeights(folder, quantize))


def _cache_budget(models: Mapping[str, _FetchedModel], device: AnyDevice, wanted_bytes: int) -> int:
    """Returns the size of the device cache: as much as was asked for, or what the weights leave."""
    weight_bytes = _weight_bytes(models, device)
    room = device.room_for_pages(weight_bytes)
    if room is None:
        return wanted_bytes
    if room <= 0:
        raise StartupError(
            f"It does not fit in the free memory of the device, {device.name}, where the weights take "
            f"{format_size(weight_bytes)}. {_advice_on_size(models, device)}"
        )
    if room < wanted_bytes:
        logger.warning("Memory is short: the device cache is %s, not %s", format_size(room), format_size(wanted_bytes))
    return min(room, wanted_bytes)


def _weight_bytes(
    models: Mapping[str, _FetchedModel], device: AnyDevice, quantize: QuantizeChoice | None = None
) -> int:
    """Returns what the weights take on the device, or would take if all the 16-bit checkpoints had this --quantize."""
    total = 0
    for fetched in models.values():
        weights = fetched.weights
        total += weights.device_bytes(device, None if weights.quantization else quantize or weights.quantize)
    return total


def _advice_on_size(models: Mapping[str, _FetchedModel], device: AnyDevice) -> str:
    """Says what to try if the models do not fit. Call it before they are loaded, while the device's memory is free."""
    if not device.keeps_weights_packed:
        return "Quantized weights save no memory here. Use a smaller model, or name a quantized GGUF of it."
    options = []
    for choice in get_args(QuantizeChoice):
        weight_bytes = _weight_bytes(models, device, choice)
        room = device.room_for_pages(weight_bytes)
        if weight_bytes < _weight_bytes(models, device) and (room is None or room > 0):
            options.append(f"--quantize {choice}, with which the weights take {format_size(weight_bytes)}")
    return f"Try {'; or '.join(options)}." if options else "Use a smaller model, or name a quantized GGUF of it."


def _log_precision(name: str, weights: ModelWeights, device: AnyDevice) -> None:
    """Says where a quantized model will not run as its checkpoint or --quantize may lead one to expect."""
    if weights.quantization and weights.quantization.also_quantizes:
        asked = " and ".join(weights.quantization.also_quantizes)
        logger.info("%s asks for quantized %s, which preheat keeps in 16 bits or more", name, asked)
    if (weights.quantization or weights.quantize) and not device.keeps_weights_packed:
        logger.warning(
            "%s has quantized weights, which save no memory or time on the device %s, since it widens them. "
            "A GGUF of the model would.",
            name,
            device.name,
        )
