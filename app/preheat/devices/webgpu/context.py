"""One wgpu device: its buffers, compiled kernels and queue."""

import os
from collections import defaultdict, deque
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass
from functools import cache
from itertools import accumulate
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

_STORAGE = wgpu.BufferUsage.STORAGE | wgpu.BufferUsage.COPY_SRC | wgpu.BufferUsage.COPY_DST
_READBACK = wgpu.BufferUsage.MAP_READ | wgpu.BufferUsage.COPY_DST
_UPLOAD = wgpu.BufferUsage.MAP_WRITE | wgpu.BufferUsage.COPY_SRC
_PREFERENCE = ("DiscreteGPU", "IntegratedGPU", "Unknown", "CPU")
# The GPU starts on each submission while the next is recorded, and none is long enough to trip a watchdog.
_FIRST_LAUNCHES, _LAUNCHES_PER_SUBMISSION = 8, 24


@cache
def _adapters() -> list[Any]:
    # Mesa's layer looks for a display, and complains on a server that has none.
    os.environ.setdefault("NODEVICE_SELECT", "1")
    # Not OpenGL, which lists the same cards again, with fewer abilities.
    set_instance_extras(backends=["Primary"])
    return list(wgpu.gpu.enumerate_adapters_sync())


def find_adapter(*, allow_software: bool) -> Any:
    adapters = _adapters()
    if not adapters:
        raise DeviceError("no Vulkan, Metal or Direct3D 12 adapter was found")
    best = min(adapters, key=lambda adapter: _PREFERENCE.index(adapter.info["adapter_type"]))
    if best.info["adapter_type"] == "CPU" and not allow_software:
        raise DeviceError(f"the only GPU adapter, {best.info['device']}, is software, and slower than NumPy")
    return best


@dataclass(frozen=True)
class Kernel:
    """A compiled shader with its buffers bound."""

    pipeline: Any
    bind_group: Any

    def over(self, x: int, y: int = 1, z: int = 1) -> Launch:
        return Launch(self.pipeline, self.bind_group, (x, y, z))


class Commands(NamedTuple):
    """Launches that are ready to be submitted, once."""

    launches: tuple[Launch, ...]
    handle: Any


class Source(NamedTuple):
    """Some of a buffer's bytes."""

    buffer: Buffer
    size: int
    start: int = 0


