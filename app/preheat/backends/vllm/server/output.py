"""Follows what vLLM prints, to show how far it has loaded, and to say why it has died."""

import logging
import os
import re
from collections import deque

logger = logging.getLogger(__name__)

_PREFIX = re.compile(r"(\x1b\[[\d;]*m|\(\w+ pid=\d+\) ?|[A-Z]+ [\d-]+ [\d:]+ \[[\w./]+:\d+\] ?)+")
_EXCEPTION = re.compile(r"[\w.]*(Error|Exception): |\S+( serve)?: error: |\s+Value error, ")
_KEPT_EXCEPTIONS = 6
_MAX_LINE_CHARACTERS = 600


class OutputReader:
    """vLLM's lines can quote a prompt, so they are logged only if the operator has set `VLLM_LOGGING_LEVEL`."""

    def __init__(self) -> None:
        self.latest = ""
        """This is the last line of news or of a progress bar, without vLLM's prefix."""
        self._exceptions: deque[str] = deque(maxlen=_KEPT_EXCEPTIONS)
        self._logs_every_line = "VLLM_LOGGING_LEVEL" in os.environ

    @property
    def exceptions(self) -> str:
        """Gives the last exceptions. The cause comes early, and long tracebacks from the other processes follow it."""
        return "\n".join(self._exceptions.copy())

    def clear(self) -> None:
        self.latest = ""
        self._exceptions.clear()

    def read_line(self, line: str) -> None:
        if self._logs_every_line:
            logger.info("vLLM: %s", line)
        line = line.rpartition("\r")[2]  # a progress bar draws over itself
        prefix = _PREFIX.match(line)
        if prefix and "WARNING" in prefix[0]:  # vLLM warns, with a traceback, of each optional package that it lacks
            return
        text = line[prefix.end() if prefix else 0 :][:_MAX_LINE_CHARACTERS]
        if (prefix and "INFO" in prefix[0]) or "%" in text:
            self.latest = text.strip()
        if _EXCEPTION.match(text) and text not in self._exceptions:
            self._exceptions.append(text)
