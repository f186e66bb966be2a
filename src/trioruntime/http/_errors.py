"""Replies for the errors that are safe to show a client, in Starlette and FastAPI."""

from collections.abc import Awaitable, Callable
from typing import Any

from .. import ConfigError, ServiceError
from ..lowlevel import get_logger

logger = get_logger("trioruntime")


def error_handlers() -> dict[Any, Callable[[Any, Any], Awaitable[Any]]]:
    """Return handlers to merge into an app's own: `exception_handlers={**error_handlers()}`."""
    return {ServiceError: _handle_service_error}


def install_error_handlers(starlette_app: Any) -> None:
    """Add `error_handlers()` to an app that has not begun to serve."""
    if ServiceError in starlette_app.exception_handlers:
        raise ConfigError(
            "This app already has a handler for ServiceError; to combine handlers, pass "
            "exception_handlers={**error_handlers(), **your_own} when you make it"
        )
    if starlette_app.middleware_stack is not None:
        raise ConfigError("This app has begun to serve; install the error handlers before that")
    for error_type, handler in error_handlers().items():
        starlette_app.add_exception_handler(error_type, handler)


async def _handle_service_error(request: object, error: ServiceError) -> Any:  # noqa: ASYNC124
    """Turn *error* into a response. It is async because Starlette runs a `def` in a thread."""
    # Starlette is not a dependency, so it is imported only once it has called this.
    from starlette.responses import JSONResponse

    if error.status >= 500:
        # The response hides the cause, and the server never sees an error that was handled. So
        # this is the only record of it.
        logger.error("A request failed with %s", error.code, exc_info=error)
    content = {"error": error.code, "message": error.public_message, "status": error.status}
    return JSONResponse(content, error.status)
