"""The devices on which the embedded engine computes: a GPU through wgpu, or the CPU through NumPy."""

import logging

from preheat.config import DeviceChoice
from preheat.devices.base import AnyDevice
from preheat.devices.cpu.device import CpuDevice
from preheat.errors import DeviceError, StartupError

logger = logging.getLogger(__name__)


def open_device(choice: DeviceChoice) -> AnyDevice:
    """Opens the device that --device names.

    `auto` takes a hardware GPU if there is one, and the CPU otherwise. Only `gpu` accepts a software adapter.
    """
    if choice == "cpu":
        return CpuDevice()
    # Importing wgpu loads graphics drivers, which `cpu` must be able to do without.
    from preheat.devices.webgpu.context import Context, find_adapter
    from preheat.devices.webgpu.device import GpuDevice

    try:
        return GpuDevice(Context(find_adapter(allow_software=choice == "gpu")))
    except DeviceError as error:
        if choice == "gpu":
            raise StartupError(f"Cannot use a GPU: {error}. Install its driver, or use --device cpu.") from error
        logger.info("Using the CPU: %s", error)
        return CpuDevice()
