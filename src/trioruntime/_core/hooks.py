"""What the runtime needs from a component, so that it can run one without importing `Component`."""

import re
from collections.abc import Iterable, Sequence
from contextlib import AbstractAsyncContextManager
from typing import Protocol

import trio

from .errors import ConfigError
from .logs import logger
from .observations import Observer, Outcome, Stage
from .supervision import Supervision
from .validation import Validator, is_number

# `backend` becomes a metric label. A URL, which varies and may hold a password, does not match.
BACKEND = re.compile(r"[\w .+-]{0,64}")


class Hooks(Protocol):
    """The part of `Component` that the tree, the lifecycle and the runner use."""

    name: str
    backend: str
    drains: bool
    flush_timeout: float
    app_observers: Sequence[Observer]

    @property
    def start_timeout(self) -> float: ...

    @property
    def shutdown_timeout(self) -> float: ...

    @property
    def close_timeout(self) -> float: ...

    @property
    def supervision(self) -> Supervision: ...

    def open(self) -> AbstractAsyncContextManager[None]: ...

    async def work(self, stopping: trio.Event) -> None: ...

    async def settle(self) -> None: ...

    async def check(self) -> None: ...

    def check_timeouts(self) -> None: ...

    def observe(self, stage: str, outcome: str, *, seconds: float = 0, count: int = 1) -> None: ...

    def describe_work(self) -> Iterable[str]: ...

    def _forget_backend(self) -> None: ...


def check_attributes(component: Hooks) -> None:
    """Raise `ConfigError` if a subclass has set an attribute that the runtime cannot use."""
    if not (is_number(component.flush_timeout) and component.flush_timeout >= 0):
        Validator(component).refuse("flush_timeout", "at least 0 seconds", component.flush_timeout)
    if error := backend_error(component):
        raise error


def backend_error(component: Hooks) -> ConfigError | None:
    if isinstance(component.backend, str) and BACKEND.fullmatch(component.backend):
        return None
    return ConfigError(
        f"{Validator(component).subject}: backend is a metric label, so it must be a short "
        "constant such as 'redis': up to 64 letters, digits, spaces and any of _.+-"
    )


def observe_safely(component: Hooks, stage: Stage, outcome: Outcome, seconds: float) -> None:
    """Observe on behalf of *component*. A subclass may have overridden `observe`, and may raise."""
    try:
        component.observe(stage, outcome, seconds=seconds)
    except Exception:
        logger.exception("%s failed to observe its %s", component.name, stage)
