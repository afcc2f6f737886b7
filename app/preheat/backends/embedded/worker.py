"""The thread that owns the device. The engines on it take steps in turn."""

import logging
import threading
import time

from preheat.backends.embedded.engine import Engine, Progress
from preheat.backends.embedded.offload_pacer import PAUSE
from preheat.backends.embedded.sequence import EngineSequence
from preheat.errors import DeviceError, Unavailable

logger = logging.getLogger(__name__)

_PAUSES = {Progress.WORKED: 0.0, Progress.WAITING: 0.001, Progress.RESTING: PAUSE}  # seconds


class Worker:
    def __init__(self) -> None:
        self.fault: str | None = None
        self._lost = False
        self._engines: tuple[Engine, ...] = ()
        self._arrivals: list[tuple[Engine, EngineSequence]] = []
        self._changed = threading.Condition()
        self._thread = threading.Thread(target=self._run, name="device", daemon=True)
        self._thread.start()

    def add(self, engine: Engine) -> None:
        self._engines += (engine,)

    def submit(self, engine: Engine, sequence: EngineSequence) -> None:
        with self._changed:
            if self.fault:
                raise Unavailable(self.fault)
            self._arrivals.append((engine, sequence))
            self._changed.notify()

    def stop(self) -> None:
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
                    self._changed.wait_for(lambda: self._arrivals or self.fault, _PAUSES.get(progress))
                arrivals, self._arrivals, fault = self._arrivals, [], self.fault
            for engine, sequence in arrivals:
                engine.scheduler.add(sequence)
            if fault:
                return self._finish(Unavailable(fault))
            progress = max([self._step(engine) for engine in self._engines], default=Progress.IDLE)

    def _finish(self, error: Unavailable) -> None:
        """Fail what is left, and write all that is unsaved down the tiers."""
        for engine in self._engines:
            try:
                engine.fail_all(error, save=not self._lost)
            except DeviceError:
                engine.fail_all(error, save=False)
        for engine in self._engines:
            while (progress := self._step(engine)) != Progress.IDLE:
                time.sleep(_PAUSES[progress])

    def _step(self, engine: Engine) -> Progress:
        try:
            return engine.step()
        except DeviceError as error:
            logger.error("The device is lost: %s", error)
            self._lost = True
            self._set_fault(f"The device is lost, and the server needs a restart: {error}")
            engine.fail_all(Unavailable(str(self.fault)), save=False)
        except Exception:  # the thread must outlive a bug, or every later request would hang
            logger.exception("A step failed")
            engine.fail_all(Unavailable("The engine failed; the server's log has the cause."), save=False)
        return Progress.WORKED
