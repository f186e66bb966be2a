"""The end of a component's drain, for a thread that works while Trio's thread is blocked."""

import time
from typing import cast

from .component import Component, lifecycle_of
from .runner import Runner
from .states import State


def drain_is_over(component: Component, now: float) -> bool:
    """Say whether the work of *component* is past the deadline of a stop. Any thread may ask.

    The component must have started. *now* is the time on the clock of its run.
    """
    lifecycle = lifecycle_of(component)
    if lifecycle.state in (State.STOPPING, State.STOPPED):
        return now >= lifecycle._working.deadline()
    # Trio's thread has not seen a request, but the watchdog or another thread may have noted one.
    made_at = cast(Runner, lifecycle._runner).request.made_at
    return made_at is not None and time.monotonic() - made_at >= component.shutdown_timeout
