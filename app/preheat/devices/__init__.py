"""The devices on which the embedded engine computes: an NVIDIA card through CUDA, any GPU through wgpu, or the CPU."""

import ctypes
import logging
from importlib.util import find_spec

from preheat.config import DeviceChoice
from preheat.devices.base import AnyDevice
from preheat.devices.cpu.device import CpuDevice
from preheat.errors import DeviceError, StartupError

logger = logging.getLogger(__name__)

_INSTALL_CUDA = "Install the extra `cuda`: in a clone, run `scripts/install cuda`, or `pip install '.[cuda]'`."


def open_device(choice: DeviceChoice) -> AnyDevice:
    """Opens the device that --device names.

    `auto` takes CUDA if it is installed and works, or else a hardware GPU, or else the CPU. Only `gpu` accepts a
    software adapter.
    """
    if choice == "cpu":
        return CpuDevice()
    if choice == "cuda":
        if not _has_cuda_extra():
            raise StartupError(f"--device cuda needs PyTorch and Triton. {_INSTALL_CUDA}")
        try:
            return _open_cuda()
        except DeviceError as error:
            raise StartupError(f"Cannot use CUDA: {error}. Try --device gpu.") from error
    if choice == "gpu":
        try:
            return _open_webgpu(allow_software=True)
        except DeviceError as error:
            raise StartupError(f"Cannot use a GPU: {error}. Install its driver, or use --device cpu.") from error

    if _has_nvidia_driver():
        if not _has_cuda_extra():
            logger.info(
                "With CUDA, this NVIDIA card would compute cold prompts about ten times as fast. %s", _INSTALL_CUDA
            )
        else:
            try:
                return _open_cuda()
            except DeviceError as error:
                logger.warning("Not using CUDA: %s", error)
    return open_without_cuda()


def open_without_cuda() -> AnyDevice:
    """Opens what `auto` takes where CUDA fails: a hardware GPU through wgpu if there is one, and else the CPU."""
    try:
        return _open_webgpu(allow_software=False)
    except DeviceError as error:
        logger.info("Using the CPU: %s", error)
        return CpuDevice()


def _open_webgpu(*, allow_software: bool) -> AnyDevice:
    # Importing wgpu loads graphics drivers, which the other devices must be able to do without.
    from preheat.devices.webgpu.context import Context, find_adapter
    from preheat.devices.webgpu.device import GpuDevice

    return GpuDevice(Context(find_adapter(allow_software=allow_software)))


def _open_cuda() -> AnyDevice:
    try:
        from preheat.devices.cuda.context import open_context
        from preheat.devices.cuda.device import CudaDevice
    except (ImportError, OSError) as error:
        raise DeviceError(f"PyTorch or Triton is damaged or too old ({error})") from error
    return CudaDevice(open_context())


def _has_cuda_extra() -> bool:
    return bool(find_spec("torch") and find_spec("triton"))


def _has_nvidia_driver() -> bool:
    """Looks for the driver's library, since PyTorch takes seconds to import. Triton runs only on Linux."""
    try:
        ctypes.CDLL("libcuda.so.1")
    except OSError:
        return False
    return True
