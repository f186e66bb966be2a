"""The errors that the lifecycle raises."""

from collections.abc import Sequence

import trio

from .redaction import blank_secrets, without_secrets

# The exceptions that are no failure of the code that met them, and must go on upward.
PROPAGATED_EXCEPTIONS = (trio.Cancelled, KeyboardInterrupt, GeneratorExit)

BRIDGE_HINT = "This code needs asyncio, but ran on Trio; run it on trioruntime.bridge.AsyncioBridge"


class ConfigError(ValueError):
    """A setting is not allowed. The text names the option, its value and what is allowed."""


class LifecycleError(RuntimeError):
    """Something was used in a state that doesn't allow it, such as after it had stopped."""


class NotAsync(TypeError):
    """A function that has to be async returned nothing to await. A restart would not help."""


class ComponentError(Exception):
    """The base of what `serve` raises. The cause is chained.

    Attributes:
        component: The name of the component at fault.
        cause: The original exception, if there is one. It is the `__cause__` too, unless its
            traceback would show a URL's secrets. A copy without them is then chained.
        errors: Whatever else went wrong during the same run.
    """

    def __init__(self, message: str, *, component: str = "") -> None:
        super().__init__(message)
        self.component = component
        self.cause: BaseException | None = None
        self.errors: Sequence[BaseException] = ()

    def _add_causes(self, causes: Sequence[BaseException]) -> None:
        """Chain the first of *causes*, and keep the others in `errors`."""
        self.cause = causes[0]
        self.__cause__ = without_secrets(causes[0])
        self.errors = list(causes[1:])

    def _add_errors(self, errors: Sequence[BaseException]) -> None:
        self.errors = (*self.errors, *errors)

    def _attribute_to(self, component: str) -> None:
        """Name the component at fault, unless whoever raised this has done so."""
        self.component = self.component or component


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
    """Return the part of what a user's code *raised* that must pass, and the part that failed.

    Use it around the code for one message or request. A `SystemExit` is a failure of that code,
    because one bad input to something like `argparse` must not end the service.
    """
    if isinstance(raised, BaseExceptionGroup):
        return raised.split(PROPAGATED_EXCEPTIONS)
    return (raised, None) if isinstance(raised, PROPAGATED_EXCEPTIONS) else (None, raised)


def flatten_group(error: BaseException) -> list[BaseException]:
    """Return the exceptions inside *error* if it is a group, or else *error* itself."""
    if isinstance(error, BaseExceptionGroup):
        return [leaf for member in error.exceptions for leaf in flatten_group(member)]
    return [error]


def describe_error(error: BaseException) -> str:
    """Return one line that says what *error* is, without the password or query of any URL."""
    first = flatten_group(error)[0]
    text = blank_secrets(str(first))
    line = f"{type(first).__name__}: {text}" if text else type(first).__name__
    return f"{line}. {BRIDGE_HINT}" if needs_bridge(first) else line


def needs_bridge(error: BaseException) -> bool:
    """Say whether *error* is what asyncio raises when its code is called from Trio."""
    # asyncio has no class for this error, so its text is all there is to go by.
    return type(error) is RuntimeError and error.args == ("no running event loop",)


def add_bridge_hint(error: BaseException) -> None:
    """If *error* comes from asyncio code that ran on Trio, add the cure to its traceback."""
    for leaf in filter(needs_bridge, flatten_group(error)):
        if BRIDGE_HINT not in getattr(leaf, "__notes__", ()):
            leaf.add_note(BRIDGE_HINT)
