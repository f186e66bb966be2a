"""Where in the service a log record was made."""

import logging

from .._core.host import enclosing
from .._core.logs import current_message_id


class LogContext(logging.Filter):
    """For a handler's `addFilter`: gives each record a `component` and a `message_id`.

    Outside a component, or a message's handler, they are *absent*.
    """

    def __init__(self, absent: str | None = "-") -> None:
        super().__init__()
        self._absent = absent

    def filter(self, record: logging.LogRecord) -> bool:
        inside = enclosing.get()
        record.__dict__.setdefault("component", inside[-1].name if inside else self._absent)
        record.__dict__.setdefault("message_id", current_message_id.get() or self._absent)
        return True
