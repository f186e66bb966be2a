"""Replies for the errors that are safe to show a client, in Starlette and FastAPI."""

from collections.abc import Awaitable, Callable
from typing import Any

from .._core.errors import ConfigError, ServiceError
from .._core.logs import logger


def error_handlers() -> dict[Any, Callable[[Any, Any], Awaitable[Any]]]:
    """Return handlers to merge into an app's own: `exception_handlers={**error_handlers()}`."""
    return {ServiceError: _reply_to}


def install_error_handlers(starlette_app: Any) -> None:
    """Add `error_handlers()` to an app that has not begun to serve."""
    if ServiceError in starlette_app.exception_handlers:
        raise ConfigError(
            "This app already has a handler for ServiceError; to combine handlers, pass "
            "exception_handlers={**error_handlers(), **your_own} when you make it"
        )
    if starlette_app.middleware_stack is not None:
        raise ConfigError("This app has begun to serve; install the error handlers before that")
    for kind, handler in error_handlers().items():
        starlette_app.add_exception_handler(kind, handler)


async def _reply_to(request: object, error: ServiceError) -> Any:  # noqa: ASYNC124
    # Starlette would run a plain function in a thread.
    from starlette.responses import JSONResponse

    if error.status >= 500:  # The reply says next to nothing, and the server sees no error.
        logger.error("A request failed with %s", error.code, exc_info=error)
    content = {"error": error.code, "message": error.public_message, "status": error.status}
    return JSONResponse(content, error.status)
