"""One wgpu device: its buffers, its compiled kernels and its queue."""

import os
from collections import defaultdict, deque
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass
from functools import cache, partial
from typing import Any, NamedTuple, TypeAlias

import numpy as np
import wgpu
from numpy.typing import NDArray
from wgpu.backends.wgpu_native.extras import set_instance_extras

from preheat.devices.base import Bytes
from preheat.devices.webgpu.native import Copy, Launch, PublicCalls, fastest_calls
from preheat.devices.webgpu.shaders import Constants, shader_source
from preheat.errors import DeviceError, OutOfDeviceMemory
from preheat.utils.units import GIB, MIB, format_size

Buffer: TypeAlias = Any
MappedBytes: TypeAlias = AbstractContextManager[Bytes]
"""These bytes have arrived from the GPU. Any thread may enter the context, once; they are valid only inside it."""

WORD_BYTES = 4  # of a float32 or a uint32

_STORAGE = wgpu.BufferUsage.STORAGE | wgpu.BufferUsage.COPY_SRC | wgpu.BufferUsage.COPY_DST
_READBACK = wgpu.BufferUsage.MAP_READ | wgpu.BufferUsage.COPY_DST
_UPLOAD = wgpu.BufferUsage.MAP_WRITE | wgpu.BufferUsage.COPY_SRC
_ADAPTER_PREFERENCE = ("DiscreteGPU", "IntegratedGPU", "Unknown", "CPU")
# The GPU starts on each submission while the next is recorded, and none is long enough to trip a watchdog.
_LAUNCHES_IN_FIRST_SUBMISSION = 8
_LAUNCHES_PER_SUBMISSION = 24


@cache
def _adapters() -> list[Any]:
    # Mesa's layer looks for a display, and complains on a server that has none.
    os.environ.setdefault("NODEVICE_SELECT", "1")
    # This leaves out OpenGL, which lists the same cards again, with fewer abilities.
    set_instance_extras(backends=["Primary"])
    return list(wgpu.gpu.enumerate_adapters_sync())


def find_adapter(*, allow_software: bool) -> Any:
    """Returns the machine's best GPU, or raises a `DeviceError` that says why there is none to use."""
    adapters = _adapters()
    if not adapters:
        raise DeviceError("no Vulkan, Metal or Direct3D 12 adapter was found")
    best = min(adapters, key=lambda adapter: _ADAPTER_PREFERENCE.index(adapter.info["adapter_type"]))
    if best.info["adapter_type"] == "CPU" and not allow_software:
        raise DeviceError(f"the only GPU adapter, {best.info['device']}, is software, and slower than NumPy")
    return best


@dataclass(frozen=True)
class Kernel:
    """A compiled shader with its buffers bound."""

    pipeline: Any
    bind_group: Any

    def over(self, x: int, y: int = 1, z: int = 1) -> Launch:
        """Returns a launch over a grid of so many workgroups."""
        return Launch(self.pipeline, self.bind_group, (x, y, z))


class Commands(NamedTuple):
    """Recorded launches, with wgpu's handle for them: an encoder, or once finished a command buffer."""

    launches: tuple[Launch, ...]
    handle: Any


class BufferSlice(NamedTuple):
    """Some of a buffer's bytes."""

    buffer: Buffer
    size: int
    offset: int = 0

    def part(self, start: int, size: int) -> "BufferSlice":
        """Returns so many of the slice's bytes, from `start` on."""
        return BufferSlice(self.buffer, size, self.offset + start)


Binding: TypeAlias = Buffer | BufferSlice | None
"""A kernel binds a whole buffer or a slice. None stands for a binding that its constants leave unused."""


