"""The command's log, as plain lines or as JSON."""

import json
import logging
from datetime import UTC, datetime

from trireme.config.options import REQUEST_LINE

_handler = logging.StreamHandler()


class _Plain(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        message = super().format(record)
        if record.levelno >= logging.ERROR:
            return f"Error: {message}"
        return f"WARNING: {message}" if record.levelno >= logging.WARNING else message


class _Json(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        time = datetime.fromtimestamp(record.created, UTC).isoformat(timespec="milliseconds")
        line = {"timestamp": time, "level": record.levelname, "message": super().format(record)}
        if line["message"].startswith(REQUEST_LINE + "{"):
            line |= {"message": REQUEST_LINE.strip(), **json.loads(line["message"].removeprefix(REQUEST_LINE))}
        return json.dumps(line)


def set_up(as_json: bool = False) -> None:
    """Sends the `trireme` logger to standard error. A later call only changes the format."""
    _handler.setFormatter(_Json() if as_json else _Plain())
    logging.getLogger("trireme").addHandler(_handler)
    logging.getLogger("trireme").setLevel(logging.INFO)
