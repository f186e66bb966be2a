"""The errors that the lifecycle raises."""

from collections.abc import Sequence

import trio

PASSING = (trio.Cancelled, KeyboardInterrupt, SystemExit, GeneratorExit)


class ConfigError(ValueError):
    """A setting is not allowed. The text names the option, its value and what is allowed."""


class LifecycleError(RuntimeError):
    """Something was used in a state that doesn't allow it, such as after it had stopped."""


class ComponentError(Exception):
    """The base of what `serve` raises. The cause is chained.

    Attributes:
        component: The name of the component at fault.
        errors: Whatever else went wrong during the same run.
    """

    def __init__(self, message: str, *, component: str = "") -> None:
        super().__init__(message)
        self.component = component
        self.errors: Sequence[BaseException] = ()


class StartError(ComponentError):
    """A component could not open. What had opened is closed again, and no work has run."""


class StartTimeout(StartError):
    """A component did not open in time. The text gives the line at which it was waiting."""


class ComponentFailed(ComponentError):
    """A critical component failed for good, so everything was stopped gracefully."""


class ShutdownError(ComponentError):
    """A component failed to stop cleanly. The others were still closed."""


class ShutdownStuck(ShutdownError):
    """A task or thread ignored its cancellation. Its stack is in the log."""


class ServiceError(Exception):
    """The base of errors that an HTTP client may be told of, in the fixed words of their class.

    The exception's own text is for the log, and never reaches the client.
    """

    code = "internal_error"
    status = 500
    public_message = "The request could not be completed."


def split_failure(raised: BaseException) -> tuple[BaseException | None, BaseException | None]:
    """Return the part of what a user's code *raised* that must pass, and the part that failed."""
    if isinstance(raised, BaseExceptionGroup):
        return raised.split(PASSING)
    return (raised, None) if isinstance(raised, PASSING) else (None, raised)


def leaves(error: BaseException) -> list[BaseException]:
    """Return the exceptions inside *error* if it is a group, or else *error* itself."""
    if isinstance(error, BaseExceptionGroup):
        return [leaf for member in error.exceptions for leaf in leaves(member)]
    return [error]


def describe(error: BaseException) -> str:
    """Return one line that says what *error* is."""
    first = leaves(error)[0]
    text = str(first)
    return f"{type(first).__name__}: {text}" if text else type(first).__name__
