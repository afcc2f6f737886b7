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


class PublicCalls:
    read_mode = "READ"

    def compile(self, device: Any, source: str) -> Any:
        return device.create_shader_module(code=source)

    def record(self, compute_pass: Any, launches: Sequence[Launch]) -> None:
        for pipeline, bind_group, grid in launches:
            compute_pass.set_pipeline(pipeline)
            compute_pass.set_bind_group(0, bind_group)
            compute_pass.dispatch_workgroups(*grid)

    def fill(self, mapped: Any, parts: Sequence[Bytes], stride: int) -> None:
        for at, part in enumerate(parts):
            mapped.write_mapped(part, at * stride)


class PrivateCalls(PublicCalls):
    read_mode = "READ_NOSYNC"  # spares an empty submission before each mapping

    def __init__(self) -> None:
        from wgpu.backends.wgpu_native import _api

        self._api = _api
        self._copiers = ThreadPoolExecutor(_COPY_THREADS, thread_name_prefix="upload")
        self._create_trusted = _api.libf.wgpuDeviceCreateShaderModuleTrusted

    def compile(self, device: Any, source: str) -> Any:
        """Keep bounds checks, and drop the counter that wgpu adds to every loop: it prevents unrolling."""
        ffi, lib = self._api.ffi, self._api.lib
        code = source.encode()
        text = ffi.new("char[]", code)
        wgsl = ffi.new("WGPUShaderSourceWGSL *")
        wgsl.chain.sType = lib.WGPUSType_ShaderSourceWGSL
        wgsl.code.data, wgsl.code.length = text, len(code)
        descriptor = ffi.new("WGPUShaderModuleDescriptor *")
        descriptor.nextInChain = ffi.cast("WGPUChainedStruct *", wgsl)
        bounds_checks = 1
        module = self._create_trusted(device._internal, descriptor, bounds_checks)
        return self._api.GPUShaderModule("", module, device)

    def record(self, compute_pass: Any, launches: Sequence[Launch]) -> None:
        """Skip the error capture around each call. A pass reports its errors when it is finished."""
        lib, null, target = self._api.lib, self._api.ffi.NULL, compute_pass._internal
        for pipeline, bind_group, grid in launches:
            lib.wgpuComputePassEncoderSetPipeline(target, pipeline._internal)
            lib.wgpuComputePassEncoderSetBindGroup(target, 0, bind_group._internal, 0, null)
            lib.wgpuComputePassEncoderDispatchWorkgroups(target, *grid)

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
