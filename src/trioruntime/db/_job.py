"""One transaction on a blocking driver: what its thread does, and how Trio's thread stops it."""

import contextlib
import threading
from collections.abc import Callable
from typing import Any, Generic, TypeVar

from sqlalchemy import Connection, Engine

from .._core.errors import LifecycleError
from ._interrupts import interrupt
from ._unit import Unit

T = TypeVar("T")


class Job(Generic[T]):
    def __init__(self, name: str, engine: Engine, fn: Callable[[Connection], T]) -> None:
        self._name = name
        self._engine = engine
        self._fn = fn
        self._decision = threading.Lock()  # Taken once: either to commit, or to forbid that.
        self._forbidden = False
        self._driver: Any = None
        self._driver_lock = threading.Lock()  # So that no late interrupt hits the next user.

    def forbid_commit(self) -> bool:
        """Make sure of a rollback, unless the commit has begun. It never blocks."""
        self._forbidden |= self._decision.acquire(blocking=False)
        return self._forbidden

    def perform(self) -> T:
        with contextlib.closing(Unit(self._name, self._engine)) as unit:
            result = self._call(unit)
            self._go_on_if(self._decision.acquire(blocking=False))
            unit.commit()
        return result

    def interrupt(self) -> None:
        """Stop the running statement, if the driver can. This may block, so use another thread."""
        with self._driver_lock:
            interrupt(self._driver)

    def _call(self, unit: Unit) -> T:
        self._go_on_if(not self._forbidden)
        self._driver = unit.driver
        try:
            result = self._fn(unit.connection)
            unit.verify()
        except Exception as error:
            unit.fail(error)
        finally:
            with self._driver_lock:
                self._driver = None
        return result

    def _go_on_if(self, allowed: bool) -> None:
        if not allowed:  # A caller that was cancelled never sees this.
            raise LifecycleError(f"{self._name} closed, so this transaction was rolled back")