class Context:
    def __init__(
        self,
        adapter: Any,
        limits: Mapping[str, int] | None = None,
        calls: PublicCalls | None = None,
        *,
        subgroups: bool = True,
    ) -> None:
        """`limits` lowers the adapter's own, by their WebGPU names."""
        self._subgroups = subgroups and "subgroup" in adapter.features
        self.name = f"{adapter.info['device']}, {adapter.info['backend_type']}"
        self.is_software: bool = adapter.info["adapter_type"] == "CPU"
        with _device_errors():
            self.device = adapter.request_device_sync(
                required_features=["subgroup"] if self._subgroups else [], required_limits=dict(limits or {})
            )
        granted = self.device.limits
        self.binding_limit: int = min(granted["max-storage-buffer-binding-size"], granted["max-buffer-size"], 2 * GIB)
        self._calls = calls or fastest_calls()
        self._pipelines: dict[tuple[object, ...], Any] = {}
        self._launches: list[Launch] = []
        self.submitted: list[Launch] = []
        """Since the latest step began."""
        self._readbacks: defaultdict[int, deque[Buffer]] = defaultdict(deque)  # not in use, by size
        self._uploads: deque[Buffer | None] = deque([None, None])
        self._nothing = self.allocate(4)

    def allocate(self, size: int) -> Buffer:
        """A zeroed storage buffer."""
        if size > self.binding_limit:
            raise OutOfDeviceMemory(
                f"a buffer of {format_size(size)} is over the adapter's limit, {format_size(self.binding_limit)}"
            )
        with _device_errors():
            return self.device.create_buffer(size=size, usage=_STORAGE)

    def constant(self, data: NDArray[Any]) -> Buffer:
        buffer = self.allocate(data.nbytes)
        self.write(buffer, data)
        if data.nbytes > MIB:
            self.read([Source(buffer, 4)])  # frees the staging copy, which would otherwise double a model's size
        return buffer

    def write(self, buffer: Buffer, data: NDArray[Any], start: int = 0) -> None:
        """Takes effect after every kernel queued so far."""
        self.submit()
        with _device_errors():
            self.device.queue.write_buffer(buffer, start, np.ascontiguousarray(data).reshape(-1).view(np.uint8))

    def kernel(self, name: str, constants: Constants, *buffers: Buffer, checked: bool = True) -> Kernel:
        """Bind `buffers`, in the order of their bindings, to `shaders/<name>.wgsl`. Keep the result.

        Only a kernel whose addresses follow from its constants and grid alone may go without bounds checks.
        """
        key = (name, *constants.items())
        with _device_errors():
            if key not in self._pipelines:
                source = shader_source(name, constants, subgroups=self._subgroups)
                module = self._calls.compile(self.device, source, checked=checked)
                self._pipelines[key] = self.device.create_compute_pipeline(
                    label=name, layout="auto", compute={"module": module, "entry_point": "main"}
                )
            pipeline = self._pipelines[key]
            entries = [{"binding": i, "resource": {"buffer": buffer}} for i, buffer in enumerate(buffers)]
            bind_group = self.device.create_bind_group(layout=pipeline.get_bind_group_layout(0), entries=entries)
        return Kernel(pipeline, bind_group)

    def enqueue(self, *launches: Launch) -> None:
        self._launches += launches
        if len(self._launches) >= (_LAUNCHES_PER_SUBMISSION if self.submitted else _FIRST_LAUNCHES):
            self.submit()

    def submit(self, copies: Sequence[Copy] = ()) -> None:
        """The copies follow the kernels."""
        if self._launches or copies:
            launches, self._launches = self._launches, []
            self.replay(self.record(launches, copies))

    def record(
        self, launches: Sequence[Launch], copies: Sequence[Copy] = (), meanwhile: Callable[[], None] = lambda: None
    ) -> Commands:
        with _device_errors():
            encoder = self._calls.record(self.device, launches, copies)
            meanwhile()
            return Commands(tuple(launches), self._calls.finish(encoder))

    def replay(self, commands: Commands) -> None:
        self.submit()
        self.submitted += commands.launches
        with _device_errors():
            self._calls.submit(self.device, commands.handle)

    def read(self, sources: Sequence[Source], meanwhile: Callable[[], None] | None = None) -> Bytes:
        """Wait for all queued work. Returns the sources, end to end."""
        with self.stage(sources, meanwhile) as data:
            return data.copy()

    def stage(
        self, sources: Sequence[Source], meanwhile: Callable[[], None] | None = None
    ) -> AbstractContextManager[Bytes]:
        """Like `read`, without the last copy. Any thread may enter the result; the bytes are valid inside it."""
        sources = sources or [Source(self._nothing, 4)]  # mapping waits only for work that touches the buffer
        *offsets, total = accumulate((source.size for source in sources), initial=0)
        size = max(1 << (total - 1).bit_length(), MIB)
        spare = self._readbacks[size]
        with _device_errors():
            if spare:
                self._calls.unmap(staging := spare.pop())
            else:
                staging = self.device.create_buffer(size=size, usage=_READBACK)
            self.submit([Copy(*source, staging, at) for source, at in zip(sources, offsets, strict=True)])
            if meanwhile:
                meanwhile()
            data = self._calls.map(self.device, staging, total)

        @contextmanager
        def lend() -> Iterator[Bytes]:
            yield data
            spare.append(staging)

        return lend()

    def write_parts(self, buffer: Buffer, parts: Sequence[Bytes], stride: int) -> None:
        """Like `write`, for many bytes: two staging buffers take turns, one filled while the other is copied."""
        with _device_errors():
            staging = self._uploads.popleft()
            if staging is None or staging.size < buffer.size:
                staging = self.device.create_buffer(size=buffer.size, usage=_UPLOAD)
            self._uploads.append(staging)
            staging.map_sync("WRITE")
            self._calls.fill(staging, parts, stride)
            staging.unmap()
        self.submit([Copy(staging, len(parts) * stride, 0, buffer, 0)])


@contextmanager
def _device_errors() -> Iterator[None]:
    try:
        yield
    except (wgpu.GPUError, RuntimeError) as error:
        message = " ".join(str(error).split())
        # wgpu-native reports some failed allocations as validation errors.
        if isinstance(error, wgpu.GPUOutOfMemoryError) or "memory" in message.lower():
            raise OutOfDeviceMemory(message) from error
        raise DeviceError(message) from error
