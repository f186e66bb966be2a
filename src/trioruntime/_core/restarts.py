"""Runs a component's `work`, and restarts it after an error as its `Supervision` allows."""

import trio

from .errors import ComponentFailed, NotAsync, add_bridge_hint, describe_error
from .hooks import Hooks, observe_safely
from .logs import logger
from .observations import Outcome, Stage
from .stop_report import component_error


class Restarter:
    """The restarts of one component.

    Attributes:
        count: How often `work` has been restarted.
        is_down: Whether `work` has raised, and has not been restarted.
    """

    def __init__(self, component: Hooks) -> None:
        self.count = 0
        self.is_down = False
        self._component = component

    async def run(self, stopping: trio.Event) -> ComponentFailed | None:
        """Run `work` until it returns. Return the error if it fails for good instead.

        What `work` raises once *stopping* is set is an error of the stop, and is raised as it is.
        """
        name = self._component.name
        failures = 0
        while True:
            began = trio.current_time()
            try:
                await self._component.work(stopping)
                return None
            except Exception as error:
                if stopping.is_set():
                    raise
                add_bridge_hint(error)
                self.is_down = True
                supervision = self._component.supervision
                recovered = trio.current_time() - began >= supervision.reset_after
                failures = 1 if recovered else failures + 1
                if failures > supervision.restarts or isinstance(error, NotAsync):
                    cause = describe_error(error)
                    problem = f"failed for good after {failures - 1} restarts: {cause}"
                    return component_error(ComponentFailed, name, problem, error)
                delay = supervision.backoff.delay(failures)
                logger.exception("%s crashed; restarting it in %.1f s", name, delay)
            with trio.move_on_after(delay):
                await stopping.wait()
                return None
            self.is_down = False
            self.count += 1
            observe_safely(self._component, Stage.RESTART, Outcome.SUCCESS, delay)
