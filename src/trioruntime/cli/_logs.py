"""The log formats of `trioruntime run`."""

import json
import logging
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import UTC, datetime

import click

from ..telemetry import LogContext

COLOURS = {"INFO": "green", "WARNING": "yellow", "ERROR": "red", "CRITICAL": "red"}


class TextFormatter(logging.Formatter):
    def formatMessage(self, record: logging.LogRecord) -> str:
        level = f"{record.levelname:<7}"
        if sys.stderr.isatty():
            level = click.style(level, fg=COLOURS.get(record.levelname))
        fields = vars(record)
        where = " ".join(str(fields[key]) for key in ("component", "message_id") if fields[key])
        return f"{self.formatTime(record)} {level} [{where or record.name}] {record.message}"


class JsonFormatter(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        entry = {
            "time": datetime.fromtimestamp(record.created, UTC).isoformat(timespec="milliseconds"),
            "level": record.levelname,
            "logger": record.name,
            "message": record.getMessage(),
            "component": vars(record)["component"],
            "message_id": vars(record)["message_id"],
        }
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
    handler, root = logging.StreamHandler(), logging.getLogger()
    handler.addFilter(LogContext(absent=None))
    handler.setFormatter(JsonFormatter() if log_format == "json" else TextFormatter())
    # On the root logger this early, it would make the module's `basicConfig` do nothing.
    logging.lastResort = handler
    root.setLevel((level or "info").upper())
    if level != "debug":
        logging.getLogger("httpx").setLevel(logging.WARNING)  # It has a line for every poll.
    yield
    if log_format or not root.handlers:
        root.addHandler(handler)
    if level:
        root.setLevel(level.upper())
    logging.captureWarnings(True)
