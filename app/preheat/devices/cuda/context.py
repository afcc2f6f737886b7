"""One CUDA card as PyTorch and Triton see it: its memory, streams, graphs and kernel launches."""

import gc
from collections.abc import Callable
from contextlib import ContextDecorator
from functools import cached_property
from types import TracebackType
from typing import Any, NamedTuple, TypeAlias

import numpy as np
import torch
import triton

from preheat.errors import DeviceError, OutOfDeviceMemory
from preheat.utils.memory import available_memory

Tensor: TypeAlias = Any
"""This is a `torch.Tensor`, on the card unless its name says otherwise."""
Launches = Callable[[], object]
"""Calling it queues some kernels."""

_LEAST_CAPABILITY = (8, 0)
_HOPPER = (9, 0)
_COLUMNS_PER_WARP = 512


class Card(NamedTuple):
    """What the choice of tiles depends on."""

    name: str
    capability: tuple[int, int]
    multiprocessors: int

    @property
    def is_hopper(self) -> bool:
        """The larger tiles are tuned for these cards. All others, the newer ones too, take those that fit anywhere."""
        return self.capability == _HOPPER


def _device_error(message: str) -> DeviceError:
    return OutOfDeviceMemory(message) if "out of memory" in message else DeviceError(message)


class _CudaErrors(ContextDecorator):
    """Turns PyTorch's errors about the card into `DeviceError`, in a `with` block or as a decorator."""

    def __enter__(self) -> None:
        pass

    def __exit__(
        self, kind: type[BaseException] | None, error: BaseException | None, traceback: TracebackType | None
    ) -> None:
        if isinstance(error, torch.OutOfMemoryError | torch.AcceleratorError):
            # PyTorch goes on with advice about its own settings.
            summary = ". ".join(str(error).splitlines()[0].split(". ")[:2])
            raise _device_error(summary) from error


cuda_errors = _CudaErrors()


def open_context() -> "Context":
    """Returns the first visible card's context, or raises a `DeviceError` that says why it cannot be used."""
    if triton.knobs.runtime.interpret:
        return InterpretedContext()
    if torch.version.cuda is None:
        raise DeviceError(f"PyTorch {torch.__version__} was built without CUDA")
    try:
        properties = torch.cuda.get_device_properties(0)
    except RuntimeError as error:
        raise DeviceError(str(error).split(". ")[0]) from error
    capability = (properties.major, properties.minor)
    if capability < _LEAST_CAPABILITY:
        raise DeviceError(f"the {properties.name} is older than the kernels, which need an RTX 30, an A100 or newer")
    card = Card(properties.name, capability, properties.multi_processor_count)
    return Context(card)


