"""The wgpu calls that are faster through wgpu-py's private layer. No other module may touch that layer."""

import logging
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

import numpy as np
import wgpu

from preheat.devices.base import Bytes

logger = logging.getLogger(__name__)

_COPY_THREADS = 4


class Launch(NamedTuple):
    """One dispatch of a kernel, over a grid of workgroups."""

    pipeline: Any
    bind_group: Any
    grid: tuple[int, int, int]


class Copy(NamedTuple):
    """A copy from one GPU buffer to another. Its size and offsets are in bytes."""

    source: Any
    size: int
    source_offset: int
    target: Any
    target_offset: int


class PublicCalls:
    """Makes each call through wgpu-py's public interface. Tests compare `PrivateCalls` with it."""

    def compile(self, device: Any, source: str, *, checked: bool) -> Any:
        """Returns a shader module. Unless it is `checked`, its bounds checks may be left out."""
        return device.create_shader_module(code=source)

    def record(self, device: Any, launches: Sequence[Launch], copies: Sequence[Copy]) -> Any:
        """Returns a command encoder that holds the launches, followed by the copies."""
        encoder = device.create_command_encoder()
        compute_pass = encoder.begin_compute_pass()
        for pipeline, bind_group, grid in launches:
            compute_pass.set_pipeline(pipeline)
            compute_pass.set_bind_group(0, bind_group)
            compute_pass.dispatch_workgroups(*grid)
        compute_pass.end()
        for source, size, source_offset, target, target_offset in copies:
            encoder.copy_buffer_to_buffer(source, source_offset, target, target_offset, size)
        return encoder

    def finish(self, encoder: Any) -> Any:
        """Returns a command buffer, which can be submitted once.

        This takes two thirds of the time of recording, and other threads can run meanwhile.
        """
        return encoder.finish()

    def submit(self, device: Any, commands: Any) -> None:
        device.queue.submit([commands])

    def map(self, device: Any, buffer: Any, size: int) -> Bytes:
        """Waits for the work that writes to a readback buffer, and returns a view of its first `size` bytes."""
        buffer.map_sync("READ", 0, size)
        return np.frombuffer(buffer.read_mapped(0, size, copy=False), np.uint8)

    def unmap(self, buffer: Any) -> None:
        buffer.unmap()

    def fill(self, mapped: Any, parts: Sequence[Bytes], stride: int) -> None:
        """Copies the parts into a mapped upload buffer, one every `stride` bytes."""
        for index, part in enumerate(parts):
            mapped.write_mapped(part, index * stride)


