"""Watches how much of the first NVIDIA card's memory is in use."""

import shutil
import subprocess
import threading
from typing import Self

from preheat.utils.units import MIB

_QUERY = ["nvidia-smi", "--id=0", "--query-gpu=memory.used", "--format=csv,noheader,nounits"]
_SAMPLE_SECONDS = 0.5


def used_bytes() -> int | None:
    """Returns what all processes use, since nvidia-smi cannot tell them apart in a container. None if it is absent."""
    if not shutil.which(_QUERY[0]):
        return None
    return int(subprocess.run(_QUERY, capture_output=True, text=True, check=True).stdout) * MIB


class PeakGpuMemory:
    """Samples the memory during its `with` block."""

    def __init__(self, idle_bytes: int | None) -> None:
        """`idle_bytes` is what `used_bytes` gave while no server ran."""
        self.peak_bytes: int | None = None
        """This is the most that was in use beyond `idle_bytes`."""
        self._idle_bytes = idle_bytes
        self._done = threading.Event()
        self._sampler = threading.Thread(target=self._sample)

    def _sample(self) -> None:
        while self._idle_bytes is not None and not self._done.wait(_SAMPLE_SECONDS):
            self.peak_bytes = max(self.peak_bytes or 0, used_bytes() - self._idle_bytes)

    def __enter__(self) -> Self:
        self._sampler.start()
        return self

    def __exit__(self, *_: object) -> None:
        self._done.set()
        self._sampler.join()
