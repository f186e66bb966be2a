"""The record that `access_log=True` logs for each request."""

import logging
import string
from collections.abc import Callable
from urllib.parse import quote

from ..lowlevel import get_logger
from ._asgi import Scope

logger = get_logger("trioruntime.access")

# A client's text is percent-encoded apart from these, so it can hold no space, quote or line break.
SAFE_CHARACTERS = string.punctuation.replace('"', "").replace("\\", "")

# The most bytes of a method or a path that are logged.
MAX_TEXT_BYTES = 1024


class AccessRecord:
    """Copies what it needs from *scope* at once, because the app may change the scope."""

    def __init__(self, scope: Scope, now: Callable[[], float]) -> None:
        self._now = now
        self._began = now()
        self._client = scope["client"][0]
        self._scheme = scope.get("scheme", "-")
        self._http_version = scope.get("http_version", "-")
        self._method = scope.get("method", "GET" if "type" in scope else "-")
        self._raw_path = scope.get("raw_path", b"-")

    def log(self, status: int) -> None:
        if not logger.isEnabledFor(logging.INFO):
            return
        fields = {
            "client": self._client,
            "method": _escape(self._method),
            "path": _escape(self._raw_path),
            "http_version": self._http_version,
            "status": status,
            "duration_ms": round((self._now() - self._began) * 1000, 3),
            "scheme": self._scheme,
        }
        message = '%s "%s %s HTTP/%s" %d %.1f ms'
        logger.info(message, *list(fields.values())[:-1], extra=fields)


def _escape(text: str | bytes) -> str:
    return quote(text[:MAX_TEXT_BYTES], safe=SAFE_CHARACTERS)
