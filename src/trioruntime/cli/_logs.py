"""The log formats of `trioruntime run`."""

import json
import logging
import re
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import UTC, datetime

import click

from .._core.workers import this_process
from ..telemetry import LogContext

LEVEL_COLOURS = {"INFO": "green", "WARNING": "yellow", "ERROR": "red", "CRITICAL": "red"}

# The characters that can move a terminal's cursor, end a line or reorder its text, apart from "\n".
CONTROL_CHARACTER = re.compile(r"[\x00-\x09\x0b-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069]")

# Each further line of a record begins with this, so that it cannot be taken for a record.
CONTINUATION = "  | "


def escape(text: str) -> str:
    """Return *text* in a form that can neither control a terminal nor pass for further records."""
    text = CONTROL_CHARACTER.sub(lambda match: ascii(match[0])[1:-1], text)
    return text.replace("\n", "\n" + CONTINUATION)


class TextFormatter(logging.Formatter):
    """Formats a record for people to read. `LogContext` must have filtered the record."""

    def format(self, record: logging.LogRecord) -> str:
        level = f"{record.levelname:<7}"
        if sys.stderr.isatty():
            level = click.style(level, fg=LEVEL_COLOURS.get(record.levelname))
        fields = vars(record)
        context = " ".join(str(fields[key]) for key in ("component", "message_id") if fields[key])
        worker = f"worker-{this_process.worker.slot} " if this_process.worker else ""
        text = f"[{worker}{context or record.name}] {super().format(record)}"
        return f"{self.formatTime(record)} {level} {escape(text)}"


# The attributes that an HTTP server gives each record of its access log.
ACCESS_FIELDS = ("client", "scheme", "method", "path", "http_version", "status", "duration_ms")


class JsonFormatter(logging.Formatter):
    """Formats a record as one line of JSON. `LogContext` must have filtered the record."""

    def format(self, record: logging.LogRecord) -> str:
        entry = {
            "time": datetime.fromtimestamp(record.created, UTC).isoformat(timespec="milliseconds"),
            "level": record.levelname,
            "logger": record.name,
            "message": record.getMessage(),
            "component": vars(record)["component"],
            "message_id": vars(record)["message_id"],
        }
        if this_process.worker:
            entry["worker"] = this_process.worker.slot
        if record.name == "trioruntime.access":
            entry.update({name: vars(record).get(name) for name in ACCESS_FIELDS})
        if record.exc_info:
            entry["exception"] = self.formatException(record.exc_info)
        if record.stack_info:
            entry["stack"] = record.stack_info
        return json.dumps(entry, default=str)


@contextmanager
def logging_around_import(log_format: str | None, level: str | None) -> Iterator[None]:
    """Log to standard error, and let the block set up logging of its own.

    What the block sets up stays. A format or level that was asked for is applied on top of it.
    """
    root = logging.getLogger()
    handler = logging.StreamHandler()
    handler.addFilter(LogContext(absent=None))
    handler.setFormatter(JsonFormatter() if log_format == "json" else TextFormatter())
    # `basicConfig` does nothing once the root logger has a handler, and the user's module may call
    # it. So during the import, our handler is only the fallback for records that find no other.
    logging.lastResort = handler
    root.setLevel((level or "info").upper())
    if level != "debug":
        # httpx logs each request at INFO, which would be a line for every poll.
        logging.getLogger("httpx").setLevel(logging.WARNING)
    yield
    if log_format or not root.handlers:
        root.addHandler(handler)
    if level:
        root.setLevel(level.upper())
    logging.captureWarnings(True)
