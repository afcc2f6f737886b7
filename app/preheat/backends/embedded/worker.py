"""The thread that owns the device. The engines of all embedded models take their steps on it in turn."""

import logging
import threading
import time

from preheat.backends.embedded.engine import Engine, Progress, out_of_memory
from preheat.backends.embedded.offload_pacer import PAUSE_SECONDS
from preheat.backends.embedded.sequence import EngineSequence
from preheat.errors import DeviceError, OutOfDeviceMemory, Unavailable

logger = logging.getLogger(__name__)

# The thread waits this long after a round of steps. After `IDLE`, it waits until a sequence arrives.
_WAIT_SECONDS = {Progress.WORKED: 0.0, Progress.WAITING: 0.001, Progress.RESTING: PAUSE_SECONDS}


class Worker:
    """Starts the device's thread. Its public methods are for other threads."""

    def __init__(self) -> None:
        self.fault: str | None = None
        """Once the worker has stopped taking sequences, this says why."""
        self._device_is_lost = False
        self._engines: tuple[Engine, ...] = ()
        self._arrivals: list[tuple[Engine, EngineSequence]] = []
        self._changed = threading.Condition()
        self._thread = threading.Thread(target=self._run, name="device", daemon=True)
        self._thread.start()

    def add(self, engine: Engine) -> None:
        self._engines += (engine,)

    def submit(self, engine: Engine, sequence: EngineSequence) -> None:
        """Hands a sequence to an engine, or raises `Unavailable` if the worker has stopped."""
        with self._changed:
            if self.fault:
                raise Unavailable(self.fault)
            self._arrivals.append((engine, sequence))
            self._changed.notify()

    def stop(self) -> None:
        """Fails the sequences that are left, and returns once their pages have been offloaded."""
        self._set_fault("The server is shutting down.")
        self._thread.join()

    def _set_fault(self, fault: str) -> None:
        with self._changed:
            self.fault = self.fault or fault
            self._changed.notify()

    def _run(self) -> None:
        progress = Progress.IDLE
        while True:
            with self._changed:
                if progress != Progress.WORKED:
                    self._changed.wait_for(lambda: self._arrivals or self.fault, _WAIT_SECONDS.get(progress))
                arrivals, self._arrivals = self._arrivals, []
                fault = self.fault
            for engine, sequence in arrivals:
                engine.scheduler.add(sequence)
            if fault:
                self._shut_down(Unavailable(fault))
                return
            progress = max([self._step(engine) for engine in self._engines], default=Progress.IDLE)

    def _shut_down(self, error: Unavailable) -> None:
        """Fails every sequence, and then steps each engine until it has offloaded all its pages."""
        for engine in self._engines:
            try:
                engine.fail_all(error, trust_device=not self._device_is_lost)
            except DeviceError:
                engine.fail_all(error, trust_device=False)
        for engine in self._engines:
            while (progress := self._step(engine)) != Progress.IDLE:
                time.sleep(_WAIT_SECONDS[progress])

    def _step(self, engine: Engine) -> Progress:
        """Takes one engine's step. If that fails, so do all the engine's sequences."""
        try:
            return engine.step()
        except OutOfDeviceMemory as error:  # The engine recovers from this by itself, unless it was moving pages.
            logger.error("The device is out of memory: %s", error)
            engine.fail_all(out_of_memory(), trust_device=False)
        except DeviceError as error:
            logger.error("The device is lost: %s", error)
            self._device_is_lost = True
            self._set_fault(f"The device is lost, and the server needs a restart: {error}")
            engine.fail_all(Unavailable(str(self.fault)), trust_device=False)
        except Exception:  # The thread must outlive a bug, or every later request would hang.
            logger.exception("A step failed")
            engine.fail_all(Unavailable("The engine failed; the server's log has the cause."), trust_device=False)
        return Progress.WORKED
