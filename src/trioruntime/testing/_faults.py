"""`run_with_faults`. Every run of pytest loads this module, so the work is in `_supervisor`."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING

from .. import Component
from ..lowlevel import Validator

if TYPE_CHECKING:
    from ..local import LocalAws


async def run_with_faults(
    create_app: Callable[[], Component],
    local_aws: LocalAws,
    *,
    seed: int,
    replicas: int = 1,
    timeout: float | None = None,
) -> list[str]:
    """Run *replicas* of the App until their queues and outboxes are empty, with faults on the way.

    The faults are duplicates, reordering, lost replies, throttling, graceful stops and kills. Any
    30 consecutive seeds kill the service at each of the first twelve lines at which its own code
    waits. In a thread, that is a line that sleeps, waits, reads a socket or runs SQL.

    Nothing more of a killed replica reaches AWS, and its open transactions roll back. Its code
    stops where it waits, so its `except` and `finally` blocks do not run. `__exit__` and
    `__aexit__` methods do, because locks and connections must be freed.

    On a virtual clock a seed replays exactly. Threads and databases need real time, so with those
    a virtual clock runs at the real rate. Delays and visibility timeouts are then cut short, and
    only the faults replay.

    Args:
        create_app: Is called for each start. Make a process's own state, such as a cache, in it.
        seed: Chooses the faults and the order of tasks. It seeds `random` during the run too.
        timeout: For how many seconds the queues may fail to shrink. The default is 20 real seconds
            or an hour of virtual time.

    Returns:
        A line for each thing that happened. pytest shows them if the test fails.

    Raises:
        WaitTimeout: The queues did not empty. It says what is left, and why.
        ComponentError: A replica that was not killed failed to start, run or stop.
    """
    from ..local import LocalAws
    from ._supervisor import Supervisor

    validator = Validator("run_with_faults")
    if not callable(create_app):
        expected = "the function that makes the App, since each start needs a new one"
        validator.refuse("create_app", expected, type(create_app))
    validator.instance("local_aws", local_aws, LocalAws)
    validator.whole("seed", seed, 0)
    validator.whole("replicas", replicas, 1)
    if timeout is not None:
        validator.positive("timeout", timeout)
    return await Supervisor(create_app, local_aws, seed, replicas, timeout).run()
