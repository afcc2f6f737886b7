"""This module writes the log to standard error, as plain lines or as JSON.

A record may carry structured data, which its caller passes as `extra={"fields": {...}}`. Both formats write it.
"""

import json
import logging
import re
from datetime import UTC, datetime
from typing import TYPE_CHECKING

if TYPE_CHECKING:  # the settings are slow to import, and the commands that only call a server need none
    from preheat.config.settings import LogFormat

_NEEDS_NO_QUOTES = re.compile(r"[\w./{}:-]+", re.ASCII)


class _PlainFormatter(logging.Formatter):
    """This formatter writes the time, the level and the message, and then each field as `key=value`."""

    def formatMessage(self, record: logging.LogRecord) -> str:
        words = [self.formatTime(record, "%Y-%m-%d %H:%M:%S"), record.levelname, record.message]
        for key, value in getattr(record, "fields", {}).items():
            text = str(value)
            if not _NEEDS_NO_QUOTES.fullmatch(text):  # a client's text must not be able to forge a field or a line
                text = json.dumps(value)
            words.append(f"{key}={text}")
        return " ".join(words)


class _JsonFormatter(logging.Formatter):
    """This formatter writes each record as one JSON object on one line."""

    def format(self, record: logging.LogRecord) -> str:
        time = datetime.fromtimestamp(record.created, UTC).isoformat(timespec="milliseconds")
        entry = {"time": time, "level": record.levelname.lower(), "message": record.getMessage()}
        if record.exc_info:
            entry["exception"] = self.formatException(record.exc_info)
        return json.dumps(entry | getattr(record, "fields", {}))


def set_up_log(log_format: "LogFormat") -> None:
    """Replaces the root logger's handlers. preheat then logs from the level INFO, and libraries from WARNING."""
    handler = logging.StreamHandler()
    handler.setFormatter(_JsonFormatter() if log_format == "json" else _PlainFormatter())
    logging.basicConfig(handlers=[handler], force=True)
    logging.getLogger("preheat").setLevel(logging.INFO)
