"""The log's two formats. A record may carry `fields`."""

import json
import logging
import re
from datetime import UTC, datetime

_BARE = re.compile(r"[\w./{}:-]+", re.ASCII)


class _Plain(logging.Formatter):
    def formatMessage(self, record: logging.LogRecord) -> str:
        fields = getattr(record, "fields", {})
        pairs = (f"{key}={own if _BARE.fullmatch(str(own)) else json.dumps(own)}" for key, own in fields.items())
        return " ".join([self.formatTime(record, "%Y-%m-%d %H:%M:%S"), record.levelname, record.message, *pairs])


class _Json(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        time = datetime.fromtimestamp(record.created, UTC).isoformat(timespec="milliseconds")
        line = {"time": time, "level": record.levelname.lower(), "message": record.getMessage()}
        if record.exc_info:
            line["exception"] = self.formatException(record.exc_info)
        return json.dumps(line | getattr(record, "fields", {}))


def set_up_log(format_: str) -> None:
    handler = logging.StreamHandler()
    handler.setFormatter(_Json() if format_ == "json" else _Plain())
    logging.basicConfig(handlers=[handler], force=True)
    logging.getLogger("preheat").setLevel(logging.INFO)
