"""The thread that owns the device. The engines on it take steps in turn."""

import logging
import threading

from preheat.backends.embedded.engine import Engine
from preheat.backends.embedded.sequence import Sequence
from preheat.errors import DeviceError, Unavailable

logger = logging.getLogger(__name__)


class Worker:
    def __init__(self, engines: list[Engine]) -> None:
        self.fault: str | None = None
        self._engines = engines
        self._arrivals: list[tuple[Engine, Sequence]] = []
        self._changed = threading.Condition()
        self._thread = threading.Thread(target=self._run, name="device", daemon=True)
        self._thread.start()

    def submit(self, engine: Engine, sequence: Sequence) -> None:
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
        busy = False
        while True:
            with self._changed:
                if not busy:
                    self._changed.wait_for(lambda: self._arrivals or self.fault)
                arrivals, self._arrivals, fault = self._arrivals, [], self.fault
            for engine, sequence in arrivals:
                engine.scheduler.add(sequence)
            if fault:
                for engine in self._engines:
                    engine.fail_all(Unavailable(fault))
                return
            busy = sum(self._step(engine) for engine in self._engines) > 0

    def _step(self, engine: Engine) -> bool:
        try:
            return engine.step()
        except DeviceError as error:
            logger.error("The device is lost: %s", error)
            self._set_fault(f"The device is lost, and the server needs a restart: {error}")
        except Exception:  # the thread must outlive a bug, or every later request would hang
            logger.exception("A step failed")
            engine.fail_all(Unavailable("The engine failed; the server's log has the cause."))
        return True