class Context:
    """Queues work on the card's default stream, which runs it in order."""

    location = "cuda"
    runtime: Any = torch.cuda
    """This module has the streams and events."""
    is_interpreted = False
    elements_per_program = 1024
    """A kernel that works on rows gives each program about this many elements, if the rows are narrower."""

    def __init__(self, card: Card) -> None:
        self.card = card
        self.uses_pdl = card.is_hopper

    def free_bytes(self) -> int:
        free, _ = torch.cuda.mem_get_info()
        return int(free)

    def release_unused_memory(self) -> None:
        """Gives the memory of dropped tensors back to the driver. PyTorch would keep it for later tensors."""
        gc.collect()
        torch.cuda.empty_cache()

    def empty(self, *shape: int, dtype: Any = torch.float32) -> Tensor:
        return torch.empty(shape, dtype=dtype, device=self.location)

    def zeros(self, *shape: int, dtype: Any = torch.float32) -> Tensor:
        return torch.zeros(shape, dtype=dtype, device=self.location)

    def staging(self, *shape: int, dtype: Any) -> Tensor:
        """Returns pinned memory on the host. PyTorch does not use it again before the copies that touch it are done."""
        return torch.empty(shape, dtype=dtype, pin_memory=not self.is_interpreted)

    def upload_words(self, words: bytes | bytearray, target: Tensor | None = None) -> Tensor:
        """Queues a copy of 32-bit words to the start of `target`, or to a new tensor, and does not wait for it."""
        source = np.frombuffer(words, np.int32)
        on_host = self.staging(len(source), dtype=torch.int32)
        on_host.numpy()[:] = source
        target = self.empty(len(source), dtype=torch.int32) if target is None else target[: len(source)]
        return target.copy_(on_host, non_blocking=True)

    def start_download(self, *tensors: Tensor) -> Callable[[], list[Any]]:
        """Queues a copy of each tensor, and returns a function that waits for them and gives NumPy arrays."""
        copies = [
            self.staging(*tensor.shape, dtype=tensor.dtype).copy_(tensor, non_blocking=True) for tensor in tensors
        ]
        copied = self.runtime.Event()
        copied.record()

        @cuda_errors
        def wait() -> list[Any]:
            copied.synchronize()
            return [copy.numpy() for copy in copies]

        return wait

    def launch(self, kernel: Any, grid: tuple[int, ...], *arguments: object, **constants: object) -> None:
        """Queues a Triton kernel, which is compiled the first time that it gets these constants."""
        try:
            kernel[grid](*arguments, **constants, PDL=self.uses_pdl, launch_pdl=self.uses_pdl)
        except Exception as error:  # Triton's compiler, its C compiler and the driver have no error class in common.
            raise _device_error(f"Triton cannot run {kernel.__name__}: {error}") from error

    def launch_on_rows(self, kernel: Any, result: Tensor, *arguments: object) -> None:
        """Launches a kernel of kernels/rows.py over the rows of its result, if there are any."""
        rows, width = result.shape
        if rows:
            padded_width = 1 << (width - 1).bit_length()
            rows_per_program = max(self.elements_per_program // padded_width, 1)
            warps = min(max(padded_width // _COLUMNS_PER_WARP, 2), 16)
            grid = (-(-rows // rows_per_program),)
            sizes = {"WIDTH": width, "PADDED_WIDTH": padded_width, "ROWS": rows_per_program}
            self.launch(kernel, grid, *arguments, rows, **sizes, num_warps=warps)

    def new_graph_memory(self) -> Any:
        """Returns a pool from which graphs that never run at the same time can all take their tensors."""
        return torch.cuda.graph_pool_handle()

    def capture(self, launch: Launches, graph_memory: Any) -> Launches:
        """Records launches as a CUDA graph, without running them, and returns a function that replays the graph.

        The kernels must have run before. Every replay has the same grids and arguments, and so the same memory.
        """
        torch.cuda.empty_cache()  # A graph cannot use the memory that earlier launches have left.
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.stream(self._capture_stream):
            graph.capture_begin(graph_memory, capture_error_mode="thread_local")
            try:
                launch()
            finally:
                graph.capture_end()
        replay: Launches = graph.replay
        return replay

    @cached_property
    def _capture_stream(self) -> Any:
        """The default stream cannot be captured. Graphs share memory only if they were captured on the same one."""
        return torch.cuda.Stream()


class InterpretedContext(Context):
    """Runs the kernels on the CPU, for tests, in the slow interpreter that TRITON_INTERPRET=1 turns on."""

    location = "cpu"
    runtime = torch.cpu
    is_interpreted = True
    elements_per_program = 1 << 16  # Each program costs the interpreter milliseconds, whatever its size.

    def __init__(self) -> None:
        super().__init__(Card("Triton's interpreter", _LEAST_CAPABILITY, multiprocessors=4))

    def free_bytes(self) -> int:
        return available_memory()

    def launch(self, kernel: Any, grid: tuple[int, ...], *arguments: object, **constants: object) -> None:
        with np.errstate(all="ignore"):  # A padding row holds anything, and a card would not complain either.
            super().launch(kernel, grid, *arguments, **constants)

    def new_graph_memory(self) -> None:
        pass

    def capture(self, launch: Launches, graph_memory: Any) -> Launches:
        return launch