class Context:
    """Queues kernels and copies, which the GPU runs in order. It turns wgpu's errors into `DeviceError`."""

    def __init__(
        self,
        adapter: Any,
        limits: Mapping[str, int] | None = None,
        calls: PublicCalls | None = None,
        *,
        subgroups: bool = True,
    ) -> None:
        """`limits` lowers the adapter's own limits, by their WebGPU names."""
        self._subgroups = subgroups and "subgroup" in adapter.features
        self.name = f"{adapter.info['device']}, {adapter.info['backend_type']}"
        self.is_software: bool = adapter.info["adapter_type"] == "CPU"
        with _device_errors:
            self.device = adapter.request_device_sync(
                required_features=["subgroup"] if self._subgroups else [], required_limits=dict(limits or {})
            )
        granted = self.device.limits
        self.binding_limit: int = min(granted["max-storage-buffer-binding-size"], granted["max-buffer-size"], 2 * GIB)
        """No buffer may be larger than this many bytes."""
        self.submitted: list[Launch] = []
        """These launches have been submitted since the latest step began."""
        self._calls = calls or fastest_calls()
        self._pipelines: dict[tuple[object, ...], Any] = {}
        self._queued: list[Launch] = []
        self._spare_readbacks: defaultdict[int, deque[Buffer]] = defaultdict(deque)  # by size, and still mapped
        self._upload_buffers: deque[Buffer | None] = deque([None, None])
        self._any_word = BufferSlice(self.allocate(WORD_BYTES), WORD_BYTES)

    def allocate(self, size: int) -> Buffer:
        """Returns a storage buffer of so many zero bytes."""
        if size > self.binding_limit:
            raise OutOfDeviceMemory(
                f"a buffer of {format_size(size)} is over the adapter's limit, {format_size(self.binding_limit)}"
            )
        with _device_errors:
            return self.device.create_buffer(size=size, usage=_STORAGE)

    def constant(self, data: NDArray[Any]) -> Buffer:
        """Returns a storage buffer that holds `data`."""
        buffer = self.allocate(data.nbytes)
        self.write(buffer, data)
        if data.nbytes > MIB:
            # Waiting for the write frees wgpu's staging copy, which would otherwise double a model's size.
            self.read([BufferSlice(buffer, WORD_BYTES)])
        return buffer

    def integer(self, value: int) -> Buffer:
        """Returns a buffer that holds one u32. Unlike a shader's parameter, each value costs no compilation."""
        return self.constant(np.array([value], np.uint32))

    def write(self, buffer: Buffer, data: NDArray[Any], offset: int = 0) -> None:
        """Copies data into a buffer, after every kernel that is queued so far."""
        self.submit()
        with _device_errors:
            self.device.queue.write_buffer(buffer, offset, np.ascontiguousarray(data).reshape(-1).view(np.uint8))

    def write_parts(self, targets: Sequence[BufferSlice], parts: Sequence[Bytes], stride: int) -> None:
        """Fills the targets, end to end, with a part every `stride` bytes, after every kernel that is queued so far.

        Two staging buffers take turns, so that one is filled while the other is copied.
        """
        size = _staging_size(sum(target.size for target in targets))
        with _device_errors:
            staging = self._upload_buffers[0]
            if staging is None or staging.size < size:
                staging = self._upload_buffers[0] = self.device.create_buffer(size=size, usage=_UPLOAD)
            self._upload_buffers.rotate()
            staging.map_sync("WRITE")
            self._calls.fill(staging, parts, stride)
            staging.unmap()
        copies = []
        offset = 0
        for target in targets:
            copies.append(Copy(staging, target.size, offset, target.buffer, target.offset))
            offset += target.size
        self.submit(copies)

    def kernel(self, name: str, constants: Constants, *buffers: Binding, checked: bool = True) -> Kernel:
        """Binds buffers to `shaders/<name>.wgsl`, in the order of its bindings. This is slow, so keep the result.

        Only a kernel whose addresses are in bounds whatever its tensors hold may go without bounds checks.
        """
        key = (name, *constants.items())
        with _device_errors:
            if key not in self._pipelines:
                source = shader_source(name, constants, subgroups=self._subgroups)
                module = self._calls.compile(self.device, source, checked=checked)
                self._pipelines[key] = self.device.create_compute_pipeline(
                    label=name, layout="auto", compute={"module": module, "entry_point": "main"}
                )
            pipeline = self._pipelines[key]
            entries = [
                {"binding": binding, "resource": _resource(buffer)}
                for binding, buffer in enumerate(buffers)
                if buffer is not None
            ]
            bind_group = self.device.create_bind_group(layout=pipeline.get_bind_group_layout(0), entries=entries)
        return Kernel(pipeline, bind_group)

    def enqueue(self, *launches: Launch) -> None:
        """Queues launches, and submits the queue once it is long enough."""
        self._queued += launches
        if len(self._queued) >= (_LAUNCHES_PER_SUBMISSION if self.submitted else _LAUNCHES_IN_FIRST_SUBMISSION):
            self.submit()

    def submit(self, copies: Sequence[Copy] = ()) -> None:
        """Hands the queued launches to the GPU, followed by these copies."""
        if self._queued or copies:
            launches, self._queued = self._queued, []
            self.run(self.finish(self.record(launches, copies)))

    def record(self, launches: Sequence[Launch], copies: Sequence[Copy] = ()) -> Commands:
        """Encodes launches and copies, which must then go through `finish` and `run`."""
        with _device_errors:
            return Commands(tuple(launches), self._calls.record(self.device, launches, copies))

    def finish(self, recorded: Commands) -> Commands:
        """Makes recorded commands ready to run, once. Other threads can run meanwhile."""
        with _device_errors:
            return Commands(recorded.launches, self._calls.finish(recorded.handle))

    def run(self, finished: Commands) -> None:
        """Hands finished commands to the GPU, after the launches that are queued."""
        self.submit()
        self.submitted += finished.launches
        with _device_errors:
            self._calls.submit(self.device, finished.handle)

    def read(self, sources: Sequence[BufferSlice]) -> Bytes:
        """Waits for all queued work, and returns the sources' bytes, end to end."""
        wait = self.start_read(sources)
        with wait() as data:
            return data.copy()

    def start_read(self, sources: Sequence[BufferSlice]) -> Callable[[], MappedBytes]:
        """Submits all queued work and a copy of the sources.

        It returns a function that waits for their bytes, and that any thread may call.
        """
        # Mapping waits only for work that touches the buffer, so something must be copied into it.
        sources = sources or [self._any_word]
        total = sum(source.size for source in sources)
        size = _staging_size(total)
        spares = self._spare_readbacks[size]
        with _device_errors:
            if spares:
                staging = spares.pop()
                self._calls.unmap(staging)
            else:
                staging = self.device.create_buffer(size=size, usage=_READBACK)
        copies = []
        offset = 0
        for source in sources:
            copies.append(Copy(source.buffer, source.size, source.offset, staging, offset))
            offset += source.size
        self.submit(copies)
        return partial(self._wait_for_read, staging, total, spares)

    def _wait_for_read(self, staging: Buffer, size: int, spares: deque[Buffer]) -> MappedBytes:
        with _device_errors:
            return _lend(self._calls.map(self.device, staging, size), staging, spares)


