"""Serving ASGI apps, cancelling abandoned requests, and answering probes."""

from ._disconnect import CancelOnDisconnect, client_disconnected
from ._errors import error_handlers, install_error_handlers
from ._health import HealthRoutes
from ._server import HttpServer

__all__ = [
    "CancelOnDisconnect",
    "HealthRoutes",
    "HttpServer",
    "client_disconnected",
    "error_handlers",
    "install_error_handlers",
]