class PrivateCalls(PublicCalls):
    """Makes the same calls directly on wgpu-native's C interface, as wgpu-py 0.33 binds it."""

    def __init__(self) -> None:
        from wgpu.backends.wgpu_native import _api

        self._api = _api
        self._copiers = ThreadPoolExecutor(_COPY_THREADS, thread_name_prefix="upload")
        signature = "void(WGPUMapAsyncStatus, WGPUStringView, void *, void *)"
        self._on_mapped = _api.ffi.callback(signature, self._note_map_status)
        self._map_statuses: dict[int, int] = {}  # by the address of the buffer, since several threads may wait

    def _note_map_status(self, status: int, _message: Any, buffer_handle: Any, _unused: Any) -> None:
        """This runs on whichever thread polls the device next, which need not be the one that waits for the buffer."""
        self._map_statuses[self._address(buffer_handle)] = status

    def _address(self, handle: Any) -> int:
        return int(self._api.ffi.cast("uintptr_t", handle))

    def compile(self, device: Any, source: str, *, checked: bool) -> Any:
        """Leaves out the counter that wgpu adds to every loop, since that prevents unrolling."""
        ffi, lib = self._api.ffi, self._api.lib
        code = source.encode()
        text = ffi.new("char[]", code)
        wgsl = ffi.new("WGPUShaderSourceWGSL *")
        wgsl.chain.sType = lib.WGPUSType_ShaderSourceWGSL
        wgsl.code.data, wgsl.code.length = text, len(code)
        descriptor = ffi.new("WGPUShaderModuleDescriptor *")
        descriptor.nextInChain = ffi.cast("WGPUChainedStruct *", wgsl)
        module = self._api.libf.wgpuDeviceCreateShaderModuleTrusted(device._internal, descriptor, int(checked))
        return self._api.GPUShaderModule("", module, device)

    def record(self, device: Any, launches: Sequence[Launch], copies: Sequence[Copy]) -> Any:
        """Skips the Python objects and the error capture of each dispatch. Errors surface in `finish`."""
        ffi, lib, checked = self._api.ffi, self._api.lib, self._api.libf
        null = ffi.NULL
        encoder = ffi.gc(checked.wgpuDeviceCreateCommandEncoder(device._internal, null), lib.wgpuCommandEncoderRelease)
        if launches:
            compute_pass = checked.wgpuCommandEncoderBeginComputePass(encoder, null)
            set_pipeline = lib.wgpuComputePassEncoderSetPipeline
            set_bind_group = lib.wgpuComputePassEncoderSetBindGroup
            dispatch = lib.wgpuComputePassEncoderDispatchWorkgroups
            with ffi.gc(compute_pass, lib.wgpuComputePassEncoderRelease):
                for pipeline, bind_group, (x, y, z) in launches:
                    set_pipeline(compute_pass, pipeline._internal)
                    set_bind_group(compute_pass, 0, bind_group._internal, 0, null)
                    dispatch(compute_pass, x, y, z)
                checked.wgpuComputePassEncoderEnd(compute_pass)
        for source, size, source_offset, target, target_offset in copies:
            checked.wgpuCommandEncoderCopyBufferToBuffer(
                encoder, source._internal, source_offset, target._internal, target_offset, size
            )
        return encoder

    def finish(self, encoder: Any) -> Any:
        api = self._api
        return api.ffi.gc(api.libf.wgpuCommandEncoderFinish(encoder, api.ffi.NULL), api.lib.wgpuCommandBufferRelease)

    def submit(self, device: Any, commands: Any) -> None:
        self._api.libf.wgpuQueueSubmit(device.queue._internal, 1, [commands])

    def map(self, device: Any, buffer: Any, size: int) -> Bytes:
        """Waits on this thread, where the public call hands over to a polling thread and back."""
        ffi, lib, checked = self._api.ffi, self._api.lib, self._api.libf
        callback = {
            "mode": lib.WGPUCallbackMode_AllowProcessEvents,
            "callback": self._on_mapped,
            "userdata1": buffer._internal,
        }
        address = self._address(buffer._internal)
        checked.wgpuBufferMapAsync(buffer._internal, lib.WGPUMapMode_Read, 0, size, callback)
        while address not in self._map_statuses:
            device._poll_wait()
        if self._map_statuses.pop(address) != lib.WGPUMapAsyncStatus_Success:
            raise RuntimeError("a result cannot be read back")
        return np.frombuffer(ffi.buffer(checked.wgpuBufferGetMappedRange(buffer._internal, 0, size), size), np.uint8)

    def unmap(self, buffer: Any) -> None:
        self._api.libf.wgpuBufferUnmap(buffer._internal)

    def fill(self, mapped: Any, parts: Sequence[Bytes], stride: int) -> None:
        """Copies on several threads, since one alone reaches a third of what the bus carries."""
        memory = np.frombuffer(mapped._experimental_get_mapped_range(), np.uint8)

        def copy_share(thread: int) -> None:
            for index in range(thread, len(parts), _COPY_THREADS):
                start = index * stride
                memory[start : start + parts[index].size] = parts[index].ravel()

        list(self._copiers.map(copy_share, range(_COPY_THREADS)))


def fastest_calls() -> PublicCalls:
    """Returns the private calls, unless wgpu is of a version whose private layer may differ."""
    if wgpu.version_info[:2] == (0, 33):
        return PrivateCalls()
    logger.warning("preheat is tuned for wgpu 0.33; with %s its kernels run slower", wgpu.__version__)
    return PublicCalls()