class KernelCache:
    """Keeps bound kernels by their shader, constants and buffers, and so keeps those buffers alive."""

    def __init__(self, context: Context) -> None:
        self._context = context
        self._kernels: dict[tuple[object, ...], Kernel] = {}

    def get(self, name: str, constants: Constants, *buffers: Binding, checked: bool = True) -> Kernel:
        key = (name, *constants.items(), *buffers)
        kernel = self._kernels.get(key)
        if kernel is None:
            kernel = self._kernels[key] = self._context.kernel(name, constants, *buffers, checked=checked)
        return kernel


def _resource(bound: Buffer | BufferSlice) -> dict[str, object]:
    """Describes a buffer or a slice as a bind group's entry does."""
    return bound._asdict() if isinstance(bound, BufferSlice) else {"buffer": bound}


def _staging_size(transfer_bytes: int) -> int:
    """Rounds a size up to a power of two, so that a few staging buffers serve all transfers."""
    return max(1 << (transfer_bytes - 1).bit_length(), MIB)


@contextmanager
def _lend(data: Bytes, staging: Buffer, spares: deque[Buffer]) -> Iterator[Bytes]:
    """Yields a mapped buffer's bytes, and then offers the buffer to later reads."""
    yield data
    spares.append(staging)


class _DeviceErrors:
    """Raises wgpu's errors as `DeviceError` or `OutOfDeviceMemory`, each on one line.

    A step enters this context dozens of times, and a class costs a fraction of what `contextmanager` does.
    """

    def __enter__(self) -> None:
        pass

    def __exit__(self, error_type: object, error: BaseException | None, traceback: object) -> None:
        if error is not None and isinstance(error, wgpu.GPUError | RuntimeError):
            message = " ".join(str(error).split())
            # wgpu-native reports some failed allocations as validation errors.
            if isinstance(error, wgpu.GPUOutOfMemoryError) or "memory" in message.lower():
                raise OutOfDeviceMemory(message) from error
            raise DeviceError(message) from error


_device_errors = _DeviceErrors()
