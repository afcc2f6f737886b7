"""The places where wgpu-py's private layer is faster than its public one. Nothing else may touch it."""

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
    pipeline: Any
    bind_group: Any
    grid: tuple[int, int, int]


class Copy(NamedTuple):
    source: Any
    size: int
    start: int
    target: Any
    offset: int


class PublicCalls:
    def compile(self, device: Any, source: str, *, checked: bool) -> Any:
        return device.create_shader_module(code=source)

    def record(self, device: Any, launches: Sequence[Launch], copies: Sequence[Copy]) -> Any:
        encoder = device.create_command_encoder()
        compute_pass = encoder.begin_compute_pass()
        for pipeline, bind_group, grid in launches:
            compute_pass.set_pipeline(pipeline)
            compute_pass.set_bind_group(0, bind_group)
            compute_pass.dispatch_workgroups(*grid)
        compute_pass.end()
        for source, size, start, target, offset in copies:
            encoder.copy_buffer_to_buffer(source, start, target, offset, size)
        return encoder

    def finish(self, encoder: Any) -> Any:
        """Two thirds of the time of recording, in which other threads can run. The result can be submitted once."""
        return encoder.finish()

    def submit(self, device: Any, commands: Any) -> None:
        device.queue.submit([commands])

    def map(self, device: Any, buffer: Any, size: int) -> Bytes:
        """Wait for the work that writes to it."""
        buffer.map_sync("READ", 0, size)
        return np.frombuffer(buffer.read_mapped(0, size, copy=False), np.uint8)

    def unmap(self, buffer: Any) -> None:
        buffer.unmap()

    def fill(self, mapped: Any, parts: Sequence[Bytes], stride: int) -> None:
        for at, part in enumerate(parts):
            mapped.write_mapped(part, at * stride)


class PrivateCalls(PublicCalls):
    def __init__(self) -> None:
        from wgpu.backends.wgpu_native import _api

        self._api = _api
        self._copiers = ThreadPoolExecutor(_COPY_THREADS, thread_name_prefix="upload")
        self._statuses: list[int] = []
        signature = "void(WGPUMapAsyncStatus, WGPUStringView, void *, void *)"
        self._on_mapped = _api.ffi.callback(signature, lambda status, *_: self._statuses.append(status))

    def compile(self, device: Any, source: str, *, checked: bool) -> Any:
        """Drop the counter that wgpu adds to every loop: it prevents unrolling. `checked` keeps bounds checks."""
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
        """Skip the Python objects, and the error capture around each call: an encoder reports when it is finished."""
        ffi, lib, checked, null = self._api.ffi, self._api.lib, self._api.libf, self._api.ffi.NULL
        encoder = ffi.gc(checked.wgpuDeviceCreateCommandEncoder(device._internal, null), lib.wgpuCommandEncoderRelease)
        if launches:
            compute_pass = checked.wgpuCommandEncoderBeginComputePass(encoder, null)
            set_pipeline, bind = lib.wgpuComputePassEncoderSetPipeline, lib.wgpuComputePassEncoderSetBindGroup
            dispatch = lib.wgpuComputePassEncoderDispatchWorkgroups
            with ffi.gc(compute_pass, lib.wgpuComputePassEncoderRelease):
                for pipeline, bind_group, (x, y, z) in launches:
                    set_pipeline(compute_pass, pipeline._internal)
                    bind(compute_pass, 0, bind_group._internal, 0, null)
                    dispatch(compute_pass, x, y, z)
                checked.wgpuComputePassEncoderEnd(compute_pass)
        for source, size, start, target, offset in copies:
            checked.wgpuCommandEncoderCopyBufferToBuffer(
                encoder, source._internal, start, target._internal, offset, size
            )
        return encoder

    def finish(self, encoder: Any) -> Any:
        api = self._api
        return api.ffi.gc(api.libf.wgpuCommandEncoderFinish(encoder, api.ffi.NULL), api.lib.wgpuCommandBufferRelease)

    def submit(self, device: Any, commands: Any) -> None:
        self._api.libf.wgpuQueueSubmit(device.queue._internal, 1, [commands])

    def map(self, device: Any, buffer: Any, size: int) -> Bytes:
        """Wait on this thread. The public call hands over to a polling thread and back."""
        ffi, lib, checked = self._api.ffi, self._api.lib, self._api.libf
        callback = {"mode": lib.WGPUCallbackMode_AllowProcessEvents, "callback": self._on_mapped}
        self._statuses.clear()
        checked.wgpuBufferMapAsync(buffer._internal, lib.WGPUMapMode_Read, 0, size, callback)
        while not self._statuses:
            device._poll_wait()
        if self._statuses != [lib.WGPUMapAsyncStatus_Success]:
            raise RuntimeError("a result cannot be read back")
        return np.frombuffer(ffi.buffer(checked.wgpuBufferGetMappedRange(buffer._internal, 0, size), size), np.uint8)

    def unmap(self, buffer: Any) -> None:
        self._api.libf.wgpuBufferUnmap(buffer._internal)

    def fill(self, mapped: Any, parts: Sequence[Bytes], stride: int) -> None:
        """Copy on several threads: one alone reaches a third of what the bus carries."""
        memory = np.frombuffer(mapped._experimental_get_mapped_range(), np.uint8)

        def copy(first: int) -> None:
            for at in range(first, len(parts), _COPY_THREADS):
                memory[at * stride :][: parts[at].size] = parts[at].ravel()

        list(self._copiers.map(copy, range(_COPY_THREADS)))


def fastest_calls() -> PublicCalls:
    if wgpu.version_info[:2] == (0, 33):
        return PrivateCalls()
    logger.warning("preheat is tuned for wgpu 0.33; with %s its kernels run slower", wgpu.__version__)
    return PublicCalls()
